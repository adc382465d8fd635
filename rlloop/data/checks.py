"""Reads a log's arrays as float32 rows, or names the array and the row at fault."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from rlloop.envs.actions import make_actions
from rlloop.envs.columns import Columns
from rlloop.envs.pictures import MAX_NUMBERS, picture_of
from rlloop.envs.spaces import bounds, flatten, observation_size
from rlloop.support.errors import UserError


class Checks:
    """In each method, `start` is the number of the array's first row."""

    def __init__(self, observation_space: Space, action_space: Space) -> None:
        self._space, self.size = observation_space, observation_size(observation_space)
        self.columns = Columns(observation_space)
        self._actions = make_actions(action_space, torch.device("cpu"))
        self.bounds = bounds(observation_space)

    def numbers(self, name: str, array: np.ndarray, start: int = 0, shape: tuple[int, ...] = ()) -> np.ndarray:
        """Rows of `shape`, or flat ones of its size. Any other shape would scramble the columns."""
        size, sides = math.prod(shape), [n for n in array.shape[1:] if n != 1]
        if sides not in ([n for n in shape if n != 1], [size]):
            laid = f", flat or in shape {shape}" if len(shape) > 1 else ""
            raise UserError(f"each row of {name} has shape {array.shape[1:]}, but must hold {size} number(s){laid}")
        rows = array.reshape(len(array), size)
        with np.errstate(over="ignore", under="ignore"):
            values = rows.astype(np.float32)
        _refuse_rows(name, ~np.isfinite(values).all(1), start, "holds NaN or infinity")
        if len(rows) > 1 and array.dtype.itemsize >= 4 and array.dtype != np.float32:
            lost, span = np.abs(values - rows).max(0), np.ptp(rows.astype(np.float64), axis=0)
            for column in ((lost > 0.01 * span) & (span > 1e-12 * np.abs(values).max(0))).nonzero()[0][:1]:
                raise UserError(f"column {column} of {name} varies too finely for float32: subtract its offset")
        return values

    def flags(self, name: str, array: np.ndarray) -> np.ndarray:
        values = self.numbers(name, array)[:, 0]
        _refuse_rows(name, (values != 0) & (values != 1), 0, "is neither 0 nor 1")
        return values == 1

    def costs(self, array: np.ndarray, start: int = 0) -> np.ndarray:
        """NaN is a cost that is not known."""
        unknown = np.isnan(array)
        values = self.numbers("costs", np.where(unknown, 0, array), start)[:, 0]
        return np.where(unknown.ravel(), np.float32("nan"), values)

    def blocked(self, masks: np.ndarray, start: int = 0) -> np.ndarray:
        if not self._actions.groups:
            raise UserError(f"action masks are for discrete actions, and these are {self._actions.space}")
        values = self.numbers("next_action_masks", masks, start, (self._actions.size,))
        _refuse_rows("next_action_masks", ((values != 0) & (values != 1)).any(1), start, "is neither 0 nor 1")
        return values == 0

    def observations(self, name: str, array: np.ndarray, start: int = 0) -> np.ndarray:
        """Flattened already, or as the space gives them."""
        space = self._space
        if self.columns.pictures:
            return self._with_pictures(name, array, start)
        if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            return self.numbers(name, array, start, space.shape or (self.size,))
        if math.prod(array.shape[1:]) != self.size or (
            self.size == math.prod(space.shape or ()) and np.any(array != 1)
        ):
            self.numbers(name, array[:1], start, space.shape or ())
            array = flatten(space, array.reshape(-1, *space.shape or ()))
        return self.numbers(name, array, start, (self.size,))

    def structured(self, logged: Space, observations: Any) -> np.ndarray:
        """Observations from the space `logged`. Parts are matched by name, since Minari sorts a Dict's keys."""
        if not isinstance(self._space, spaces.Dict | spaces.Tuple) or type(logged) is not type(self._space):
            if isinstance(logged, spaces.Dict) and len(logged) > 1:
                order = f"its observations have the parts {', '.join(logged)}, in an order that Minari may have changed"
                raise UserError(f"{order}: give the env the same Dict space, so that they are matched by name")
            own = observations if isinstance(observations, np.ndarray) else flatten(logged, observations)
            return self.observations("observations", own)
        return self.numbers("observations", flatten(self._space, observations), 0, (self.size,))

    def actions(self, name: str, array: np.ndarray, start: int = 0) -> np.ndarray:
        codec = self._actions
        self.numbers(name, array[:1], start, codec.space.shape or ())
        values = self.numbers(name, codec.from_env(array), start, (codec.width,))
        if (row := self.first_outside(array)) is not None:
            raise UserError(f"row {start + row} of {name} lies outside {codec.space}: log the action as it was applied")
        return values

    def first_outside(self, actions: np.ndarray) -> int | None:
        """The first of actions[M,V] that is not in the space."""
        inside = self._actions.allows(torch.from_numpy(self._actions.from_env(actions).astype(np.float32)))
        return None if inside.all() else int(inside.int().argmin())

    def _with_pictures(self, name: str, array: np.ndarray, start: int) -> np.ndarray:
        """At the env's size, or as an export holds them."""
        columns, alone = self.columns, picture_of(self._space)
        shrunk = math.prod(array.shape[1:]) == columns.size
        shape = (alone.kept if shrunk else alone.shape) if alone else (columns.size if shrunk else columns.full,)
        return columns.read(self.numbers(name, array, start, shape))


def count_rows(arrays: Mapping[str, Any]) -> int:
    needed = ("observations", "actions", "terminals")
    if missing := [name for name in needed if name not in arrays]:
        raise UserError(f"it has no array named {' or '.join(missing)}; it needs {', '.join(needed)}")
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf" or not array.shape or not array.shape[0]:
            raise UserError(f"{name} must be rows of numbers, not {array.dtype} of shape {array.shape}")
        if array.shape[0] != (count := arrays["observations"].shape[0]):
            raise UserError(f"{name} has {array.shape[0]} rows, and observations has {count}")
        if math.prod(array.shape[1:]) > MAX_NUMBERS:
            raise UserError(f"each row of {name} has shape {array.shape[1:]}, which is over every limit")
    return count


def _refuse_rows(name: str, bad: np.ndarray | np.bool_, start: int, problem: str) -> None:
    if bad.any():
        raise UserError(f"row {start + int(bad.argmax())} of {name} {problem}")
