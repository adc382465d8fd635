"""Whether a run may be trusted to act: the verdict on its log, and how far its model has come."""

import numpy as np
import torch

from rlloop.build.parts import Parts
from rlloop.config.schema import Config
from rlloop.data.buffer import ReplayBuffer
from rlloop.data.regression import ages_of
from rlloop.data.roles import Roles
from rlloop.data.signals import Signals
from rlloop.data.tables import Log, Table
from rlloop.identification.excitation import shortcoming
from rlloop.identification.learner import NominalLearner
from rlloop.problem.constraints import Bounds
from rlloop.results.fit import SCARCELY
from rlloop.runner.appraisal import Comparison

_ROWS = 5000
_DEARER, _VIOLATING = 0.1, 0.01  # shares of the cost, and of the steps, by which a controller is plainly worse
_FEWER = 0.75  # the share of the violations below which it keeps the limits better


def before_fitting(config: Config, table: Table) -> str | None:
    """Why the log cannot give a controller, if it cannot."""
    return shortcoming(table.log.at_readings(), config.signals, _tracked(config))


def after_fitting(config: Config, learner: NominalLearner) -> str | None:
    """The outputs with set-points must each be forecast better than by no change; without any, one output must."""
    held_out, count = learner.held_out(), _tracked(config) or len(config.signals.outputs)
    if not len(held_out["model"]):
        return None
    poor = (held_out["model"] >= SCARCELY * held_out["no_change"]).all(0)[:count].tolist()
    if not (any(poor) if _tracked(config) else all(poor)):
        return None
    names = ", ".join(np.compress(poor, config.signals.observed[:count]))
    return f"the model forecasts {names} no better than predicting no change: check the tags, or log larger moves"


def after_simulating(config: Config, comparison: Comparison) -> str | None:
    """It must keep the limits about as well as the logged controller, and cost about as little or keep them better."""
    (_, logged, simulated, ratio), signals = comparison, config.signals
    before, after = (float(outcome.violations.sum()) for outcome in (logged, simulated))
    count = _tracked(config) or len(signals.outputs)
    apart = (simulated.obs - logged.obs)[..., :count].abs().mean((0, 1)) / (logged.obs[..., :count].std((0, 1)) + 1e-30)
    outputs = ", ".join(np.compress((apart >= apart.max() / 3).tolist(), signals.observed[:count]))
    advice = f"Check the limits and the actions' bounds, or log larger moves of {', '.join(map(str, signals.actions))}"
    if after > 2 * before + _VIOLATING:
        shares = f"{after:.1%} of the time, and the logged one {before:.1%}"
        return f"in simulation, its controller of {outputs} passes a limit {shares}. {advice}"
    cost, own = (float(outcome.costs.sum()) for outcome in (simulated, logged))
    if cost - own > _DEARER * abs(own) and after >= _FEWER * before - _VIOLATING / 5 and not config.learns_reward:
        amount = f"{ratio[1]:.3g} times as much as" if ratio else f"{cost - own:.3g} a step more than"
        return f"in simulation, its controller of {outputs} costs {amount} the logged one. {advice}"
    return None


def shows_effects(buffer: ReplayBuffer, roles: Roles) -> bool:
    """Whether a loop's newest rows would pass as a log."""
    rows, columns = buffer._newest(_ROWS), [*roles.outputs, *roles.setpoints, *roles.prices, *roles.disturbances]
    obs, actions, after = (x[rows].cpu().double().numpy() for x in (buffer.states, buffer.actions, buffer.next_states))
    places, joined = np.arange(len(obs)), (after[:-1] == obs[1:]).all(1)
    if joined.sum() < 20 or not np.ptp(actions, axis=0).all():
        return False
    ages, every = ages_of(joined), np.ones(len(obs), bool)
    read = np.ones((len(obs), len(roles.outputs)), bool), np.ones(len(roles.outputs), int)
    log = Log(obs[:, columns], actions, 0 * places, ~every, ages, every, places, len(obs), None, [], *read)
    listed = (roles.outputs, roles.setpoints + roles.prices, roles.disturbances, range(-actions.shape[1], 0))
    outputs, setpoints, disturbances, names = (list[int | str](role) for role in listed)
    periods = {str(i): period for i, period in enumerate(roles.periods) if period}
    signals = Signals(outputs, setpoints, disturbances, names, None, None, None, None, periods=periods)
    return shortcoming(log, signals, 0) is None


def relative_error(parts: Parts) -> float:
    """The model's held-out error over that of no change: of the worst limited column, or else of the median one."""
    assert parts.intervals is not None
    errors = parts.intervals.relative_error
    varies = parts.intervals.range[:, : len(errors)].diff(dim=0)[0] > 0
    varies[parts.agent.problem.signals.exogenous] = False
    limited = varies & False
    for term in parts.agent.problem.on_states:
        limited |= varies & (term.low.isfinite() | term.high.isfinite() if isinstance(term, Bounds) else False)
    if not varies.any():
        return 1.0
    return float(errors[limited].max() if limited.any() else torch.quantile(errors[varies], 0.5))


def _tracked(config: Config) -> int:
    return len(config.signals.setpoints) * config.tracks
