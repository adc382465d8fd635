"""Estimates across seeds, and across tasks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

ENOUGH = 5  # seeds, below which a bootstrap's interval is far too narrow
_RESAMPLES = 2000


class Estimate(NamedTuple):
    centre: np.ndarray
    low: np.ndarray
    high: np.ndarray
    band: str  # what low and high are


def across_seeds(values: np.ndarray) -> Estimate:
    """values[seeds,*] -> their interquartile mean, each [*]."""
    centre = _middle_half(values.T)
    if len(values) < ENOUGH:
        return Estimate(centre.T, values.min(0), values.max(0), "range of seeds" if len(values) > 1 else "")
    resampled = _middle_half(values.T[..., _picks(len(values), np.random.default_rng(0))])
    low, high = np.percentile(resampled, [2.5, 97.5], -1)
    return Estimate(centre.T, low.T, high.T, "95% interval")


def across_tasks(scores: Sequence[np.ndarray]) -> dict[str, Estimate]:
    """Each task's scores[seeds] -> their mean and interquartile mean, in which each task weighs the same.

    The bootstrap is stratified: it draws seeds within each task (Agarwal et al., 2021).
    """
    rng, weights = np.random.default_rng(0), np.concatenate([np.full(len(own), 1 / len(own)) for own in scores])
    samples = np.vstack([np.concatenate(scores), np.hstack([own[_picks(len(own), rng)] for own in scores])])
    enough, estimates = min(map(len, scores)) >= ENOUGH, {}
    for name, figures in (("mean", np.average(samples, 1, weights)), ("IQM", _middle_half(samples, weights))):
        low, high = np.percentile(figures[1:], [2.5, 97.5]) if enough else figures[[0, 0]]
        estimates[name] = Estimate(figures[0], low, high, "95% interval" if enough else "")
    return estimates


def first_reaching(curve: np.ndarray, threshold: float) -> np.ndarray:
    """curve[evaluations,3] -> the step and the seconds of the first evaluation at the threshold; inf if none."""
    reached = curve[curve[:, 2] >= threshold]
    return reached[0, :2] if len(reached) else np.full(2, np.inf)


def _picks(count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.integers(count, size=(_RESAMPLES, count))


def _middle_half(values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """[*,N] -> [*]: the mean of the values that lie wholly or partly between the quartiles."""
    order = values.argsort(-1)
    shares = (np.ones(values.shape[-1]) if weights is None else weights)[order]
    upto = shares.cumsum(-1) / shares.sum(-1, keepdims=True)
    kept = shares * (upto > 0.25 + 1e-9) * (upto - shares / shares.sum(-1, keepdims=True) < 0.75 - 1e-9)
    return (np.take_along_axis(values, order, -1) * kept).sum(-1) / kept.sum(-1)
