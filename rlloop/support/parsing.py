"""Checks plain data against dataclasses, with messages that name the key."""

import difflib
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields, is_dataclass
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from rlloop.support.errors import UserError


@dataclass(frozen=True)
class Range:
    low: float = -math.inf
    high: float = math.inf


def parse(kind: Any, value: Any, key: str = "") -> Any:
    """`value` as a `kind`."""
    origin, args = get_origin(kind), get_args(kind)
    if isinstance(kind, type) and is_dataclass(kind):
        return _parse_section(kind, _expect(value, dict, "a group of settings", key), f"{key}." if key else "")
    if origin is Annotated:
        number, limits = parse(args[0], value, key), args[1]
        if not limits.low <= number <= limits.high:
            span = (
                f"at least {limits.low:g}"
                if limits.high == math.inf
                else f"from {limits.low:,.12g} to {limits.high:,.12g}"
            )
            raise UserError(f"{key} must be {span}, not {value}")
        return number
    if origin in (Union, UnionType):
        if value is None and type(None) in args:
            return None
        return parse(next((arg for arg in args if (get_origin(arg) or arg) is type(value)), args[0]), value, key)
    if origin is Literal:
        if value not in args:
            raise UserError(f"{key} must be one of {', '.join(args)}, not {value}")
        return value
    if origin is list:
        items = value if isinstance(value, list) else [value]
        return [parse(args[0], item, f"{key}[{i}]") for i, item in enumerate(items)]
    if origin is dict:
        if args[1] is Any:
            return _expect(value, dict, "a mapping", key)
        entries = _expect(read_mapping(value, key) if isinstance(value, str) else value or {}, dict, "a mapping", key)
        return {str(name): parse(args[1], item, f"{key}.{name}") for name, item in entries.items()}
    if kind in (int, float):
        return _parse_number(kind, value, key)
    return _expect(value, kind, "true or false" if kind is bool else "text (quote it)", key)


def read_mapping(text: str, key: str) -> dict[str, Any]:
    """{NAME: [1, 2], NAME: 3}. Hydra's own grammar refuses most names that columns have."""
    entry = r"\s*(.+?)\s*:\s*(\[[^\[\]]*\]|[^,:\[\]]+)\s*(?:,|$)"
    inside = text.strip().removeprefix("{").removesuffix("}").strip()
    if re.sub(entry, "", inside):
        raise UserError(f"{key} must be a mapping such as {{PV:[0,150]}} or {{angle:360}}, not {text}")
    return {
        name.strip("'\""): value[1:-1].split(",") if value[0] == "[" else value
        for name, value in re.findall(entry, inside)
    }


def unknown_key(key: str, known: Iterable[str]) -> UserError:
    names = list(known)
    close = difflib.get_close_matches(key, names, 1)
    return UserError(
        f"unknown key {key}: " + (f"did you mean {close[0]}?" if close else f"use one of {', '.join(names)}")
    )


def _parse_section(kind: type, values: dict[str, Any], prefix: str) -> Any:
    """A field named `others` takes the keys that the section does not know."""
    types = get_type_hints(kind, include_extras=True)
    hints = {field.name: types[field.name] for field in fields(kind) if field.init}
    others = {name: value for name, value in values.items() if name not in hints or name == "others"}
    if "others" in hints:
        values = values | {"others": others}
    elif others:
        raise unknown_key(f"{prefix}{next(iter(others))}", [prefix + name for name in hints])
    if missing := [name for name in hints if name not in values]:
        raise UserError(f"{prefix}{missing[0]} is missing from the config")
    return kind(**{name: parse(hint, values[name], prefix + name) for name, hint in hints.items()})


def _parse_number(kind: type, value: Any, key: str) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise UserError(f"{key} must be a {'whole' if kind is int else 'finite'} number, not {value!r}")
    return kind(value if isinstance(value, int) else number)


def _expect(value: Any, kind: type, words: str, key: str) -> Any:
    if not isinstance(value, kind):
        raise UserError(f"{key} must be {words}, not {value!r}")
    return value
