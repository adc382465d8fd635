"""Finds the cells of a table that are no measurement: sentinels, spikes and frozen sensors.

With the whole log in view, a false reading shows by how it ends. A real upset fades, and is kept.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rlloop.data.regression import lagged, residuals, runs, thinned
from rlloop.data.signals import Signals
from rlloop.support.errors import UserError

CAUSES = ("", "is no number", "is out of range", "spikes", "is frozen")
UNREAD, OUT_OF_RANGE, SPIKE, FROZEN = range(1, 5)

_JUMP = 12  # median absolute deviations, which is 8 standard ones
_BRIEF = 10  # rows: a spike has at most this many, and a frozen stretch at least
_SIGNIFICANT = 25  # twice the log of a likelihood ratio
_LAGS = 128
_CODES = (999, 999.25, 9999, 99999, 999999, 32767, 32768, 65535)


def screen(table: np.ndarray, joined: np.ndarray, signals: Signals) -> np.ndarray:
    """table[N,O+V] -> each cell's place in `CAUSES`. joined[N-1] is true where the next row is a sample later."""
    names, count = [*signals.observed, *map(str, signals.actions)], len(signals.outputs)
    ranges, periods = signals.by_column("ranges", names), signals.by_column("periods", signals.observed)
    prices = range(len(signals.observed) - len(signals.prices), len(signals.observed))
    inputs = [i for i in range(count + len(signals.setpoints), len(names)) if i not in prices]
    table, causes = table.copy(), np.isnan(table) * np.uint8(UNREAD)

    def drop(column: int, cells: np.ndarray, cause: int) -> None:
        causes[cells & ~np.isnan(table[:, column]), column] = cause
        table[cells, column] = np.nan

    for i, (low, high) in ({i: (-period, 2 * period) for i, period in periods.items()} | ranges).items():
        drop(i, (table[:, i] < low) | (table[:, i] > high), OUT_OF_RANGE)
    for i, period in periods.items():
        known = ~np.isnan(table[:, i])
        table[known, i] = np.unwrap(table[known, i], period=period)
    for i in set(range(count)) - periods.keys():  # these would swamp every regression below
        far = detached(table[:, i], 30)
        drop(i, far & (len(np.unique(table[far, i])) < 5), OUT_OF_RANGE)
    if np.isnan(table).all(0).any() or not joined.any():
        return causes

    for i in inputs:
        evidence = partial(_evidence, table[:, :count], table[:, [j for j in inputs if j != i]], joined)
        if i not in ranges and i not in periods:
            drop(i, _unanswered(table[:, i], evidence), OUT_OF_RANGE)
        brief = _spikes(_jumps(table[:, i], joined))
        drop(i, brief & (0 < brief.mean() < 0.01 and evidence(table[:, i], brief) < -_SIGNIFICANT), SPIKE)
    held = _held(table[:, inputs])
    for i in range(count):
        jumps = _unexplained(_jumps(table[:, i], joined), held, joined)
        if i not in periods:
            _refuse_wrapping(names[i], table[:, i], jumps, joined)
            drop(i, _dropouts(table[:, i], jumps, joined), OUT_OF_RANGE)
        drop(i, _spikes(jumps), SPIKE)
        drop(i, _frozen(table[:, i], jumps, held[:, -len(signals.actions) :], joined), FROZEN)
    for i in set(prices) - ranges.keys():  # a real price spikes too
        drop(i, error_codes(table[:, i]), OUT_OF_RANGE)
    for i in set(range(count, count + len(signals.setpoints))) - ranges.keys() - periods.keys():
        both = np.append(table[:, i], table[:, min(i - count, count - 1)])
        drop(i, detached(both, 3)[: len(table)], OUT_OF_RANGE)
    return causes


def detached(values: np.ndarray, spans: float) -> np.ndarray:
    """Which values lie beyond an empty gap that is this many times as wide as the body of the others."""
    levels = np.unique(values[~np.isnan(values)])
    if len(levels) < 3:
        return np.zeros(len(values), bool)
    half, gaps = len(levels) // 2, np.diff(levels)
    low = int((levels[half:] - levels[:-half]).argmin())
    body = (low, low + half)
    while True:
        wide = np.flatnonzero(gaps > spans * (levels[body[1]] - levels[body[0]]))
        grown = (wide[wide < body[0]].max(initial=-1) + 1, wide[wide >= body[1]].min(initial=len(gaps)))
        if grown == body:
            return (values < levels[body[0]]) | (values > levels[body[1]])
        body = grown


