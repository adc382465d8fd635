"""Estimates across seeds."""

import numpy as np

from rlloop.support.errors import require


def interquartile_mean(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """values[seeds,*] -> the mean of the middle half, and its 95% percentile bootstrap interval; each [*]."""
    stats = require("scipy.stats", "plots")

    def statistic(sample: np.ndarray, axis: int) -> np.ndarray:
        return stats.trim_mean(sample, 0.25, axis)

    centre = statistic(values, 0)
    if len(values) < 2:
        return centre, centre, centre
    result = stats.bootstrap((values,), statistic, n_resamples=2000, batch=100, method="percentile", random_state=0)
    low, high = result.confidence_interval
    return centre, low, high


def first_reaching(curve: np.ndarray, threshold: float) -> np.ndarray:
    """curve[evaluations,3] -> the step and the seconds of the first evaluation at the threshold; inf if none."""
    reached = curve[curve[:, 2] >= threshold]
    return reached[0, :2] if len(reached) else np.full(2, np.inf)
