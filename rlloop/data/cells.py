"""A table's cells as numbers and times. What cannot be read becomes NaN; what could be read two ways is refused."""

import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime

import numpy as np

from rlloop.support.errors import UserError

Cells = Sequence[str | None]

_WORDS = {"true": 1.0, "false": 0.0}
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+")
_CLOCK = r"(\d{1,2}):(\d\d)(?::(\d\d(?:[.,]\d+)?))? ?([ap]m)?"
_DATE = re.compile(rf"(?:(\d{{1,4}})[./ -](\d{{1,2}}|[a-z]{{3}})[./ -](\d{{1,4}}),?(?:[ t]+|$))?(?:{_CLOCK})?")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")


def numbers(columns: dict[str, Cells]) -> dict[str, np.ndarray]:
    """The columns come from one file, so they share one decimal mark."""
    commas = [(name, c.strip()) for name, cells in columns.items() for c in cells if c and "," in c and _has_digit(c)]
    decimal = any("." not in cell[cell.index(",") :] and not _THOUSANDS.fullmatch(cell) for _, cell in commas)
    if (
        commas
        and not decimal
        and not any(c and "." in c and _has_digit(c) for cells in columns.values() for c in cells)
    ):
        name, cell = commas[0]
        raise UserError(f"the comma of {cell} in {name} may mark decimals or thousands: save it with decimal points")
    return {name: np.array([_number(cell, decimal) for cell in cells]) for name, cells in columns.items()}


def times(name: str, cells: Cells) -> np.ndarray:
    """In seconds. Of day-first and month-first, it takes the one that reads more rows, or else spans less time."""
    texts = [(cell or "").strip() for cell in cells]
    if 2 * sum(not math.isnan(_number(text, "," in text)) for text in texts[:100]) > sum(map(bool, texts[:100])):
        return _in_seconds(numbers({name: cells})[name])
    readings = [np.array([_time(text, day_first) for text in texts]) for day_first in (True, False)]
    if np.isnan(readings).all():
        raise UserError(f"{name} holds {texts[0]!r}, and must be seconds or dates such as 2026-03-02 06:00:00")
    return min(readings, key=lambda t: (np.isnan(t).sum(), np.nansum(np.abs(np.diff(t)))))


def _in_seconds(clock: np.ndarray) -> np.ndarray:
    """A spreadsheet counts days since 1900. Its steps are whole seconds, and odd numbers if read as seconds."""
    known = clock[np.isfinite(clock)]
    step = float(np.median(np.abs(np.diff(known)))) if len(known) > 1 else 1.0
    seconds, milliseconds = (abs(x - max(1, round(x))) < 0.01 for x in (step * 86400, step * 1000))
    return np.round(clock * 86400) if seconds and not milliseconds and 30_000 < known[0] < 80_000 else clock


def _has_digit(cell: str) -> bool:
    return cell.strip()[-1:].isdigit()


def _number(cell: str | None, decimal_comma: bool) -> float:
    text = "".join((cell or "").split()).replace("\N{MINUS SIGN}", "-").lower()
    if "," in text:
        text = text.replace(".", "").replace(",", ".") if decimal_comma else text.replace(",", "")
    try:
        number = _WORDS[text] if text in _WORDS else float(text)
    except ValueError:
        return math.nan
    return number if abs(number) < 3e38 else math.nan


def _time(text: str, day_first: bool) -> float:
    try:
        if text[4:5] == "-" and text[7:8] == "-" and text[-1] not in "mM" and text[12:13] != ":":
            moment = datetime.fromisoformat(text)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        if not text or not (match := _DATE.fullmatch(text.lower())):
            return math.nan
        first, middle, last, hours, minutes, seconds, half = match.groups()
        hour = int(hours or 0) if half is None else int(hours) % 12 + 12 * (half == "pm")
        clock = 3600 * hour + 60 * int(minutes or 0) + float((seconds or "0").replace(",", "."))
        if first is None:
            return clock
        second = int(middle) if middle.isdigit() else _MONTHS.index(middle) + 1
        year, month, day = int(last), second, int(first)
        if len(first) == 4:
            year, day = day, year
        elif middle.isdigit() and not day_first:
            month, day = day, month
        return datetime(year + 2000 * (year < 100), month, day, tzinfo=UTC).timestamp() + clock
    except ValueError:
        return math.nan
