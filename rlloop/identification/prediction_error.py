"""The prediction-error method (Ljung, 1999): fits a predictor to one step through its filter, or to simulations.

A network has Bayesian regularisation, with a prior for each input whose width follows the evidence (MacKay, 1992).
"""

from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

import torch
from torch import Tensor

from rlloop.identification.least_squares import levenberg_marquardt
from rlloop.identification.predictor import Predictor, Record, Windows

Part = Literal["all", "dynamics", "filter"]
_TOLERANCE = 2e-4  # the share of the error that a round must take off for another to follow
_ROUND = 8  # iterations, after which the errors' sizes and the priors are renewed
_WILD = 30.0  # standard deviations at which a simulation has diverged, and its error stops growing
_REACH = 3.0  # the prior deviation of an input's weight, in usual changes of the output
_ROWS = 20_000  # readings in one fit or score
_REAL_PAST = 5  # rows of a segment before its first window, whose start would otherwise be taken for a rest
_FEWEST = 8  # windows
_OVERLAP = 3  # simulations that pass through each row


@dataclass(frozen=True)
class Criterion:
    """Which errors count: those of `length` steps, after `settling` steps in which the filter finds the state."""

    settling: int
    length: int
    simulates: bool = False  # whether the readings stop correcting the state after that

    def windows(self, predictor: Predictor, record: Record, counted: Tensor, work: int | None = None) -> Windows:
        """Evenly spread. `work` bounds the count of their errors times that of the parameters."""
        settling = min(self.settling, record.usual_length // 4)
        length = min(self.length, int(record.ages.max()) - settling)
        # With only a start or two, a fit could hide an unstable filter by cancelling its growth from just those.
        apart = max(length // _OVERLAP if self.simulates else min(length, len(counted) // _FEWEST), 1)
        follows = (record.ages[1:] > 0).nonzero()[:, 0]
        starts = follows[record.ages[follows] % apart == min(_REAL_PAST, settling, apart - 1)]
        latest = torch.where(record.measured.all(1), torch.arange(len(counted)), 0).cummax(0).values
        starts = latest[starts].maximum(starts - record.ages[starts]).maximum(starts - settling).unique()
        total = counted.cumsum(0)
        ends = (starts + settling + length).clamp_max(len(total) - 1)
        starts = starts[total[ends] > total[(starts + settling).minimum(ends)]]
        rows = _ROWS if work is None else min(work // (len(predictor.flat()) * predictor.outputs), 4 * _ROWS)
        most = max(rows * record.interval // length, 4)
        starts = starts if len(starts) <= most else starts[torch.linspace(0, len(starts) - 1, most).long()]
        windows = predictor.windows(record, starts, counted, settling, length)
        if self.simulates:
            windows.corrects[settling:] = 0
        if self.length == 1:  # regressors from before a segment's start are made up
            windows.weights[:, record.ages[starts] < predictor.order - 1] = 0
        if self.simulates:
            return windows._replace(overlap=min(max(len(starts) * length / max(int(counted.sum()), 1), 1), _OVERLAP))
        return windows._replace(
            overlap=max(float(windows.weights.sum() / record.measured[counted].sum().clamp_min(1)), 1)
        )


def variances(predictor: Predictor, windows: Windows) -> Tensor:
    """[Y]: each output's mean squared error."""
    return _errors(predictor, windows).square().sum((0, 1)) / windows.weights.sum((0, 1)).clamp_min(1) + 1e-14


def score(predictor: Predictor, windows: Windows) -> float:
    """The mean logarithm of the outputs' errors, so that a difference is a relative one."""
    return float(variances(predictor, windows).log().mean()) / 2


def robust_score(predictor: Predictor, windows: Windows) -> float:
    """As `score`, of the mean absolute errors, which one upset does not dominate."""
    sizes = _errors(predictor, windows).abs().sum((0, 1)) / windows.weights.sum((0, 1)).clamp_min(1)
    return float(((torch.pi / 2) ** 0.5 * sizes + 1e-7).log().mean())


def kurtosis(predictor: Predictor, windows: Windows) -> float:
    """Of the errors of the output that has the heaviest tails."""
    fourth = _errors(predictor, windows).pow(4).sum((0, 1)) / windows.weights.sum((0, 1)).clamp_min(1)
    return float((fourth / variances(predictor, windows).square()).max())


def fitted(predictor: Predictor, train: Windows, rounds: int, part: Part = "all") -> Predictor:
    for _ in range(rounds):
        objective, before = Objective(predictor, train, part), score(predictor, train)
        steps = levenberg_marquardt(objective.cost, objective.linearised, predictor.flat(), _TOLERANCE / 3)
        *_, flat = predictor.flat(), *islice(steps, _ROUND)
        predictor = predictor.moved(flat)
        if len(predictor.readout) and part != "filter":
            predictor = replace(predictor, precisions=objective.precisions(flat))
        if abs(before - score(predictor, train)) < _TOLERANCE:
            break
    return predictor


class Objective:
    """Twice the negative log posterior. Errors that are alike, in time or between windows, count as fewer."""

    def __init__(self, predictor: Predictor, train: Windows, part: Part = "all") -> None:
        errors, (features, units) = _errors(predictor, train), predictor.hidden.shape
        alike = (errors[1:] * errors[:-1]).sum((0, 1)) / (errors.square().sum((0, 1)) + 1e-300)
        redundancy = ((1 + alike) / (1 - alike)).clamp(1, len(errors) / 4 + 1)
        redundancy, changes = (
            redundancy * train.overlap,
            train.targets.diff(dim=0, prepend=train.start[None, :, : predictor.outputs]),
        )
        self._predictor, flat = predictor, predictor.flat()
        self._train = train._replace(weights=train.weights * (redundancy * variances(predictor, train)).rsqrt())
        first, groups = int(predictor.free.sum()), torch.arange(features + predictor.outputs)
        self._groups = torch.cat([groups[:features].repeat_interleave(units), groups[features:].repeat(units)])
        self._network = slice(first, first + len(self._groups))
        of_filter = torch.arange(len(flat)) >= self._network.stop
        self._prior, self._varies = (
            torch.full_like(flat, 0.1),
            torch.where(of_filter, part != "dynamics", part != "filter"),
        )
        self._prior[self._network], self._prior[self._network.stop : -predictor.outputs] = (
            predictor.precisions[self._groups],
            1.0,
        )
        # Neighbouring lags of a smooth input are nearly alike, and would take large weights that cancel.
        rows, owners = predictor.free.nonzero().T
        taps = (rows >= train.start.shape[1]) & (rows < len(predictor.free) - 1)
        self._prior[:first][taps] = (_REACH * changes.square().mean((0, 1)).sqrt()[owners[taps]] + 1e-9) ** -2
        self._curvature = self._prior.diag()

    def cost(self, flat: Tensor) -> float:
        errors = self._predictor.moved(flat).errors(self._train).where(self._train.weights > 0, 0)
        return float((errors * self._train.weights).square().sum() + self._prior @ flat.square())

    def linearised(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        matrix, gradient = self._predictor.moved(flat).normal_equations(self._train)
        self._curvature = matrix * self._varies * self._varies[:, None] + self._prior.diag()
        return self._curvature, (gradient + self._prior * flat) * self._varies

    def covariance(self) -> Tensor:
        """[P,P]: of the parameters, where it was last linearised."""
        matrix = self._curvature.nan_to_num(0, 0, 0)
        scale, eye = matrix.diagonal().clamp_min(1e-100).rsqrt(), torch.eye(len(matrix))
        return scale[:, None] * torch.linalg.inv(scale[:, None] * matrix * scale + 1e-12 * eye.double()) * scale

    def precisions(self, flat: Tensor) -> Tensor:
        """Each prior's count of well-determined weights, over their sum of squares. It moves by a bounded factor."""
        old = self._predictor.precisions
        determined = (1 - self._prior * self.covariance().diagonal())[self._network].clamp(0, 1)
        count, size = ((0 * old).index_add(0, self._groups, x) for x in (determined, flat[self._network].square()))
        return (count / (size + 1e-300)).clamp(old / 10, old * 4).clamp(1e-4, 1e10)


def _errors(predictor: Predictor, windows: Windows) -> Tensor:
    return predictor.errors(windows).nan_to_num(_WILD).clamp(-_WILD, _WILD) * windows.weights
