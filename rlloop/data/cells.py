"""A table's cells as numbers. What is no number becomes NaN; what could be read two ways is refused."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from rlloop.data.columns import Text
from rlloop.support.errors import UserError

_WORDS = {"true": 1.0, "false": 0.0, "on": 1.0, "off": 0.0, "yes": 1.0, "no": 0.0}
_GROUPS = "' \N{RIGHT SINGLE QUOTATION MARK}"  # thousands marks that are never decimal marks
# Full-width characters, and other ways to write a minus.
_PLAIN = {0xFEE0 + code: code for code in range(0x21, 0x7F)} | dict.fromkeys((0x2212, 0x2013), 0x2D)
_QUANTITY = re.compile(
    rf"(?P<sign>[-+(]?) ?(?P<currency>[$€£]?) ?(?P<late>-?)"
    rf"(?P<digits>\d{{1,3}}(?:[{_GROUPS}]\d{{3}})+(?:[.,]\d*)?|[.,]?\d[\d.,]*)(?P<power>[eE][-+]?\d+)?"
    r"(?: ?(?P<unit>(?:[^\W\d_]|[°%‰℃℉$€£])[^\s()]*(?: [^\W\d_]+)?))?(?P<close>[-)]?)"
)
_GROUPED = {mark: re.compile(rf"[1-9]\d{{0,2}}(?:[{mark}]\d{{2,3}})*[{mark}]\d{{3}}") for mark in ".,"}


class Quantities(NamedTuple):
    values: np.ndarray  # [N]
    unit: str


def numbers(name: str, cells: Sequence[str], source: Text) -> np.ndarray:
    return quantities(name, cells, source).values


def quantities(name: str, cells: Sequence[str], source: Text) -> Quantities:
    """A column has one unit. A cell such as 1.250 follows the column's decimal mark, or else the file's."""
    found = {cell: _QUANTITY.fullmatch(_tidy(cell)) for cell in dict.fromkeys(cells)}
    matches = {cell: match for cell, match in found.items() if match}
    units = {match["currency"] + (match["unit"] or ""): cell for cell, match in reversed(matches.items())}
    if len({unit.casefold() for unit in units}) > 1:
        first, second = sorted(units.values(), key=cells.index)[:2]
        raise UserError(f"{name} has {first.strip()!r} and {second.strip()!r}: give all of its cells in one unit")
    mark = _decimal_mark(name, [match["digits"] for match in matches.values()], source)
    values = {
        cell: _value(match, mark) if match else _WORDS.get(_tidy(cell).lower(), math.nan)
        for cell, match in found.items()
    }
    return Quantities(np.fromiter(map(values.__getitem__, cells), float, len(cells)), next(iter(units), ""))


def is_number(cell: str) -> bool:
    match = _QUANTITY.fullmatch(_tidy(cell))
    return match is not None and not math.isnan(_value(match, "."))


def _tidy(cell: str) -> str:
    """Less a spreadsheet's ways of marking a cell as text."""
    text = " ".join(cell.split()).translate(_PLAIN).removeprefix("'")
    return text[2:-1] if text.startswith('="') else text


def _own_mark(digits: str) -> str | None:
    """The decimal mark, if the number alone shows it."""
    dot, comma = digits.rfind("."), digits.rfind(",")
    if dot == comma or not digits[-1].isdigit():
        return None
    last, other = ".," if dot > comma else ",."
    if not _GROUPED[last].fullmatch(digits):
        return last
    return other if digits.count(last) > 1 else None


def _shown_mark(digits: Iterable[str]) -> str | None:
    marks = set(map(_own_mark, digits)) - {None}
    return marks.pop() if len(marks) == 1 else None


def _decimal_mark(name: str, digits: list[str], source: Text) -> str:
    doubtful = [one for one in digits if one[-4:-3] in (".", ",") and _own_mark(one) is None]
    if not doubtful:
        return "."
    others = (_QUANTITY.fullmatch(_tidy(cell)) for cell in source.sample)
    elsewhere = (match["digits"] for match in others if match and not math.isnan(_value(match, ".")))
    if mark := _shown_mark(digits) or _shown_mark(elsewhere):
        return mark
    with_comma = [one for one in doubtful if "," in one]
    # A point is decimal, unless 999 stands beside 1.000, or a file with semicolons may be grouping its thousands.
    grouping = source.separator == ";" and not any(re.search(r"^\d{4}", cell.strip()) for cell in source.sample)
    if with_comma or grouping or any(one.isdigit() and len(one) == 3 for one in digits):
        cell, word = (with_comma[0], "comma") if with_comma else (doubtful[0], "point")
        raise UserError(f"the {word} of {cell} in {name} may mark decimals or thousands: save it with other decimals")
    return "."


def _value(match: re.Match[str], usual: str) -> float:
    digits = match["digits"]
    if not digits.replace(".", "", 1).isdigit() or usual != ".":
        mark = _own_mark(digits) or usual
        other = "," if mark == "." else "."
        whole, _, fraction = digits.partition(mark)
        if (other in whole and not _GROUPED[other].fullmatch(whole)) or (fraction and not fraction.isdigit()):
            return math.nan
        digits = re.sub(r"\D", "", whole) + "." + fraction
    if (match["sign"] == "(") != (match["close"] == ")"):
        return math.nan
    number = float(digits + (match["power"] or ""))
    negative = match["sign"] in ("-", "(") or match["late"] or match["close"]
    return math.nan if not number < 3e38 else -number if negative else number
