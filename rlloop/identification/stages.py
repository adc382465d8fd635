"""From a linear predictor to the best one. Each stage must do better than the last on held-out blocks.

Under feedback, later actions answer the disturbances, which biases a fit to simulations. So that is made only where
the loop was open, or where there is next to no disturbance.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from rlloop.identification.linear_structure import SHORT_DEAD_TIME, Linear, least_squares
from rlloop.identification.prediction_error import Criterion, Part, fitted, kurtosis, robust_score, score
from rlloop.identification.predictor import Predictor, Record
from rlloop.models.nominal import UNITS

_EARNS = 0.05  # the share of the held-out error that a more complex model must take off
_EXACT = 0.05  # a simulation's error, in deviations, below which feedback cannot bias a fit to it by much
_BLIND = 0.8  # and that above which a linear model explains next to nothing
_ROWS_PER_WEIGHT, _WEIGHTS = 8, 300  # of a network
_SHORT, _LONGER, _LONGEST = 100, 8, 4000  # steps of the first simulations, their growth in a stage, and their most
_FILTERED = 500  # the most steps of a window: a short one would favour filters that forget their start quickly
_PLAINER = 3  # orders that it is worth to be affine in the inputs, which extrapolates better
_PROMISING = 0.35  # a gain in the logarithm of the fitted error that overfitting alone seldom gives
_HEAVY_TAILS = 9.0  # a kurtosis, of which Gaussian noise has 3
_FEW, _FOLDS, _BLOCKS = 2000, 4, 9  # readings, below which there are this many folds; the later folds' blocks
_UNITS = UNITS // _FOLDS
_TRIAL, _THOROUGH = 10**6, 8 * 10**6  # errors times parameters: in the fit of a candidate, and of the one chosen
_RAW = Criterion(0, 1)


class Shape(NamedTuple):
    """Of a network."""

    order: int
    affine: bool  # whether it sees only the outputs, so that the inputs act linearly
    cubic: bool = False  # whether it starts as a smooth polynomial, and not as a sum of saturations


class Chosen(NamedTuple):
    tested: Predictor  # fitted without the held-out rows
    linear: Predictor  # and so is this
    final: Predictor
    simulations: int  # their length, or 0 for a fit to one step


def one_step(record: Record) -> Criterion:
    return Criterion(
        min(32 + 3 * record.interval, record.usual_length // 10), min(max(len(record.ages) // 8, 100), _FILTERED)
    )


def choose(record: Record, held: Tensor, linear: Linear, open_loop: bool | None, rng: Generator) -> Chosen:
    """held[N] marks the rows that judge the stages. `open_loop` is None for a log whose model is to close a loop."""
    folds = [held]
    if record.measured.sum(0).min() < _FEW:  # a few blocks may all be calm, so each row is held out in turn
        blocks = (~held).cumsum(0) * _BLOCKS // (int((~held).sum()) + 1)
        folds += [~held & (blocks % (_FOLDS - 1) == fold) for fold in range(_FOLDS - 1)]
    if open_loop is not None:
        short = Criterion(12 + 4 * record.interval, min(_SHORT * record.interval, len(held) // 8), simulates=True)
        long = replace(short, length=min(_LONGEST, len(held) // 4))
        chosen = _Search(record, folds, linear, short, long, rng).run()
        if open_loop or score(chosen.tested, short.windows(chosen.tested, record, held)) < math.log(_EXACT):
            return chosen
    return _Search(record, folds, linear, one_step(record), one_step(record), rng).run()


class _Candidate(NamedTuple):
    error: float  # the logarithm of the held-out one
    members: list[Predictor]  # each fitted without one fold
    fitted_to: Criterion

    def or_better(self, other: "_Candidate", by: float = _EARNS) -> "_Candidate":
        return other if other.error < self.error - by else self


@dataclass
class _Search:
    record: Record
    folds: list[Tensor]
    linear: Linear
    fitting: Criterion
    judging: Criterion
    rng: Generator

    def run(self) -> Chosen:
        record, held = self.record, self.folds[0]
        best = plain = self._fitted([self.linear.predictor] * len(self.folds), one_step(record), 2)
        if self.fitting.simulates:
            best = best.or_better(self._fitted(list(map(_white, plain.members)), self.fitting, 3))
        best = best.or_better(self._network(best), _EARNS * (len(self.folds) == 1))  # bagging adds as much again
        while best.fitted_to.simulates and (length := _LONGER * best.fitted_to.length) <= self.judging.length:
            refined = self._fitted(best.members, replace(self.fitting, length=length), 2, "dynamics", 3 * _TRIAL)
            if (best := best.or_better(refined)) is not refined:
                break
        tested, final = best.members[0], self._final(best)
        if best.fitted_to.simulates:  # control needs a filter for the disturbances, which such a fit leaves out
            tested, final = self._with_filter(tested, ~held), self._with_filter(final, held | True)
        return Chosen(tested, plain.members[0], final, best.fitted_to.length * best.fitted_to.simulates)

    def _promising(self, shape: Shape, rival: Predictor) -> bool:
        """Whether one network fits the first fold, or the rows outside it, clearly better. Most plants stop here."""
        held = self.folds[0]
        windows = self.judging.windows(rival, self.record, held | True)
        if not self.fitting.simulates and kurtosis(rival, windows) > _HEAVY_TAILS:  # a few large moves show the curve
            return True
        if (network := self._started(shape, ~held)) is None:
            return False
        network = fitted(network, self.fitting.windows(network, self.record, ~held, _TRIAL), 2)
        unseen, seen = (self._error(rival, rows) - self._error(network, rows) for rows in (held, ~held))
        return unseen > _EARNS * (0.5 if len(self.folds) == 1 else 3) or seen > _PROMISING

    def _final(self, best: _Candidate) -> Predictor:
        """The mean of the folds' networks, as in bagging, if that is sound. Otherwise a fit to all rows."""
        every, criterion = self.folds[0] | True, best.fitted_to
        bagged = len(best.members) > 1 and len(best.members[0].readout)
        if bagged and self._error(mean := _mean(best.members), every) < best.error:
            return mean
        start = min(best.members, key=lambda one: self._error(one, every))
        train = criterion.windows(start, self.record, every, _THOROUGH)
        final = fitted(start, train, 1 if len(start.readout) else 3, "dynamics" if criterion.simulates else "all")
        return min(final, start, key=lambda one: self._error(one, every))

    def _fitted(
        self, starts: list[Predictor], criterion: Criterion, rounds: int, part: Part = "all", work: int = _TRIAL
    ) -> _Candidate:
        members = [
            fitted(start, criterion.windows(start, self.record, ~fold, work), rounds, part)
            for start, fold in zip(starts, self.folds, strict=True)
        ]
        squares = [math.exp(2 * self._error(*pair)) for pair in zip(members, self.folds, strict=True)]
        return _Candidate(math.log(sum(squares) / len(squares)) / 2, members, criterion)

    def _error(self, predictor: Predictor, rows: Tensor) -> float:
        windows = self.judging.windows(predictor, self.record, rows)
        return (score if self.judging.simulates else robust_score)(predictor, windows)

    def _with_filter(self, predictor: Predictor, rows: Tensor) -> Predictor:
        coloured = replace(predictor, corrected=predictor.corrected | True)
        coloured = fitted(coloured, one_step(self.record).windows(predictor, self.record, rows, _TRIAL), 2, "filter")
        harm = self._error(coloured, rows) - self._error(predictor, rows)
        return coloured if harm < _EARNS / 2 else predictor

    def _network(self, rival: _Candidate) -> _Candidate:
        """Tries each kind at one order, and then the best kind at others."""
        simulates, tried = self.fitting.simulates, dict[Shape, _Candidate]()
        order = min(max(self.linear.predictor.order, 3), 4) if simulates else 2

        def best_after(*shapes: Shape) -> Shape:
            for shape in shapes:
                starts = [one for fold in self.folds if (one := self._started(shape, ~fold)) is not None]
                tried[shape] = self._fitted(starts, self.fitting, 3) if starts else rival
            return min(tried, key=lambda shape: tried[shape].error + _EARNS * (shape.order - _PLAINER * shape.affine))

        if rival.error > math.log(_BLIND):  # then its dead times are chance, as they are where the effect is even
            lags = self.linear.spans
            self.linear = Linear(self.linear.predictor, dict.fromkeys(lags, range(1)), dict.fromkeys(lags, (0, 0)))
        if not self._promising(Shape(order, False), rival.members[0]):
            return rival
        best_after(Shape(order, True), Shape(order, False))
        shape = best_after(Shape(order, False, True))
        best = tried[best_after(*(shape._replace(order=other) for other in (order - 1, order + 1 + simulates)))]
        return best.or_better(self._fitted(best.members, self.fitting, 3, work=3 * _TRIAL), 0)

    def _started(self, shape: Shape, rows: Tensor) -> Predictor | None:
        """After a fit to the raw readings, which is quick and cannot diverge."""
        record = self.record
        if record.interval > 1:  # most of its readings are interpolated
            return _with_network(self.linear.predictor, record, shape, self.rng)
        # Under feedback, further lags of an action would let a network learn the controller.
        spans = {pair: [*range(lags.start, lags.start + shape.order)] for pair, lags in self.linear.spans.items()}
        for pair, (least, _) in self.linear.dead_times.items() if self.fitting.simulates else ():
            first = least if least > SHORT_DEAD_TIME else 0
            spans[pair] = sorted({*range(first, first + shape.order), *self.linear.spans[pair]})
        if (network := _with_network(least_squares(record, rows, shape.order, spans), record, shape, self.rng)) is None:
            return None
        network = fitted(network, _RAW.windows(network, record, rows, _TRIAL), 4 if shape.cubic else 2, "dynamics")
        if not self.fitting.simulates:
            return network
        brief = Criterion(0, self.fitting.length // _LONGER + 2, simulates=True)  # a longer one might diverge at first
        return fitted(_white(network), brief.windows(network, record, rows, _TRIAL), 1, "dynamics")


def _mean(networks: list[Predictor]) -> Predictor:
    """Of networks of one shape, as one wider network."""
    columns = zip(*((one.linear, one.gain, one.fading) for one in networks), strict=True)
    linear, gain, fading = (torch.stack(column).mean(0) for column in columns)
    hidden, readout = torch.cat([one.hidden for one in networks], 1), torch.cat([one.readout for one in networks])
    return replace(networks[0], linear=linear, gain=gain, fading=fading, hidden=hidden, readout=readout / len(networks))


def _white(predictor: Predictor) -> Predictor:
    """Without the coloured noise, in which a simulation could hide a wrong gain."""
    corrected = predictor.corrected & (torch.arange(predictor.gain.shape[1]) < predictor.order * predictor.outputs)
    return replace(predictor, corrected=corrected, gain=predictor.gain * corrected)


def _with_network(base: Predictor, record: Record, shape: Shape, rng: Generator) -> Predictor | None:
    """With a hidden layer that adds nothing yet, if the rows afford one. It sees levels and changes, standardised."""
    rows, lags, size = torch.arange(len(record.ages)), base.order * base.outputs, base.outputs
    regressors = base.regressors(record, rows[:: len(rows) // 20_000 + 1])
    basis, follows = torch.eye(regressors.shape[1]).double(), (base.taps.diff(dim=0) == torch.tensor([0, 1])).all(1)
    basis[lags:-1, lags:-1] -= follows.double().diag(1)
    seen = (regressors @ basis)[:, :-1]
    basis[-1, :-1] = -seen.mean(0)
    basis[:, :-1] /= seen.std(0).where(seen.std(0) > 1e-12, math.inf)
    basis = torch.cat([basis[:, :lags], basis[:, -1:]], 1) if shape.affine else basis
    weights, features = min(int(record.measured[rows].sum()) // _ROWS_PER_WEIGHT, _WEIGHTS), basis.shape[1]
    if (units := min(weights // (features + size), _UNITS // (1 + shape.affine))) < 2:
        return None
    width, reach = (0.3, 10.0) if shape.cubic else (1.0, 1.0)  # of the priors
    hidden = torch.randn(features, units, generator=rng, dtype=torch.float64) * width / features**0.5
    changes = record.outputs.diff(dim=0)[record.ages[1:] > 0].std(0) + 1e-12
    precisions = torch.cat([changes.new_full((features,), width), reach * changes]) ** -2
    network = replace(base, basis=basis, hidden=hidden, readout=hidden.new_zeros(units, size), precisions=precisions)
    return replace(network, skip=1.0, free=base.free | True) if shape.cubic else network
