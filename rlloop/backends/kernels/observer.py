"""A step of `models/observer.py`, with the validation gate of `models/gate.py`, in one call."""

from typing import Any, NamedTuple

import numpy as np
from numba import njit

from rlloop.backends.kernels.arx import unroll_arx
from rlloop.backends.kernels.backprop import OPTIONS, Array
from rlloop.backends.kernels.caching import kernel
from rlloop.backends.kernels.simd import ONE, TILE, ZERO
from rlloop.backends.kernels.tables import Plant

Float = Any  # a float32


class Gating(NamedTuple):
    """A `Gate`'s tables, which are empty if there is none."""

    ranges: Array
    widths: Array
    bounds: Array
    intervals: Array
    max_missing: int
    largest: Float
    constants: tuple


@njit(forceinline=True)
def whole_periods(change: Float, period: Float) -> Float:
    return np.rint(change / period) * period if period > 0 else ZERO


@njit(forceinline=True)
def _inside(reading: float, bounds: Array) -> bool:
    return bounds[0] < reading < bounds[1]


@kernel(**OPTIONS)
def _gated(gate: Gating, o: int, memory: Array, raw: Float, reading: Float, expected: Float, last: Float) -> tuple:
    """Column o's estimate and jump. Its memory[8] changes in place."""
    ranges, widths, bounds, intervals, max_missing, largest, constants = gate
    sigmas, confirmed, rate, live_share, frozen_gates = constants
    before, missed, agreed, earlier = memory[0], np.floor(memory[1]), memory[2], memory[3]
    scale, repeats, live, drift = memory[4], memory[5], memory[6], memory[7]
    guess, most = min(max(expected, min(last, bounds[1, 0, o])), max(last, bounds[1, 1, o])), max_missing + len(widths)
    if np.isnan(raw) and intervals[o] > 1:
        memory[1] = min(memory[1] + np.float32(1 + 1e-5) / intervals[o], most)
        return guess, ZERO
    valid = ranges[0, o] <= raw <= ranges[1, o] or abs(raw - last) <= ranges[2, o]
    innovation, repeated = reading - expected if valid else ZERO, valid and raw == before
    size, width = abs(innovation), widths[min(int(missed), len(widths) - 1), o]
    drift = drift + innovation if repeated else ZERO
    near = size <= max(width, sigmas * scale) + abs(expected - last)
    familiar, lively = _inside(reading, bounds[1, :, o]), live > live_share
    behind = abs(drift) > frozen_gates * width and _inside(reading, bounds[0, :, o])
    frozen = repeated and lively and (behind or missed > 0)
    alike = innovation * np.sign(earlier) > abs(earlier) / 3 and size < 3 * abs(earlier)
    agreed += np.float32(not repeated or (familiar and not lively))
    agreed = agreed if alike and _inside(reading, bounds[2, :, o]) else ZERO
    believed = valid and not frozen and (near or agreed >= confirmed or (familiar and missed >= max_missing))
    jumped = believed and size > widths[0, o] and (not near or not alike or missed > 0)
    if believed:
        memory[4] = max(scale + rate * (size - scale), size / 4 * jumped)
    memory[0], memory[3], memory[7] = raw if valid else largest, innovation, drift
    memory[1], memory[2] = (ZERO, ZERO) if believed else (np.float32(min(missed + 1, most)), agreed)
    memory[5], memory[6] = (repeats + ONE, live) if repeated else (ZERO, live * (ONE - rate) ** (repeats + ONE) + rate)
    return reading if believed else guess, innovation if jumped else ZERO


@kernel(**OPTIONS)
def observe(
    plant: Plant, filtering: tuple, gate: Gating, speed: float, carry: Array, obs: Array, taken: Array
) -> Array:
    """carry[B,C], obs[B,O] and the normalised action taken[B,A] -> the next carry. With no gate, C is Z."""
    (batch, observed), (gain, errors, periods, middle, integral_gain, unusual) = obs.shape, filtering
    moving, history, size = plant.linear.moving, plant.linear.history, gain.shape[1]
    distinct, lagged, estimates = plant.distinct, observed * history, size - len(plant.linear.kept)
    out = np.empty((distinct, 2, size + taken.shape[1] + 3, -(-batch // TILE) * TILE), np.float32)
    none, z = np.empty((0, 1, 1, 1, 1), np.float32), carry[:, :size].copy()
    actor, actions = (np.empty(0, np.float32), np.zeros(1, np.int64)), taken.reshape(batch, 1, 1, -1)
    unroll_arx(plant, np.empty((0, 1, 1), np.float32), actor, z, actions, none, out, np.bool_(False))
    after, innovations, shares = carry.copy(), np.empty(observed, np.float32), np.ones(observed, np.float32)
    gated, coloured, fast = carry.shape[1] > size, len(plant.nonlinear.readout) > 0, max(speed, 1.0)
    for b in range(batch):
        state = after[b]
        for i in range(size):
            state[i] = out[:, 1, i, b].sum() / distinct
        for o in range(observed):
            expected, raw = state[o], obs[b, o]
            estimate, jump = raw - whole_periods(raw - expected, periods[o]), ZERO
            if gated:
                memory = state[size + o :: observed]
                estimate, jump = _gated(gate, o, memory, raw, estimate, expected, z[b, o])
                recent = memory[4] if gate.widths[0, o] < gate.largest else ZERO
                shares[o] = (
                    min(unusual * errors[o] / max(recent, 1e-30), 1.0) ** 2 / fast if gate.intervals[o] == 1 else 1
                )
            turns = whole_periods(estimate - middle[o], periods[o])
            innovations[o], state[o] = (estimate - (expected + jump)) * moving[o], estimate - turns
            for i in range(o + observed, lagged, observed):
                state[i] = state[i] + jump - turns
        for o in range(observed):
            change = innovations[o] * speed * gain[o, size - observed :].sum()
            if coloured:
                for i in range(lagged):
                    state[i] += innovations[o] * shares[o] * gain[o, i]
                change = shares[o] * change + innovations[o] * (1 - shares[o]) * integral_gain * fast
            for i in range(estimates, size - observed):
                state[i] += innovations[o] * gain[o, i]
            state[size - observed + o] += change
    return after
