"""What holds the actor, and the planner around it, from chasing the critics' errors: a prior, and a dataset."""

import math

import torch
from torch import Tensor

from rlloop.agent.actor_critic import PRIOR_STD, ActorCritic

_RATE = 0.01  # of the log temperature, for each nat of excess divergence and each of the actor's steps
_FIRST, _COLDEST = 0.1, 1e-6  # temperatures, in standard deviations of the value
_SEARCH = 0.05  # the planner's temperature over the actor's: the model knows the first steps better than the critics
_COPYING = 1500  # gradient steps in which the actor only copies a dataset
_CLOSEST = 300.0  # the highest cloning weight
_VARIED = 0.125  # the deviation of the values, over their possible range, in a dataset that shows both good and bad
_UNEXPLAINED = 0.02  # the share of a step's variance that the model misses, from which on the lower critic counts
_CHOICES = 0.03  # the conservative term's weight, for each unit of cloning weight


class Regularisation:
    def __init__(self, value: ActorCritic, divergence: float, imitation: float, cloning: float) -> None:
        """`divergence` is the target for each action, in nats. The weights are for the agent's rows and a dataset's."""
        self._value, self._target, self._discrete = value, divergence, bool(value.actions.groups)
        self._imitation, self._cloning = imitation * (not self._discrete), cloning
        # The mean squared distance of uniform actions from the best guess at them.
        groups = value.actions.groups
        self._chance = 8 * sum(1 - 1 / count for count in groups) / sum(groups) if groups else 1 / 3
        self._state = value.centre.new_tensor([math.log(_FIRST), math.log(PRIOR_STD), 0.0, self._chance])
        self._log_temperature, self._log_std, self._gradient, self._residual = self._state
        self._dataset_share, self._dataset_weight = value.centre.new_zeros(2)

    def tensors(self) -> dict[str, Tensor]:
        return {"state": self._state}

    def begin(self, dataset_share: float, error: float, steps: int) -> bool:
        """Before a round, given the model's `error` and the critics' `steps`. True if the actor only copies a dataset.

        After that, a dataset binds as far as its actions follow from the states, and until the agent's rows outgrow it.
        It binds harder where its values are all alike, since the critics then have nothing to tell actions apart by.
        """
        copying = dataset_share == 1 and steps < _COPYING and self._cloning > 0
        weight = self._cloning * max(self._chance / max(float(self._residual), 1e-9) - 1, 0)
        value = self._value
        if dataset_share and value.scale:
            weight *= max(_VARIED * float((value.high - value.low) / value.scale), 1) ** 2
        self._dataset_share.fill_(dataset_share)
        # An overestimate beside an end is costly. A poor model breeds those, and no dataset corrects them. Otherwise
        # the lower critic would only keep the agent from what it has seldom tried, such as a landing.
        value.least_pessimism.copy_(value.can_end[0] * min(max(dataset_share, error**2 / _UNEXPLAINED), 1))
        weight = _CLOSEST if copying else min(weight, _CLOSEST) * dataset_share**2
        self._dataset_weight.fill_(min(weight * _CHOICES, 1) if self._discrete else weight)
        return copying

    def measure(self, z: Tensor, taken: Tensor) -> None:
        """How well the actor has copied a dataset's actions taken[M,A] at z[M,Z]."""
        self._residual.copy_((self._value.actions.snap(self._value.act(z)) - taken).square().mean())

    def cloning(self, logged: Tensor) -> Tensor:
        """logged[*] is true for a dataset's rows -> each row's weight."""
        return logged * self._dataset_weight + self._imitation

    def weights(self) -> Tensor:
        """Those of `actor_loss`. A dataset's actions take the place of the prior's mean."""
        return torch.stack([self._log_temperature.exp(), 1 - self._dataset_share])

    def adapt(self, figures: Tensor, steps: int) -> None:
        """From the mean figures[4] of so many steps on `actor_loss`. The temperature is tuned as SAC's is."""
        value = self._value
        if self._discrete:  # another choice differs by 2 in two columns
            value.offset_cost.copy_(self._dataset_weight / 16)
            return
        self._log_temperature.add_((figures[1] - self._target).clamp(-1, 1), alpha=_RATE * steps)
        self._log_temperature.clamp_(math.log(_COLDEST), 0)
        self._state[1:3].lerp_(figures[2:], min(2 * _RATE * steps, 1))
        prior = _SEARCH * (self._log_temperature - 2 * self._log_std).exp()
        value.offset_cost.copy_(0.5 * torch.addcmul(prior, self._gradient, self._dataset_weight))

    def metrics(self) -> dict[str, float]:
        names = ("value/temperature", "value/action_std")
        return {} if self._discrete else dict(zip(names, self._state[:2].exp().tolist(), strict=True))
