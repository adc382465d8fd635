"""Observations as flat float32 vectors, and spaces as plain data for checkpoints."""

import math
from enum import Enum
from typing import Any

import numpy as np
from gymnasium import spaces

from rlloop.envs.pictures import looks_like_image, picture_of, pictured
from rlloop.support.errors import UserError

MAX_OBSERVATION_SIZE = 4096


def observation_size(space: spaces.Space) -> int:
    """The flat size, with pictures shrunk. Refuses what the model cannot take."""
    size = pixels = 0
    for leaf in leaves(space):
        if picture := picture_of(leaf):
            pixels += picture.size
        elif looks_like_image(leaf):
            raise UserError(f"an image of shape {leaf.shape} needs 2 to 4 axes, and a learned model.resolution above 0")
        elif isinstance(leaf, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            size += int(spaces.flatdim(leaf))
        else:
            raise UserError(f"{leaf} observations are not supported: use Box, Discrete, Dict or Tuple")
    if not size + pixels:
        raise UserError(f"the observation space {space} is empty")
    if size > MAX_OBSERVATION_SIZE:
        raise UserError(f"observations flatten to {size} numbers, and the limit is {MAX_OBSERVATION_SIZE}")
    return size + pixels


def leaves(space: spaces.Space) -> list[spaces.Space]:
    """Its arrays and choices, in the order in which they are flattened."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [space]
    if not len(space):
        raise UserError(f"the observation space has an empty part, {space}: leave it out")
    return [leaf for _, part in _parts(space) if not _is_void(part) for leaf in leaves(part)]


def flatten(space: spaces.Space, obs: Any) -> np.ndarray:
    """One observation or K of them -> a new array [K,O], laid out as `gymnasium.spaces.flatten` does."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        columns = [flatten(part, value) for part, value in _split(space, obs) if not _is_void(part)]
        if len({len(column) for column in columns}) > 1:
            raise UserError(f"the parts of the observation do not have the shapes of {space}")
        return np.concatenate(columns, axis=1)
    discrete = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
    try:
        with np.errstate(over="ignore", under="ignore"):  # an overflow becomes inf, which callers report
            values = np.array(obs, np.float64 if discrete else np.float32)
    except (TypeError, ValueError) as error:
        raise UserError(f"the observation is a {type(obs).__name__} that does not fit {space}") from error
    shape = space.shape or ()
    if shape not in (values.shape, values.shape[1:]) and not (math.prod(shape) == 1 and values.ndim <= 1):
        raise UserError(f"an observation has shape {values.shape}, but its space has shape {shape}")
    values = values.reshape(-1, math.prod(shape))
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return picture.read(values) if (picture := picture_of(space)) else values
    counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    index = values - np.ravel(space.start)
    hot = np.concatenate([index[:, [i]] == np.arange(n) for i, n in enumerate(counts)], axis=1)
    if hot.sum() != index.size:
        raise UserError(f"an observation lies outside {space}")
    return hot.astype(np.float32)


def bounds(space: spaces.Space) -> np.ndarray:
    """[2,O]: the flat observation's lows and highs."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return np.concatenate([bounds(part) for _, part in _parts(space)], 1)
    if picture := picture_of(space):
        return np.repeat([[picture.low], [picture.high]], picture.size, 1)
    if isinstance(space, spaces.Box):
        return np.array([space.low.ravel(), space.high.ravel()], np.float64)
    return np.repeat([[0.0], [1.0]], spaces.flatdim(space), 1)


def is_discrete(space: spaces.Space) -> bool:
    """Whether it flattens to zeros and ones."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return all(is_discrete(part) for _, part in _parts(space))
    if isinstance(space, spaces.Box):
        return space.dtype.kind != "f" and bool((space.low == 0).all() and (space.high == 1).all())
    return True


def discrete_columns(space: spaces.Space) -> np.ndarray:
    """[O]: whether each flattens to 0 or 1."""
    return np.concatenate([np.full(spaces.flatdim(leaf), is_discrete(leaf)) for leaf in leaves(space)])


def is_batch(space: spaces.Space, obs: Any) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return next(is_batch(part, value) for part, value in _split(space, obs) if not _is_void(part))
    shape = space.shape or ()
    return np.ndim(obs) > len(shape) or np.size(obs) > math.prod(shape)


def describe(space: spaces.Space) -> dict[str, Any]:
    if picture := picture_of(space):
        dtype = str(space.dtype) if isinstance(space, spaces.Box) else None
        return {
            "picture": [list(picture.shape), picture.low, picture.high, dtype, picture.resolution],
            "depth": picture.depth,
        }
    match space:
        case spaces.Box():
            return {"box": [space.low.tolist(), space.high.tolist(), str(space.dtype)]}
        case spaces.Discrete():
            return {"discrete": [int(space.n), int(space.start)], "dtype": str(space.dtype)}
        case spaces.MultiDiscrete():
            return {"multi_discrete": [space.nvec.tolist(), space.start.tolist()], "dtype": str(space.dtype)}
        case spaces.MultiBinary():
            return {"multi_binary": np.asarray(space.n).tolist()}
        case spaces.Dict():
            return {"dict": [[_plain_key(key), describe(part)] for key, part in space.items()]}
        case spaces.Tuple():
            return {"tuple": [describe(part) for part in space]}
    raise UserError(f"{space} is not supported")


def rebuild(description: dict[str, Any]) -> spaces.Space:
    # Older Gymnasiums have no dtype for Discrete, and formats 1 and 2 saved none.
    typed = {} if description.get("dtype", "int64") == "int64" else {"dtype": description["dtype"]}
    match description:
        case {"picture": [shape, low, high, dtype, resolution]}:
            low, high = np.full(shape, low, dtype), np.full(shape, high, dtype)
            space = spaces.Box(low, high, dtype=dtype) if dtype else spaces.MultiBinary(shape)
            return pictured(space, resolution, depth=description.get("depth", 1))  # formats before 5 kept one byte
        case {"box": [low, high, dtype]}:
            return spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)
        case {"discrete": [n, start]}:
            return spaces.Discrete(n, start=start, **typed)
        case {"multi_discrete": [counts, start]}:
            return spaces.MultiDiscrete(counts, start=start, **typed)
        case {"multi_binary": shape}:
            return spaces.MultiBinary(shape)
        case {"dict": parts}:
            return spaces.Dict([(key, rebuild(part)) for key, part in parts])
        case {"tuple": parts}:
            return spaces.Tuple([rebuild(part) for part in parts])
    raise UserError(f"{description} does not describe a space")


