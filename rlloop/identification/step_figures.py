"""Each pair's gain, dead time and time constant, with 90% intervals from the linear fit's covariance."""

from typing import Any

import torch
from torch import Generator, Tensor

from rlloop.identification.linear_structure import Linear
from rlloop.identification.prediction_error import Objective
from rlloop.identification.predictor import Predictor, Windows

_DRAWS, _STEPS = 400, 3000
_QUANTILES = (0.05, 0.95)
_WIDER = 1.2  # the covariance takes the order and the lags as given, though the same rows chose them


def step_figures(linear: Linear, train: Windows, rng: Generator) -> dict[tuple[int, int], dict[str, Any]]:
    """By (input, output), standardised and in samples. Each figure is [low, estimate, high].

    An output that does not settle has no gain or time constant. If it integrates, it has a ramp rate.
    Intervals leave out draws that diverge: the log hardly fixes a pole that a zero nearly cancels, so some draws put
    it outside the unit circle, where the covariance no longer describes the fit.
    """
    predictor, flat = linear.predictor, linear.predictor.flat()
    (objective := Objective(predictor, train)).linearised(flat)
    count = int(predictor.free.sum())
    values, vectors = torch.linalg.eigh(objective.covariance()[:count, :count].nan_to_num(0, 0, 0))
    noise = torch.randn(_DRAWS, count, generator=rng, dtype=torch.float64) * values.clamp_min(0).sqrt()
    draws = predictor.linear.repeat(1 + _DRAWS, 1, 1)
    draws[1:, predictor.free] += _WIDER * noise @ vectors.T
    figures = {}
    for j in predictor.taps[:, 0].unique().tolist():
        responses = _responses(predictor, draws, j)
        for i, response in enumerate(responses.unbind(2)):
            start, (least, most) = linear.spans[j, i].start, linear.dead_times[j, i]
            own: dict[str, Any] = {"gain": None, "dead_time": [least, start, most], "time_constant": None}
            rates = response.diff(dim=0)[[_STEPS // 2, -1]]
            settles = rates[1].abs() * _STEPS < 0.05 * response[-1].abs()
            ramps = (rates[1] / rates[0] - 1).abs() < 0.01
            if settles[0]:
                response = response[:, settles | (rates[1].abs() < rates[0].abs())]
                reached = (response / response[-1] >= 0.632).int().argmax(0).clamp_min(1)[None]
                before, after = (response.gather(0, reached + k)[0] / response[-1] for k in (-1, 0))
                times = reached[0] - (after - 0.632) / (after - before) - start
                own |= {"gain": _interval(response[-1]), "time_constant": _interval(times.clamp_min(0))}
            elif ramps[0]:
                own["ramp_rate"] = _interval(rates[1, ramps])
            figures[j, i] = own
    return figures


def _responses(predictor: Predictor, draws: Tensor, j: int) -> Tensor:
    """draws[D,F+1,Y] of the linear part -> the outputs[1+steps,D,Y] from rest, after input j rises by 1."""
    lags, size = predictor.order * predictor.outputs, predictor.outputs
    onward = predictor.differencing @ draws[:, :lags] + torch.eye(lags, size)
    transition = torch.cat([onward, torch.eye(lags, lags - size).expand(len(draws), -1, -1)], 2)
    state, drive, outputs = draws.new_zeros(len(draws), 1, lags), draws.new_zeros(len(draws), 1, lags), []
    taps = {lag: lags + k for k, (own, lag) in enumerate(predictor.taps.tolist()) if own == j}
    for step in range(1 + _STEPS):
        outputs.append(state[:, 0, :size].clone())
        if step in taps:
            drive[:, 0, :size] += draws[:, taps[step]]
        state = torch.baddbmm(drive, state, transition)
    return torch.stack(outputs)


def _interval(draws: Tensor) -> list[float]:
    low, high = draws.nan_to_num(0).quantile(draws.new_tensor(_QUANTILES)).tolist()
    return [min(low, float(draws[0])), float(draws[0]), max(high, float(draws[0]))]
