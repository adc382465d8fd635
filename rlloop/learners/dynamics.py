"""Fits the ensemble to the buffer."""

import math

import torch
from torch import Generator, Tensor

from rlloop.data.buffer import ReplayBuffer
from rlloop.envs.actions import Actions
from rlloop.fast.capture import Compiler, eager
from rlloop.learners.spikes import Spikes
from rlloop.models.ensemble import LOG_STD_LOW, LOG_STD_SPAN, Ensemble
from rlloop.models.mlp import Tape, falling_rates
from rlloop.protocols import Metrics
from rlloop.support.state import nest

_CHUNK = 8192  # rows prepared at once: few torch calls for each step, and bounded memory
_END_SHARE = 16  # up to one row in this many is drawn from the terminations and the steps just before them


class EnsembleLearner:
    def __init__(
        self,
        model: Ensemble,
        actions: Actions,
        batch_size: int,
        learning_rate: float,
        weight_decay: float,
        compiler: Compiler = eager,
        spikes: Spikes | None = None,
    ) -> None:
        self._model, self._actions, self._spikes = model, actions, spikes
        self._batch_size, self._learning_rate = batch_size, learning_rate
        self._device = model.net.params.device
        self._trainer = model.net.trainer(weight_decay)
        self.step = compiler(self._step, [model.net.params, *self.tensors().values()])

    def tensors(self) -> dict[str, Tensor]:
        return nest(adam=self._trainer.tensors(), spikes=self._spikes.tensors() if self._spikes else {})

    def observe(self, buffer: ReplayBuffer, rows: Tensor) -> None:
        """Take new rows into the normalisers. Call it once for each row."""
        model = self._model
        for piece in rows.split(_CHUNK):
            states, _, targets, weights, dones = self._read(buffer, piece)
            model.inputs.update(states)
            model.targets.update(targets, weights)
            if self._spikes:
                self._spikes.quieten((targets * weights)[:, :-2])
            model.can_end.copy_(torch.maximum(model.can_end, dones.max()))
        mean, std = model.targets.mean[-2].abs(), model.targets.std[-2]
        model.reward_scale.copy_(std.where(std > 0, mean.where(mean > 0, 1.0)))

    def score(self, buffer: ReplayBuffer, rows: Tensor) -> Metrics:
        """One-step errors of the members' mean on `rows`, which the model should not have trained on."""
        model, size = self._model, self._model.state_size
        sums = torch.zeros(6, dtype=torch.float64, device=self._device)
        for piece in rows.split(_CHUNK):
            states, actions, targets, weights, dones = self._read(buffer, piece)
            guess = model.step(*(x.expand(model.members, -1, -1) for x in (states, actions)))
            miss = (guess.state.mean(0) - states - targets[:, :size]) * model.targets.inverse[:size]
            reward_miss = (guess.reward.mean(0) - targets[:, size]) * model.targets.inverse[size]
            called, ended = guess.terminated.mean(0) >= 0.5, dones[:, 0] > 0
            errors = [miss.square().mean(1) * weights[:, 0], reward_miss.square() * weights[:, size]]
            sums += torch.stack([x.double().sum() for x in (*errors, weights[:, 0], called & ended, called, ended)])
        error, reward_error, known, hits, calls, ends = sums.tolist()
        ratios = {
            "model/holdout_error": (error, known),
            "model/holdout_reward_error": (reward_error, len(rows) - ends),
            "model/termination_precision": (hits, calls),
            "model/termination_recall": (hits, ends),
        }
        return {name: total / count for name, (total, count) in ratios.items() if count}

    def update(self, buffer: ReplayBuffer, rng: Generator, steps: int, pool: Tensor | None = None) -> Metrics:
        """Take `steps` gradient steps on the rows in `pool` (all by default), each member on its own batches."""
        members, batch = self._model.members, self._batch_size
        ends = buffer._near_ends(pool)
        end_rows = min(len(ends), batch // _END_SHARE)
        rates = falling_rates(self._learning_rate, steps, self._device)
        total = torch.zeros((), device=self._device)
        for some in rates.split(max(1, _CHUNK // (members * batch))):
            rows = draw(pool if pool is not None else buffer, (len(some), members, batch), rng)
            if end_rows:
                rows[..., :end_rows] = draw(ends, (len(some), members, end_rows), rng)
            for data, rate in zip(self._prepare(buffer, rows), some, strict=True):
                total += self.step(data, rate)[0]
        return {"model/loss": float(total) / steps + 0.5 * math.log(2 * math.pi)}

    def _read(self, buffer: ReplayBuffer, rows: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """rows[M] -> states[M,Z], actions[M,A], targets[M,T], the targets' weights[M,T], dones[M,1]"""
        states, values, rewards, next_states, dones = (x.to(self._device) for x in buffer._gather(rows))
        known = (~buffer._next_missing[rows]).to(self._device).expand_as(states)
        states, next_states = self._model.encode(states), self._model.encode(next_states)
        targets = torch.cat([next_states - states, rewards, rewards], 1)
        return states, self._actions.encode(values), targets, torch.cat([known, 1 - dones, dones], 1), dones

    def _prepare(self, buffer: ReplayBuffer, rows: Tensor) -> Tensor:
        """rows[U,E,M] -> [U,E,features,M]: inputs, then targets and the end flag, then their weights."""
        model = self._model
        states, actions, targets, weights, dones = self._read(buffer, rows.flatten())
        targets = (targets - model.targets.mean) * model.targets.inverse * weights
        # The termination head learns `dones` alone: a time limit is no property of the state.
        columns = [model.normalise(states), actions, targets, dones, weights]
        return torch.cat(columns, 1).unflatten(0, rows.shape).mT.contiguous()

    def _step(self, data: Tensor, rate: Tensor) -> tuple[Tensor]:
        count = self._model.state_size + 2
        inputs, targets, dones, weights = data.split([self._model.net.sizes[0], count, 1, count], 1)
        tape: Tape = []
        loss, grad = loss_and_gradient(self._model.net(inputs, tape), targets, dones, weights)
        self._trainer.backward(tape, grad.mul_(self._spikes.loudness) if self._spikes else grad)
        self._trainer.step(rate)
        return (loss,)


def loss_and_gradient(out: Tensor, targets: Tensor, dones: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """out[E,2T+1,M] -> the mean Gaussian loss, and the gradient at `out` of the summed training loss.

    That loss is the logit's cross-entropy plus each target's negative log-likelihood times its own
    deviation (beta-NLL with beta 1/2, Seitzer et al., 2022). Plain likelihood gives up on the hard rows.
    """
    mean, logit, raw = out.split([targets.shape[1], 1, targets.shape[1]], 1)
    gate = raw.sigmoid()
    log_std = gate * LOG_STD_SPAN + LOG_STD_LOW
    std = log_std.exp()
    miss = (mean - targets).div_(std).mul_(weights)
    square = miss * miss
    loss = torch.add(log_std * weights, square, alpha=0.5).mean()
    raw_grad = (weights - square).mul_(std).mul_(torch.addcmul(gate, gate, gate, value=-1)).mul_(LOG_STD_SPAN)
    logit_grad = logit.clamp_min(-30).sigmoid_().sub_(dones)  # lower logits would make slow denormals
    return loss, torch.cat([miss, logit_grad, raw_grad], 1)


def draw(source: ReplayBuffer | Tensor, shape: tuple[int, ...], rng: Generator) -> Tensor:
    """Row numbers, uniformly from a buffer or from a list of them."""
    if isinstance(source, ReplayBuffer):
        return source._draw(math.prod(shape), rng).view(shape)
    return source[torch.randint(len(source), shape, generator=rng, device=rng.device).to(source.device)]
