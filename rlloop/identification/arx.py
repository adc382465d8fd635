"""ARX models by least squares (Ljung, 1999), with their order chosen by cross-validation, and a horizon to suit."""

from typing import NamedTuple

import torch
from torch import Generator, Tensor

from rlloop.models.history import Layout
from rlloop.models.nominal import step_responses

_RIDGE = 1e-5  # on standardised inputs
_NEARLY_STABLE = 1.02  # a plant that grows more slowly than this in a step is taken to be stable, and misjudged
_HISTORIES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48)
_ENOUGH = 16  # where any memory helps, this much filters noise and improves long forecasts, though not the next step
LOOKAHEAD = 12
_FOLDS, _ROWS, _WEIGHTS = 5, 20_000, 1000


class Fit(NamedTuple):
    centre: Tensor  # [Z+A]
    coefficients: Tensor  # [Z+A,O]
    drift: Tensor  # [O]


def products(inputs: Tensor, changes: Tensor, weights: Tensor | float = 1.0) -> Tensor:
    """inputs[M,F], changes[M,O], weights[M,1] -> [1+F,1+F+O], all that a fit needs. Those of several batches add up."""
    table = torch.cat([torch.ones_like(inputs[:, :1]), inputs, changes], 1).double()
    return (table[:, : 1 + inputs.shape[1]] * weights).T @ table


def _standardised(sums: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The means[F+O], the covariances[F,F+O], one over each input's deviation[F,1], and their correlations[F,F]."""
    count = len(sums) - 1
    means = sums[0, 1:] / sums[0, 0]
    moments = sums[1:, 1:] / sums[0, 0] - means[:count, None] * means
    variance = moments.diagonal()
    used = layout.causes().to(sums) * (variance > 1e-13 * means[:count].square() + 1e-30)
    inverse = (used * variance.clamp_min(1e-30).rsqrt())[:, None]
    return means, moments, inverse, inverse * moments[:, :count] * inverse.T + _RIDGE * torch.eye(count).to(sums)


def coefficient_errors(sums: Tensor, layout: Layout, count: int, rng: Generator) -> Tensor:
    """[count,F,O]: draws of a fit's errors, for residuals with a deviation of 1."""
    _, _, inverse, correlations = _standardised(sums, layout)
    values, vectors = torch.linalg.eigh(correlations.nan_to_num(0, 0, 0))
    noise = torch.randn(count, len(values), layout.observed, generator=rng, dtype=sums.dtype)
    return (inverse * vectors * (sums[0, 0] * values.clamp_min(_RIDGE)).rsqrt() @ noise).nan_to_num(0, 0, 0)


def solve(sums: Tensor, layout: Layout) -> Fit:
    (means, moments, inverse, correlations), count = _standardised(sums, layout), len(sums) - 1
    coefficients = inverse * torch.linalg.solve(correlations, inverse * moments[:, count:])
    held = layout.signals.exogenous
    coefficients[:, held], drift = 0, means[count:].index_fill(0, torch.tensor(held).to(sums).long(), 0)
    return Fit(means[:count], _stabilised(coefficients, layout), drift)


def steady_gain(coefficients: Tensor, layout: Layout) -> Tensor:
    """[A,O]: the change that each action adds when it has been held for the whole history."""
    _, _, past, _, now = coefficients.split([*layout.sizes, layout.action_size])
    return now + past.view(-1, layout.action_size, layout.observed).sum(0)


def identify(obs: Tensor, normalised: Tensor, ages: Tensor, known: Tensor, layout: Layout) -> tuple[int, int]:
    """obs[N,O] and normalised[N,A] -> a history and a horizon.

    ages[N] count the earlier rows in a segment, and known[N] is whether the step to the next row was measured.
    Histories are compared by their one-step errors on blocks of time that they were not fitted to. Errors further
    ahead would mislead on a closed loop, whose later actions answer the disturbances.
    """
    channels = layout.observed + layout.action_size
    # A history leaves half of the known steps, and five for each weight.
    usable = [(k, ((ages >= k - 1) & known).nonzero()[:, 0]) for k in _HISTORIES]
    options = [
        (k, rows)
        for k, rows in usable
        if k == 1 or (len(rows) >= max(5 * k * channels, len(usable[0][1]) / 2) and k * channels <= _WEIGHTS)
    ]
    rows = options[-1][1][:: -(-len(options[-1][1]) // _ROWS)]
    changes, errors, fits = (obs[rows + 1] - obs[rows]).double(), {}, {}
    for k, _ in options:
        lagged, shape = rows[:, None] - torch.arange(k), layout._replace(history=k)
        parts = [obs[lagged].flatten(1), normalised[lagged[:, 1:]].flatten(1), 0 * obs[rows], normalised[rows]]
        folds = list(zip(torch.cat(parts, 1).double().chunk(_FOLDS), changes.chunk(_FOLDS), strict=True))
        sums = [products(*fold) for fold in folds]
        whole = torch.stack(sums).sum(0)
        misses = []
        for (inputs, wanted), own in zip(folds, sums, strict=True):
            centre, coefficients, drift = solve(whole - own if len(folds) > 1 else whole, shape)
            misses.append((inputs - centre) @ coefficients + drift - wanted)
        spread = torch.cat(misses).square().mean(0) + 1e-6 * changes.square().mean(0) + 1e-30
        errors[k], fits[k] = float(spread[layout.signals.outputs].log().mean()) / 2, solve(whole, shape)
    best = min(errors.values())
    history = 1 if errors[1] < best + 0.02 else next(k for k in errors if errors[k] < best + 0.01)
    history = history if history == 1 else max(history, *(k for k in errors if k <= _ENOUGH))
    return history, first_horizon(fits[history].coefficients, layout._replace(history=history), obs)


def first_horizon(coefficients: Tensor, layout: Layout, obs: Tensor) -> int:
    """Where tuning starts: `LOOKAHEAD` steps past the slowest action's dead time."""
    responses = step_responses(coefficients, layout, layout.history + LOOKAHEAD)
    sizes = (responses / obs.double().std(0).nan_to_num(1.0).clamp_min(1e-30)).nan_to_num(0, 0, 0).abs().amax(2)
    return int((sizes >= 0.05 * sizes.amax(0)).int().argmax(0).max()) + LOOKAHEAD


def _stabilised(coefficients: Tensor, layout: Layout) -> Tensor:
    size, lags = layout.observed, layout.history
    own = coefficients[: size * lags].view(lags, size, size)[:, layout.signals.outputs][:, :, layout.signals.outputs]
    count = own.shape[1]
    own[0] += torch.eye(count).to(own)
    companion = torch.cat([own.flatten(0, 1), torch.eye(lags * count, (lags - 1) * count).to(own)], 1)
    growth = float(torch.linalg.eigvals(companion).abs().max())
    if not 1 < growth < _NEARLY_STABLE:
        return coefficients
    own *= ((0.9999 / growth) ** torch.arange(1, lags + 1).to(own))[:, None, None]  # which scales every pole alike
    own[0] -= torch.eye(count).to(own)
    outputs = torch.tensor(layout.signals.outputs, device=coefficients.device)
    coefficients[: size * lags].view(lags, size, size)[:, outputs[:, None], outputs] = own
    return coefficients
