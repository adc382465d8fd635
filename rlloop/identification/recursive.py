"""Recursive prediction-error identification, with covariance resetting where the plant has changed (Ljung, 1999).

All earlier rows are a Gaussian prior on the parameters, so a long spell at one set-point forgets nothing.
"""

from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Generator, Tensor

from rlloop.identification.least_squares import levenberg_marquardt
from rlloop.identification.prediction_error import Objective, variances
from rlloop.identification.predictor import Predictor, Record, Windows
from rlloop.identification.stages import one_step

_WORK, _ITERATIONS = 8 * 10**6, 6
_EVIDENCE, _UNUSUAL = 20.0, 4.0  # what shows a change: twice the log of a likelihood ratio, or a ratio of variances
_GAIN, _SPEED, _OFFSET = 0.5, 0.2, 30.0  # a change's prior deviations: two shares, and a count of one-step errors
_WEAKEST = 0.3  # the share of an input's effect that one update must leave
_WIDER = 1.5  # the covariance takes the model's structure as given, though the same rows chose it


@dataclass
class Posterior:
    information: Tensor  # [P,P]
    variances: Tensor  # [Y] of the one-step errors
    changes: int = 0  # updates in a row that showed one

    @classmethod
    def of(cls, predictor: Predictor, record: Record) -> "Posterior":
        windows = one_step(record).windows(predictor, record, record.ages >= 0, _WORK)
        return cls(Objective(predictor, windows).linearised(predictor.flat())[0], variances(predictor, windows))

    def draw(self, predictor: Predictor, count: int, rng: Generator) -> list[Predictor]:
        """With the hidden units as they are, since a prediction is linear in the rest."""
        flat, first = predictor.flat(), int(predictor.free.sum())
        places = torch.arange(len(flat))
        places = places[(places < first) | (places >= first + predictor.hidden.numel())]
        matrix = self.information[places][:, places].nan_to_num(0, 0, 0)
        scale = matrix.diagonal().clamp_min(1e-100).rsqrt()
        values, vectors = torch.linalg.eigh(scale[:, None] * matrix * scale)
        noise = torch.randn(count, len(places), generator=rng, dtype=torch.float64) * values.clamp_min(1e-12).rsqrt()
        return [predictor.moved(flat.index_add(0, places, _WIDER * scale * one)) for one in noise @ vectors.T]

    def update(self, predictor: Predictor, new: Windows) -> Predictor:
        """Takes the simplest account of the new rows: no change, a new offset, or new gains and speeds as well.

        The first rows that show a change are partly from before it, so they are left out.
        """
        directions, count = _directions(predictor, self.variances), predictor.outputs
        priors = (self.information, self._widened(directions[-count:]), self._widened(directions))
        # Errors that no change explains are no evidence for one account over another.
        noise = variances(_fitted(predictor, new, priors[-1], self.variances)[0], new).maximum(self.variances)
        fits = [_fitted(predictor, new, prior, noise) for prior in priors]
        choice = min(range(len(fits)), key=lambda k: fits[k][1] + k * _EVIDENCE)
        self.changes = self.changes + 1 if choice or (noise > _UNUSUAL * self.variances).any() else 0
        (found, _, information), gains = fits[choice], directions[: -2 * count]
        if self.changes == 1 or not (gains @ found.flat() >= _WEAKEST * gains @ predictor.flat()).all():
            return predictor
        self.information = information
        return found

    def _widened(self, directions: Tensor) -> Tensor:
        """The information once the parameters may have moved along directions[D,P], each one deviation long."""
        pulled = self.information @ directions.T
        return self.information - pulled @ torch.linalg.solve(
            torch.eye(len(directions)) + directions @ pulled, pulled.T
        )


def _fitted(predictor: Predictor, new: Windows, prior: Tensor, noise: Tensor) -> tuple[Predictor, float, Tensor]:
    """The most probable one, twice its negative log posterior, and the information that it has."""
    start, new = predictor.flat(), new._replace(weights=new.weights * noise.rsqrt())

    def cost(flat: Tensor) -> float:
        errors = predictor.moved(flat).errors(new).where(new.weights > 0, 0) * new.weights
        return float(errors.square().sum() + (flat - start) @ prior @ (flat - start))

    def linearised(flat: Tensor) -> tuple[Tensor, Tensor]:
        matrix, gradient = predictor.moved(flat).normal_equations(new)
        return matrix + prior, gradient + prior @ (flat - start)

    *_, flat = start, *islice(levenberg_marquardt(cost, linearised, start, 1e-2), _ITERATIONS)
    return predictor.moved(flat), cost(flat), linearised(flat)[0]


def _directions(predictor: Predictor, noise: Tensor) -> Tensor:
    """[D,P]: one deviation of a change in each input's gain, and then in each output's speed and in its offset."""
    lags, rows, outputs = predictor.order * predictor.outputs, len(predictor.linear), torch.eye(predictor.outputs)
    inputs = torch.cat([torch.full((lags,), -1), predictor.taps[:, 0], torch.tensor([-1])])
    levels = (torch.arange(rows) < predictor.outputs) | (torch.arange(rows) >= lags)
    options = []
    for j in predictor.taps[:, 0].unique():
        factors = 1 + _GAIN * (inputs == j).double()[:, None]
        hidden = predictor.hidden * factors if len(predictor.hidden) == rows else predictor.hidden
        options.append(replace(predictor, linear=predictor.linear * factors, hidden=hidden))
    options += [replace(predictor, linear=predictor.linear * (1 + _SPEED * levels[:, None] * own)) for own in outputs]
    constant = (torch.arange(rows) == rows - 1)[:, None] * _OFFSET * noise.sqrt()
    options += [replace(predictor, linear=predictor.linear + constant * own) for own in outputs]
    return torch.stack([one.flat() for one in options]) - predictor.flat()
