"""A plant test for a closed loop: generalised binary noise (Tulleken, 1990), to add to the controller's output."""

import numpy as np

from rlloop.data.regression import thinned
from rlloop.data.tables import Log

_DAY, _ROWS, _HOLDS = 86_400, 3000, 150  # seconds; the rows and the holds that a test should have
_SHORTEST, _SLOWEST = 3, 200  # samples of a hold
_LEAST, _MOST = 0.03, 0.05  # of an action's range
_PEAK = 2.5  # an output's largest answer to a switch, over what the log's ratio of output to action gives


def time_scale(log: Log) -> int:
    """The rows after which the slowest action has moved by about its own deviation."""
    for lag in np.unique(np.geomspace(1, _SLOWEST, 30).astype(int)):
        if (log.ages >= 2 * lag).sum() < len(log.ages) / 4 or (
            _moved(log, log.actions, lag) > log.actions.std(0)
        ).all():
            break
    return int(lag)


def design(
    log: Log, limits: np.ndarray, spans: np.ndarray, steps: np.ndarray, dwell: int, rng: np.random.Generator
) -> np.ndarray:
    """-> offsets[rows,V]. limits[2,Y] are the outputs' lows and highs, and spans[V] the actions' ranges.

    An action with levels, which lie steps[V] apart, has no small offset, so it gets short pulses. Others have 0 there.
    """
    shortest = max(_SHORTEST, int(log.intervals.max()))
    longest = int(np.clip(1.5 * time_scale(log), 6 * shortest, max(_SLOWEST, 6 * shortest)))
    wanted = max(
        _ROWS * int(log.intervals.max() ** 0.5), int(_HOLDS * (longest - shortest) / np.log(longest / shortest))
    )
    rows = min(wanted, max(log.total, int(_DAY / log.sample_time) if log.sample_time else 0))
    offsets = np.zeros((rows, len(spans)))
    for v, size in enumerate(_sizes(log, limits, spans, longest)):
        holds = np.exp(rng.uniform(np.log(shortest), np.log(longest), rows)).round().astype(int)
        signs = (-1.0) ** (np.arange(rows) + rng.integers(2))
        if steps[v]:
            pulse = max(dwell, shortest)
            signs, holds = (
                np.column_stack(x).ravel() for x in ((signs, 0 * signs), (0 * holds + pulse, holds + 3 * pulse))
            )
        offsets[:, v] = (steps[v] or size) * signs[np.searchsorted(holds.cumsum(), np.arange(rows), "right")]
    return offsets


def _sizes(log: Log, limits: np.ndarray, spans: np.ndarray, lag: int) -> np.ndarray:
    """[V]: about as much as the actions vary now, or what leaves the outputs within their limits.

    A poor log does not show the plant, but it shows the controller, and a loop cancels an offset by an error of the
    offset over the controller's gain.
    """
    outputs = log.obs[:, : limits.shape[1]]
    sizes = log.actions.std(0).clip(_LEAST * spans, _MOST * spans)
    lag = max(min(lag // 4, int(np.median(log.ages))), 1)
    reach = _PEAK * _moved(log, outputs, lag) * np.linalg.norm(sizes / (_moved(log, log.actions, lag) + 1e-30))
    low, middle, high = np.quantile(outputs, [0.001, 0.5, 0.999], axis=0)
    room = np.minimum(low - limits[0], limits[1] - high)
    # An output that already touches its limit may move a little further.
    room = np.maximum(room, 0.25 * np.maximum(np.minimum(middle - limits[0], limits[1] - middle), outputs.std(0)))
    return np.array([float(f"{x:.2g}") for x in sizes * min(1.0, float((room / (reach + 1e-30)).min()))])


def _moved(log: Log, columns: np.ndarray, lag: int) -> np.ndarray:
    """[C]: the root mean square change over this many rows."""
    rows = thinned(np.flatnonzero(log.ages >= lag))
    return np.sqrt(np.square(columns[rows] - columns[rows - lag]).mean(0))
