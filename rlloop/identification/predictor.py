"""A NARX model in innovations form, its prediction errors over windows of a record, and their sensitivities.

All is standardised, in float64. Y outputs, J inputs, n lags of the outputs, F regressors, U hidden units, P parameters.
The state is the last n outputs, newest first, and then first-order coloured noise on each: S = (n + 1) Y numbers.
The regressors are the newest outputs, their n - 1 last changes, some lags of the inputs, and a constant.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

_FLOATS = 2**18  # of sensitivities at once, which then stay in the cache
_SCANNED = 1000  # windows times the state's size squared, up to which a loop's calls cost more than a scan's work
_FASTEST = 0.05  # the share of a disturbance that may fade in a step


class Record(NamedTuple):
    """Input t acts between outputs t and t + 1."""

    outputs: Tensor  # [N,Y], interpolated where they were not measured
    inputs: Tensor  # [N,J]
    measured: Tensor  # [N,Y] bool
    ages: Tensor  # [N] earlier rows in the same segment

    def past(self, rows: Tensor, lags: Tensor) -> Tensor:
        """rows[*], lags[K] -> the rows[*,K] that far back. Before a segment's start, the plant rested."""
        return rows[..., None] - lags.minimum(self.ages[rows][..., None])

    @property
    def interval(self) -> int:
        """The mean rows between two measurements, of the output that has the fewest."""
        return round(1 / float(self.measured.double().mean(0).min()))

    @property
    def usual_length(self) -> int:
        """Of the segment that the median row is in."""
        return 2 * int(self.ages.double().median()) + 1


class Windows(NamedTuple):
    """M stretches of L steps."""

    start: Tensor  # [M,n*Y]
    inputs: Tensor  # [L,M,F-n*Y]
    targets: Tensor  # [L,M,Y]
    corrects: Tensor  # [L,M,Y] 0 or 1: whether that reading corrects the state
    weights: Tensor  # [L,M,Y] of its error
    overlap: float = 1.0  # the windows that each counted row is in

    def split(self, size: int) -> Iterator["Windows"]:
        return map(Windows, self.start.split(size), *(x.split(size, 1) for x in self[1:-1]))


