"""Least squares on a log's columns, for the checks that come before any model."""

import numpy as np

ROWS = 20_000  # the most that one regression needs


def coefficients(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """inputs[M,F], targets[M,C] -> [F,C], of an affine fit."""
    scale = np.where(np.ptp(inputs, axis=0) > 0, inputs.std(0), np.inf)
    x = (inputs - inputs.mean(0)) / scale
    return (np.linalg.solve(x.T @ x + 1e-8 * len(x) * np.eye(x.shape[1]), x.T @ targets).T / scale).T


def residuals(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    centred = targets - targets.mean(0)
    return centred - (inputs - inputs.mean(0)) @ coefficients(inputs, centred)


def lagged(columns: np.ndarray, rows: np.ndarray, lags: int) -> np.ndarray:
    """columns[N,C], rows[M] -> [M,lags*C]: each row and those before it, newest first."""
    return columns[(rows[:, None] - np.arange(lags)).clip(0)].reshape(len(rows), lags * columns.shape[1])


def thinned(rows: np.ndarray, most: int = ROWS) -> np.ndarray:
    return rows[:: len(rows) // most + 1]


def runs(mask: np.ndarray) -> np.ndarray:
    """mask[N] -> [K,2]: where each run of true starts, and where it has ended."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def ages_of(joined: np.ndarray) -> np.ndarray:
    """joined[N-1] is true where the next row follows -> each row's count of earlier rows in its segment, [N]."""
    places = np.arange(len(joined) + 1)
    return places - np.maximum.accumulate(np.where(np.append(False, joined), 0, places))


def actions_are_late(obs: np.ndarray, actions: np.ndarray, joined: np.ndarray) -> bool:
    """Whether row i+1 holds the action that caused the step from row i, where joined[i] says that it follows row i.

    The step then gives that action away. Feedback does too, but it needs only the later observation.
    """
    rows = thinned(np.flatnonzero(joined[: len(obs) - 1]))
    if len(rows) < 10 * (1 + 2 * obs.shape[1]):
        return False
    later, step = obs[rows + 1].astype(float), np.hstack([obs[rows], obs[rows + 1]]).astype(float)
    own, following = (residuals(step, actions[rows + lag].astype(float)).var(0) for lag in (0, 1))
    beside = residuals(later, actions[rows + 1].astype(float)).var(0)
    telling = np.minimum(own, beside) > 0.01 * actions[rows].var(0)
    return bool((telling & (following < 0.25 * np.minimum(own, beside))).any())
