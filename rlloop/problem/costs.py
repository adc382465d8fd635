"""Stage costs. A term is any callable from a `Transition` to its cost[*], and a step's reward is minus their sum."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from rlloop.data.roles import whole_periods
from rlloop.models.cost import CostModel
from rlloop.protocols import TransitionFunction

_NEGLIGIBLE = 0.05  # of the usual cost
_PENALTY = 10.0  # for a step well past limits.cost, in standard deviations of the reward


class Transition(NamedTuple):
    """In the env's units, with any leading axes."""

    obs: Tensor  # [*,O]
    action: Tensor  # [*,V]
    next_obs: Tensor
    previous_action: Tensor  # the action itself, where none is known

    def apply(self, function: TransitionFunction) -> Tensor:
        """A user's function of rows -> [*,K]"""
        rows = function(*(x.flatten(0, -2) for x in self[:3]))
        return rows.reshape(*self.obs.shape[:-1], -1).float()


Cost = Callable[[Transition], Tensor]


@dataclass(frozen=True)
class UserReward:
    function: TransitionFunction

    def __call__(self, step: Transition) -> Tensor:
        return -step.apply(self.function)[..., 0]


@dataclass(frozen=True)
class TrackingCost:
    """The weighted distance of each output from a band around the set-point that the step starts with."""

    outputs: list[int]
    setpoints: list[int]
    weights: Tensor  # [T]
    bands: Tensor | None = None
    periods: Tensor | None = None

    def __call__(self, step: Transition) -> Tensor:
        error = step.next_obs[..., self.outputs] - step.obs[..., self.setpoints]
        size = (error if self.periods is None else error - whole_periods(error, self.periods)).abs()
        return ((size if self.bands is None else (size - self.bands).clamp_min(0)) * self.weights).sum(-1)


@dataclass(frozen=True)
class EconomicCost:
    """Each of the first actions, times the price that the step starts with."""

    prices: list[int]

    def __call__(self, step: Transition) -> Tensor:
        return (step.obs[..., self.prices] * step.action[..., : len(self.prices)]).sum(-1)


@dataclass(frozen=True)
class MoveCost:
    weights: Tensor  # [V]

    def __call__(self, step: Transition) -> Tensor:
        return ((step.action - step.previous_action).abs() * self.weights).sum(-1)


@dataclass(frozen=True)
class CostLimit:
    """A bound on a step's expected cost. A plan that passes it is a violation. It is also a penalty, so that the value
    learns the way round."""

    model: CostModel
    limit: float
    reward_scale: Tensor

    def excess(self, step: Transition) -> Tensor:
        """-> [*], in usual costs. A network never gives exactly 0, so a small cost counts as none."""
        cost, scale = self.model(*step[:3]), self.model.scale
        return (cost - (_NEGLIGIBLE * scale).clamp_min(self.limit)).clamp_min(0) / scale.clamp_min(1e-30)

    def __call__(self, step: Transition) -> Tensor:
        return _PENALTY * self.reward_scale * (4 * self.excess(step)).tanh()
