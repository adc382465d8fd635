"""Actions in their three forms.

The env's own object; `action`, the same numbers as a flat float32 vector [V], which the buffer stores and users'
functions get; and `normalised` [A], in [-1, 1]. A discrete choice among n takes n of the planner's columns,
and the largest wins.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Generator, Tensor

from rlloop.support.errors import UserError

MAX_ACTION_SIZE = 1024
OVERTRAVEL = 0.05  # of an action's range: how far past its bounds, or past its last position, an actuator may read


class BoxActions:
    def __init__(self, space: spaces.Box, device: torch.device) -> None:
        low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
        if not (np.abs([low, high]) < 1e30).all():  # float32's largest number is a common way to write inf
            raise UserError(
                f"actions are unbounded ({space}): give the action space finite bounds, in the env or with env.wrappers"
            )
        if not len(low):
            raise UserError(f"the action space {space} is empty")
        self.space, self.device = space, device
        self.size = self.width = len(low)
        self.groups: list[int] = []
        self.whole = not np.issubdtype(space.dtype, np.floating)
        half = (high - low) / 2
        # Where few values in [-1, 1] can be applied, the model must see those and no others.
        self.coarse = self.whole or not half.all()
        rows = np.array([low, high, low + half, half, np.where(half > 0, half, 1)], np.float32)
        if ((half > 0) & (np.spacing(np.abs(rows[:2]).max(0)) > (1 if self.whole else half / 8))).any():
            raise UserError(f"the bounds of {space} are too close for their size to survive float32: shift them to 0")
        self.low, self.high, self.centre, self.half, self._divisor = torch.tensor(rows, device=device)

    def encode(self, action: Tensor) -> Tensor:
        """action[*,V] -> normalised[*,A]"""
        return (action - self.centre) / self._divisor

    def decode(self, normalised: Tensor) -> Tensor:
        """normalised[*,A] -> action[*,V]"""
        action = torch.addcmul(self.centre, normalised, self.half).clamp(self.low, self.high)
        return _straight_through(action, action.round()) if self.whole else action

    def allows(self, action: Tensor) -> Tensor:
        """action[*,V] -> [*]: whether it is in the space, to within half precision's rounding."""
        slack = 1e-3 * self.half
        inside = (action >= self.low - slack) & (action <= self.high + slack)
        return (inside & (action == action.round()) if self.whole else inside).all(-1)

    def plausible(self, read: Tensor, last: Tensor) -> Tensor:
        """An actuator's read-back[*,V] after last[*,V], or NaN -> [*,V]. At the start it may be well out of bounds."""
        off, slack = (read - self.centre).abs(), 2 * OVERTRAVEL * self.half
        return (off <= self.half + slack) | ((read - last).abs() <= slack) | (last.isnan() & (off <= 5 * self.half))

    def snap(self, normalised: Tensor) -> Tensor:
        """normalised[*,A] -> the nearest that can be applied."""
        return self.encode(self.decode(normalised)) if self.coarse else normalised.clamp(-1, 1)

    def break_ties(self, normalised: Tensor, rng: Generator) -> Tensor:
        return normalised

    def to_env(self, action: np.ndarray) -> Any:
        """action[V] -> the env's action."""
        # Clipped again, since float32 may round a float64 bound outwards.
        own = action.reshape(self.space.shape).astype(np.float64).clip(self.space.low, self.space.high)
        return np.asarray(own, self.space.dtype)

    def from_env(self, actions: np.ndarray) -> np.ndarray:
        """M of the env's actions -> [M,V], not yet float32."""
        return actions.reshape(len(actions), self.width)


class DiscreteActions:
    def __init__(
        self, space: spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary, device: torch.device
    ) -> None:
        if math.prod(space.shape or ()) > MAX_ACTION_SIZE:
            raise UserError(f"the actions have shape {space.shape}, and the limit is {MAX_ACTION_SIZE} choices")
        if isinstance(space, spaces.MultiBinary):
            counts, starts = np.full(math.prod(space.shape), 2), np.zeros(math.prod(space.shape))
        else:
            counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
            counts, starts = counts.astype(np.int64), np.ravel(space.start).astype(np.int64)
        self.space, self.device = space, device
        self.groups: list[int] = counts.tolist()
        self.size, self.width = sum(self.groups), len(self.groups)
        if self.size > MAX_ACTION_SIZE:
            raise UserError(f"{space} has {self.size} choices, and the limit is {MAX_ACTION_SIZE}")
        if not self.size:
            raise UserError(f"the action space {space} is empty")
        # float32 counts exactly only up to 2**24, so choices that start beyond that are counted from 0.
        self._hidden = np.where(np.abs(starts) + counts > 2**24, starts, 0).astype(np.int64)
        starts = starts - self._hidden
        choices = np.concatenate([start + np.arange(n) for start, n in zip(starts, counts, strict=True)])
        self._starts = torch.tensor(starts.astype(np.float32), device=device)
        self._choice = torch.tensor(choices.astype(np.float32), device=device)
        self._group = torch.tensor(np.repeat(np.arange(len(counts)), self.groups), device=device)

    def encode(self, action: Tensor) -> Tensor:
        """action[*,V] -> normalised[*,A]: 1 for the choice, -1 for the rest."""
        return (action[..., self._group] == self._choice).float() * 2 - 1

    def decode(self, normalised: Tensor) -> Tensor:
        """normalised[*,A] -> action[*,V]"""
        return torch.stack([part.argmax(-1) for part in normalised.split(self.groups, -1)], -1) + self._starts

    def allows(self, action: Tensor) -> Tensor:
        return (self.decode(self.encode(action)) == action).all(-1)

    def plausible(self, read: Tensor, last: Tensor) -> Tensor:
        return self.decode(self.encode(read)) == read

    def snap(self, normalised: Tensor) -> Tensor:
        return _straight_through(normalised, self.encode(self.decode(normalised)))

    def break_ties(self, normalised: Tensor, rng: Generator) -> Tensor:
        """Clamping makes ties common, and argmax would give them all to the first choice."""
        return normalised + 1e-3 * torch.rand(
            normalised.shape, generator=rng, dtype=torch.float32, device=normalised.device
        )

    def to_env(self, action: np.ndarray) -> Any:
        own = (action.astype(np.int64) + self._hidden).reshape(self.space.shape or ()).astype(self.space.dtype)
        return int(own) if isinstance(self.space, spaces.Discrete) else own

    def from_env(self, actions: np.ndarray) -> np.ndarray:
        return actions.reshape(len(actions), self.width) - self._hidden


def _straight_through(normalised: Tensor, snapped: Tensor) -> Tensor:
    """`snapped`, with the gradient that it would have without the snapping, which leaves none."""
    return snapped.detach() + (normalised - normalised.detach()) if normalised.requires_grad else snapped


Actions = BoxActions | DiscreteActions


def make_actions(space: spaces.Space, device: torch.device) -> Actions:
    if isinstance(space, spaces.Box):
        return BoxActions(space, device)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return DiscreteActions(space, device)
    raise UserError(f"{space} actions are not supported: use Box, Discrete, MultiDiscrete or MultiBinary")
