"""A fitted predictor with its units, as the model that plans: a NARX model and its steady-state Kalman filter."""

import copy
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlloop.identification.prediction_error import Criterion, variances
from rlloop.identification.predictor import Predictor, Record
from rlloop.identification.stages import one_step
from rlloop.models.history import Layout
from rlloop.models.nominal import NARX
from rlloop.models.observer import GAIN

_BLENDS = (1.0, 0.5, 0.25, 0.12, 0.06, 0.03, 0.0)
_COSTS, _NEGLIGIBLE = 0.01, 1e-3  # what a quicker filter may add to the error: a share of it, or of the deviation
_LONG, _STARTS = 400, 1500  # steps that show a filter to be stable; forecasts in a validation


class Forecasts(NamedTuple):
    """Errors[H,M,Y] of M forecasts, in the log's units, and NaN where nothing was measured."""

    model: Tensor
    linear: Tensor
    no_change: Tensor
    real: Tensor  # the readings themselves


@dataclass(frozen=True)
class Identified:
    predictor: Predictor
    centre: Tensor  # [Y+J] of the outputs, the measured disturbances and the normalised actions
    scale: Tensor  # [Y+J]
    intervals: Tensor  # [Y] the usual rows between two measurements

    @property
    def history(self) -> int:
        return max(self.predictor.order, int(self.predictor.taps[:, 1].max()) + 1)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def of(cls, state: dict[str, Any]) -> "Identified":
        return replace(cls(**state), predictor=Predictor(**state["predictor"]))

    def record(self, columns: Tensor, measured: Tensor, ages: Tensor) -> Record:
        """columns[N,Y+J], in the order of `centre`"""
        table, size = (columns.double() - self.centre) / self.scale, len(self.intervals)
        return Record(table[:, :size], table[:, size:], measured, ages)

    def forecasts(self, linear: Predictor, record: Record, counted: Tensor, horizon: int) -> Forecasts:
        """From the rows before counted[N], once the filter has settled."""
        settling, scale = (
            min(2 * one_step(record).settling, record.usual_length // 4),
            self.scale[: len(self.intervals)],
        )
        rows = (counted[1:] & (record.ages[1:] > settling)).nonzero()[:, 0]
        rows = rows[torch.linspace(0, len(rows) - 1, min(len(rows), _STARTS)).long()]
        found = []
        for predictor in (self.predictor, linear):
            windows = predictor.windows(record, rows - settling, counted, settling, horizon)
            windows.corrects[settling:] = 0
            found.append(predictor.errors(windows)[settling:].nan_to_num(1e9).clamp(-1e9, 1e9))
        latest = torch.where(record.measured, torch.arange(len(counted))[:, None], 0).cummax(0).values
        real = windows.targets[settling:]
        found += [real - record.outputs.gather(0, latest[rows]), real + self.centre[: len(scale)] / scale]
        return Forecasts(*((x * scale).where(windows.weights[settling:] > 0, torch.nan) for x in found))

    def install(self, narx: NARX, record: Record, refitted: bool = False) -> None:
        """`record` shows the range of the data, and how fast a filter it affords. A `refitted` one keeps its filter."""
        predictor = self.predictor if refitted else _with_faster_filter(self.predictor, record)
        layout, outputs = narx.layout, narx.layout.signals.outputs
        scale, (reading, centre) = self.scale[: len(outputs)], self._reading(layout)
        weights, units = predictor.basis @ predictor.hidden, len(predictor.readout)
        rows = torch.arange(0, len(record.ages), len(record.ages) // 20_000 + 1)
        seen = predictor.regressors(record, rows) @ weights
        # The linear part takes each unit's mean slope, and what is left stays constant far beyond the data.
        slopes, low, high = (1 - seen.tanh().square()).mean(0), seen.amin(0), seen.amax(0)
        linear = (predictor.linear + weights * slopes @ predictor.readout) * scale
        new = {name: torch.zeros_like(x, dtype=torch.float64, device="cpu") for name, x in narx.tensors().items()}
        new["centre"], new["intervals"] = centre, new["intervals"] + 1
        new["coefficients"][:, outputs], new["drift"][outputs] = reading @ linear[:-1], linear[-1]
        new["hidden"][:, :units], new["readout"][:units, outputs] = reading @ weights[:-1], predictor.readout * scale
        new["units"][:, :units] = torch.stack([weights[-1], slopes, low - (high - low) / 2, high + (high - low) / 2])
        new["kept"][outputs], new["intervals"][outputs] = predictor.kept, self.intervals.double()
        own, noise = torch.tensor(outputs), sum(layout.sizes[:-1])
        new["coefficients"][noise + own, own] = 1
        if refitted:
            new["gain"], new["kept"] = narx.gain, narx.kept
        else:
            places = torch.cat([lag * layout.observed + own for lag in range(predictor.order)] + [noise + own])
            new["gain"][own[:, None], places] = predictor.gain * scale.repeat(predictor.order + 1) / scale[:, None]
            new["gain"][own, own] -= 1
            new["gain"][own, noise + layout.observed + own] = _integral_gains(predictor, record)
        for name, tensor in narx.tensors().items():
            tensor.copy_(new[name])

    def variants(self, narx: NARX, others: list[Predictor]) -> NARX:
        """`narx`, where this is installed, with the weights of D predictors that have its hidden units, as [D,*,O]."""
        predictor, outputs, units = self.predictor, narx.layout.signals.outputs, len(self.predictor.readout)
        linear, readout = (
            (torch.stack([getattr(one, name) for one in others]) - getattr(predictor, name))
            * self.scale[: len(outputs)]
            for name in ("linear", "readout")
        )
        linear += predictor.basis @ predictor.hidden * narx.units[1, :units].cpu() @ readout
        varied = copy.copy(narx)
        varied.coefficients, varied.readout = (x.repeat(len(others), 1, 1) for x in (narx.coefficients, narx.readout))
        varied.coefficients[..., outputs] += (self._reading(narx.layout)[0] @ linear[:, :-1]).to(narx.centre)
        varied.readout[:, :units, outputs] += readout.to(narx.centre)
        return varied

    def _reading(self, layout: Layout) -> tuple[Tensor, Tensor]:
        """A matrix[Z+A,F] and a centre[Z+A], from what `NARX` sees to the predictor's regressors."""
        predictor, signals, size = self.predictor, layout.signals, sum(layout.sizes)
        lags, columns = predictor.order * predictor.outputs, [*signals.outputs, *signals.disturbances]
        outputs = [(i, lag) for lag in range(predictor.order) for i in range(predictor.outputs)]
        taps = [(predictor.outputs + j, lag) for j, lag in predictor.taps.tolist()]
        reading = self.centre.new_zeros(size + layout.action_size, len(outputs) + len(taps))
        centre = reading.new_zeros(len(reading))
        centre[columns], usual = self.centre[: len(columns)], self.centre[len(columns) :]
        centre[layout.history * layout.observed : sum(layout.sizes[:-1])] = usual.repeat(layout.history - 1)
        centre[size:] = usual
        for f, (c, lag) in enumerate(outputs + taps):
            if c < len(columns):  # an earlier reading is seen as its difference from the newest
                places = [columns[c], lag * layout.observed + columns[c]]
            else:
                first = layout.history * layout.observed + (lag - 1) * layout.action_size if lag else size
                places = [first + c - len(columns)]
            reading[places, f] = 1 / self.scale[c]
        reading[:, :lags] = reading[:, :lags] @ predictor.differencing
        return reading, centre


def _with_faster_filter(predictor: Predictor, record: Record) -> Predictor:
    """With its gain as near to an ARX model's as the record affords. A calm log says little of upsets."""
    criterion = Criterion(one_step(record).settling, _LONG * record.interval)
    windows = criterion.windows(predictor, record, record.ages >= 0)
    options = [replace(predictor, gain=predictor.gain.lerp(predictor.arx_gain, share)) for share in _BLENDS]
    errors = torch.stack([(variances(one, windows) + _NEGLIGIBLE**2).log().mean() / 2 for one in options])
    return options[int((errors <= errors.min() + _COSTS).int().argmax())]


def _integral_gains(predictor: Predictor, record: Record) -> Tensor:
    """[Y]: `GAIN`, or less where the filter's innovations answer a disturbance so slowly that it would overshoot."""
    interval, gains = record.interval, []
    windows = Criterion(0, _LONG * interval).windows(predictor, record, record.ages >= 0, work=0)
    before = predictor.errors(windows)
    for i in range(predictor.outputs):
        pushed = predictor.linear.clone()
        pushed[-1, i] += 1e-6
        change = (before - replace(predictor, linear=pushed).errors(windows))[..., i] * windows.corrects[..., i] / 1e-6
        answers = change.nan_to_num(0, 0, 0).abs().T[int(windows.corrects[..., i].sum(0).argmax())]
        readings = 1 + int((answers[answers > 0] >= 0.63 * answers.max()).int().argmax()) if answers.any() else 1
        gains.append(min(GAIN, 0.25 / (float(answers.max()) * readings + 1e-30)))
    return torch.tensor(gains, dtype=torch.float64)
