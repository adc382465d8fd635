"""What a table's rows settle before the fit, and the report after it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from rlloop.build.parts import Parts
from rlloop.build.signals import make_roles
from rlloop.config.schema import Config
from rlloop.data.tables import Table
from rlloop.envs.actions import BoxActions, make_actions
from rlloop.identification import arx
from rlloop.identification.learner import NominalLearner
from rlloop.models.history import Layout
from rlloop.models.nominal import step_responses
from rlloop.results import fit
from rlloop.support.errors import UserError

FOUND = ("model.history", "planner.horizon", "offline.updates", "env.action_levels", "signals.weights")


def identify(config: Config, table: Table, observation_space: Space, action_space: Space) -> dict[str, Any]:
    """The settings in `FOUND`."""
    log, actions = table.log, make_actions(action_space, torch.device("cpu"))
    if log.actions.shape[1] != actions.width:
        raise UserError(f"signals.actions names {log.actions.shape[1]} columns, and the env takes {action_space}")
    normalised = actions.encode(torch.tensor(actions.from_env(log.actions), dtype=torch.float32))
    layout, readings = Layout(make_roles(config, observation_space), actions.size, 1), log.unwrapped(config.signals)
    obs, ages, known = map(torch.tensor, (readings, log.ages, log.known))
    levels = [[0.0, 1.0] if np.isin(column, (0, 1)).all() else None for column in log.actions.T]
    switches = any(levels) and isinstance(action_space, spaces.Box)
    stepped = any(levels if config.env.action_levels is None else config.env.action_levels)
    history, horizon = arx.identify(obs, normalised.double(), ages, known, layout, 10 if stepped else 25)
    horizon = max(horizon, 24) if config.signals.prices else horizon
    deviations = readings[:, : len(config.signals.setpoints)].std(0)
    weights = [float(f"{deviations[0] / own:.4g}") if own and deviations[0] else 1.0 for own in deviations]
    updates = min(5000, 2000 + len(normalised) // 4)
    found = (history, horizon, updates, levels if switches else None, weights if config.tracks else None)
    return dict(zip(FOUND, found, strict=True))


def report_fit(folder: Path, parts: Parts, learner: NominalLearner, facts: dict) -> None:
    config, model, actions = parts.config, parts.model, parts.actions
    assert model is not None and model.arx is not None
    outputs, names = len(config.signals.outputs), list(map(str, config.signals.actions))
    held_out = {name: x[:, :outputs].cpu().numpy() for name, x in learner.held_out().items()}
    responses = step_responses(model.arx.coefficients, model.arx.layout, 3 * config.planner.horizon)[..., :outputs]
    if isinstance(actions, BoxActions):
        responses = responses / actions.half[:, None]
    else:
        names = [f"{name}, choice {i}" for name, count in zip(names, actions.groups, strict=True) for i in range(count)]
    facts = facts | {"history": model.history, "horizon": config.planner.horizon, "trust": float(model.trust)}
    if model.physics:
        facts["physics"] = {name: model.physics.module.get_parameter(name).tolist() for name in model.physics.fitted}
    fit.publish(folder, facts, held_out, responses.cpu().numpy(), config.signals.observed[:outputs], names)
