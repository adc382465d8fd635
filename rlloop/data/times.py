"""A table's times in seconds, and its sample time."""

import math
import re
from datetime import UTC, datetime
from functools import lru_cache

import numpy as np

from rlloop.data.cells import is_number, quantities
from rlloop.data.columns import Text
from rlloop.support.errors import UserError

_UNEVEN = 0.5  # a step that differs from the usual one by more than this share of it is a gap
_UNITS = {
    1e-9: "ns nanosecond",
    1e-6: "us µs μs usec micros microsecond",
    1e-3: "ms msec millis millisecond",
    1.0: "s sec second",
    60.0: "min minute",
    3600.0: "h hr hour",
    86400.0: "d day",
}
_SECONDS = {word + end: size for size, words in _UNITS.items() for word in words.split() for end in ("", "s")}
# Where the years 2001 to 2096 lie on each clock: .NET's ticks, Windows' file times, and Unix time in three units.
_EPOCHS = ((6.3e17, 6.7e17, 1e-7), (1.2e17, 1.6e17, 1e-7), (6.7e17, 4e18, 1e-9), (3e14, 4e15, 1e-6), (3e11, 4e12, 1e-3))
_COMPACT = re.compile(r"((?:19|20)\d\d)(0\d|1[0-2])([0-3]\d)[ _t]?(?:([0-2]\d)([0-5]\d)([0-5]\d)?)?z?")
_MOMENT = re.compile(
    r"(?P<date>.*?)[ ,t_]*(?:(?<!\d)(?P<h>\d+):(?P<m>\d\d)(?::(?P<s>\d\d(?:[.,]\d+)?))? ?(?P<half>[ap])?"
    r"(?(half)\.?m\.?) ?[a-z]{0,5} ?(?:(?P<sign>[-+])(?P<zh>\d\d?):?(?P<zm>\d\d)?)?)?"
)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")


def seconds(names: list[str], source: Text) -> np.ndarray:
    """From one column, or a date's and a clock's. What cannot be read is NaN."""
    columns = [_seconds(name, source.cells[name], source) for name in names]
    if len(columns) == 1:
        return columns[0]
    date, clock = columns
    if is_number(source.cells[names[1]][-1]) and np.nanmax(clock) < 1:  # a spreadsheet's share of a day
        clock = np.round(clock * 86400, 3)
    return date + clock % 86400


def sample_time(name: str, steps: np.ndarray) -> tuple[float, np.ndarray]:
    """The steps between rows[N] -> the sample time, and which of them are one sample long, [N]."""
    known = steps[np.isfinite(steps)]
    usual = float(np.median(known)) if len(known) else 1.0
    if usual <= 0:
        raise UserError(f"most rows repeat the {name} of the one before: save it to the second or finer")
    regular = np.abs(steps - usual) <= _UNEVEN * usual
    for neighbour in (0.0, 2 * usual, usual / 2):
        either = np.isclose(steps, usual, 1e-3) | np.isclose(steps, neighbour, 1e-3, 1e-3 * usual)
        if _rounded(steps[either], abs(neighbour - usual)):
            regular |= either
    if not regular.any():
        return usual, regular
    # The mean is right where stamps are rounded, and the median where a few rows are late.
    mean, error = steps[regular].mean(), np.ptp(steps[regular]) / regular.sum()
    return float(f"{usual if abs(mean - usual) <= error else mean:.5g}"), regular


def _rounded(steps: np.ndarray, resolution: float) -> bool:
    """Whether steps of two lengths mix as evenly as those of a steady clock with coarse stamps. Lost rows do not."""
    window = 20
    if len(steps) < 2 * window or min(share := np.mean(steps > steps.mean()), 1 - share) < 1 / window:
        return False
    low, high = np.quantile(np.convolve(steps, np.ones(window), "valid"), [0.05, 0.95])
    return bool(high - low < 1.5 * resolution)


