"""Whether a log shows what the actions do.

Under feedback, a model can forecast well by learning the controller's inverse. The plant is identifiable only as far as
something else moved the actions: set-points or a test signal. So the plant and the controller are both fitted, and the
actions' variance is split by its source. This is the joint input-output view of closed-loop identification.
"""

from typing import NamedTuple

import numpy as np

from rlloop.data.regression import coefficients, lagged, residuals, thinned
from rlloop.data.signals import Signals
from rlloop.data.tables import Log

_ORDER, _WEIGHTS, _LONGEST = 12, 400, 256  # a regression's most lags and weights; the longest dead time looked for
_SIGNIFICANT = 5.0  # standard deviations of a likelihood ratio
_SOME, _AMPLE = 0.1, 1.0  # the actions' variance from outside the loop, over that from feedback
_SMOOTH = 1e-5  # the share of an action's variance that its own past leaves
_REACTION, _PASSED_ON = 4, 0.3  # samples within which a controller answers a reading; the least rank correlation then
_AHEAD, _BLOCK = 40, 4096  # steps of a response, and of a spectrum


def _standardised(log: Log, signals: Signals) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray, int]:
    """The outputs, set-points, disturbances and actions; the rows that a regression can take, and its order."""
    table = np.hstack([log.unwrapped(signals), log.actions])
    table = (table - table.mean(0)) / np.where(np.ptp(table, axis=0) > 0, table.std(0), np.inf)
    roles = (signals.outputs, signals.setpoints, signals.disturbances, signals.prices)
    y, setpoints, d, prices, u = np.split(table, np.cumsum(list(map(len, roles))), 1)
    setpoints = np.hstack([setpoints, prices])  # either moves the actions, and not the plant
    order = int(np.clip(min(log.known.sum() // 10, _WEIGHTS) // table.shape[1], 1, _ORDER))
    order = max(min(order, int(np.median(log.ages))), 1)
    return y, setpoints, d, u, np.flatnonzero(log.known & (log.ages >= order - 1)), order


def is_open_loop(log: Log, signals: Signals) -> bool:
    """Feedback passes each surprise in a reading on to the actions. Ranks show that beside any steps of a set-point."""
    y, setpoints, d, u, rows, order = _standardised(log, signals)
    known, some = np.roll(np.hstack([setpoints, d]), -1, 0), thinned(rows, 50_000)
    if _open_loop(y, known, u, some, order).all():
        return True
    moves = residuals(lagged(np.hstack([u, known]), some, order), u[some + 1])
    before = ((some - lag).clip(0) for lag in range(_REACTION))
    surprises = np.hstack([residuals(lagged(np.hstack([y, d, u]), at, order), y[at + 1]) for at in before])
    ranks = np.hstack([moves, surprises]).argsort(0).argsort(0)
    return bool(np.abs(np.corrcoef(ranks.T))[: u.shape[1], u.shape[1] :].max() < _PASSED_ON)


def has_effect(log: Log, signals: Signals) -> bool:
    """Whether any output answers to the actions."""
    y, _, d, u, rows, order = _standardised(log, signals)
    return bool(_effects(y, d, u, thinned(rows), order)[0].max() >= _SIGNIFICANT)


def shortcoming(log: Log, signals: Signals, tracked: int) -> str | None:
    """What the log does not show, if anything. The first `tracked` outputs must each answer to the actions."""
    (y, setpoints, d, u, rows, order), names = _standardised(log, signals), ", ".join(map(str, signals.actions))
    if not _excited(y, setpoints, d, u, rows, order):
        verb = "does" if len(signals.actions) == 1 else "do"
        return (
            f"the log does not show what {names} {verb} to {', '.join(map(str, signals.outputs))}: the actions moved "
            "with feedback, and too little with anything else. Log a set-point change for each action, or add small "
            "steps to each action"
        )
    effects = _effects(y, d, u, thinned(rows), order)
    deaf = [str(name) for name, effect in zip(signals.outputs, effects[0], strict=True) if effect < _SIGNIFICANT]
    idle = [str(name) for name, effect in zip(signals.actions, effects[1:], strict=True) if effect.max() < _SIGNIFICANT]
    if wanted := [name for name in deaf if name in map(str, signals.outputs[:tracked])]:
        return f"the log shows no effect of {names} on {', '.join(wanted)}: check the tags, or log larger moves"
    if (tracked and idle) or (len(deaf) == len(signals.outputs) and not signals.reward):
        outputs = ", ".join(map(str, signals.outputs))
        return f"the log shows no effect of {', '.join(idle)} on {outputs}: check the tags, or log larger moves"
    return None


def _deviations(inputs: np.ndarray, more: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """[C]: how far `more` improves the fit of each target, in standard deviations of what chance would give."""
    before, after = (residuals(x, targets).var(0) + 1e-12 for x in (inputs, np.hstack([inputs, more])))
    freedom = max(len(inputs) - inputs.shape[1] - more.shape[1], 1)
    return (freedom * np.log(before / after) - more.shape[1]) / np.sqrt(2 * more.shape[1])


def _effects(y: np.ndarray, d: np.ndarray, u: np.ndarray, rows: np.ndarray, order: int) -> np.ndarray:
    """[1+V,Y]: the Granger causality from all actions, and then from each, with squares and long dead times."""
    edges = np.array([*range(order), *range(order, max(min(len(rows) // 10, _LONGEST), order) + 1, 16)])
    sums = np.cumsum(np.dstack([u, u**2]), 0)
    means = np.diff(sums[(rows[:, None] - edges).clip(0)], axis=1)  # [M,spans,V,2]
    past, found = lagged(np.hstack([y, d]), rows, order), []
    for chosen in (np.ones(u.shape[1], bool), *np.eye(u.shape[1], dtype=bool)):
        others = np.hstack([past, means[:, :, ~chosen, 0].reshape(len(rows), -1)])
        forms = (means[:, :, chosen, :degree].reshape(len(rows), -1) for degree in (1, 2))
        found.append(np.max([_deviations(others, form, y[rows + 1]) for form in forms], 0))
    return np.array(found)


class _Loop(NamedTuple):
    """Coefficients by lag, newest first: [k,Y+V,Y] for the next outputs, and [k,Y+V,V] for the next actions."""

    plant: np.ndarray
    controller: np.ndarray  # its outputs are a step newer than its actions

    def covariance(self, drive: np.ndarray) -> np.ndarray:
        """drive[M,Y+V] is added to each step's outputs and actions -> the covariance[V,V] that the actions get."""
        order, width, outputs = self.plant.shape
        size = min(len(drive), _BLOCK)
        delay = np.exp(-2j * np.pi * np.fft.rfftfreq(size)[1:, None] * np.arange(1, order + 1))
        matrix = np.tensordot(delay, np.dstack([self.plant, self.controller]), 1)
        matrix[:, :outputs, outputs:] /= delay[:, :1, None]
        spectra = np.fft.rfft(drive[len(drive) % size :].reshape(-1, size, width), axis=1)[:, 1:]
        actions = (spectra.swapaxes(0, 1) @ np.linalg.pinv(np.eye(width) - matrix)[..., outputs:]).reshape(
            -1, width - outputs
        )
        return 2 * (actions.conj().T @ actions).real / (size * size * len(spectra))

    def gain(self) -> float:
        """The largest eigenvalue of the loop gain, from mean step responses. A working loop's is well below 0."""
        outputs = self.plant.shape[2]
        plant = _mean_response(self.plant[:, :outputs], self.plant[:, outputs:])
        controller = _mean_response(self.controller[:, outputs:], self.controller[:, :outputs])
        loop = plant @ controller if len(plant) <= outputs else controller @ plant
        return float(np.linalg.eigvals(loop).real.max()) if np.isfinite(loop).all() else np.inf


def _mean_response(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    """own[k,C,C] and other[k,I,C] -> [I,C]"""
    past = np.zeros((_AHEAD + len(own), *other.shape[1:]))
    for step in range(_AHEAD):
        past[len(own) + step] = (past[step : step + len(own)] @ own[::-1]).sum(0) + other[: step + 1].sum(0)
    return past[len(own) :].mean(0)


def _excited(y: np.ndarray, setpoints: np.ndarray, d: np.ndarray, u: np.ndarray, rows: np.ndarray, order: int) -> bool:
    outputs, actions, some = y.shape[1], u.shape[1], thinned(rows, 50_000)
    both, later = np.hstack([y, u]), np.hstack([np.roll(y, -1, 0), u])
    known = np.roll(np.hstack([setpoints, d]), -1, 0)

    def fitted(inside: np.ndarray, outside: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, ...]:
        """The coefficients of `inside`, what each column outside adds, [M,*,C], and the residuals[M,C]."""
        columns = np.hstack([inside, outside])
        table = coefficients(lagged(columns, some, order), targets[some + 1]).reshape(order, columns.shape[1], -1)
        parts = [
            np.sum([columns[rows - k][:, own] @ table[k, own] for k in range(order)], 0)
            for own in _parts(both, setpoints)
        ]
        left = targets[rows + 1] - sum(parts)
        return table[:, : both.shape[1]], parts[1], left - left.mean(0)

    plant, _, upsets = fitted(both, np.hstack([0 * setpoints, d]), y)
    controller, commanded, extra = fitted(later, known, u)
    loop = _Loop(plant, controller)
    gain = loop.gain()

    # What the controller's fit leaves is a test signal, or else noise that the controller read and the logger did not.
    # Such noise is Gaussian, comes with feedback, and makes the fitted plant work against its controller.
    kurtosis = (extra**4).mean(0) / ((extra**2).mean(0) ** 2 + 1e-300)
    manual = _open_loop(y, known, u, some, order)
    tested = manual | (kurtosis > 4) | (kurtosis < 2) | (gain < -1)
    calm = np.zeros((len(rows), outputs))
    feedback = loop.covariance(np.hstack([upsets, extra * ~tested])) + 1e-6 * np.eye(actions)
    from_tests, from_setpoints = (loop.covariance(np.hstack([calm, x])) for x in (extra * tested, commanded))
    tests, least = (
        np.linalg.eigvals(np.linalg.solve(feedback, x)).real for x in (from_tests, from_tests + from_setpoints)
    )
    moves = np.diff(setpoints, axis=0)
    rank = np.linalg.matrix_rank(moves, 0.01 * np.linalg.norm(moves)) if moves.any() else 0
    if gain < 0 or manual.all():
        return bool(rank + (tests > _SOME).sum() >= actions and least.min() > _SOME)
    return bool(rank >= actions and least.min() > _AMPLE)


def _open_loop(y: np.ndarray, known: np.ndarray, u: np.ndarray, rows: np.ndarray, order: int) -> np.ndarray:
    """[V]: whether each action was chosen without the readings, which then add nothing to what its past tells.
    A smooth signal, such as a multisine, follows from its past up to rounding, and the readings only filter that.
    """
    past = np.hstack([lagged(u, rows, order), lagged(known, rows, order)])
    readings, actions = lagged(y, rows + 1, order), u[rows + 1]
    alone, fed = (residuals(x, actions).var(0) for x in (past, np.hstack([past, readings])))
    return (_deviations(past, readings, actions) < _SIGNIFICANT) | ((alone < _SMOOTH) & (fed > alone / 2))


def _parts(both: np.ndarray, setpoints: np.ndarray) -> list[slice]:
    """Of a regression's columns: the loop's own, the set-points and the disturbances."""
    first, second = both.shape[1], both.shape[1] + setpoints.shape[1]
    return [slice(first), slice(first, second), slice(second, None)]
