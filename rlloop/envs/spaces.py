"""Observations as flat float32 vectors, and spaces as plain data for checkpoints."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces

from rlloop.support.errors import UserError

MAX_OBSERVATION_SIZE = 4096


def observation_size(space: spaces.Space) -> int:
    """The flat size. Refuses what the model cannot take."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        size = sum(observation_size(part) for _, part in _parts(space))
    elif isinstance(space, spaces.Box) and _is_image(space):
        raise UserError(
            f"image observations (shape {space.shape}) are not supported by the model yet: "
            "expose the state as a vector, for example with env.wrappers"
        )
    elif isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        size = spaces.flatdim(space)
    else:
        raise UserError(f"{space} observations are not supported: use Box, Discrete, Dict or Tuple")
    if size > MAX_OBSERVATION_SIZE:
        raise UserError(f"observations flatten to {size} numbers, and the limit is {MAX_OBSERVATION_SIZE}")
    return size


def flatten(space: spaces.Space, obs: Any) -> np.ndarray:
    """One observation or K of them -> a new array [K,O], laid out as `gymnasium.spaces.flatten` does."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        try:
            parts = [(part, obs[key]) for key, part in _parts(space)]
        except (KeyError, IndexError, TypeError) as error:
            raise UserError(f"the observation does not have the parts of {space}") from error
        return np.concatenate([flatten(part, value) for part, value in parts], axis=1)
    with np.errstate(over="ignore"):  # an overflow becomes inf, which callers report
        values = np.array(obs, np.float32 if isinstance(space, spaces.Box) else np.float64)
    shape = space.shape or ()
    if shape not in (values.shape, values.shape[1:]) and not (math.prod(shape) == 1 and values.ndim <= 1):
        raise UserError(f"an observation has shape {values.shape}, but its space has shape {shape}")
    values = values.reshape(-1, math.prod(shape))
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return values.astype(np.float32, copy=False)
    counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
    index = values - np.ravel(space.start)
    hot = np.concatenate([index[:, [i]] == np.arange(n) for i, n in enumerate(counts)], axis=1)
    if hot.sum() != index.size:
        raise UserError(f"an observation lies outside {space}")
    return hot.astype(np.float32)


def describe(space: spaces.Space) -> dict[str, Any]:
    match space:
        case spaces.Box():
            return {"box": [space.low.tolist(), space.high.tolist(), str(space.dtype)]}
        case spaces.Discrete():
            return {"discrete": [int(space.n), int(space.start)]}
        case spaces.MultiDiscrete():
            return {"multi_discrete": [space.nvec.tolist(), space.start.tolist()]}
        case spaces.MultiBinary():
            return {"multi_binary": np.asarray(space.n).tolist()}
        case spaces.Dict():
            return {"dict": [[key, describe(part)] for key, part in space.items()]}
        case spaces.Tuple():
            return {"tuple": [describe(part) for part in space]}
    raise UserError(f"{space} is not supported")


def rebuild(description: dict[str, Any]) -> spaces.Space:
    match description:
        case {"box": [low, high, dtype]}:
            return spaces.Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)
        case {"discrete": [n, start]}:
            return spaces.Discrete(n, start=start)
        case {"multi_discrete": [counts, start]}:
            return spaces.MultiDiscrete(counts, start=start)
        case {"multi_binary": shape}:
            return spaces.MultiBinary(shape)
        case {"dict": parts}:
            return spaces.Dict([(key, rebuild(part)) for key, part in parts])
        case {"tuple": parts}:
            return spaces.Tuple([rebuild(part) for part in parts])
    raise UserError(f"{description} does not describe a space")


def _parts(space: spaces.Dict | spaces.Tuple) -> list[tuple[Any, spaces.Space]]:
    return list(space.items() if isinstance(space, spaces.Dict) else enumerate(space))


def _is_image(space: spaces.Box) -> bool:
    sides = [n for n in space.shape if n >= 8]
    return len(sides) >= 2 and (space.dtype == np.uint8 or math.prod(space.shape) >= 1024)
