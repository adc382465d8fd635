"""Policy iteration in imagination: trains the value and the prior on short rollouts from real states."""

import torch
from torch import Generator, Tensor

from rlloop.capture import Compiler, eager
from rlloop.data.buffer import ReplayBuffer
from rlloop.models.ensemble_learner import draw
from rlloop.models.mlp import MLP, Tape, Trainer
from rlloop.models.value import Value
from rlloop.protocols import Imagines, Metrics
from rlloop.state import nest
import os, json
X = json.loads(os.environ.get("X", "{}"))

_CHUNK = 32  # steps whose windows are gathered at once


class ValueLearner:
    def __init__(
        self,
        value: Value,
        imagination: Imagines,
        batch_size: int,
        horizon: int,
        candidates: int,
        real_weight: float,
        learning_rate: float,
        compiler: Compiler = eager,
    ) -> None:
        self._value, self._imagination = value, imagination
        self._batch_size, self._horizon, self._candidates = batch_size, horizon, candidates
        self._real_weight = real_weight
        self._critics, self._prior = Trainer(value.critics, 1e-2), Trainer(value.prior, 1e-2)
        self._rate = value.centre.new_tensor(learning_rate)
        value.mean = X.get("mean", 0)
        value.smallest = 1.0 if X.get("flat") else 0.03
        self._fade = (X.get("fade", 0.7) ** torch.arange(horizon, device=self._rate.device))[:, None]
        self._carry = value.centre.new_zeros(batch_size // 2, value.critics.sizes[0])
        self._carried = value.centre.new_zeros(batch_size // 2, 1)
        self.step = compiler(self._step, [*value.tensors().values(), *self.tensors().values()])

    def tensors(self) -> dict[str, Tensor]:
        return nest(critics=self._critics.tensors(), prior=self._prior.tensors()) | {"carry": self._carry, "carried": self._carried}

    def update(
        self, buffer: ReplayBuffer, rng: Generator, steps: int, pool: Tensor | None = None, curiosity: float = 0.0
    ) -> Metrics:
        total = self._rate.new_zeros(2)
        for done in range(0, steps, _CHUNK):
            count = min(_CHUNK, steps - done)
            starts = draw(buffer if pool is None else pool, (count * self._batch_size,), rng)
            windows = buffer._windows(starts, self._horizon)
            columns = [x.to(self._rate.device).unflatten(0, (count, -1)) for x in windows]
            for window in zip(*columns, strict=True):
                total += self.step(*window, rng, curiosity)[0]
        value_loss, prior_loss = (total / steps).tolist()
        return {"value/loss": value_loss, "value/prior_loss": prior_loss}

    def _step(
        self,
        states: Tensor,
        actions: Tensor,
        rewards: Tensor,
        next_states: Tensor,
        dones: Tensor,
        mask: Tensor,
        rng: Generator,
        curiosity: float,
    ) -> tuple[Tensor]:
        """One update from B windows of real steps, each [B,L,*]."""
        value, imagination = self._value, self._imagination
        rewards, dones = imagination.relabel(states, actions, next_states, rewards, dones)
        rewards = rewards + dones * imagination.terminal_reward
        self._widen_range(rewards, dones)
        real = window_targets(rewards, value(next_states)[..., None], dones, mask, imagination.discount)[:, 0]

        z = states[:, 0]
        half = len(self._carry)
        if X.get("carry", 1):
            z = torch.cat([torch.where(self._carried > 0, self._carry, z[:half]), z[half:]])
        shape = (len(z), self._candidates // 2, 1, value.prior.sizes[-1])
        pushes = value.pushes(shape, rng) * X.get("sigma", 1.0)
        offsets = torch.cat([torch.zeros_like(pushes[:, :1]), pushes, -pushes], 1) * self._fade
        paths = imagination.unroll(z, offsets, rng, follow_prior=True)
        returns = imagination.score(paths, curiosity).nan_to_num(0, 0, 0)
        top, index = returns.max(1)
        better = paths.actions[0, 0, :, 0].gather(1, index[:, None, None].expand(-1, 1, shape[-1]))[:, 0]
        imagined = returns[:, 0].lerp(top, X.get("greed", 0.5))
        targets = imagined.lerp(real, self._real_weight)
        if X.get("carry", 1):
            targets[:half] = torch.where(self._carried[:, 0] > 0, imagined[:half], targets[:half])
            ends = paths.states[-1, 0, half:, 0, -1]
            self._carry.copy_(ends.nan_to_num())
            self._carried.copy_(((paths.terminated[:, 0, half:, 0, -1].sum(0) == 0) & (value.normalise(ends).abs().amax(1) < 10))[:, None])
        targets = targets.clamp(value.low, value.high)

        self._rescale(targets)
        inputs = value.normalise(z).T
        losses = [
            self._regress(value.critics, self._critics, inputs, (targets - value.centre) / value.scale),
            self._regress(value.prior, self._prior, inputs, better.T),
        ]
        return (torch.stack(losses),)

    def _regress(self, net: MLP, trainer: Trainer, inputs: Tensor, targets: Tensor) -> Tensor:
        tape: Tape = []
        miss = net(inputs, tape) - targets
        trainer.backward(tape, miss)
        trainer.step(self._rate)
        return miss.square().mean()

    def _widen_range(self, rewards: Tensor, dones: Tensor) -> None:
        """Any return is a weighted mean of the rewards' worth if paid for ever, and of an end's reward."""
        value = self._value
        going = 1 - dones
        worth = rewards / (1 - going * self._imagination.discount)
        usual = (worth * going).sum() / going.sum().clamp_min(1)
        value.centre.copy_(value.centre.where(value.low <= value.high, usual))
        value.low.clamp_(max=worth.min())
        value.high.clamp_(min=worth.max())

    def _rescale(self, targets: Tensor) -> None:
        """Keep the targets near unit size in any units, without changing the critics' values (PopArt)."""
        value = self._value
        centre = value.centre.lerp(targets.mean(), 0.01)
        variance = value.scale.square().lerp((targets - centre).square().mean(), 0.01)
        scale = variance.sqrt().clamp_min(1e-6 * centre.abs() + 1e-15)
        weight, bias = value.critics.layers[-1]
        weight.mul_(value.scale / scale)
        bias.mul_(value.scale).add_(value.centre - centre).div_(scale)
        value.centre.copy_(centre)
        value.scale.copy_(scale)


def window_targets(rewards: Tensor, next_values: Tensor, dones: Tensor, mask: Tensor, discount: float) -> Tensor:
    """All [B,L,1] -> [B,1]: the return of each window, bootstrapped at its last real step unless it terminated.

    So a truncation, which ends a window without setting `dones`, keeps its bootstrap.
    """
    if not rewards.shape == next_values.shape == dones.shape == mask.shape:
        shapes = [tuple(x.shape) for x in (rewards, next_values, dones, mask)]
        raise ValueError(f"rewards, next_values, dones and mask must have one shape, not {shapes}")
    target = rewards[:, -1] + discount * next_values[:, -1].where(dones[:, -1] == 0, 0.0)
    for t in reversed(range(rewards.shape[1] - 1)):
        later = target.where(mask[:, t + 1], next_values[:, t])
        target = rewards[:, t] + discount * later.where(dones[:, t] == 0, 0.0)
    return target
