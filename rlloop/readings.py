"""What a user hands to a controller, as arrays; anything that cannot be right is refused by name."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rlloop.assembly.parts import Parts
from rlloop.envs.pictures import rendered
from rlloop.envs.spaces import bounds, flatten
from rlloop.support.errors import UserError


class Reader:
    def __init__(self, parts: Parts) -> None:
        self._space, self._actions = parts.observation_space, parts.actions
        self._names = parts.config.signals.observed if parts.config.from_table else []
        self._model, self._pixels = parts.agent.model, parts.config.env.pixels
        self._outlook = None if parts.encoder else parts.outlook  # a code's range says nothing of the readings
        low, high = bounds(self._space)
        width = np.where(np.isfinite(high - low), high - low, np.inf)
        self._low, self._high = (low - width).clip(-3.4e38), (high + width).clip(max=3.4e38)

    def in_order(self, obs: Any) -> Any:
        """A table's signals may come by name, and a rendered frame in any size."""
        if self._pixels and np.shape(obs)[-3:] != self._space.shape:
            return rendered(obs, self._pixels)
        if not (isinstance(obs, Mapping) and self._names) or self._space.shape is None:
            return obs
        if missing := [name for name in self._names if name not in obs]:
            raise UserError(f"the observation has no {missing[0]}: it needs {', '.join(self._names)}")
        return np.stack([obs[name] for name in self._names], -1)

    def many(self, obs: Any, name: str = "the observation") -> np.ndarray:
        """-> [K,O]"""
        flat = flatten(self._space, self.in_order(obs))
        if (sound := (flat >= self._low) & (flat <= self._high)).all():
            return flat
        if self._outlook is not None:  # some envs leave their declared space, and the model has seen them do it
            low, high = self._outlook.range[:, : flat.shape[1]].cpu().numpy()
            if (np.isfinite(low) & np.isfinite(high)).all():
                width = ((low < self._low) | (high > self._high)) * (high - low)
                sound |= (flat >= low - width) & (flat <= high + width)
        for row, column in np.argwhere(~sound):
            where, number = self._names[column] if self._names else f"column {column}", flat[row, column]
            fault = "far outside the declared space" if np.isfinite(number) else "and NaN or infinity is no reading"
            raise UserError(f"{name} has {number:g} in {where}, {fault}")
        return flat

    def one(self, obs: Any, name: str = "the observation") -> np.ndarray:
        """-> [1,O]"""
        flat = self.many(obs, name)
        if len(flat) != 1:
            raise UserError(f"expected one observation, not {len(flat)}: use predict for a batch")
        return flat

    def actions(self, actions: Any, name: str, allowed: bool = False) -> np.ndarray:
        """Some of the env's actions -> [H,V]. With `allowed`, they must lie in its space."""
        try:
            rows = self._actions.from_env(np.array(actions, np.float64)).astype(np.float32)
        except (TypeError, ValueError) as error:
            raise UserError(f"{name} does not fit the shape of {self._actions.space}") from error
        if not len(rows) or not np.isfinite(rows).all():
            raise UserError(f"{name} is empty, or holds NaN or infinity")
        if allowed and not self._actions.allows(torch.from_numpy(rows).to(self._actions.device)).all():
            raise UserError(f"some of {name} lie outside {self._actions.space}")
        return rows

    def past(self, past: tuple[Any, Any] | None, lags: int) -> torch.Tensor | None:
        """-> [1,lags,O+V], newest first"""
        if past is None or not lags or not len(past[1]):
            return None
        actions = self.actions(past[1], "past")
        readings = self.many(past[0]) if isinstance(past[0], Mapping) else np.concatenate(list(map(self.one, past[0])))
        if len(readings) != len(actions):
            raise UserError(f"past has {len(readings)} readings and {len(actions)} actions: give one after each")
        readings = self._model.see(torch.tensor(readings, device=self._actions.device)).cpu().numpy()
        table = np.full((1, lags, readings.shape[1] + actions.shape[1]), np.nan, np.float32)
        table[0, : len(actions)] = np.concatenate([readings, actions], 1)[::-1][:lags]
        return torch.from_numpy(table).to(self._actions.device)
