"""Prediction intervals, scaled to held-out errors as in split conformal prediction, and the range of the data."""

from typing import NamedTuple

import torch
from torch import Tensor

from rlloop.models.ensemble import CALIBRATED, Ensemble
from rlloop.models.nominal import NARX
from rlloop.protocols import Trajectories

AHEAD, COVERAGE = 20, 0.9  # the steps that are calibrated, and the share of outcomes that an interval should hold
STARTLING = 3.0  # in intervals' widths: larger errors count as this, so that one spike is no lasting surprise
HELD_OUT = 0.2  # of a table's rows, by default
GAUSSIAN = 1.645  # deviations that hold that share
_FLOATS = 2**21  # of states that go through the network at once


class Forecast(NamedTuple):
    """Each [B,H,O]"""

    centre: Tensor
    spread: Tensor  # the model's own idea of its error, which is of the right shape but seldom of the right size
    disagreement: Tensor  # the members' deviation


def extrapolated(errors: Tensor, horizon: int) -> Tensor:
    """errors[K,O] by steps ahead -> [H,O]. They never shrink, and past the Kth they grow as a random walk's."""
    ahead = torch.arange(1, horizon + 1, device=errors.device)
    growth = (ahead / len(errors)).clamp_min(1).sqrt()[:, None]
    return errors.cummax(0).values[ahead.clamp_max(len(errors)) - 1] * growth


class Intervals:
    def __init__(self, model: Ensemble) -> None:
        self._model, self.observed = model, model.output(model.inputs.mean).shape[0]
        # An interval's half-width over the spread. Until there are errors to go by, that of a Gaussian.
        self.widths = model.can_end.new_full((AHEAD, self.observed), GAUSSIAN)
        self.usual = model.can_end.new_zeros(self.observed)  # the mean one-step error in widths, or 0 if unknown
        self.range = model.can_end.new_tensor([[torch.inf], [-torch.inf]]).repeat(1, model.state_size)
        self.spreads = torch.zeros_like(self.widths)  # the usual ones, or 0 if unknown
        # The least that held-out forecasts' errors have been, over those of predicting no change.
        self.relative_error = torch.ones_like(self.usual)

    def tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in ("widths", "usual", "range", "spreads", "relative_error")}

    def errors(self, horizon: int) -> Tensor:
        """[H,O]: a nominal model's held-out errors, or else the deviation of a Gaussian with the usual intervals."""
        if self._model.nominal:
            return self._model.errors[torch.arange(horizon, device=self.widths.device).clamp_max(CALIBRATED - 1)]
        return extrapolated(self.widths * self.spreads / GAUSSIAN, horizon)

    def tightening(self, horizon: int) -> Tensor:
        """[H,O]: the errors that limits allow for.

        A filter's have no slack. So they are taken a step further on, which leaves the next plan feasible, and at an
        upper confidence bound, since the held-out rows hold few separate long forecasts.
        """
        if not isinstance(self._model.arx, NARX):
            return self.errors(horizon)
        ahead = torch.arange(1, horizon + 1, device=self.widths.device)[:, None]
        separate = (HELD_OUT * self._model.inputs.count[0] / ahead).clamp_min(1).float()
        return self.errors(horizon + 1)[1:] * (1 + separate.rsqrt())

    def forecast(self, paths: Trajectories) -> Forecast:
        """Of the first candidate, rolled out with no noise."""
        model, states, normalised = self._model, paths.states[:, :, :, 0, 0], paths.actions[:, :, :, 0, 0]
        obs = model.output(states[1:])
        if isinstance(model.arx, NARX):  # its filter's own errors
            variance = self.errors(len(obs))[:, None].square()
        else:
            steps = max(_FLOATS // states[0].numel(), 1)
            pieces = zip(states[:-1].split(steps), normalised.split(steps), strict=True)
            noise = torch.cat([model.noise(*(x.transpose(0, 1).flatten(1, 2) for x in own)) for own in pieces], 1)
            variance = noise[..., : self.observed].square().mean(0).unflatten(0, (len(obs), -1)).cumsum(0)
        between, centre = obs.var(1, correction=0), obs.mean(1)
        floor = 1e-4 * model.output(model.inputs.std) + 1e-6 * centre.abs() + 1e-30
        return Forecast(*(x.transpose(0, 1) for x in (centre, (variance + between).sqrt() + floor, between.sqrt())))

    def half_widths(self, forecast: Forecast) -> Tensor:
        """-> [B,H,O]"""
        steps = torch.arange(forecast.spread.shape[1], device=self.widths.device).clamp_max(AHEAD - 1)
        return self.widths[steps] * forecast.spread

    def include(self, z: Tensor) -> None:
        """Widen the range to z[M,Z]."""
        self.range[0].clamp_(max=z.amin(0))
        self.range[1].clamp_(min=z.amax(0))

    def guess_range(self) -> None:
        """For a run that was stored with none."""
        inputs = self._model.inputs
        self.include(torch.stack([inputs.mean - 3 * inputs.std, inputs.mean + 3 * inputs.std]))

    def novelty(self, z: Tensor) -> Tensor:
        """z[B,Z] -> [B]: 0 in the middle of the data's range, and 1 where the furthest column reaches its edge."""
        low, high = self.range
        half = (high - low) / 2 + 1e-3 * (high + low).abs() + 1e-30
        return ((z - (high + low) / 2).abs() / half * self._model.relevant()).amax(1).nan_to_num(torch.inf, torch.inf)
