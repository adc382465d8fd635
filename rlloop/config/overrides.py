"""Overrides as people write them, into Hydra's grammar."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from hydra.core.override_parser.types import Quote, QuotedString

from rlloop.support.errors import UserError
from rlloop.support.imports import path_of
from rlloop.support.keys import under

Overrides = Sequence[str] | Mapping[str, Any]

_PATH_KEYS = ("resume", "dataset", "hydra.run.dir", "hydra.sweep.dir")
_BY_COLUMN = ("signals.ranges", "signals.periods")  # they reach Hydra as text, which the schema reads
_NUMBERS = ("signals.max_missing", "signals.weights", "signals.bands")
_OPEN_ENDED = ("env.kwargs", "model.kwargs", "planner")  # their keys are checked by whatever takes them


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def listed(overrides: Overrides) -> list[str]:
    """A list or a dict -> `key=value` strings. A `--config-dir` becomes Hydra's search path."""
    if isinstance(overrides, Mapping):
        return _gathered(list(_entries(overrides)))
    if isinstance(overrides, str):
        raise UserError(f"overrides is a list of strings, such as {overrides.split()}, or a dict")
    if strays := [override for override in overrides if not isinstance(override, str)]:
        raise UserError(f"an override is text such as 'steps=1000', not {strays[0]!r}")
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-cd", "--config-dir", nargs="?", const="")
    flags, rest = parser.parse_known_args(_gathered(overrides))
    return rest if flags.config_dir is None else [*rest, *_entries({"--config-dir": flags.config_dir})]


def prepare(overrides: Sequence[str], sweep: bool = False) -> list[str]:
    overrides = _gathered(overrides)
    keys = {key_of(override) for override in overrides}
    own_env = "env" not in keys and keys & {"env.id", "env.action_low", "signals.outputs"}
    overrides = [added(override) if under(key_of(override), ("model.kwargs",)) else override for override in overrides]
    return [*(_quoted(override, sweep) for override in overrides), *(["env=gym"] if own_env else [])]


def added(override: str) -> str:
    """The same, for a key that may be new."""
    return override if override.startswith("~") else f"++{override.lstrip('+')}"


def _gathered(overrides: Sequence[str]) -> list[str]:
    """Each mapping by column becomes one override, however it was written."""
    entries: dict[str, list[str]] = {}
    for override in overrides:
        name, value = key_of(override), override.partition("=")[2]
        for key in (key for key in _BY_COLUMN if under(name, (key,))):
            whole = "" if value == "null" else value.replace("\\'", "'").strip("'\"{} ")
            entries.setdefault(key, []).append(whole if name == key else f"{name[len(key) + 1 :]}:{value}")
    gathered = [f"{key}={_text('{' + ','.join(filter(None, parts)) + '}')}" for key, parts in entries.items()]
    return [*(override for override in overrides if not under(key_of(override), _BY_COLUMN)), *gathered]


def _entries(settings: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if key == "--config-dir":
            if not (value and Path(value).expanduser().is_dir()):
                raise UserError(f"--config-dir {value} is not a folder")
            yield f"hydra.searchpath=[{_text(f'file://{Path(value).expanduser().absolute()}')}]"
        elif isinstance(value, Mapping) and not under(key.lstrip("+"), ("env.kwargs", "model.kwargs")):
            yield from _entries(value, f"{key}.")
        else:
            entry = f"{key}={_written(value, key)}"
            yield added(entry) if "." in key and under(key, _OPEN_ENDED) else entry


def _written(value: Any, key: str) -> str:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, str | PathLike):
        return _text(str(value))
    if value is None or isinstance(value, bool | int | float):
        return "null" if value is None else repr(value)
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{name}:{_written(item, f'{key}.{name}')}" for name, item in value.items()) + "}"
    if isinstance(value, Sequence):
        return "[" + ",".join(_written(item, key) for item in value) + "]"
    if callable(value) and (
        key in ("model.network", "model.physics", "model.loss", "value.learner")
        or key in ("reward", "termination", "limits.function", "explore.policy")
        or key.endswith("_target_")
    ):
        return _text(path_of(value, key))
    raise UserError(f"{key} must be a number, text, a list or a dict, so that the run can save it, not {value!r}")


def _quoted(override: str, sweep: bool) -> str:
    key, _, value = override.partition("=")
    if (
        under(key_of(key), ("signals", "dataset"))
        and value
        and key_of(key) not in _NUMBERS
        and not (sweep or set("'\"") & set(value) or value == "null")
    ):
        # Columns have names such as `Flow (l/min)`. Only a number stays one, as a position.
        listing = value[0] + value[-1] == "[]"
        names = [name.strip() for name in value[1:-1].split(",") if name.strip()] if listing else [value]
        written = ",".join(name if listing and name.isdigit() else _text(name) for name in names)
        return f"{key}=[{written}]" if listing else f"{key}={written}"
    if not value or value[0] in "'\"[{" or value == "null" or (key_of(key) not in _PATH_KEYS and value.isascii()):
        return override
    several = sweep and not key.startswith("hydra.") and not Path(value).exists()
    return f"{key}=" + ",".join(map(_text, value.split(",") if several else [value]))


def _text(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
