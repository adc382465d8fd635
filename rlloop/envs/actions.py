"""Actions in their three forms.

The env's own action; `values`, the same numbers as a flat float32 vector [V], which the buffer stores and
users' functions get; and the planner's point [A] in [-1, 1]. A discrete choice among n takes n of the
planner's columns, and the largest wins.
"""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Generator, Tensor

from rlloop.support.errors import UserError

MAX_ACTION_SIZE = 1024


class BoxActions:
    def __init__(self, space: spaces.Box, device: torch.device) -> None:
        low, high = space.low.astype(np.float64).ravel(), space.high.astype(np.float64).ravel()
        if not (np.abs([low, high]) < 1e30).all():  # float32's largest number is a common way to write inf
            raise UserError(
                f"actions are unbounded ({space}): give the action space finite bounds, in the env or with env.wrappers"
            )
        self.space = space
        self.size = self.value_size = len(low)
        self.groups: list[int] = []
        self._whole = not np.issubdtype(space.dtype, np.floating)
        half = (high - low) / 2
        rows = np.array([low, high, low + half, half, np.where(half > 0, half, 1)], np.float32)
        self._low, self._high, self._centre, self._half, self._divisor = torch.tensor(rows, device=device)

    def encode(self, values: Tensor) -> Tensor:
        """values[*,V] -> points[*,A]"""
        return (values - self._centre) / self._divisor

    def decode(self, points: Tensor) -> Tensor:
        """points[*,A] -> values[*,V]"""
        values = torch.addcmul(self._centre, points, self._half).clamp(self._low, self._high)
        return values.round() if self._whole else values

    def allows(self, values: Tensor) -> Tensor:
        """values[*,V] -> [*]: whether they are in bounds, to within half precision's rounding."""
        slack = 1e-3 * self._half
        return ((values >= self._low - slack) & (values <= self._high + slack)).all(-1)

    def snap(self, points: Tensor) -> Tensor:
        """points[*,A] -> the nearest points that the model takes."""
        return points.clamp(-1, 1)

    def break_ties(self, points: Tensor, rng: Generator) -> Tensor:
        return points

    def to_env(self, values: np.ndarray) -> Any:
        """values[V] -> the env's action."""
        # Clipped again, since float32 may round a float64 bound outwards.
        action = values.reshape(self.space.shape).astype(self.space.dtype)
        return np.asarray(action.clip(self.space.low, self.space.high))


class DiscreteActions:
    def __init__(
        self, space: spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary, device: torch.device
    ) -> None:
        if isinstance(space, spaces.MultiBinary):
            counts, starts = np.full(math.prod(space.shape), 2), np.zeros(math.prod(space.shape))
        else:
            counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
            starts = np.ravel(space.start)
        self.space = space
        self.groups: list[int] = counts.tolist()
        self.size, self.value_size = sum(self.groups), len(self.groups)
        if self.size > MAX_ACTION_SIZE:
            raise UserError(f"{space} has {self.size} choices, and the limit is {MAX_ACTION_SIZE}")
        choices = np.concatenate([start + np.arange(n) for start, n in zip(starts, counts, strict=True)])
        self._starts = torch.tensor(starts.astype(np.float32), device=device)
        self._choice = torch.tensor(choices.astype(np.float32), device=device)
        self._group = torch.tensor(np.repeat(np.arange(len(counts)), self.groups), device=device)

    def encode(self, values: Tensor) -> Tensor:
        """values[*,V] -> points[*,A]: 1 for the choice, -1 for the rest."""
        return (values[..., self._group] == self._choice) * 2.0 - 1.0

    def decode(self, points: Tensor) -> Tensor:
        """points[*,A] -> values[*,V]"""
        return torch.stack([part.argmax(-1) for part in points.split(self.groups, -1)], -1) + self._starts

    def allows(self, values: Tensor) -> Tensor:
        return (self.decode(self.encode(values)) == values).all(-1)

    def snap(self, points: Tensor) -> Tensor:
        return self.encode(self.decode(points))

    def break_ties(self, points: Tensor, rng: Generator) -> Tensor:
        """Clamping makes ties common, and argmax would give them all to the first choice."""
        return points + 1e-3 * torch.rand(points.shape, generator=rng, device=points.device)

    def to_env(self, values: np.ndarray) -> Any:
        action = values.reshape(self.space.shape or ()).astype(self.space.dtype)
        return int(action) if isinstance(self.space, spaces.Discrete) else action


Actions = BoxActions | DiscreteActions


def make_actions(space: spaces.Space, device: torch.device) -> Actions:
    if isinstance(space, spaces.Box):
        return BoxActions(space, device)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return DiscreteActions(space, device)
    raise UserError(f"{space} actions are not supported: use Box, Discrete, MultiDiscrete or MultiBinary")
