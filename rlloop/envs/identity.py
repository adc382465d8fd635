"""Tells apart envs that were made in Python, and so have no id and no settings in a config."""

import inspect
from collections.abc import Mapping
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

_UNTELLING = ("seed", "render")  # runs that differ only in these are of one task


def identify(env: gym.Env, maker: Any) -> str:
    """The env's classes from the outside in, each with the arguments that it keeps; then what `maker` closes over."""
    layers: list[Any] = [env]
    while isinstance(layers[-1], gym.Wrapper):
        layers.append(layers[-1].env)
    words = [type(layer).__name__ + _shown(_arguments(layer)) for layer in layers]
    if isinstance(maker, partial):
        words.append(_shown(dict(enumerate(maker.args)) | maker.keywords))
    elif inspect.isfunction(maker):
        used = inspect.getclosurevars(maker)
        defaults = {name: p.default for name, p in inspect.signature(maker).parameters.items()}
        literals = dict(enumerate(c for c in maker.__code__.co_consts if isinstance(c, int | float)))
        words.append(_shown(literals | defaults | dict(used.nonlocals) | dict(used.globals)))
    return " ".join(filter(None, words))


def _arguments(layer: Any) -> dict[str, Any]:
    own, names = vars(layer), inspect.signature(type(layer).__init__).parameters
    spec = None if isinstance(layer, gym.Wrapper) else layer.spec
    kept = {name: own[key] for name in names for key in (name, f"_{name}") if key in own}
    return kept | (spec.kwargs if spec else {})


def _shown(values: Mapping[Any, Any]) -> str:
    told = {name: v for name, v in values.items() if _simple(v) and not any(w in str(name) for w in _UNTELLING)}
    items = [f"{name}={v!r}" if isinstance(name, str) else repr(v) for name, v in told.items()]
    return f"({', '.join(items)})" if items else ""


def _simple(value: Any) -> bool:
    """Lists are left out, since an env often records into one."""
    if isinstance(value, tuple):
        return all(map(_simple, value))
    return isinstance(value, str | int | float | np.number)
