"""A log with a row for each change, resampled with a zero-order hold."""

import difflib

import numpy as np

from rlloop.data.cells import numbers
from rlloop.data.columns import MAX_ROWS, Text
from rlloop.data.times import sample_time
from rlloop.support.errors import UserError

_SILENCE = 100  # samples with no row of any tag, past which the logger may have been off


def resampled(
    source: Text, times: np.ndarray, tag: str, value: str, names: list[str]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """-> each named tag's values[N,C], the times[N], and the last row of the file that each sample drew on, [N]."""
    tags, rows = np.array([cell.strip().casefold() for cell in source.cells[tag]]), []
    for name in names:
        own = np.flatnonzero((tags == name.strip().casefold()) & np.isfinite(times))
        if not len(own):
            known = list(dict.fromkeys(map(str.strip, source.cells[tag])))
            near = difflib.get_close_matches(name, known, 5, 0.4) or known[:20]
            raise UserError(f"{tag} has no timed row for {name}; it has {', '.join(near)}")
        rows.append(own[np.argsort(times[own], kind="stable")])
    busiest = np.unique(times[max(rows, key=len)])
    steps = np.diff(busiest)
    # A value that did not change leaves no row, so the short steps show the sample time.
    period = sample_time("time", steps[steps < 1.75 * np.quantile(steps, 0.25)])[0] if len(steps) else 1.0
    ticks = [np.round((times[own] - busiest[0]) / period).astype(np.int64) for own in rows]
    changed = np.unique(np.concatenate(ticks))
    changed = changed[changed >= max(tick[0] for tick in ticks)]
    waits = np.diff(changed, append=changed[-1] + 1)
    held = np.where(waits > max(_SILENCE, 10 * np.quantile(waits, 0.95)), 1, waits)
    if held.sum() > MAX_ROWS:
        raise UserError(f"at one sample in {period:g} s it has over {MAX_ROWS:,} rows, which is the limit")
    grid = np.repeat(changed - (held.cumsum() - held), held) + np.arange(held.sum())
    latest = [np.searchsorted(tick, grid, "right") - 1 for tick in ticks]
    columns = [
        numbers(name, [source.cells[value][i] for i in own], source)[at]
        for name, own, at in zip(names, rows, latest, strict=True)
    ]
    drawn = np.max([own[at] for own, at in zip(rows, latest, strict=True)], 0)
    return np.column_stack(columns), busiest[0] + period * grid, drawn + 1
