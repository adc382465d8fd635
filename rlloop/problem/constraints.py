"""Constraints. Those on the state are soft, and tightened by the forecast's error. Those on actions are hard."""

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from rlloop.models.ranges import LARGEST
from rlloop.problem.costs import Transition
from rlloop.protocols import TransitionFunction

LONG = 1e6  # decisions: the age of an action that is not known to have changed


@runtime_checkable
class StateConstraint(Protocol):
    @property
    def priority(self) -> int: ...

    def excess(self, step: Transition, margin: Tensor, units: Tensor) -> Tensor:
        """-> [*,K], above 0 where it is violated. `next_obs` may be off by margin[*,O]; units[O] standardise it."""


@runtime_checkable
class ActionConstraint(Protocol):
    def project(self, action: Tensor, previous: Tensor, ages: Tensor | None) -> Tensor:
        """The nearest allowed action[*,V], after previous[*,V] has stood for ages[*,V]. That is NaN if unknown."""


@dataclass(frozen=True)
class Bounds:
    low: Tensor  # [O], infinite where there is none
    high: Tensor
    priority: int = 0

    @property
    def columns(self) -> list[int]:
        return (self.low.isfinite() | self.high.isfinite()).nonzero()[:, 0].tolist()

    def excess(self, step: Transition, margin: Tensor, units: Tensor) -> Tensor:
        return torch.cat(
            [(step.next_obs + margin - self.high) * units, (self.low - step.next_obs + margin) * units], -1
        )


@dataclass(frozen=True)
class UserConstraint:
    function: TransitionFunction  # -> [M] or [M,K]
    priority: int = 0

    def excess(self, step: Transition, margin: Tensor, units: Tensor) -> Tensor:
        sides = (step._replace(next_obs=step.next_obs + side) for side in (margin, -margin))
        return torch.maximum(*(side.apply(self.function) for side in sides))


@dataclass(frozen=True)
class RateLimit:
    """The actions' own bounds win over it."""

    most: Tensor  # [V]
    low: Tensor
    high: Tensor

    def project(self, action: Tensor, previous: Tensor, ages: Tensor | None) -> Tensor:
        reachable = action.clamp(previous - self.most, previous + self.most).where(~previous.isnan(), action)
        return reachable.clamp(self.low, self.high)


@dataclass(frozen=True)
class Levels:
    """Actions with a few allowed values, and a minimum dwell time on each."""

    table: Tensor  # [V,L], rising; a row with fewer repeats its last
    stepped: Tensor  # [V] bool, false for a continuous action
    dwell: Tensor  # [V]
    most: Tensor  # [V] the rate limit, which rounding to a level must not break

    def nearest(self, action: Tensor, allowed: Tensor | None = None) -> Tensor:
        distance = (action[..., None] - self.table).abs()
        index = (distance if allowed is None else distance.where(allowed, torch.inf)).argmin(-1, keepdim=True)
        level = self.table.expand_as(distance).gather(-1, index)[..., 0]
        return level.where(self.stepped & ~action.isnan(), action)

    def project(self, action: Tensor, previous: Tensor, ages: Tensor | None) -> Tensor:
        held = self.nearest(previous)
        reach = self.most if ages is None else self.most.where(ages >= self.dwell, 0)
        return self.nearest(action, ~((held[..., None] - self.table).abs() > reach[..., None]))

    def remember(self, memory: Tensor, previous: Tensor) -> Tensor:
        """memory[B,2V], zeros at first, and the last action[B,V] -> that action's level, and then its age."""
        (before, ages), held = memory.chunk(2, 1), self.nearest(previous).nan_to_num(LARGEST)
        ages = torch.where(held == before, (ages + 1).clamp_max(LONG), 1.0).where(ages > 0, LONG)
        return torch.cat([held, ages.where(held < LARGEST, LONG)], 1)
