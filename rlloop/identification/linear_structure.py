"""Chooses a linear predictor's order, and the dead time and the lags of each input on each output, by BIC."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlloop.identification.prediction_error import Criterion, Objective, fitted, score
from rlloop.identification.predictor import Predictor, Record, Windows

Spans = dict[tuple[int, int], range]  # the lags of each (input, output)
_ORDERS, _AROUND = (1, 2, 3, 4, 6), 6  # lags each side of a rough dead time that a first fit gets
SHORT_DEAD_TIME = 2 * _AROUND
_SCAN_ORDER, _SCAN_TAPS, _SCAN_ROWS, _SCAN_COLUMNS = 12, 4, 20_000, 1500
_WEIGHTS, _NINETY = 400, 2.7  # the most in a linear model; the 90% point of chi-squared
_ROWS = 12_000  # readings, of all outputs together, by which the orders are compared
_SETTLINGS = 2.0  # time constants that a record must span, for an output to count as one that settles
_SLOWEST = 500  # samples: a longer time constant that is in doubt is an integrator, for any plan
_DETECTED = 40.0  # twice the log of the likelihood ratio that a long dead time needs, over a short one


class Linear(NamedTuple):
    predictor: Predictor
    spans: Spans
    dead_times: dict[tuple[int, int], tuple[int, int]]  # the least and the most that the record allows, at 90%


def least_squares(
    record: Record, counted: Tensor, order: int, spans: Mapping[tuple[int, int], Sequence[int]], coupled: bool = True
) -> Predictor:
    """An ARX model, whose filter believes each reading. Unless `coupled`, an output sees no other's past."""
    size = record.outputs.shape[1]
    taps = sorted({(j, lag) for (j, _), lags in spans.items() for lag in lags})
    eye, none = torch.eye(size, dtype=torch.float64), torch.zeros(0, dtype=torch.float64)
    used = torch.tensor([[lag in spans[j, i] for i in range(size)] for j, lag in taps]).view(-1, size)
    linked = eye + coupled > 0
    free = torch.cat([linked.repeat(order, 1), used, torch.ones(1, size, dtype=torch.bool)])
    network = (none.view(len(free), 0), none.view(0, 0), none.view(0, size))
    observer = (linked.repeat(1, order + 1), torch.eye(size, (order + 1) * size).double(), 0 * eye[0])
    predictor = Predictor(order, torch.tensor(taps), free, free.double() * 0, *network, *observer, eye.sum(0))
    rows = _steps(record, counted)
    regressors, changes = predictor.regressors(record, rows), record.outputs[rows + 1] - record.outputs[rows]
    gram, moments = regressors.T @ regressors, regressors.T @ changes
    for i, own in enumerate(free.T):
        predictor.linear[own, i] = _solved(gram, moments[:, i], own.nonzero()[:, 0])
    return predictor


