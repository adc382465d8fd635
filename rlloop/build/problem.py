"""What only plants have: roles for signals, a history, limits, and a report on the fit."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from rlloop.agent.move_blocking import RateLimit
from rlloop.build.user_code import Checked
from rlloop.config.schema import Config
from rlloop.data.tables import Table
from rlloop.envs.actions import Actions, BoxActions, make_actions
from rlloop.envs.spaces import observation_size
from rlloop.identification import arx
from rlloop.identification.learner import PlantLearner
from rlloop.models.ensemble import Ensemble
from rlloop.models.intervals import Intervals
from rlloop.models.plant import Layout, Plant
from rlloop.problem.constraints import Limits
from rlloop.protocols import Model
from rlloop.results import fit
from rlloop.support.errors import UserError
from rlloop.support.imports import locate

FOUND = ("model.history", "planner.horizon", "offline.updates")  # the settings that a table's rows suggest
_MAX_STATE = 2048  # numbers, over the whole history


def layout_of(config: Config, space: Space, action_size: int, history: int | None = None) -> Layout:
    signals, observed = config.signals, observation_size(space)
    if config.from_table:
        if observed != len(signals.observed):
            raise UserError(f"signals.* name {len(signals.observed)} columns, and the env's observation has {observed}")
        first, last = len(signals.outputs), len(signals.outputs) + len(signals.setpoints)
        roles = [tuple(range(first, last)), tuple(range(last, observed))]
    else:
        roles = [_positions(space, getattr(signals, role), role) for role in ("setpoints", "disturbances")]
    periods = by_column(config, space, "periods")
    wraps = tuple(periods.get(i, 0.0) for i in range(observed)) if periods else ()
    layout = Layout(observed, action_size, history or config.model.history, roles[0], roles[1], wraps)
    if len(layout.outputs) + sum(map(len, roles)) != observed or not layout.outputs:
        raise UserError("signals.setpoints and signals.disturbances must not overlap, and must leave an output")
    check_state(sum(layout.sizes))
    return layout


def by_column(config: Config, space: Space, key: str) -> dict[int, Any]:
    """`signals.ranges` or `signals.periods`, by each column's place in the observation."""
    signals = config.signals
    if not config.from_table:
        named = {int(name) if name.isdigit() else name: given for name, given in getattr(signals, key).items()}
        return {i: given for name, given in named.items() for i in _positions(space, [name], key)}
    names = [*signals.observed, *map(str, signals.actions if key == "ranges" else ())]
    return {i: given for i, given in signals.by_column(key, names).items() if i < len(signals.observed)}


def check_state(size: int) -> None:
    if size > _MAX_STATE:
        raise UserError(f"with model.history, the state has {size:,} numbers; the limit is {_MAX_STATE:,}")


