"""The built-in cost terms and constraints of `problem/`, on a plant's rollouts out[E,H+1,O+A+3,M]."""

from typing import NamedTuple

import numpy as np
from numba import njit

from rlloop.backends.kernels.backprop import OPTIONS, Array
from rlloop.backends.kernels.caching import kernel
from rlloop.backends.kernels.observer import Float, whole_periods
from rlloop.backends.kernels.simd import ONE, ZERO


class Terms(NamedTuple):
    """A term that the problem lacks has no columns, or no effect."""

    box: Array  # [4,A] lows, highs, centres and half-widths
    whole: bool
    projects: bool  # whether any constraint is on actions
    most: Array  # [A] the rate limit
    table: Array  # [A,L] the levels
    levels: Array  # [3,A]: whether it has levels, its dwell time and its reach
    tracked: Array  # [2,T] outputs and set-points
    tracking: Array  # [3,T] weights, bands and periods
    prices: Array  # [K]
    move_cost: Array  # [A]
    learned_reward: bool
    limited: Array  # [2,L] columns, and the ranks of their priorities
    limits: Array  # [2,L] lows and highs
    ranks: int
    priority: float  # the weight of a rank over the one below


class Known(NamedTuple):
    """A `Context`. What it lacks is empty."""

    previous: Array  # [B,A]
    ages: Array  # [B,A]
    preview: Array  # [B,H,O]
    ramp: Array  # [2,H,B,O]
    margins: Array  # [H,B or 1,O]


@njit(forceinline=True)
def clamped(x: Float, low: Float, high: Float) -> Float:
    """NaN stays NaN."""
    return low if x < low else high if x > high else x


@njit(forceinline=True)
def decoded(normalised: Float, box: tuple, whole: bool) -> Float:
    action = clamped(box[2] + normalised * box[3], box[0], box[1])
    return np.rint(action) if whole else action


@njit(forceinline=True)
def encoded(action: Float, box: tuple) -> Float:
    return (action - box[2]) / (box[3] if box[3] > 0 else ONE)


@njit(forceinline=True)
def box_of(terms: Terms, a: int) -> tuple:
    return terms.box[0, a], terms.box[1, a], terms.box[2, a], terms.box[3, a]


@kernel(**OPTIONS)
def nearest(levels: Array, action: Float, held: Float, reach: Float) -> Float:
    """The level that is nearest to `action`, of those within `reach` of `held`. If that is NaN, all are."""
    best, least = levels[0], np.float32(np.inf)
    for level in levels:
        if abs(action - level) < least and not abs(held - level) > reach:
            best, least = level, abs(action - level)
    return action if np.isnan(action) else best


@kernel(**OPTIONS)
def project(terms: Terms, known: Known, plans: Array) -> None:
    """Normalised plans[B,N,H,A] become what the constraints on actions would let be applied."""
    batch, count, horizon, size = plans.shape
    for a in range(size):
        box, most, whole, levels = box_of(terms, a), terms.most[a], terms.whole, terms.table[a]
        stepped, dwell, reach = terms.levels[0, a] > 0, terms.levels[1, a], terms.levels[2, a]
        for b in range(batch):
            start = nearest(levels, known.previous[b, a], ZERO, np.float32(np.inf)) if stepped else known.previous[b, a]
            for n in range(count):
                last, age = start, known.ages[b, a] if stepped else ZERO
                for h in range(horizon):
                    action = clamped(decoded(plans[b, n, h, a], box, whole), last - most, last + most)
                    action = clamped(action, box[0], box[1])
                    if stepped:
                        action = nearest(levels, action, last, reach if age >= dwell else ZERO)
                    last, age, plans[b, n, h, a] = action, age + ONE if action == last else ONE, encoded(action, box)


@njit(forceinline=True)
def reach_of(known: Known, h: int, b: int, column: int) -> tuple:
    """The bounds within which step h takes a set-point."""
    if known.ramp.shape[1]:
        return known.ramp[0, h, b, column], known.ramp[1, h, b, column]
    return np.float32(-np.inf), np.float32(np.inf)


@kernel(**OPTIONS)
def pay(terms: Terms, known: Known, out: Array, rows: int) -> None:
    """Takes the costs off the rewards. Each env has this many `rows`."""
    (members, steps, features, _), (batch, size), whole = out.shape, known.previous.shape, terms.whole
    costs, before, observed = np.empty(rows, np.float32), np.empty((size, rows), np.float32), features - size - 3
    for job in range(members * batch * (steps - 1)):
        member, b, h = job // (batch * (steps - 1)), job // (steps - 1) % batch, job % (steps - 1)
        now, after, first = out[member, h], out[member, h + 1], b * rows
        costs[:] = 0
        for t in range(terms.tracked.shape[1]):
            outputs, setpoints = after[terms.tracked[0, t], first:], now[terms.tracked[1, t], first:]
            weight, band, period = terms.tracking[0, t], terms.tracking[1, t], terms.tracking[2, t]
            low, high = reach_of(known, h, b, terms.tracked[1, t])
            for row in range(rows):
                error = outputs[row] - clamped(setpoints[row], low, high)
                beyond = abs(error - whole_periods(error, period)) - band
                costs[row] += ZERO if beyond < 0 else weight * beyond
        for a in range(size):
            normalised, last, box, charge = now[observed + a, first:], before[a], box_of(terms, a), terms.move_cost[a]
            if h == 0:
                last[:] = known.previous[b, a]
            for row in range(rows):
                action = decoded(normalised[row], box, whole)
                costs[row] += ZERO if np.isnan(last[row]) else charge * abs(action - last[row])
                last[row] = action
            if a < len(terms.prices):
                prices = now[terms.prices[a], first:]
                for row in range(rows):
                    costs[row] += prices[row] * last[row]
        for i in range(features - 3, features - 1):
            rewards, learned = now[i, first:], terms.learned_reward
            for row in range(rows):
                rewards[row] = (rewards[row] if learned else ZERO) - costs[row]


@kernel(**OPTIONS)
def violations(terms: Terms, known: Known, units: Array, out: Array, b: int, particles: int, count: int) -> Array:
    """Env b's, [N], as `agent/violations.py` weighs them."""
    totals, alive = np.zeros((terms.ranks, count), np.float32), np.empty(count, np.bool_)
    for job in range(len(out) * particles):
        paths, first = out[job // particles], (b * particles + job % particles) * count
        alive[:] = True
        for h in range(len(paths) - 1):
            for k in range(terms.limited.shape[1]):
                column, total = terms.limited[0, k], totals[terms.limited[1, k]]
                margin, unit = known.margins[h, b % known.margins.shape[1], column], units[column]
                outputs, low, high = paths[h + 1, column, first:], terms.limits[0, k], terms.limits[1, k]
                for n in range(count):
                    above, below = outputs[n] + margin - high, low - outputs[n] + margin
                    excess = (ZERO if above < 0 else above) + (ZERO if below < 0 else below)
                    total[n] += unit * excess if alive[n] else ZERO
            ended = paths[h, -1, first:]
            for n in range(count):
                alive[n] &= ended[n] == 0
    weighted = np.zeros(count, np.float32)
    for rank in range(terms.ranks):
        weight = terms.priority**rank
        for n in range(count):
            mean = totals[rank, n] / np.float32(len(out) * particles)
            weighted[n] += weight * ((mean if rank == terms.ranks - 1 else np.log1p(mean)) + (mean > 0))
    return weighted
