"""Nonlinear least squares by Levenberg-Marquardt, with Marquardt's scaling (More, 1978)."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

_TRIES = 10  # dampings in one iteration


def levenberg_marquardt(
    cost: Callable[[Tensor], float],
    linearised: Callable[[Tensor], tuple[Tensor, Tensor]],
    start: Tensor,
    tolerance: float = 1e-5,
) -> Iterator[Tensor]:
    """Gives each better parameters[P], until a step gains less than `tolerance` of the cost.

    `cost` is the sum of squared residuals r, and `linearised` gives J'J[P,P] and J'r[P] for their Jacobian J.
    """
    parameters, least, damping = start, cost(start), 1e-5
    while True:
        (curvature, gradient), before = (x.nan_to_num(0, 0, 0) for x in linearised(parameters)), least
        scale = (curvature.diagonal() + 1e-14 * curvature.diagonal().max() + 1e-300).rsqrt()
        values, vectors = torch.linalg.eigh(scale[:, None] * curvature * scale)
        for attempt in range(_TRIES):
            trial = parameters - scale * (vectors @ (vectors.T @ (scale * gradient) / (values.abs() + damping)))
            if (tried := cost(trial)) < least:
                parameters, least, damping = trial, tried, max(damping / (3 if attempt else 10), 1e-12)
                yield parameters
                break
            damping *= 3 * 2**attempt
        if not least < (1 - tolerance * (damping < 1e-4)) * before:
            return