def identify(config: Config, table: Table, observation_space: Space, action_space: Space) -> dict[str, Any]:
    """The settings that follow from a table's rows."""
    log, actions = table.log, make_actions(action_space, torch.device("cpu"))
    if log.actions.shape[1] != actions.width:
        raise UserError(f"signals.actions names {log.actions.shape[1]} columns, and the env takes {action_space}")
    normalised = actions.encode(torch.tensor(actions.from_env(log.actions), dtype=torch.float32))
    layout = layout_of(config, observation_space, actions.size, 1)
    obs, ages, known = map(torch.tensor, (log.unwrapped(config.signals), log.ages, log.known))
    history, horizon = arx.identify(obs, normalised.double(), ages, known, layout)
    return dict(zip(FOUND, (history, horizon, min(5000, 2000 + len(normalised) // 4)), strict=True))


@dataclass
class Tracking:
    """Minus the distance of the first outputs from their set-points."""

    setpoints: list[int]
    nearest: Callable[[Tensor, Tensor], Tensor] | None = None  # the model's, if a reading wraps

    def __call__(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        count, targets = len(self.setpoints), obs[:, self.setpoints]
        if self.nearest:
            next_obs = self.nearest(next_obs, torch.cat([targets, next_obs[:, count:]], 1))
        return -(next_obs[:, :count] - targets).abs().sum(1)


def tracking_reward(config: Config) -> Tracking | None:
    signals = config.signals
    if not (config.from_table and signals.setpoints) or config.reward or signals.reward:
        return None
    if len(signals.setpoints) > len(signals.outputs):
        raise UserError(
            "signals.setpoints pair with signals.outputs in order, and there are more of them: give reward="
        )
    return Tracking([len(signals.outputs) + i for i in range(len(signals.setpoints))])


def per_action(values: list[float], actions: Actions, key: str) -> list[float]:
    if len(values) not in (1, actions.width):
        raise UserError(f"{key} must be 1 or {actions.width} number(s), not {len(values)}")
    return values


def rate_limit(config: Config, actions: Actions) -> RateLimit | None:
    if config.limits.move is None:
        return None
    if not isinstance(actions, BoxActions):
        raise UserError("limits.move needs Box actions: for discrete ones, use move_cost")
    return RateLimit(actions, per_action(config.limits.move, actions, "limits.move"))


def state_limits(
    config: Config, model: Model, intervals: Intervals | None, actions: Actions, observed: int
) -> Limits | None:
    limits = config.limits
    if not limits.on_state:
        return None
    bounds = []
    for key, given, none in (("low", limits.low or [], -math.inf), ("high", limits.high or [], math.inf)):
        if len(given) > observed:
            raise UserError(f"limits.{key} has {len(given)} numbers, and the observation has {observed}")
        padded = [none if bound is None else bound for bound in (*given, *[None] * (observed - len(given)))]
        bounds.append(torch.tensor(padded, dtype=torch.float32, device=actions.device))
    if (bounds[0] > bounds[1]).any():
        raise UserError("limits.low lies above limits.high")
    wraps = model.periods if isinstance(model, Plant) else None
    if wraps is not None and (torch.stack(bounds).isfinite() & (wraps > 0)).any():
        raise UserError("limits.low and limits.high do not work on a column of signals.periods: use limits.function")
    function = Checked(locate(limits.function, "limits.function"), "limits", None) if limits.function else None
    margins = partial(_margins, model, intervals, bounds[0], NormalDist().inv_cdf(1 - limits.risk))
    return Limits(model, actions, bounds[0], bounds[1], function, margins, partial(_units, model, bounds[0]))


def report_fit(
    folder: Path, config: Config, model: Plant, learner: PlantLearner, actions: Actions, facts: dict
) -> None:
    outputs, names = len(config.signals.outputs), list(map(str, config.signals.actions))
    held_out = {name: x[:, :outputs].cpu().numpy() for name, x in learner.held_out().items()}
    responses = arx.step_responses(model.coefficients, model.layout, 3 * config.planner.horizon)[..., :outputs]
    if isinstance(actions, BoxActions):
        responses = responses / actions.half[:, None]
    else:
        names = [f"{name}, choice {i}" for name, count in zip(names, actions.groups, strict=True) for i in range(count)]
    facts = facts | {"history": model.history, "horizon": config.planner.horizon, "trust": float(model.trust)}
    fit.publish(folder, facts, held_out, responses.cpu().numpy(), config.signals.observed[:outputs], names)


def _margins(model: Model, intervals: Intervals | None, like: Tensor, deviations: float, horizon: int) -> Tensor:
    if not isinstance(model, Plant):
        return deviations * intervals.errors(horizon) if intervals else like.new_zeros(horizon, len(like))
    return deviations * model.errors[torch.arange(horizon, device=like.device).clamp_max(len(model.errors) - 1)]


def _units(model: Model, like: Tensor) -> Tensor:
    return model.output(model.inputs.inverse) if isinstance(model, Ensemble) else torch.ones_like(like)


def _positions(space: Space, given: list[int | str], role: str) -> tuple[int, ...]:
    size = observation_size(space)
    keyed: dict[int | str, Any] = {}
    if isinstance(space, spaces.Dict):
        starts = list(accumulate((spaces.flatdim(part) for part in space.values()), initial=0))
        keyed = {str(key): range(*starts[i : i + 2]) for i, key in enumerate(space)}
    options = keyed | {i: [i] for i in range(size)}
    for name in given:
        if name not in options:
            raise UserError(
                f"signals.{role} has {name!r}: use positions below {size}" + "".join(f", or {k}" for k in keyed)
            )
    return tuple(np.unique([i for name in given for i in options[name]]).astype(int).tolist())
