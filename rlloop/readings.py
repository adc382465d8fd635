"""What a user hands to a controller, as arrays; anything that cannot be right is refused by name."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rlloop.build.parts import Parts
from rlloop.envs.masks import blocked_by
from rlloop.envs.pictures import rendered
from rlloop.envs.spaces import flatten
from rlloop.models.ranges import in_range
from rlloop.support.errors import UserError


class Reader:
    def __init__(self, parts: Parts) -> None:
        self._space, self._actions, self._ranges = parts.observation_space, parts.actions, parts.ranges
        self._agent, self._model, self._pixels = parts.agent, parts.agent.model, parts.config.env.pixels
        self._names, gate = parts.agent.names, parts.agent.gate
        self._tolerant = gate is not None and gate.max_missing > 0

    def in_order(self, obs: Any) -> Any:
        """A table's signals may come by name, and a rendered frame in any size."""
        if self._pixels and np.shape(obs)[-3:] != self._space.shape:
            return rendered(obs, self._pixels)
        if not (isinstance(obs, Mapping) and self._names) or self._space.shape is None:
            return obs
        if missing := [name for name in self._names if name not in obs]:
            raise UserError(f"the observation has no {missing[0]}: it needs {', '.join(self._names)}")
        return np.stack([obs[name] for name in self._names], -1)

    def sensed(
        self, obs: Any, last: np.ndarray | None, name: str = "the observation", batch: bool = False
    ) -> np.ndarray:
        """-> [K,O], after the readings last[K,O], if any. Bad ones stay, if the model can predict through them."""
        flat = self._flat(obs, batch)
        return flat if self._tolerant else self._in_range(flat, last, self._ranges.array, name)

    def supposed(self, obs: Any, last: np.ndarray | None, past: torch.Tensor | None = None) -> np.ndarray:
        """-> [1,O]. A forecast moves nothing, so it may start far from the data."""
        flat = self._flat(obs, False)
        known = flat if past is None else self._filled(flat, past[0, :, : flat.shape[1]].cpu().numpy())
        self._in_range(known, last, self._ranges.stated, "the observation")
        return flat

    def blocked(self, mask: Any, count: int = 1, name: str = "mask", ended: bool = False) -> np.ndarray | None:
        """The action mask of one env, or those of `count` -> [count,A]"""
        if mask is None:
            return None
        if count > 1 and not (hasattr(mask, "__len__") and len(mask) == count):
            raise UserError(f"{name} must have a row for each of the {count} observations")
        return np.stack([blocked_by(one, self._actions, name, ended) for one in (mask if count > 1 else [mask])])

    def read_back(self, action: Any, last: np.ndarray) -> tuple[np.ndarray, bool]:
        """What the actuator says it did, after last[1,V] -> the action[1,V] to go by, and whether that is the same."""
        read = self._rows([action], "previous_action")
        if (read == last).all():
            return read, True
        sound = self._actions.plausible(*(torch.tensor(x, device=self._actions.device) for x in (read, last)))
        chosen = np.where(sound.cpu().numpy(), read, last)
        if np.isnan(chosen).any():
            where = f"NaN or far outside {self._actions.space}"
            raise UserError(f"previous_action is {read[0].tolist()}, {where}, and no earlier action can stand for it")
        return chosen, bool(sound.all())

    def actions(self, actions: Any, name: str, allowed: bool = False) -> np.ndarray:
        """Some of the env's actions -> [H,V]. With `allowed`, they must lie in its space."""
        rows = self._rows(actions, name)
        if not len(rows) or not np.isfinite(rows).all():
            raise UserError(f"{name} is empty, or holds NaN or infinity")
        if allowed and not self._actions.allows(torch.from_numpy(rows).to(self._actions.device)).all():
            raise UserError(f"some of {name} lie outside {self._actions.space}")
        return rows

    def preview(self, given: Any, horizon: int) -> np.ndarray | None:
        """-> [1,H,O]"""
        table = self._agent.problem.signals.preview(given, horizon)
        return None if table is None else table[None]

    def past(self, past: tuple[Any, Any] | None, lags: int) -> torch.Tensor | None:
        """-> [1,lags,O+V], newest first"""
        if past is None or not lags or not len(past[1]):
            return None
        actions = self.actions(past[1], "past")
        given = [past[0]] if isinstance(past[0], Mapping) else past[0]
        readings = np.concatenate([self._flat(obs, isinstance(past[0], Mapping)) for obs in given])
        known = self._filled(readings, readings[-lags:])
        self._in_range(known, np.roll(known, 1, 0) if len(known) > 1 else None, self._ranges.stated, "past")
        if len(readings) != len(actions):
            raise UserError(f"past has {len(readings)} readings and {len(actions)} actions: give one after each")
        readings = self._model.encode(torch.tensor(readings, device=self._actions.device)).cpu().numpy()
        table = np.full((1, lags, readings.shape[1] + actions.shape[1]), np.nan, np.float32)
        table[0, : len(actions)] = np.concatenate([readings, actions], 1)[::-1][:lags]
        return torch.from_numpy(table).to(self._actions.device)

    def _filled(self, readings: np.ndarray, others: np.ndarray) -> np.ndarray:
        """readings[K,O], for the range check. A filter predicts through NaN, if any of others[*,O] is a number."""
        filters = self._model.lookback >= self._model.history
        return np.where(np.isnan(readings), np.fmax.reduce(others), readings) if filters else readings

    def _rows(self, actions: Any, name: str) -> np.ndarray:
        try:
            with np.errstate(over="ignore"):
                return self._actions.from_env(np.array(actions, np.float64)).astype(np.float32)
        except (TypeError, ValueError) as error:
            raise UserError(f"{name} does not fit the shape of {self._actions.space}") from error

    def _flat(self, obs: Any, batch: bool) -> np.ndarray:
        flat = flatten(self._space, self.in_order(obs))
        if len(flat) != 1 and not batch:
            raise UserError(f"expected one observation, not {len(flat)}: use predict for a batch")
        return flat

    def _in_range(self, flat: np.ndarray, last: np.ndarray | None, table: np.ndarray, name: str) -> np.ndarray:
        if ((flat >= table[0]) & (flat <= table[1])).all():
            return flat
        with np.errstate(invalid="ignore", over="ignore"):
            sound = in_range(flat, flat + np.nan if last is None or len(last) != len(flat) else last, table)
        for row, column in np.argwhere(~sound):
            fault = f"far outside its range of {table[0, column]:g} to {table[1, column]:g}: see signals.ranges"
            fault = fault if np.isfinite(number := flat[row, column]) else "and NaN or infinity is no reading"
            raise UserError(f"{name} has {number:g} in {self._agent.name_of(column)}, {fault}")
        return flat
