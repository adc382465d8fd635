"""Trains critics of actions on the real steps that the planner took, and the prior on their slope."""

import torch
from torch import Generator, Tensor

from rlloop.learners.experience import Experience
from rlloop.learners.losses import critic_loss, prior_loss
from rlloop.learners.returns import mean_losses, window_targets
from rlloop.learners.trainer import falling_rates
from rlloop.models.value import Value
from rlloop.protocols import Accelerator, Metrics, Sampler, Steps
from rlloop.support.state import nest

_GROUP = 5  # gradient steps whose targets are worked out at once; the slow critics barely move in that time
_FOLLOW = 0.01  # how far the slow critics move towards the critics for each step
_SMOOTHING = 0.1  # noise on a target's action, so that a narrow false peak is not believed


class ActionValueLearner:
    def __init__(
        self,
        value: Value,
        experience: Experience,
        accelerator: Accelerator,
        discount: float,
        batch_size: int,
        horizon: int,
        learning_rate: float,
    ) -> None:
        self._value, self._experience, self._discount = value, experience, discount
        self._batch_size, self._horizon, self._learning_rate = batch_size, horizon, learning_rate
        self._slow = value.critics.copy()
        self._critics, self._prior = (accelerator.trainer(net, 1e-2) for net in (value.critics, value.prior))
        self.step = accelerator.compile(self._step, [*value.tensors().values(), *self.tensors().values()])

    def tensors(self) -> dict[str, Tensor]:
        return {"slow": self._slow.params} | nest(critics=self._critics.tensors(), prior=self._prior.tensors())

    def update(self, source: Sampler, rng: Generator, steps: int, optimism: float = 0.0) -> Metrics:
        """Nothing is imagined here, so `optimism` has no effect."""
        rates = falling_rates(self._learning_rate, steps, self._slow.params.device)
        batches = self._experience.windows(source, rates, self._batch_size, self._horizon, rng, _GROUP)
        return mean_losses(self.step(some, rng, *windows)[0] for windows, some in batches)

    def _step(self, rates: Tensor, rng: Generator, *columns: Tensor) -> tuple[Tensor]:
        """G updates, at rates[G], from the columns of G*B windows."""
        value, real, count, size = self._value, Steps(*columns), len(rates), columns[0].shape[2]
        value.widen_range(real.rewards, real.dones, self._discount)
        last = real.next_states.gather(1, (real.mask.sum(1, keepdim=True) - 1).expand(-1, 1, size))[:, 0]
        later = self._bootstrap(last, rng)[:, None, None].expand_as(real.rewards)
        targets = window_targets(real.rewards, later, real.dones, real.mask, self._discount)
        targets = targets.clamp(value.low, value.high)
        value.rescale(targets, self._slow, steps=count)

        parts = [value.normalise(real.states[:, 0]), real.actions[:, 0], (targets - value.centre) / value.scale]
        for table, rate in zip(torch.cat(parts, 1).unflatten(0, (count, -1)).mT.contiguous(), rates, strict=True):
            states, taken = table[:size], table[size:-1]
            losses = [
                self._critics.step(critic_loss, table[:-1], table[-1], rate=rate),
                self._prior.step(prior_loss, states, value.critics, states, taken, rate=rate),
            ]
        self._slow.params.lerp_(value.critics.params, 1 - (1 - _FOLLOW) ** count)
        return (torch.stack(losses),)

    def _bootstrap(self, z: Tensor, rng: Generator) -> Tensor:
        """z[M,Z] -> [M]: the slow critics' value of about the prior's action."""
        inputs = self._value.normalise(z).T
        chosen = self._value.prior(inputs)[0].clamp_(-1, 1)
        chosen.add_(z.new_empty(chosen.shape).normal_(generator=rng), alpha=_SMOOTHING).clamp_(-1, 1)
        return self._value.read(self._slow(torch.cat([inputs, chosen])))