def _seconds(name: str, cells: list[str], source: Text) -> np.ndarray:
    """Of day-first and month-first, it takes the one that reads more rows, or else spans less time."""
    texts = [" ".join(cell.split()).lower().removeprefix("'") for cell in cells]
    some = [text for text in texts[:: len(texts) // 100 + 1] if text]
    if 2 * sum(map(is_number, some)) > len(some) and not all(map(_COMPACT.fullmatch, some[1:] or some)):
        return _counted(name, cells, source)
    readings = [np.array([_moment(text, True) for text in texts])]
    if not all(text[:4].isdigit() for text in some):
        readings.append(np.array([_moment(text, False) for text in texts]))
    if np.isnan(readings).all():
        shown = repr(cells[0].strip()) if cells else "nothing"
        raise UserError(f"{name} holds {shown}, and must be seconds or dates such as 2026-03-02 06:00:00")
    return min(readings, key=lambda t: (np.isnan(t).sum(), np.nansum(np.abs(np.diff(t)))))


def _counted(name: str, cells: list[str], source: Text) -> np.ndarray:
    """The unit is in the cells, in a row under the header, or in the column's name; or else the size shows it."""
    clock, unit = quantities(name, cells, source)
    if unit and unit.lower() not in _SECONDS:
        raise UserError(f"{name} is in {unit}, which is no unit of time: use s, ms, min or h")
    known = clock[np.isfinite(clock)]
    middle, step = np.median(known), np.median(np.abs(np.diff(np.unique(known)))) if np.ptp(known) else 1.0
    for low, high, size in _EPOCHS:
        if low < middle < high:
            return np.round(clock * size, 6)
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", f"{name} {'' if is_number(cells[0]) else cells[0]} {unit}")
    words = re.findall(r"[^\W\d_]+", spaced.lower().replace("of day", "").replace("of_day", ""))
    if sizes := [_SECONDS[word] for word in words if word in _SECONDS]:
        return np.round(clock * sizes[-1], 6)
    # A spreadsheet counts days since 1900. Its steps are whole seconds, and odd numbers if read as seconds.
    whole, milliseconds = (abs(x - max(1, round(x))) < 0.01 for x in (step * 86400, step * 1000))
    if 30_000 < middle < 80_000 and not milliseconds and (whole or step < 1e-3):
        return np.round(clock * 86400, 0 if whole else 2)
    return clock


def _moment(text: str, day_first: bool) -> float:
    if compact := _COMPACT.fullmatch(text):
        text = "{}-{}-{} {}:{}:{}".format(*compact.groups("00"))
    if not text or not (match := _MOMENT.fullmatch(text)):
        return math.nan
    hours = int(match["h"] or 0) if match["half"] is None else int(match["h"]) % 12 + 12 * (match["half"] == "p")
    clock = 3600 * hours + 60 * int(match["m"] or 0) + float((match["s"] or "0").replace(",", "."))
    if match["sign"]:
        clock -= int(match["sign"] + "60") * (60 * int(match["zh"]) + int(match["zm"] or 0))
    return _midnight(match["date"], day_first) + clock if match["date"] else clock


@lru_cache(1024)
def _midnight(date: str, day_first: bool) -> float:
    if elapsed := re.fullmatch(r"(\d+) days?", date):
        return 86400.0 * int(elapsed[1])
    parts = re.findall(r"\d+", date)
    named = [_MONTHS.index(word[:3]) + 1 for word in re.findall(r"[a-z]+", date) if word[:3] in _MONTHS]
    if len(parts) + len(named) != 3 or len(named) > 1:
        return math.nan
    year_first = len(parts[0]) == 4
    year, rest = int(parts.pop(0 if year_first else -1)), list(map(int, parts))
    month, day = (named[0], rest[0]) if named else rest[::-1] if day_first and not year_first else rest
    try:
        return datetime(year + 2000 * (year < 100), month, day, tzinfo=UTC).timestamp()
    except (ValueError, OverflowError):
        return math.nan