def same_space(a: spaces.Space, b: spaces.Space) -> bool:
    """Whether weights that were learned on one fit the other."""
    if type(a) is type(b) and isinstance(a, spaces.Dict | spaces.Tuple) and isinstance(b, spaces.Dict | spaces.Tuple):
        pairs = list(zip(_parts(a), _parts(b), strict=False))
        return len(a) == len(b) and all(_plain_key(i) == _plain_key(j) and same_space(x, y) for (i, x), (j, y) in pairs)
    return describe(a) | {"dtype": None} == describe(b) | {"dtype": None}


def _plain_key(key: Any) -> Any:
    """A Dict's key as a checkpoint holds it."""
    key = key.value if isinstance(key, Enum) else key.item() if isinstance(key, np.generic) else key
    return key if type(key) in (str, int, float, bool, bytes) else str(key)


def _split(space: spaces.Dict | spaces.Tuple, obs: Any) -> list[tuple[spaces.Space, Any]]:
    """Each part of the space with its part of `obs`."""
    try:
        if isinstance(space, spaces.Dict):
            given = {_plain_key(key): obs[key] for key in obs}
            pairs = [(part, given[_plain_key(key)]) for key, part in space.items()]
        else:
            pairs = list(zip(space, obs, strict=True))
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(f"the observation does not have the parts of {space}") from error
    return pairs


def _parts(space: spaces.Dict | spaces.Tuple) -> list[tuple[Any, spaces.Space]]:
    return list(space.items() if isinstance(space, spaces.Dict) else enumerate(space))


def _is_void(space: spaces.Space) -> bool:
    """An array of no numbers, which some simulators list among the others."""
    return space.shape is not None and 0 in space.shape