def rough_dead_times(record: Record, counted: Tensor, longest: int) -> dict[tuple[int, int], int]:
    """Where a few lags of each input help a high-order autoregression most, the other inputs' being where they are."""
    rows, (size, inputs) = _steps(record, counted), (record.outputs.shape[1], record.inputs.shape[1])
    longest = min(longest, record.usual_length // 6, _SCAN_COLUMNS // inputs)
    order = max(min(_SCAN_ORDER, len(rows) // (20 * size)), 1)
    lags = torch.arange(longest + _SCAN_TAPS)
    columns = [record.inputs[record.past(rows, lags)].mT.flatten(1), record.outputs[rows + 1]]
    table = torch.cat([*columns, record.outputs[record.past(rows, torch.arange(order))].flatten(1)], 1)
    table -= table.mean(0)
    gram, first, found = table.T @ table, inputs * len(lags), dict.fromkeys(product(range(inputs), range(size)), 0)
    for _, (j, i) in product(range(2), found):
        others = [k * len(lags) + found[k, i] + tap for k in range(inputs) if k != j for tap in range(_SCAN_TAPS)]
        fixed = torch.tensor([*others, *range(first + size, len(gram))]).expand(longest + 1, -1)
        own = torch.cat([j * len(lags) + lags.unfold(0, _SCAN_TAPS, 1), fixed], 1)
        left = gram[first + i, first + i] - (_solved(gram, gram[:, first + i], own) * gram[own, first + i]).sum(1)
        misfit = len(rows) / record.interval * left.clamp_min(1e-12 * len(rows)).log()
        found[j, i] = int((misfit + _DETECTED * (lags[: longest + 1] > SHORT_DEAD_TIME)).argmin())
    return found


def best_linear(record: Record, criterion: Criterion, longest: int) -> Linear:
    """`longest` is the most dead time."""
    every, size = torch.ones_like(record.ages, dtype=torch.bool), record.outputs.shape[1]
    around = min(_AROUND, max(int(record.measured.sum(0).min()) // (20 * record.inputs.shape[1]), 1))
    rough = rough_dead_times(record, every, longest)
    wide = {pair: range(0 if lag <= 2 * around else lag - around, lag + around + 2) for pair, lag in rough.items()}
    found: list[tuple[float, Linear]] = []
    lower: dict[bool, Predictor] = {}
    for order in _ORDERS:
        for coupled in (False, True)[: min(size, 2)]:
            predictor = least_squares(record, every, order, wide, coupled)
            train = criterion.windows(predictor, record, every, _ROWS * len(predictor.flat()))
            count = float(train.weights.sum()) / train.overlap
            if found and len(predictor.flat()) > min(_WEIGHTS, count / 4):
                continue
            predictor = fitted(_stable(predictor, train), train, 3)
            if coupled in lower and score(padded := _padded(lower[coupled], predictor), train) < score(
                predictor, train
            ):
                predictor = fitted(padded, train, 3)  # that was a local minimum
            lower[coupled], linear = predictor, _pruned(predictor, wide, train, math.log(count))
            train = criterion.windows(linear.predictor, record, every, _ROWS * len(linear.predictor.flat()))
            predictor = fitted(_stable(linear.predictor, train), train, 3)
            bic = 2 * count * score(predictor, train) + math.log(count) * len(predictor.flat())
            found.append((bic, linear._replace(predictor=predictor)))
        if order > min(found, key=lambda one: one[0])[1].predictor.order + (order < 3):
            break
    return min(found, key=lambda one: one[0])[1]


def _padded(lower: Predictor, higher: Predictor) -> Predictor:
    """The `lower` one's predictions, at the order of the `higher`."""
    lags, size = lower.order * lower.outputs, lower.outputs
    more = higher.order * size - lags
    linear = torch.cat([pad(lower.linear[:lags], (0, 0, 0, more)), lower.linear[lags:]])
    gain = torch.cat(
        [lower.gain[:, :lags], lower.gain[:, lags - size : lags].repeat(1, more // size), lower.gain[:, lags:]], 1
    )
    return replace(higher, linear=linear, gain=gain, fading=lower.fading)


def _stable(predictor: Predictor, train: Windows) -> Predictor:
    """With its own filter, or a plain one if a change of the model has made that worse."""
    shifting = pad(predictor.arx_gain[:, : predictor.outputs].repeat(1, predictor.order), (0, predictor.outputs))
    options = (replace(predictor, gain=gain) for gain in (predictor.gain, predictor.arx_gain, shifting))
    return min(options, key=lambda one: score(one, train))


def _pruned(predictor: Predictor, spans: Spans, train: Windows, price: float) -> Linear:
    """Keeps the run of lags of each pair that is best by Wald's test, at `price` for each coefficient.

    An output whose own level has no significant effect, and does not settle within the record, is an integrator.
    """
    objective, flat, places = Objective(predictor, train), predictor.flat(), predictor.free.nonzero()
    objective.linearised(flat)
    covariance, kept, spans, dead_times = (
        objective.covariance(),
        torch.ones(len(places), dtype=torch.bool),
        {**spans},
        {},
    )
    taps = pad(predictor.taps, (0, 0, predictor.order * predictor.outputs, 1), value=-1)[places[:, 0]]

    def wald(dropped: Tensor) -> float:
        return float(flat[dropped] @ _solved(covariance, flat, dropped)) if len(dropped) else 0.0

    def drop(dropped: Tensor) -> None:
        kept[dropped], shift = (
            False,
            torch.linalg.pinv(covariance[dropped][:, dropped], hermitian=True) @ covariance[dropped],
        )
        flat.sub_(flat[dropped] @ shift)
        covariance.sub_(covariance[:, dropped] @ shift)

    for (j, i), wide in spans.items():
        own = ((taps[:, 0] == j) & (places[:, 1] == i)).nonzero()[:, 0]
        options = [range(a, b) for a in wide for b in range(a + 1, wide.stop + 1)]
        others = {span: own[(taps[own, 1] < span.start) | (taps[own, 1] >= span.stop)] for span in options}
        losses = {span: wald(dropped) + price * len(span) for span, dropped in others.items()}
        spans[j, i] = best = min(losses, key=losses.__getitem__)
        starts = [span.start for span, loss in losses.items() if loss <= losses[best] + price + _NINETY] or [best.start]
        dead_times[j, i] = min(starts), max(starts)
        drop(others[best])
    for level in (places[:, 0] == places[:, 1]).nonzero():
        i = int(places[level, 1])
        changes = predictor.moved(flat).linear[i : predictor.order * predictor.outputs : predictor.outputs, i][1:]
        slowest = min(float(train.weights[..., i].sum()) / _SETTLINGS, _SLOWEST)
        if wald(level) < _NINETY and -flat[level] * slowest < 1 - changes.sum():
            drop(level)
    free = predictor.free.masked_scatter(predictor.free, kept)
    rows, lags = free.any(1), predictor.order * predictor.outputs
    rows[:lags] = True
    moved, taps = predictor.moved(flat), predictor.taps[rows[lags:-1]]
    pruned = replace(moved, taps=taps, free=free[rows], linear=(moved.linear * free)[rows], basis=predictor.basis[rows])
    return Linear(pruned, spans, dead_times)


def _steps(record: Record, counted: Tensor) -> Tensor:
    rows = ((record.ages[1:] > 0) & counted[1:]).nonzero()[:, 0]
    return rows[:: len(rows) // _SCAN_ROWS + 1]


def _solved(gram: Tensor, moments: Tensor, own: Tensor) -> Tensor:
    """Least squares on the columns own[*,K] -> [*,K]"""
    matrix = gram[own[..., None], own[..., None, :]]
    ridge = torch.diag_embed(1e-10 * matrix.diagonal(dim1=-1, dim2=-2).abs() + 1e-100)
    return torch.linalg.solve_ex(matrix + ridge, moments[own][..., None]).result[..., 0].nan_to_num(0, 0, 0)
