"""The controller that made a log, as far as a fair comparison needs: what it knew ahead, and any test signal."""

from typing import NamedTuple

import numpy as np

from rlloop.data.regression import lagged, residuals, thinned
from rlloop.data.roles import Roles
from rlloop.data.tables import Log

_LAGS, _LEADS = 4, 8
_ANTICIPATED, _SIGNIFICANT = 0.05, 60.0  # the share of the moves' variance that leads explain; its chi-squared
_SWITCHES, _ALIKE, _ALTERNATING = 20, 0.3, 0.85  # of a binary signal: the fewest, their spread, and the share
_REWEIGHTINGS, _ROWS = 25, 5000


class LoggedController(NamedTuple):
    previewed: list[int]  # the columns that its actions anticipate, and any prices
    test_signal: np.ndarray  # [N,V] what was added to its output, or zeros
    feedback: np.ndarray  # [lags*Y,V] from the latest readings, newest first, to its move


def held_readings(log: Log) -> np.ndarray:
    """[N,O], with each output as it was last measured."""
    outputs, others = np.split(log.obs, [log.read.shape[1]], 1)
    latest = np.maximum.accumulate(np.where(log.read, np.arange(len(log.obs))[:, None], 0))
    return np.hstack([np.take_along_axis(outputs, latest, 0), others])


def fit_controller(log: Log, roles: Roles) -> LoggedController:
    """A linear one, in velocity form."""
    obs, count = held_readings(log), len(roles.outputs)
    moves, rows = np.diff(log.actions, axis=0, prepend=0), np.flatnonzero(log.ages >= _LAGS)
    scale = np.where(np.ptp(obs, axis=0) > 0, obs.std(0), np.inf)
    obs = (obs - obs.mean(0)) / scale
    signal, feedback = np.zeros_like(moves), np.zeros((_LAGS, count, moves.shape[1]))
    if len(rows) < 5 * (_LAGS + _LEADS) * obs.shape[1]:
        return LoggedController(list(roles.prices), signal, feedback.reshape(_LAGS * count, -1))

    def inputs(at: np.ndarray, ahead: list[int]) -> np.ndarray:
        later = lagged(obs[:, ahead], (at + _LEADS).clip(max=len(obs) - 1), _LEADS)
        return np.hstack([lagged(obs, at, _LAGS), later, np.ones((len(at), 1))])

    def misfit(ahead: list[int]) -> np.ndarray:
        return np.log(residuals(inputs(some, ahead), moves[some]).var(0) + 1e-30)

    some = thinned(rows, _ROWS)
    needed = misfit([]) - max(_ANTICIPATED, _SIGNIFICANT / len(some))
    previewed = [column for column in roles.exogenous if column in roles.prices or (misfit([column]) < needed).any()]
    for v, action in enumerate(log.actions.T):
        free = (action > action.min()) & (action < action.max())
        own = rows[free[rows] & free[rows - 1]]
        if len(own) < len(rows) / 2 or len(np.unique(action)) < _SWITCHES:  # it is a switch, or a test signal alone
            continue
        fitted = thinned(own, _ROWS)
        weights = _least_deviations(inputs(fitted, previewed), moves[fitted, v])
        left = np.zeros(len(action))
        for part in np.array_split(own, len(own) // 50_000 + 1):
            left[part] = moves[part, v] - inputs(part, previewed) @ weights
        if (found := _binary_signal(left)) is not None:
            signal[:, v] = found
            feedback[..., v] = (weights[: _LAGS * obs.shape[1]].reshape(_LAGS, -1) / scale)[:, :count]
    return LoggedController(previewed, signal, feedback.reshape(_LAGS * count, -1))


def _least_deviations(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """inputs[M,F], targets[M] -> [F], by reweighted least squares. Rare steps in the targets do not move it."""
    weights = np.ones(len(targets))
    for _ in range(_REWEIGHTINGS):
        gram = inputs.T * weights @ inputs
        found = np.linalg.solve(gram + 1e-10 * weights.sum() * np.eye(len(gram)), inputs.T @ (weights * targets))
        weights = 1 / np.abs(targets - inputs @ found).clip(1e-3 * targets.std() + 1e-30)
    return found


def _binary_signal(steps: np.ndarray) -> np.ndarray | None:
    """The two-level signal[N] whose changes stand out in steps[N], if there is one. Saturation adds other steps."""
    sizes = np.abs(steps)
    for size in np.sort(sizes)[::-1][_SWITCHES // 2 * 2 ** np.arange(int(np.log2(len(steps) / _SWITCHES)))]:
        switches = np.flatnonzero(np.abs(sizes - size) < _ALIKE * size)
        signs, others = np.sign(steps[switches]), (sizes > size / 2).sum() - len(switches)
        if len(switches) >= max(_SWITCHES, 2 * others) and (signs[1:] != signs[:-1]).mean() >= _ALTERNATING:
            places = np.searchsorted(switches, np.arange(len(steps)), "right")
            return np.median(sizes[switches]) / 2 * np.append(-signs[0], signs)[places]
    return None
