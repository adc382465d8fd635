"""From settings to the control problem."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlloop.build.user_code import Checked
from rlloop.config.schema import Config
from rlloop.data.roles import Roles
from rlloop.envs.actions import Actions, BoxActions
from rlloop.problem.constraints import Bounds, Levels, RateLimit, UserConstraint
from rlloop.problem.costs import Cost, EconomicCost, MoveCost, TrackingCost, UserReward
from rlloop.problem.problem import Problem
from rlloop.protocols import TransitionFunction
from rlloop.support.errors import UserError
from rlloop.support.imports import locate

MAX_LEVELS, MAX_PRIORITIES = 64, 6


def make_problem(
    config: Config,
    signals: Roles,
    actions: Actions,
    reward: TransitionFunction | None = None,
    termination: TransitionFunction | None = None,
    columns: int | None = None,
) -> Problem:
    """Functions that the config names replace those given. They get the first `columns` of an observation, or all."""

    def checked(path: str | None, given: Any, key: str, shape: tuple | None = ()) -> Checked | None:
        function = given if path is None else locate(path, key)
        return None if function is None else Checked(function, key.removesuffix(".function"), shape, columns)

    paid, limit = (
        checked(config.reward, reward, "reward"),
        checked(config.limits.function, None, "limits.function", None),
    )
    costs: tuple = (*([UserReward(paid)] if paid else []), *_costs(config, signals, actions))
    constraints: tuple = (*_bounds(config, signals, actions), *([UserConstraint(limit)] if limit else []))
    return Problem(
        signals,
        costs,
        (*constraints, *_on_actions(config, actions)),
        config.learns_reward and not paid,
        config.discount,
        config.terminal_reward,
        checked(config.termination, termination, "termination"),
        config.limits.risk,
    )


def _costs(config: Config, signals: Roles, actions: Actions) -> Iterator[Cost]:
    if config.tracks:
        count, given = len(signals.setpoints), config.signals
        if count > len(signals.outputs):
            raise UserError(
                "signals.setpoints pair with the outputs in order, and there are more of them: give reward="
            )
        outputs, bands = signals.outputs[:count], given.bands or [None]
        bands = bands[:count] if len(bands) == len(signals.outputs) and not any(bands[count:]) else bands
        weights = _tensor(_each(given.weights or [1], count, "signals.weights", 1), actions)
        widths = _tensor(_each(bands, count, "signals.bands"), actions)
        periods = _tensor(signals.periods, actions)[outputs] if signals.periods else None
        yield TrackingCost(outputs, list(signals.setpoints), weights, widths if widths.any() else None, periods)
    if len(signals.prices) > actions.width:
        raise UserError("signals.prices pair with the actions in order, and there are more of them")
    if signals.prices:
        yield EconomicCost(list(signals.prices))
    if any(charges := _each(config.move_cost, actions.width, "move_cost")):
        yield MoveCost(_tensor(charges, actions))


def _bounds(config: Config, signals: Roles, actions: Actions) -> Iterator[Bounds]:
    """One term for each priority."""
    limits, size = config.limits, signals.observed
    low, high = (
        np.array(_leading(given or [], size, f"limits.{key}", none), float)
        for key, given, none in (("low", limits.low, -math.inf), ("high", limits.high, math.inf))
    )
    limited, priorities = np.isfinite(low) | np.isfinite(high), np.zeros(size, int)
    if (low > high).any():
        raise UserError("limits.low lies above limits.high")
    if (limited & (np.array(signals.periods or 0) > 0)).any():
        raise UserError("limits.low and limits.high do not work on a column of signals.periods: use limits.function")
    if limits.priority and len(limits.priority) == limited.sum():
        priorities[limited] = [priority or 0 for priority in limits.priority]
    elif limits.priority:
        if len(limits.priority) < limited.sum():
            raise UserError(f"limits.priority needs a whole number for each of the {limited.sum()} limited columns")
        priorities[:] = _leading(limits.priority, size, "limits.priority", 0)
    if len(ranks := np.unique(priorities[limited]).tolist()) > MAX_PRIORITIES:
        raise UserError(f"limits.priority has {len(ranks)} different numbers, and the limit is {MAX_PRIORITIES}")
    for rank in ranks:
        own = (np.where(priorities == rank, x, none) for x, none in ((low, -math.inf), (high, math.inf)))
        yield Bounds(_tensor(next(own), actions), _tensor(next(own), actions), rank)


def _on_actions(config: Config, actions: Actions) -> Iterator[RateLimit | Levels]:
    limits, levels = config.limits, config.env.action_levels or []
    if any(limits.dwell or ()) and not any(levels):
        raise UserError("limits.dwell is for a Box's actions with levels: give env.action_levels, such as [[0,1]]")
    if not config.constrains_actions:
        return
    if not isinstance(actions, BoxActions):
        key = "limits.move" if limits.move else "env.action_levels"
        raise UserError(f"{key} needs Box actions: for discrete ones, use move_cost")
    most = np.array(_each(limits.move or [math.inf], actions.width, "limits.move"))
    if limits.move:
        # A little less, so that no rounding of an action breaks it.
        rounding = np.spacing(np.maximum(np.abs(actions.space.low), np.abs(actions.space.high)).astype(np.float32))
        room = np.floor(most) if actions.whole else (most - 2 * rounding.ravel()).clip(0)
        yield RateLimit(_tensor(room, actions), actions.low, actions.high)
    if any(levels):
        yield _levels(levels, _each(limits.dwell or [0], actions.width, "limits.dwell"), most, actions)


def _levels(given: list, dwell: list, most: np.ndarray, actions: BoxActions) -> Levels:
    if len(given) not in (1, actions.width):
        raise UserError(f"env.action_levels needs null or a list of values for each of the {actions.width} action(s)")
    rows = [sorted(set(own or ())) for own in given * (actions.width // len(given))]
    for own, low, high, reach in zip(rows, actions.low, actions.high, most, strict=True):
        if own and not (2 <= len(own) <= MAX_LEVELS and low <= np.float32(own[0]) and np.float32(own[-1]) <= high):
            raise UserError(f"env.action_levels has {own}: give 2 to {MAX_LEVELS} values from {low:g} to {high:g}")
        if any(b - a > reach * (1 + 1e-6) for a, b in pairwise(own)):
            raise UserError(
                f"limits.move={reach:g} is less than a step between the levels {own}: give one for each action"
            )
    width = max(map(len, rows))
    table = _tensor([[*own, *(own[-1:] or [0]) * (width - len(own))] for own in rows], actions)
    stepped = _tensor(list(map(len, rows)), actions) > 0
    return Levels(table, stepped, _tensor(dwell, actions) * stepped, _tensor(most * (1 + 1e-6), actions))


def _each(values: Sequence[float | None], count: int, key: str, none: float = 0) -> list[float]:
    if len(values) not in (1, count):
        raise UserError(f"{key} must be 1 or {count} number(s), not {len(values)}")
    return [none if value is None else value for value in values] * (count // len(values))


def _leading(values: Sequence[float | None], count: int, key: str, none: float) -> list[float]:
    if len(values) > count:
        raise UserError(f"{key} has {len(values)} numbers, and the observation has {count}")
    return _each([*values, *[None] * (count - len(values))], count, key, none)


def _tensor(values: Any, actions: Actions) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=actions.device)
