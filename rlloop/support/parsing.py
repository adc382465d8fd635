"""Settings are checked by pydantic. Here are the types that they use, and its errors as one line that names the key."""

import difflib
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields
from functools import cache, reduce
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, AllowInfNan, BeforeValidator, ConfigDict, TypeAdapter, ValidationError

from rlloop.support.errors import UserError

T = TypeVar("T")
CLOSED = ConfigDict(extra="forbid")  # a dataclass's `__pydantic_config__`
_EXPECTED = {"int": "a whole number", "float": "a finite number", "finite": "a finite number", "bool": "true or false"}
_EXPECTED |= {"string": "text (quote it)", "dict": "a mapping", "dataclass": "a group of settings"}


def _numeric(value: Any) -> Any:
    """Pydantic would take true for 1, and refuse the text 1e5 for a count."""
    with suppress(ValueError):
        value = float(value) if isinstance(value, str) and not value.isdigit() else value
    return [value] if isinstance(value, bool) else value


def _mapping(value: Any) -> Any:
    """{NAME: [1, 2], NAME: 3} as text. Hydra's own grammar refuses most names that columns have."""
    if not isinstance(value, str):
        return {str(name): item for name, item in value.items()} if isinstance(value, dict) else value or {}
    entry = r"\s*(.+?)\s*:\s*(\[[^\[\]]*\]|[^,:\[\]]+)\s*(?:,|$)"
    inside = value.strip().removeprefix("{").removesuffix("}").strip()
    if re.sub(entry, "", inside):
        raise ValueError("a mapping such as {PV:[0,150]} or {angle:360}")
    pairs = re.findall(entry, inside)
    return {name.strip("'\""): item[1:-1].split(",") if item[0] == "[" else item for name, item in pairs}


def within(low: float, high: float = math.inf) -> AfterValidator:
    def check(number: float) -> float:
        if not low <= number <= high:
            raise ValueError(f"at least {low:g}" if high == math.inf else f"from {low:,.12g} to {high:,.12g}")
        return number

    return AfterValidator(check)


Whole = Annotated[int, BeforeValidator(_numeric)]
Number = Annotated[float, AllowInfNan(False), BeforeValidator(_numeric)]
Listed = Annotated[list[T], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
ByColumn = Annotated[dict[str, T], BeforeValidator(_mapping)]
_adapter = cache(TypeAdapter)


def parse(kind: Any, value: Any, key: str = "") -> Any:
    """`value` as a `kind`."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as failure:
        raise _explained(failure.errors()[0], kind, value, key) from None


def _explained(error: Any, kind: Any, given: Any, key: str) -> UserError:
    if isinstance(cause := error.get("ctx", {}).get("error"), UserError):
        return cause
    path: list[str] = []
    for part in error["loc"]:  # it also names the members of unions, which are no part of a key
        if isinstance(part, int):
            key, given = f"{key}[{part}]", given[part] if isinstance(given, list) else given
        elif isinstance(given, dict) and (part in given or error["type"] == "missing"):
            key, given, path = f"{key}.{part}".lstrip("."), given.get(part), [*path, part]
    if error["type"] == "missing":
        return UserError(f"{key} is missing from the config")
    if error["type"] == "unexpected_keyword_argument":
        section = reduce(lambda outer, name: outer.__annotations__[name], path[:-1], kind)
        return unknown_key(key, [".".join([*path[:-1], field.name]) for field in fields(section) if field.init])
    if error["type"] == "literal_error":
        cause = "one of " + error["ctx"]["expected"].replace("'", "").replace(" or", ",")
    if cause:
        return UserError(f"{key} must be {cause}, not {given}")
    return UserError(f"{key} must be {_EXPECTED.get(error['type'].partition('_')[0], 'a list')}, not {given!r}")


def unknown_key(key: str, known: Iterable[str]) -> UserError:
    names = list(known)
    close = difflib.get_close_matches(key, names, 1)
    return UserError(
        f"unknown key {key}: " + (f"did you mean {close[0]}?" if close else f"use one of {', '.join(names)}")
    )
