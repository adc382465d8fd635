"""From `signals.*` to the roles and the ranges of the observation's columns."""

from itertools import accumulate
from typing import Any

import torch
from gymnasium import Space, spaces

from rlloop.config.schema import Config
from rlloop.data.roles import Roles
from rlloop.envs.spaces import bounds, observation_size
from rlloop.models.ranges import Ranges
from rlloop.support.errors import UserError

_EXOGENOUS = ("setpoints", "disturbances", "prices")


def make_roles(config: Config, space: Space) -> Roles:
    signals, observed, names = config.signals, observation_size(space), _names(config, space)
    if config.from_table and observed != len(signals.observed):
        raise UserError(f"signals.* name {len(signals.observed)} columns, and the env's observation has {observed}")
    setpoints, disturbances, prices = (_positions(config, space, getattr(signals, key), key) for key in _EXOGENOUS)
    periods = _by_column(config, space, "periods")
    wraps = tuple(periods.get(i, 0.0) for i in range(observed)) if periods else ()
    roles = Roles(observed, setpoints, disturbances, prices, wraps, names)
    if len(roles.outputs) + len(roles.exogenous) != observed or not roles.outputs:
        raise UserError("signals.setpoints, disturbances and prices must not overlap, and must leave an output")
    return roles


def make_ranges(config: Config, space: Space, device: torch.device) -> Ranges:
    turns = {i: [-period, 2 * period] for i, period in _by_column(config, space, "periods").items()}
    return Ranges(bounds(space), turns | _by_column(config, space, "ranges"), device)


def _by_column(config: Config, space: Space, key: str) -> dict[int, Any]:
    """`signals.ranges` or `signals.periods`, by each column's place in the observation."""
    signals = config.signals
    if not config.from_table:
        named = {int(name) if name.isdigit() else name: given for name, given in getattr(signals, key).items()}
        return {i: given for name, given in named.items() for i in _positions(config, space, [name], key)}
    names = [*signals.observed, *map(str, signals.actions if key == "ranges" else ())]
    return {i: given for i, given in signals.by_column(key, names).items() if i < len(signals.observed)}


def _names(config: Config, space: Space) -> dict[str, tuple[int, ...]]:
    if config.from_table:
        return {name: (i,) for i, name in enumerate(config.signals.observed)}
    if not isinstance(space, spaces.Dict):
        return {}
    starts = list(accumulate((spaces.flatdim(part) for part in space.values()), initial=0))
    return {str(key): tuple(range(*starts[i : i + 2])) for i, key in enumerate(space)}


def _positions(config: Config, space: Space, given: list[int | str], role: str) -> tuple[int, ...]:
    size, names = observation_size(space), _names(config, space)
    found: list[int] = []
    for name in map(str, given) if config.from_table else given:
        if name not in names and name not in range(size):
            keys = "".join(f", or {key}" for key in names)
            raise UserError(f"signals.{role} has {name!r}: use positions below {size}{keys}")
        found += names[name] if isinstance(name, str) else [name]
    return tuple(dict.fromkeys(found))
