"""Fits the ensemble to real steps by maximum likelihood, each member on its own batches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor

from rlloop.models.ensemble import Ensemble
from rlloop.protocols import Backend, Loss, Metrics, Sampler, Steps
from rlloop.support.state import nest
from rlloop.training.experience import Experience
from rlloop.training.losses import GAUSSIAN, dynamics_loss
from rlloop.training.optimiser import falling_rates
from rlloop.training.predictability import Predictability
from rlloop.training.terminal_bounds import TerminalBounds

_END_SHARE = 16  # up to one row in this many is drawn from the terminations and the steps just before them
_TABULATED = 2**23  # floats that are kept for a round
_SAMPLE, _RATE = 1024, 0.25  # rows on which the rewards' error is measured after a round, and its running mean's rate


class DynamicsLearner:
    def __init__(
        self,
        model: Ensemble,
        experience: Experience,
        backend: Backend,
        batch_size: int,
        learning_rate: float,
        weight_decay: float,
        predictability: Predictability,
        loss: Loss = dynamics_loss,
    ) -> None:
        self._model, self._experience, self.predictability = model, experience, predictability
        self._batch_size, self._learning_rate, self._loss = batch_size, learning_rate, loss
        self.pace = 1.0  # the share of the learning rate in use
        self._chunk = experience.chunk
        # A plant's noisy readings and a picture's drifting code have no sharp edge.
        self._bounds = None if model.nominal or model.encoder else TerminalBounds(model, experience)
        self._floors = model.can_end.new_zeros(model.heads.targets, 1)  # see `dynamics_loss`
        self._optimiser = backend.optimiser(model.net, weight_decay)
        self.kernel = backend.steps(loss)
        self.step = backend.compile(self._step, [model.net.params, *self.tensors().values()])

    def tensors(self) -> dict[str, Tensor]:
        own = {"floors": self._floors} | nest(
            adam=self._optimiser.tensors(), predictability=self.predictability.tensors()
        )
        return own | (nest(terminal_bounds=self._bounds.tensors()) if self._bounds else {})

    def state_dict(self) -> dict[str, Any]:
        """What it keeps besides tensors of fixed shapes."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def observe(self, source: Sampler) -> None:
        """Take new rows into the normalisers. Call it once for each row."""
        model, heads = self._model, self._model.heads
        rng = Generator().manual_seed(source.added)
        for piece in source.pieces(self._chunk):
            steps, targets, weights = self._read(self._experience.varied(piece, rng))
            model.inputs.update(steps.states)
            model.targets.update(targets, weights)
            model.can_end.copy_(torch.maximum(model.can_end, steps.dones.max()))
            if self._bounds:
                self._bounds.observe(steps)
        # A plant's sensor noise is its observer's business, and any column of a picture's code may hold what matters.
        if not (model.nominal or model.encoder):
            self.predictability.reweigh()
        mean, std = model.targets.mean[heads.reward].abs(), model.targets.std[heads.reward]
        model.reward_scale.copy_(std.where(std > 0, mean.where(mean > 0, 1.0)))

    def score(self, source: Sampler) -> Metrics:
        """One-step errors of the members' mean, on rows that the model should not have trained on."""
        model, change, reward = self._model, self._model.heads.change, self._model.heads.reward
        sums = torch.zeros(6, dtype=torch.float64, device=model.device)
        for piece in source.pieces(self._chunk):
            steps, targets, weights = self._read(piece)
            guess = model.step(*(x.expand(model.members, -1, -1) for x in (steps.states, steps.actions)))
            predicted, real = guess.state.mean(0)[:, change], steps.next_states[:, change]
            real = model.nearest(real, predicted)
            self.predictability.measure(predicted, real, steps.known)
            miss = (predicted - real) * model.targets.inverse[change]
            reward_miss = (guess.reward.mean(0) - targets[:, reward]) * model.targets.inverse[reward]
            called, ended = guess.terminated.mean(0) >= 0.5, steps.dones[:, 0] > 0
            errors = [miss.square().mean(1) * weights[:, 0], reward_miss.square() * weights[:, reward]]
            sums += torch.stack([x.double().sum() for x in (*errors, weights[:, 0], called & ended, called, ended)])
        error, reward_error, known, hits, calls, ends = sums.tolist()
        ratios = {
            "model/holdout_error": (error, known),
            "model/holdout_reward_error": (reward_error, len(source) - ends),
            "model/termination_precision": (hits, calls),
            "model/termination_recall": (hits, ends),
        }
        return {name: total / count for name, (total, count) in ratios.items() if count}

    def update(self, source: Sampler, rng: Generator, steps: int, optimism: float = 0.0) -> Metrics:
        """Each member gets its own batches."""
        members, batch = self._model.members, self._batch_size
        ends = source.near_ends()
        if self._bounds:
            self._bounds.fit(source, ends)
        source = self._experience.focused(source, rng)
        end_rows = min(len(ends), batch // _END_SHARE)
        rates = falling_rates(self.pace * self._learning_rate, steps, self._model.device)
        total = rates.new_zeros(())
        tabulated = self._tabulator(source, steps * members * batch, rng)
        for i, some in enumerate(rates.split(max(1, self._chunk // (members * batch)))):
            rows = source.draw((len(some), members, batch), rng)
            if end_rows:
                rows[..., :end_rows] = ends.draw((len(some), members, end_rows), rng)
            tables = tabulated(rows.flatten()).unflatten(0, rows.shape).mT.contiguous()
            if not i:
                sample = torch.cat(list(tables[: -(-_SAMPLE // batch)]), 2)
            if self.kernel:
                total += self.kernel(self._optimiser, tables, some, self.predictability.loss_weights, self._floors)
            else:
                total += sum(self.step(table, rate)[0].clone() for table, rate in zip(tables, some, strict=True))
        self._measure_floors(sample)
        return {"model/loss": float(total) / steps + GAUSSIAN}

    def _tabulator(self, source: Sampler, draws: int, rng: Generator) -> Callable[[Tensor], Tensor]:
        """From rows[M] to their `_table`. Where each will be drawn many times, it is worked out once."""
        model = self._model
        views, width = len(model.views(model.inputs.mean)), model.stack.features + 2 * model.heads.targets
        every = source.every().repeat_interleave(views) if len(source) < draws / 2 else None
        if self._experience.hindsight or every is None or len(every) > min(draws / 2, _TABULATED / width):
            return lambda rows: self._table(self._experience.varied(source.rows(rows), rng))
        whole = torch.cat([self._table(source.rows(some)) for some in every.split(views * -(-self._chunk // views))])
        if views == 1:
            return lambda rows: whole.index_select(0, rows.to(whole.device))
        return lambda rows: whole[views * rows.to(whole.device) + torch.arange(len(rows), device=whole.device) % views]

    def _read(self, stored: Steps) -> tuple[Steps, Tensor, Tensor]:
        """M rows -> the same in the model's terms, their targets[M,T], and the targets' weights[M,T]."""
        steps = self._experience.encoded(stored)
        change = self._model.unexplained(steps.states, steps.actions, steps.next_states)
        targets = torch.cat([change, steps.rewards, steps.rewards], 1)
        return steps, targets, torch.cat([steps.known.expand_as(change), 1 - steps.dones, steps.dones], 1)

    def _table(self, stored: Steps) -> Tensor:
        """M rows -> [M,features]: inputs, then targets and the end flag, then the targets' weights."""
        model = self._model
        steps, targets, weights = self._read(stored)
        targets = (targets - model.targets.mean) * model.targets.inverse * weights
        inputs, *other = model.views(steps.states)
        if other:  # every second row teaches the rewards, from their own view
            inputs[1::2] = other[0][1::2]
            weights[1::2, model.heads.change] = weights[::2, model.heads.reward :] = 0
        # The termination head learns `dones` alone: a time limit is no property of the state.
        return torch.cat([inputs, steps.actions, targets, steps.dones, weights], 1)

    def _columns(self, table: Tensor) -> list[Tensor]:
        """table[E,features,M] -> its inputs, targets, end flags and weights"""
        count = self._model.heads.targets
        return list(table.split([table.shape[1] - 2 * count - 1, count, 1, count], 1))

    def _step(self, table: Tensor, rate: Tensor) -> tuple[Tensor]:
        """table[E,features,M]"""
        given = (*self._columns(table), self.predictability.loss_weights, self._floors)
        return (self._optimiser.step(self._loss, *given, rate=rate),)

    @torch.no_grad()
    def _measure_floors(self, table: Tensor) -> None:
        """Each reward's floor is its root mean square error, on rows of table[E,features,M].

        Where a sparse reward is zero, the deviation shrinks to nothing. With no floor, those rows would outweigh the
        paid ones hundreds of times, and the model would go on predicting zero everywhere.
        """
        (inputs, targets, _, weights), heads = self._columns(table), self._model.heads
        paid = slice(heads.reward, heads.targets)
        squares = (self._model.net(inputs)[:, paid] - targets[:, paid]).square().where(weights[:, paid] > 0, torch.nan)
        before, error = self._floors[paid, 0].square(), squares.nanmean((0, 2)).clamp_max(1)
        self._floors[paid, 0] = before.lerp(error.where(error.isfinite(), before), _RATE).sqrt()
