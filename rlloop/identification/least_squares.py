"""Nonlinear least squares by Levenberg-Marquardt, with Marquardt's scaling (More, 1978)."""

from collections.abc import Callable

import torch
from torch import Tensor

_TOLERANCE, _TRIES = 1e-5, 12  # the relative gain at which it stops; dampings tried in one iteration


def levenberg_marquardt(
    residuals: Callable[[Tensor], Tensor], jacobian: Callable[[Tensor, Tensor], Tensor], start: Tensor, iterations: int
) -> Tensor:
    """`residuals` maps parameters[P] to [M], and `jacobian` maps those two to [M,P]."""
    parameters, errors, damping = start, residuals(start), 1e-2
    for _ in range(iterations):
        matrix, cost = jacobian(parameters, errors).nan_to_num(0, 0, 0), errors @ errors
        curvature, gradient = matrix.T @ matrix, matrix.T @ errors
        scale = torch.diag(curvature.diagonal() + 1e-12 * curvature.diagonal().max() + 1e-300)
        for _ in range(_TRIES):
            trial = parameters - torch.linalg.solve(curvature + damping * scale, gradient)
            if (tried := residuals(trial)) @ tried < cost:
                parameters, errors, damping = trial, tried, max(damping / 5, 1e-10)
                break
            damping *= 5
        if not errors @ errors < (1 - _TOLERANCE) * cost:
            break
    return parameters
