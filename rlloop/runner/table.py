"""What a table's rows settle before the fit."""

from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from rlloop.build.signals import make_roles
from rlloop.config.schema import Config
from rlloop.data.tables import Log, Table
from rlloop.envs.actions import Actions, BoxActions, make_actions
from rlloop.identification import arx
from rlloop.identification.excitation import has_effect
from rlloop.models.history import Layout
from rlloop.models.nominal import NARX
from rlloop.results.fit import SCARCELY
from rlloop.runner import identification
from rlloop.runner.identification import Identification
from rlloop.support.errors import UserError
from rlloop.training.schedule import OFFLINE_ROUND

_JUDGED = 10  # steps ahead. Further on, even a right model of an unstable plant forecasts badly.
FOUND = ("model.history", "model.method", "planner.horizon", "offline.updates", "env.action_levels", "signals.weights")


def identify(
    config: Config, table: Table, observation_space: Space, action_space: Space, informative: bool
) -> tuple[dict[str, Any], Identification | None]:
    """The settings in `FOUND`, and the model, if the prediction-error method finds it."""
    log, actions = table.log, make_actions(action_space, torch.device("cpu"))
    if log.actions.shape[1] != actions.width:
        raise UserError(f"signals.actions names {log.actions.shape[1]} columns, and the env takes {action_space}")
    normalised = actions.encode(torch.tensor(actions.from_env(log.actions), dtype=torch.float32))
    layout, readings = Layout(make_roles(config, observation_space), actions.size, 1), log.unwrapped(config.signals)
    obs, ages, known = map(torch.tensor, (readings, log.ages, log.known))
    levels = [[0.0, 1.0] if np.isin(column, (0, 1)).all() else None for column in log.actions.T]
    switches = any(levels) and isinstance(action_space, spaces.Box)
    fit = _by_prediction_error(config, log, actions, normalised, layout, informative)
    if fit is None:
        method = "least_squares"
        history, horizon = arx.identify(obs, normalised.double(), ages, known, layout)
    else:
        method, history = "prediction_error", fit.identified.history
        narx = NARX(layout._replace(history=history, coloured=True), torch.zeros(layout.observed))
        fit.identified.install(narx, fit.record)
        horizon = arx.first_horizon(narx.linear(), narx.layout, obs)
    deviations = readings[:, : len(config.signals.setpoints)].std(0)
    weights = [float(f"{deviations[0] / own:.4g}") if own and deviations[0] else 1.0 for own in deviations]
    valued = "value.learned" not in config.auto and config.value.learned
    updates = min(5000, 2000 + len(normalised) // 4)
    updates = OFFLINE_ROUND if fit and not (config.signals.reward or config.signals.terminated or valued) else updates
    found = (history, method, horizon, updates, levels if switches else None, weights if config.tracks else None)
    return dict(zip(FOUND, found, strict=True)), fit


def _by_prediction_error(
    config: Config, log: Log, actions: Actions, normalised: Tensor, layout: Layout, informative: bool
) -> Identification | None:
    """Where the log shows too little for that, least squares goes on learning from the steps that follow."""
    chosen = None if "model.method" in config.auto else config.model.method
    obstacle = f"model.method={chosen}" if chosen == "least_squares" else identification.obstacle(config, log, actions)
    seldom = [str(name) for name, interval in zip(config.signals.outputs, log.intervals, strict=True) if interval > 1]
    if obstacle and seldom:
        raise UserError(f"an output that is not measured in most rows, as {seldom[0]} is, cannot go with {obstacle}")
    if obstacle and chosen == "prediction_error":
        raise UserError(f"model.method={chosen} cannot go with {obstacle}")
    if obstacle or not (seldom or chosen or (informative and has_effect(log, config.signals))):
        return None
    assert isinstance(actions, BoxActions)
    fit = identification.identify(config, log, normalised, layout, actions.half)
    if "model.history" not in config.auto and config.model.history < fit.identified.history:
        raise UserError(f"this log's model needs a model.history of {fit.identified.history}: leave that at auto")
    model, no_change = (x.square().nanmean(1).sqrt() for x in (fit.held_out.model, fit.held_out.no_change))
    return fit if seldom or chosen or ((model / no_change)[:_JUDGED].nanmedian(0).values < SCARCELY).all() else None