@dataclass(frozen=True)
class Predictor:
    order: int
    taps: Tensor  # [F-n*Y,2] the input and the lag of each further regressor
    free: Tensor  # [F+1,Y] bool: which linear coefficients may differ from 0
    linear: Tensor  # [F+1,Y]: of each output's change
    basis: Tensor  # [F+1,K]: from the regressors to what the hidden units see
    hidden: Tensor  # [K,U]
    readout: Tensor  # [U,Y]
    corrected: Tensor  # [Y,S] bool: which gains may differ from 0
    gain: Tensor  # [Y,S]: the steady-state Kalman gain, by which each innovation corrects the state
    fading: Tensor  # [Y]: the logit of the share of `_FASTEST`
    precisions: Tensor  # [K+Y]: of the Gaussian priors on each row of `hidden`, and on each column of `readout`
    # 1 fits each unit as tanh(x) - x, which is cubic near 0. The model is the same, and polynomials are found sooner.
    skip: float = 0.0

    @property
    def outputs(self) -> int:
        return len(self.gain)

    @property
    def kept(self) -> Tensor:
        """[Y]: the share of the coloured noise that lasts a step."""
        return 1 - _FASTEST * self.fading.sigmoid()

    @property
    def arx_gain(self) -> Tensor:
        """[Y,S]: the gain that takes each reading as it is, as an ARX model does."""
        return torch.eye(*self.gain.shape, dtype=torch.float64)

    @property
    def differencing(self) -> Tensor:
        """[n*Y,n*Y]: from the last outputs to their regressors."""
        steps = torch.ones(self.order - 1).diag(1) - torch.eye(self.order)
        steps[0, 0] = 1
        return torch.kron(steps, torch.eye(self.outputs)).double()

    def flat(self) -> Tensor:
        """[P]"""
        network = [self.hidden.flatten(), self.readout.flatten()]
        return torch.cat(
            [
                (self.linear + self._skipped(self.hidden, self.readout))[self.free],
                *network,
                self.gain[self.corrected],
                self.fading,
            ]
        )

    def moved(self, flat: Tensor) -> "Predictor":
        sizes = [int(self.free.sum()), self.hidden.numel(), self.readout.numel(), int(self.corrected.sum())]
        linear, hidden, readout, gain, fading = flat.split([*sizes, self.outputs])
        return replace(
            self,
            linear=self.linear.masked_scatter(self.free, linear) - self._skipped(hidden, readout),
            hidden=hidden.view_as(self.hidden),
            readout=readout.view_as(self.readout),
            gain=self.gain.masked_scatter(self.corrected, gain),
            fading=fading.clamp(-8, 8),
        )

    def regressors(self, record: Record, rows: Tensor) -> Tensor:
        """rows[M] -> [M,F+1]"""
        return torch.cat([self._lags(record, rows) @ self.differencing, self._inputs(record, rows)], 1)

    def windows(self, record: Record, starts: Tensor, counted: Tensor, settling: int, length: int) -> Windows:
        """Errors count where counted[N] is true, for `length` steps after the first `settling`."""
        steps = torch.arange(settling + length)[:, None]
        rows = (starts + steps).clamp_max(len(record.ages) - 2)
        inside = record.ages[rows + 1] == record.ages[starts] + steps + 1
        measured = record.measured[rows + 1] & inside[..., None]
        weights = measured & (counted[rows + 1] & (steps >= settling))[..., None]
        columns = (self._lags(record, starts), self._inputs(record, rows), record.outputs[rows + 1])
        return Windows(*columns, measured.double(), weights.double())

    def continued(self, record: Record, counted: Tensor) -> Windows:
        """One window for each segment, from its start. Errors count where counted[N] is true and the past is real."""
        starts, length = (record.ages == 0).nonzero()[:, 0], int(record.ages.max())
        return self.windows(record, starts, counted & (record.ages > self.order + self.taps[:, 1].max()), 0, length)

    def errors(self, windows: Windows) -> Tensor:
        """[L,M,Y], unweighted."""
        return self._run(windows)[0]

    def normal_equations(self, windows: Windows) -> tuple[Tensor, Tensor]:
        """J'J[P,P] and J'r[P] of the weighted errors, by forward sensitivities."""
        count, size = len(self.flat()), self.gain.shape[1]
        curvature, gradient = self.gain.new_zeros(count, count), self.gain.new_zeros(count)
        for some in windows.split(max(_FLOATS // (8 * count * size), 1)):
            tangent = self.gain.new_zeros(len(some.start), size, count)  # of the state, by each parameter
            columns = (*self._run(some), some.inputs, some.corrects, some.weights)
            for *steps, weights in zip(*(x.split(max(_FLOATS // tangent.numel(), 1)) for x in columns), strict=True):
                by_state, direct, transitions, tangents = self._derivatives(*steps)
                tangents = torch.cat([tangent[None], tangents])
                for transition, after in zip(transitions, tangents[1:], strict=True):
                    tangent = after.baddbmm_(transition, tangent)
                if weights.any():
                    rows = (by_state @ tangents[:-1]).add_(direct).mul_(weights[..., None]).nan_to_num_(0, 0, 0)
                    curvature.addmm_((rows := rows.flatten(0, 2)).T, rows)
                    gradient.addmv_(rows.T, (steps[0] * weights).nan_to_num_(0, 0, 0).flatten(), alpha=-1)
        return curvature, gradient

    def _skipped(self, hidden: Tensor, readout: Tensor) -> Tensor:
        return self.skip * self.basis @ hidden.view_as(self.hidden) @ readout.view_as(self.readout)

    def _lags(self, record: Record, rows: Tensor) -> Tensor:
        return record.outputs[record.past(rows, torch.arange(self.order))].flatten(1)

    def _inputs(self, record: Record, rows: Tensor) -> Tensor:
        taps = record.inputs[record.past(rows, self.taps[:, 1]), self.taps[:, 0]]
        return torch.cat([taps, taps.new_ones(*rows.shape, 1)], -1)

    def _matrices(self) -> tuple[Tensor, Tensor, Tensor]:
        """From the state: to the linear prediction [S,Y], to the hidden units [S,U], and to its older part [S,S]."""
        size, lags, eye = self.outputs, self.order * self.outputs, torch.eye(self.gain.shape[1], dtype=torch.float64)
        onward = torch.cat([self.differencing @ self.linear[:lags], eye[:size, :size]]) + eye[:, :size]
        inward = pad(self.differencing @ self.basis[:lags] @ self.hidden, (0, 0, 0, size))
        return onward, inward, torch.cat([0 * eye[:, :size], eye[:, : lags - size], eye[:, lags:] * self.kept], 1)

    def _run(self, windows: Windows) -> tuple[Tensor, Tensor, Tensor]:
        """Each step's error[L,M,Y], the state that it began in [L,M,S], and the hidden units[L,M,U]."""
        (onward, inward, shift), size, lags = self._matrices(), self.outputs, windows.start.shape[1]
        width, units = len(shift), len(self.readout)
        # A step is a row of the next state, whose first Y are the prediction, and then the hidden units.
        from_state = torch.cat([onward, shift[:, size:], inward], 1).numpy()
        from_inputs = torch.cat([pad(self.linear[lags:], (0, width - size)), self.basis[lags:] @ self.hidden], 1)
        steps, errors = windows.inputs @ from_inputs, windows.targets.clone()
        start, readout, gain = pad(windows.start, (0, size)), self.readout.numpy(), self.gain.numpy()
        state, corrects = start.numpy(), windows.corrects.flatten(1).any(1).tolist()
        if not units and len(start) * width**2 <= _SCANNED and _reads_throughout(windows):
            return *self._scanned(start, torch.from_numpy(from_state), steps, errors), steps[..., width:]
        with np.errstate(all="ignore"):  # NumPy's calls cost a third of torch's, and a simulation is all calls
            arrays = (x.numpy() for x in (steps, errors, windows.corrects))
            for row, error, mask, reads in zip(*arrays, corrects, strict=True):
                row += state @ from_state
                state, predicted, active = row[:, :width], row[:, :size], row[:, width:]
                if units:
                    predicted += np.tanh(active, out=active) @ readout
                error -= predicted
                if reads:
                    state += (error * mask) @ gain
        return errors, torch.cat([start[None], steps[:-1, :, :width]]), steps[..., width:]

    def _scanned(self, start: Tensor, from_state: Tensor, drives: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """`_run`'s errors and states for a linear filter that takes every reading, by a prefix sum in log L steps."""
        size = self.outputs
        passed = torch.eye(len(from_state)) - pad(self.gain, (0, 0, 0, len(from_state) - size))
        states, power = torch.cat([start[None], drives[:-1] @ passed + targets[:-1] @ self.gain]), from_state @ passed
        for shift in (2**k for k in range((len(states) - 1).bit_length())):
            states[shift:] += states[:-shift] @ power
            power = power @ power
        return targets - (states @ from_state[:, :size] + drives[..., :size]), states

    def _derivatives(
        self, errors: Tensor, states: Tensor, active: Tensor, inputs: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Of a prediction, by the state [L,M,Y,S] and by the parameters [L,M,Y,P]; and the same of the next state."""
        (onward, inward, shift), size, lags = self._matrices(), self.outputs, self.order * self.outputs
        (places, owners), (sources, targets) = self.free.nonzero().T, self.corrected.nonzero().T
        eye = torch.eye(len(shift), dtype=torch.float64)
        regressors = torch.cat([states[..., :lags] @ self.differencing, inputs], -1)
        slopes = (1 - active.square())[..., None, :] * self.readout.T  # [L,M,Y,U]
        by_state, by_filter = onward.T + slopes @ inward.T, errors.new_zeros(*errors.shape, len(sources) + size)
        by_hidden = (regressors @ self.basis)[..., None, :, None] * (slopes - self.skip * self.readout.T)[..., None, :]
        by_readout = (active - self.skip * regressors @ self.basis @ self.hidden)[..., None, :, None] * eye[
            :size, None, :size
        ]
        by_linear = regressors[..., None, places] * eye[:size, owners]
        direct = torch.cat([by_linear, by_hidden.flatten(3), by_readout.flatten(3), by_filter], 3)
        passed = eye[:, :size] - self.gain.T * mask[..., None, :]  # [L,M,S,Y]: from the prediction to the next state
        tangents, fade = passed @ direct, (self.kept - 1) * (1 - self.fading.sigmoid())
        tangents[..., -len(sources) - size : -size] = (errors * mask)[..., None, sources] * eye[:, targets]
        tangents[..., lags:, -size:] = torch.diag_embed(fade * states[..., lags:])
        return by_state, direct, shift.T + passed @ by_state, tangents


def _reads_throughout(windows: Windows) -> bool:
    """Whether every reading corrects the state, up to each window's last error that counts."""
    unbroken = windows.corrects.amin(2, keepdim=True).cumprod(0)
    return bool((unbroken >= (windows.weights > 0)).all())
