"""From a linear predictor to the best one. Each stage must do better than the last on held-out blocks.

Under feedback, later actions answer the disturbances, which biases a fit to simulations. So that is made only where
the loop was open, or where there is next to no disturbance.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from rlloop.identification.linear_structure import Linear, least_squares
from rlloop.identification.prediction_error import Criterion, Part, fitted, score
from rlloop.identification.predictor import Predictor, Record
from rlloop.models.nominal import UNITS

_EARNS = 0.05  # the share of the held-out error that a more complex model must take off
_EXACT = 0.05  # a simulation's error, in deviations, below which feedback cannot bias a fit to it by much
_ROWS_PER_WEIGHT, _WEIGHTS = 16, 300  # of a network
_SHORT, _LONGER, _LONGEST = 100, 8, 4000  # steps of the first simulations, their growth in a stage, and their most
_FILTERED = 500  # steps of a window: a shorter one would favour filters that forget their start quickly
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
    interval = record.interval
    return Criterion(min(32 + 3 * interval, record.usual_length // 10), _FILTERED, rows=8000 * interval)


def choose(record: Record, held: Tensor, linear: Linear, open_loop: bool | None, rng: Generator) -> Chosen:
    """held[N] marks the rows that judge the stages. `open_loop` is None for a log whose model is to close a loop."""
    filtered, every = one_step(record), held | True
    short = Criterion(12 + 4 * record.interval, min(_SHORT * record.interval, len(held) // 8), True, 12_000 * record.interval)
    exact = score(linear.predictor, short.windows(linear.predictor, record, every)) < math.log(_EXACT)
    long = replace(short, length=min(_LONGEST, len(held) // 4), rows=40_000)
    simulates = open_loop is not None and (open_loop or exact)
    search = _Search(record, held, linear, *((short, long) if simulates else (filtered, filtered)), rng)
    best = plain = search.fit(linear.predictor, filtered, 2)
    fitted_to = filtered
    if search.fitting.simulates and search.beats(simulated := search.fit(_white(plain), short, 3), best):
        best, fitted_to = simulated, short
    if (network := search.network(best)) is not None:
        best, fitted_to = network, search.fitting
    while fitted_to.simulates and _LONGER * fitted_to.length <= long.length:
        longer = replace(long, length=_LONGER * fitted_to.length)
        if not search.beats(refined := search.fit(best, longer, 2, "dynamics"), best):
            break
        best, fitted_to = refined, longer
    part: Part = "dynamics" if fitted_to.simulates else "all"
    final = fitted(best, replace(fitted_to, rows=3 * fitted_to.rows).windows(best, record, every), 2, part)
    whole = search.judging.windows(best, record, every)
    final = min(final, best, key=lambda one: score(one, whole))
    if fitted_to.simulates:  # control needs a filter for the disturbances, which such a fit leaves out
        best, final = (search.with_filter(one, rows) for one, rows in ((best, ~held), (final, every)))
    return Chosen(best, plain, final, fitted_to.length * fitted_to.simulates)


@dataclass
class _Search:
    record: Record
    held: Tensor
    linear: Linear
    fitting: Criterion
    judging: Criterion
    rng: Generator

    def fit(self, predictor: Predictor, criterion: Criterion, rounds: int, part: Part = "all") -> Predictor:
        return fitted(predictor, criterion.windows(predictor, self.record, ~self.held), rounds, part)

    def error(self, predictor: Predictor) -> float:
        return score(predictor, self.judging.windows(predictor, self.record, self.held))

    def beats(self, one: Predictor, other: Predictor, by: float = _EARNS) -> bool:
        return self.error(one) < self.error(other) - by

    def with_filter(self, predictor: Predictor, rows: Tensor) -> Predictor:
        coloured = replace(predictor, corrected=predictor.corrected | True)
        coloured = fitted(coloured, one_step(self.record).windows(predictor, self.record, rows), 2, "filter")
        return predictor if self.beats(predictor, coloured, _EARNS / 2) else coloured

    def network(self, rival: Predictor) -> Predictor | None:
        """Tries each kind at one order, and then the best kind at others. A short record affords more starts."""
        order, starts = min(max(self.linear.predictor.order, 2), 4), min(max(4000 // len(self.held), 1), 4)
        tried: list[tuple[float, Shape, Predictor]] = []

        def best_after(*shapes: Shape) -> tuple[float, Shape, Predictor]:
            for shape in shapes * starts:
                if (network := self._started(shape)) is not None:
                    tried.append((self.error(network) - _EARNS * shape.affine, shape, network))
                    print(shape, math.exp(self.error(network)), math.exp(self.error(rival))) if V else None
            return min(tried, key=lambda one: one[0], default=(math.inf, shapes[0], rival))

        _, shape, network = best_after(Shape(order, True), Shape(order, False))
        if not self.beats(network, rival, _EARNS / 2):
            return None
        shape = best_after(Shape(order, False, True))[1]
        network = best_after(*(shape._replace(order=other) for other in (order - 1, order + 1 + order // 3)))[2]
        longer = self.fit(network, replace(self.fitting, rows=3 * self.fitting.rows // 2), 5)
        network = min(longer, network, key=self.error)
        return network if self.beats(network, rival) else None

    def _started(self, shape: Shape) -> Predictor | None:
        record, rows = self.record, ~self.held
        starts = {pair: lags.start if lags.start > 2 else 0 for pair, lags in self.linear.spans.items()}
        spans = {pair: range(a, max(a + shape.order, self.linear.spans[pair].start + 1)) for pair, a in starts.items()}
        # Regressors that are interpolated would mislead, so there the fitted linear model is the start.
        base = self.linear.predictor if record.interval > 1 else least_squares(record, rows, shape.order, spans)
        if (network := _with_network(base, record, rows, shape, self.rng)) is None:
            return None
        network = (
            network if record.interval > 1 else self.fit(_white(network), _RAW, 5 if shape.cubic else 3, "dynamics")
        )
        network = replace(network, corrected=base.corrected)
        return self.fit(_white(network) if self.fitting.simulates else network, self.fitting, 2)


V = False


def _white(predictor: Predictor) -> Predictor:
    """Without the coloured noise, in which a simulation could hide a wrong gain."""
    corrected = predictor.corrected & (torch.arange(predictor.gain.shape[1]) < predictor.order * predictor.outputs)
    return replace(predictor, corrected=corrected, gain=predictor.gain * corrected)


def _with_network(base: Predictor, record: Record, counted: Tensor, shape: Shape, rng: Generator) -> Predictor | None:
    """With a hidden layer that adds nothing yet, if the rows afford one. It sees levels and changes, standardised."""
    rows, lags, size = counted.nonzero()[:, 0], base.order * base.outputs, base.outputs
    regressors = base.regressors(record, rows[:: len(rows) // 20_000 + 1])
    basis, follows = torch.eye(regressors.shape[1]).double(), (base.taps.diff(dim=0) == torch.tensor([0, 1])).all(1)
    basis[lags:-1, lags:-1] -= follows.double().diag(1)
    seen = (regressors @ basis)[:, :-1]
    basis[-1, :-1] = -seen.mean(0)
    basis[:, :-1] /= seen.std(0).where(seen.std(0) > 1e-12, math.inf)
    basis = torch.cat([basis[:, :lags], basis[:, -1:]], 1) if shape.affine else basis
    weights, features = min(int(record.measured[rows].sum()) // _ROWS_PER_WEIGHT, _WEIGHTS), basis.shape[1]
    if (units := min(weights // (features + size), UNITS if shape.cubic or not shape.affine else UNITS // 2)) < 2:
        return None
    width, reach = (0.3, 10.0) if shape.cubic else (1.0, 1.0)  # of the priors
    hidden = torch.randn(features, units, generator=rng, dtype=torch.float64) * width / features**0.5
    changes = record.outputs.diff(dim=0)[record.ages[1:] > 0].std(0) + 1e-12
    precisions = torch.cat([changes.new_full((features,), width), reach * changes]) ** -2
    network = replace(base, basis=basis, hidden=hidden, readout=hidden.new_zeros(units, size), precisions=precisions)
    return replace(network, skip=1.0, free=base.free | True) if shape.cubic else network
