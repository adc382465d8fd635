"""Trains critics of actions on the real steps that the planner took, and the prior on their slope."""

import torch
from torch import Generator, Tensor

from rlloop.data.buffer import ReplayBuffer
from rlloop.envs.actions import Actions
from rlloop.fast.capture import Compiler, eager
from rlloop.learners.returns import mean_losses, window_batches, window_targets
from rlloop.models.mlp import Tape, falling_rates
from rlloop.models.value import Value
from rlloop.protocols import Imagines, Metrics
from rlloop.support.state import nest

_GROUP = 5  # gradient steps whose targets are worked out at once; the slow critics barely move in that time
_FOLLOW = 0.01  # how far the slow critics move towards the critics for each step
_SMOOTHING = 0.1  # noise on a target's action, so that a narrow false peak is not believed
_HUBER = 1.0  # misses count in full up to this many standard deviations of the value
_IMITATION = 0.5  # the prior's pull towards the actions taken, against the mean size of the critics' slope


class ActorCritic:
    def __init__(
        self,
        value: Value,
        actions: Actions,
        imagination: Imagines,
        batch_size: int,
        horizon: int,
        learning_rate: float,
        compiler: Compiler = eager,
    ) -> None:
        self._value, self._actions, self._imagination = value, actions, imagination
        self._batch_size, self._horizon, self._learning_rate = batch_size, horizon, learning_rate
        self._slow = value.critics.copy()
        self._critics, self._prior = value.critics.trainer(1e-2), value.prior.trainer(1e-2)
        self.step = compiler(self._step, [*value.tensors().values(), *self.tensors().values()])

    def tensors(self) -> dict[str, Tensor]:
        return {"slow": self._slow.params} | nest(critics=self._critics.tensors(), prior=self._prior.tensors())

    def update(
        self, buffer: ReplayBuffer, rng: Generator, steps: int, pool: Tensor | None = None, curiosity: float = 0.0
    ) -> Metrics:
        """Nothing is imagined here, so `curiosity` has no effect."""
        rates = falling_rates(self._learning_rate, steps, self._slow.params.device)
        batches = window_batches(buffer, pool, rates, self._batch_size, self._horizon, rng, _GROUP)
        return mean_losses(self.step(*batch, rng)[0] for batch in batches)

    def _step(
        self,
        states: Tensor,
        actions: Tensor,
        rewards: Tensor,
        next_states: Tensor,
        dones: Tensor,
        mask: Tensor,
        rates: Tensor,
        rng: Generator,
    ) -> tuple[Tensor]:
        """G updates, at rates[G], from G*B windows of real steps, each [G*B,L,*]."""
        value, imagination, steps = self._value, self._imagination, len(rates)
        rewards, dones = imagination.relabel(states, actions, next_states, rewards, dones)
        rewards = rewards + dones * imagination.terminal_reward
        value.widen_range(rewards, dones, imagination.discount)
        last = next_states.gather(1, (mask.sum(1, keepdim=True) - 1).expand_as(states[:, :1]))[:, 0]
        later = self._bootstrap(last, rng)[:, None, None].expand_as(rewards)
        targets = window_targets(rewards, later, dones, mask, imagination.discount).clamp(value.low, value.high)
        value.rescale(targets, self._slow, steps=steps)

        columns = [value.normalise(states[:, 0]), self._actions.encode(actions[:, 0])]
        tables = torch.cat([*columns, (targets - value.centre) / value.scale], 1).unflatten(0, (steps, -1))
        for table, rate in zip(tables.mT.contiguous(), rates, strict=True):
            miss = self._regress(table[:-1], table[-1], rate)
            outputs = self._climb(table[: states.shape[2]], table[states.shape[2] : -1], rate)
        self._slow.params.lerp_(value.critics.params, 1 - (1 - _FOLLOW) ** steps)
        return (torch.stack([miss.square().mean(), -outputs.mean()]),)

    def _bootstrap(self, z: Tensor, rng: Generator) -> Tensor:
        """z[M,Z] -> [M]: the slow critics' value of about the prior's action."""
        inputs = self._value.normalise(z).T
        chosen = self._value.prior(inputs)[0].clamp_(-1, 1)
        chosen.add_(torch.randn(chosen.shape, generator=rng, device=z.device), alpha=_SMOOTHING).clamp_(-1, 1)
        return self._value.read(self._slow(torch.cat([inputs, chosen])))

    def _regress(self, pairs: Tensor, targets: Tensor, rate: Tensor) -> Tensor:
        """pairs[Z+A,B], targets[B] in the critics' units -> the misses[2,1,B]"""
        tape: Tape = []
        miss = self._value.critics(pairs, tape) - targets
        self._critics.backward(tape, miss.clamp(-_HUBER, _HUBER))
        self._critics.step(rate)
        return miss

    def _climb(self, inputs: Tensor, taken: Tensor, rate: Tensor) -> Tensor:
        """Improve the prior at inputs[Z,B], where the planner chose taken[A,B]. Gives the critics' outputs[2,1,B]."""
        critics = self._value.critics
        prior_tape: Tape = []
        critics_tape: Tape = []
        chosen = self._value.prior(inputs, prior_tape)[0]
        outputs = critics(torch.cat([inputs, chosen.clamp(-1, 1)]), critics_tape)
        slope = critics.input_gradient(critics_tape, torch.ones_like(outputs))[:, len(inputs) :].sum(0)
        size = slope.abs()
        # A step towards a bound shrinks with the room left, and reverses beyond it (Hausknecht and Stone, 2016).
        grad = (chosen * size).sub_(slope).addcmul_(chosen - taken, size.mean(), value=_IMITATION)
        self._prior.backward(prior_tape, grad[None])
        self._prior.step(rate)
        return outputs