def error_codes(rewards: np.ndarray) -> np.ndarray:
    """[N]. A rare bonus or penalty is detached too, so only the codes that loggers write count."""
    codes = np.isin(np.abs(rewards), _CODES) | (np.abs(rewards) >= 1e20)
    return codes & detached(rewards, 3) if codes.any() else codes


def _held(columns: np.ndarray) -> np.ndarray:
    """[N,C] with each NaN replaced by the last number above it, or at the top by the first."""
    known = ~np.isnan(columns)
    places = np.where(known, np.arange(len(columns))[:, None], known.argmax(0))
    return np.take_along_axis(columns, np.maximum.accumulate(places), 0)


def _lags(rows: int, columns: int) -> int:
    return int(np.clip(rows // (20 * columns), 1, min(_LAGS, max(512 // columns, 1))))


def _evidence(
    outputs: np.ndarray, others: np.ndarray, joined: np.ndarray, values: np.ndarray, cells: np.ndarray
) -> float:
    """How much better an ARX model fits with these cells of an input than without: twice the log-likelihood ratio."""
    lags, readings = _lags(len(values), 1 + others.shape[1]), _held(outputs)
    after = np.convolve(cells, np.ones(lags))[: len(joined)] > 0
    rows = np.union1d(thinned(np.flatnonzero(joined), 5000), thinned(np.flatnonzero(joined & after), 5000))
    misfits = []
    for own in (np.where(cells, np.nan, values), values):
        inputs = np.hstack([lagged(readings, rows, 4), lagged(_held(np.column_stack([own, others])), rows, lags)])
        misfits.append(np.log(residuals(inputs, readings[rows + 1]).var(0) + 1e-300).sum())
    return len(rows) * (misfits[0] - misfits[1])


def _unanswered(values: np.ndarray, evidence: Callable[[np.ndarray, np.ndarray], float]) -> np.ndarray:
    """An input's detached values, less those that the outputs answer to. They are tried by order of magnitude."""
    far = detached(values, 3)
    sizes = np.round(np.log10(np.abs(values - np.nanmedian(values[~far])) + 1e-300))
    for size in np.unique(sizes[far])[::-1]:
        further = far & (sizes > size)
        # Far values give a fit a free weight for each lag, so they must do better than that.
        if evidence(np.where(further, np.nan, values), far & ~further) > _SIGNIFICANT + 3 * _lags(len(values), 1):
            return further
    return far


def _jumps(values: np.ndarray, joined: np.ndarray) -> np.ndarray:
    """[N-1]: each step less the trend around it, where a Hampel filter finds that large; elsewhere 0."""
    steps = np.diff(_held(values[:, None])[:, 0]) * joined
    real = joined & ~np.isnan(values[1:])
    if not steps.any() or real.sum() < 7:
        return np.zeros(len(steps))
    own = steps[real]
    apart = own - np.median(sliding_window_view(np.pad(own, 3, "reflect"), 7), 1)
    # Coarse or compressed readings stand still, and then move by a step that is ordinary for them.
    ordinary = 4 * np.quantile(np.abs(steps[steps != 0]), 0.75) * (np.mean(own == 0) > 0.25)
    least = max(_JUMP * np.median(np.abs(np.diff(own))) / 1.7, ordinary, 0.02 * np.subtract(*_body(values)[::-1]))
    large = np.flatnonzero(np.abs(apart) > least)
    # Where the plant is swinging anyway, a jump must stand out from the steps around it.
    around = np.median(sliding_window_view(np.pad(np.abs(own), 5, "reflect"), 11)[large], 1)
    large, jumps = large[np.abs(apart[large]) > 4 * around], np.zeros(len(steps))
    jumps[np.flatnonzero(real)[large]] = apart[large]
    return jumps


def _body(values: np.ndarray) -> np.ndarray:
    return np.quantile(np.unique(values[~np.isnan(values)]), [0.05, 0.95], method="nearest")


def _unexplained(jumps: np.ndarray, inputs: np.ndarray, joined: np.ndarray) -> np.ndarray:
    """`jumps`, less those with which a fast plant answers a move of its inputs.

    An output may leave a false reading as its controller reacts, so a jump straight back is never explained.
    """
    if not jumps.any():
        return jumps
    places = np.flatnonzero(jumps)
    rows = np.union1d(thinned(np.flatnonzero(joined), 5000), thinned(places, 5000))
    moves = lagged(np.diff(inputs, axis=0, prepend=inputs[:1]), rows, _lags(len(inputs), 2 * inputs.shape[1]))
    explained = np.zeros(len(jumps), bool)
    for form in (np.asarray, np.abs):
        explained[rows] |= np.abs(residuals(form(moves), form(jumps[rows]))) < 0.4 * np.abs(jumps[rows])
    for first, second in pairwise(places):
        explained[second] &= explained[first] or not _undoes(jumps[second], jumps[first])
    return np.where(explained, 0, jumps)


def _undoes(later: float, earlier: float) -> bool:
    return abs(later + earlier) < 0.35 * abs(earlier)


def _spikes(jumps: np.ndarray) -> np.ndarray:
    """[N]: the rows between a jump and those that soon undo it."""
    found, places, done = np.zeros(len(jumps) + 1, bool), np.flatnonzero(jumps), -1
    for i, start in enumerate(places):
        for end in places[i + 1 : i + 1 + _BRIEF] if start > done else ():
            if end - start <= _BRIEF and _undoes(jumps[end], jumps[start:end].sum()):
                found[start + 1 : end + 1], done = True, end
                break
    return found


def _dropouts(values: np.ndarray, jumps: np.ndarray, joined: np.ndarray) -> np.ndarray:
    """Stretches that lie apart from all other readings, and are reached by a jump or never change."""
    found, edges = detached(values, 0.5), np.pad(jumps != 0, 1)
    for start, end in runs(found):
        found[start:end] = edges[start : end + 1].any() or (
            np.ptp(values[start:end]) == 0 and _alone(start, end, joined)
        )
    return found


def _alone(start: int, end: int, joined: np.ndarray) -> bool:
    """Whether a stretch is a whole segment."""
    edges = np.pad(joined, 1)
    return not (edges[start] or edges[end])


def _frozen(values: np.ndarray, jumps: np.ndarray, actions: np.ndarray, joined: np.ndarray) -> np.ndarray:
    """Readings that repeat for far longer than this sensor's do, while the actions move or until they catch up."""
    steps, found = np.nan_to_num(np.abs(np.diff(values)), nan=np.inf), np.zeros(len(values), bool)
    still, moving = runs((steps == 0) & joined), steps[(steps > 0) & (steps < np.inf) & joined]
    if not len(still) or not len(moving):
        return found
    lengths = still[:, 1] - still[:, 0]
    usual = np.quantile(np.append(lengths, np.zeros(max(len(moving) - len(lengths), 0))), 0.9)
    resolution, spans = np.quantile(moving, 0.02), np.ptp(actions, axis=0) + 1e-300
    for start, end in still[lengths >= max(_BRIEF, 5 * usual)]:
        moved = (np.ptp(actions[start : end + 1], axis=0) / spans).max()
        # A reading that settles does so by its finest steps. One that freezes stops short.
        before = steps[max(start - _BRIEF, 0) : start] if start else steps[end : end + _BRIEF]
        abrupt = len(before) and np.median(before) > 1.5 * resolution
        caught_up = jumps[end : end + 1].any() or jumps[max(start - 1, 0) : start].any()
        abrupt = abrupt and np.nanmin(values) < values[start] < np.nanmax(values)  # a tank that overflows does too
        lasting = end - start > max(10 * _BRIEF, 10 * usual)
        found[start + 1 : end + 1] = caught_up or (abrupt and moved > 0.01) or (lasting and moved > 0.5)
    return found


def _refuse_wrapping(name: str, values: np.ndarray, jumps: np.ndarray, joined: np.ndarray) -> None:
    """A reading that wraps leaves one end of its range for the other, and goes on measuring there."""
    low, high = np.nanmin(values), np.nanmax(values)
    steps = np.abs(np.nan_to_num(np.diff(values))) * joined
    across, upper = steps > (high - low) / 2, values > (high + low) / 2
    if not (across & (jumps != 0)).any() or min(len(np.unique(values[side])) for side in (upper, ~upper)) < 6:
        return
    ordinary = np.quantile(steps[~across], 0.99)
    gaps, before = high - low - steps[across], np.roll(steps, 1)[across] + np.median(steps)
    # A wrap carries on at the speed that it had, and a fast loop's answer to a set-point starts from rest.
    if np.median(gaps) < 2 * ordinary < (high - low) / 2 and np.median(gaps - 3 * before) <= 0:
        raise UserError(
            f"{name} jumps between {low:.4g} and {high:.4g}, as an angle that wraps does: give its period, as in "
            f"signals.periods={{{name}:360}}. If one end is a fault instead, exclude it with signals.ranges"
        )
