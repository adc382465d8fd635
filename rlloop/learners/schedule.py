"""When the learners run, and on which rows."""

from typing import Any

import torch
from torch import Tensor

from rlloop.data.buffer import ReplayBuffer
from rlloop.learners.action_value import ActorCritic
from rlloop.learners.dynamics import EnsembleLearner
from rlloop.learners.state_value import ValueLearner
from rlloop.protocols import Metrics
from rlloop.support.seeding import derive_seed
from rlloop.support.state import nest, restore, snapshot

OFFLINE_ROUND = 250  # gradient steps on the model between two chances to save


class Learning:
    def __init__(
        self,
        buffer: ReplayBuffer,
        model: EnsembleLearner,
        value: ValueLearner | ActorCritic | None,
        device: torch.device,
        seed: int,
        *,
        every: int,
        model_updates: float,
        value_updates: float,
        offline_updates: int,
        holdout: float,
        penalty: float,
        taper: int = 0,
    ) -> None:
        self._buffer, self._model, self._value, self._seed = buffer, model, value, seed
        self._every, self._model_updates, self._value_updates = every, model_updates, value_updates
        self._taper, self._holdout, self._penalty = taper, holdout, penalty
        self._rng = torch.Generator(device)
        self._split: tuple[Tensor, Tensor] | None = None
        self.offline_rounds = -(-offline_updates // OFFLINE_ROUND)
        self.rounds = 0
        self._seen = 0  # transitions taken into the normalisers

    @property
    def due(self) -> bool:
        return self._buffer._added - self._seen >= min(self._every, self._buffer.capacity)

    def online_round(self) -> Metrics:
        """Scores the new rows before training on them: a holdout that withholds nothing."""
        new = self._buffer._added - self._seen
        rows = self._buffer._newest(new)
        metrics = self._model.score(self._buffer, rows) if self.rounds else {}
        self._model.observe(self._buffer, rows)
        self._seen += new
        # Early rows are most of what is known, and later ones change little.
        share = min(1.0, self._taper / self._seen) ** 0.5 if self._taper else 1
        return metrics | self._train(new * self._model_updates * share, new * self._value_updates)

    def offline_round(self) -> Metrics:
        """Trains on a dataset less some whole episodes. They are scored after 4/5 of the rounds, then join in."""
        train, held = self._split = self._split or self._hold_out()
        trial_rounds = self.offline_rounds - self.offline_rounds // 5
        if self.rounds == 0:
            self._model.observe(self._buffer, train)
        pool = train if self.rounds < trial_rounds else None
        metrics = self._train(OFFLINE_ROUND, OFFLINE_ROUND / 2, pool, -self._penalty)
        if self.rounds == trial_rounds and len(held):
            metrics |= self._model.score(self._buffer, held)
            self._model.observe(self._buffer, held)
        self._seen = self._buffer._added
        return metrics

    def _train(
        self, model_steps: float, value_steps: float, pool: Tensor | None = None, curiosity: float = 0.0
    ) -> Metrics:
        rng = self._rng.manual_seed(derive_seed(self._seed, "learn", self.rounds))
        self.rounds += 1
        with torch.no_grad():
            metrics = self._model.update(self._buffer, rng, max(1, round(model_steps)), pool)
            if self._value is not None:
                metrics |= self._value.update(self._buffer, rng, max(1, round(value_steps)), pool, curiosity)
        return metrics

    def _hold_out(self) -> tuple[Tensor, Tensor]:
        """The rows to train on, and those of a random share of the episodes."""
        order, lengths = self._buffer._by_episode()
        count = min(max(round(self._holdout * len(lengths)), self._holdout > 0), len(lengths) - 1)
        rng = torch.Generator().manual_seed(derive_seed(self._seed, "holdout"))
        held = (torch.randperm(len(lengths), generator=rng) < count).repeat_interleave(torch.tensor(lengths))
        held = held.to(order.device)
        return order[~held], order[held]

    def _tensors(self) -> dict[str, Tensor]:
        return nest(model=self._model.tensors(), value=self._value.tensors() if self._value else {})

    def state_dict(self) -> dict[str, Any]:
        return {"optimisers": snapshot(self._tensors()), "rounds": self.rounds, "seen": self._seen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        restore(self._tensors(), state["optimisers"])
        self.rounds, self._seen = state["rounds"], state["seen"]
