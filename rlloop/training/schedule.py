"""When the learners run, and on which rows."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Generator, Tensor

from rlloop.data.sampler import Uniform
from rlloop.protocols import Learner, Metrics, Sampler
from rlloop.support.machine import computing
from rlloop.support.seeding import derive_seed
from rlloop.support.state import nest, restore, snapshot
from rlloop.training.actor_critic import ActorCriticLearner
from rlloop.training.calibration import Calibration
from rlloop.training.dynamics import DynamicsLearner
from rlloop.training.encoder import EncoderLearner
from rlloop.training.hindsight import Hindsight
from rlloop.training.idling import Idling

OFFLINE_ROUND = 250  # gradient steps on the model between two chances to save


@dataclass
class Schedule:
    source: Uniform
    model: DynamicsLearner
    value: ActorCriticLearner | None
    rng: Generator
    seed: int
    every: int
    model_updates: float
    value_updates: float
    taper: int = 0
    offline_updates: int = 0
    holdout: float = 0.0
    penalty: float = 0.0
    side_by_side: bool = False  # whether the model learns in a thread of its own; the value must not imagine
    calibration: Calibration | None = None
    idling: Idling | None = None
    encoder: EncoderLearner | None = None
    hindsight: Hindsight | None = None
    cost: Learner | None = None
    inherited: int = 0  # the first rows ever added, where an earlier run collected them for another goal
    rounds: int = field(default=0, init=False)
    _seen: int = field(default=0, init=False)  # transitions taken into the normalisers

    @property
    def offline_rounds(self) -> int:
        return -(-self.offline_updates // OFFLINE_ROUND)

    @property
    def due(self) -> bool:
        return self.source.added - self._seen >= self.every

    def online_round(self) -> Metrics:
        """Scores the new rows before training on them: a holdout that withholds nothing."""
        count = self.source.added - self._seen
        new = self.source.newest(count)
        metrics = self._score(new) if self.rounds else {}
        self._begin_round()
        if self.rounds > 1 and isinstance(self.value, ActorCriticLearner):
            metrics |= torch.no_grad()(self.value.score)(new, self.rng)
        metrics |= self.encoder.update(self.rng) if self.encoder else {}
        self._observe(new)
        self._seen += count
        # Early rows are most of what is known, and later ones change little.
        share = min(1.0, self.taper / self._seen) ** 0.5 if self.taper else 1
        source = self.source.favouring(self.source.added - self.inherited) if self.inherited else self.source
        return metrics | self._train(source, count * self.model_updates * share, count * self.value_updates)

    def offline_round(self) -> Metrics:
        """Trains on a dataset less some of its rows. They are scored after 4/5 of the steps, and then join in."""
        train, held = self._split
        left = (4 * self.offline_rounds - 5 * self.rounds) * OFFLINE_ROUND // 5  # steps until then
        apart = min(max(left, 0), OFFLINE_ROUND)
        metrics: Metrics = {}
        self._begin_round()
        if self.rounds == 1:
            metrics |= self.encoder.update(self.rng, self.offline_updates) if self.encoder else {}
            self._observe(train)
        if self.value:  # a copied policy is only as good as its last steps were small
            self.value.pace = min(2 * (self.offline_rounds + 1 - self.rounds) / self.offline_rounds, 1)
        if apart:
            metrics |= self._train(train, apart, apart * self.value_updates, -self.penalty)
        if apart == left > 0 and len(held):
            metrics |= self._score(held)
            self._observe(held)
        if together := OFFLINE_ROUND - apart:
            metrics |= self._train(self.source, together, together * self.value_updates, -self.penalty)
        self._seen = self.source.added
        if self.value:
            self.value.pace = 1.0
        return metrics

    def skip_to_online(self) -> None:
        """For a model that has learned already, from any rows that are stored."""
        self.rounds, self._seen = 1, self.source.added
        if self.hindsight and len(self.source):
            self.hindsight.observe(self.source)

    def state_dict(self) -> dict[str, Any]:
        tensors = self._tensors()
        unused = () if tensors.get("cost.steps") else ("cost.",)
        return {
            "optimisers": snapshot({name: x for name, x in tensors.items() if not name.startswith(unused)}),
            "rounds": self.rounds,
            "seen": self._seen,
        } | self.model.state_dict()

    def load_state_dict(self, state: dict[str, Any], optional: Sequence[str] = ()) -> None:
        optional = (*optional, "adaptive_discount", "cost", "floors", "hindsight", "terminal_bounds")
        restore(self._tensors(), state["optimisers"], optional)
        self.model.load_state_dict(state)
        self.rounds, self._seen = state["rounds"], state["seen"]

    @cached_property
    def _split(self) -> tuple[Uniform, Uniform]:
        return self.source.hold_out(self.holdout, Generator().manual_seed(derive_seed(self.seed, "holdout")))

    def _score(self, unseen: Sampler) -> Metrics:
        with torch.no_grad():
            return self.model.score(unseen) | (self.calibration.score(unseen) if self.calibration else {})

    def _observe(self, new: Sampler) -> None:
        for part in (self.hindsight, self.model, self.calibration, self.idling):
            if part is not None:
                part.observe(new)

    def _begin_round(self) -> None:
        self.rng.manual_seed(derive_seed(self.seed, "learn", self.rounds))
        self.rounds += 1

    def _train(self, source: Sampler, model_steps: float, value_steps: float, optimism: float = 0.0) -> Metrics:
        value, steps = self.value, max(1, round(value_steps))
        learn_model = partial(torch.no_grad()(self.model.update), source, steps=max(1, round(model_steps)))
        with torch.no_grad():
            metrics = self.cost.update(source, self.rng, max(1, round(model_steps))) if self.cost else {}
            if value is None:
                return metrics | learn_model(self.rng)
            if not self.side_by_side:
                return metrics | learn_model(self.rng) | value.update(source, self.rng, steps, optimism)
            rng = Generator(self.rng.device).manual_seed(derive_seed(self.seed, "beside", self.rounds, len(source)))
            with computing(1), ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(1,)) as pool:
                model = pool.submit(learn_model, rng)
                return metrics | value.update(source, self.rng, steps, optimism) | model.result()

    def _tensors(self) -> dict[str, Tensor]:
        names = ("model", "value", "calibration", "idling", "encoder", "cost", "hindsight")
        return nest(**{name: part.tensors() for name in names if (part := getattr(self, name))})
