"""Finds wrappers that keep statistics. Under one, old rows, new rows and evaluation all see different units."""

from collections.abc import Callable

import gymnasium as gym
import numpy as np
import torch

from rlloop.envs.actions import make_actions
from rlloop.envs.flat import FlatEnv
from rlloop.envs.opening import opened

_HARMLESS = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)
_STEPS = 3


def keeping_statistics(env: FlatEnv, spare: FlatEnv | None, make: Callable[[], FlatEnv]) -> list[str]:
    """The names of the wrappers under suspicion. Only `spare` and a further copy are stepped, never `env`."""
    wrappers, layer = [], env.env
    while isinstance(layer, gym.Wrapper):
        wrappers += [] if isinstance(layer, _HARMLESS) else [layer]
        layer = layer.env
    if known := [type(w).__name__ for w in wrappers if getattr(w, "update_running_mean", False)]:
        return known
    if not wrappers or spare is None:
        return []
    first, again = _probe(spare), _probe(spare)
    if first == again:
        return []
    with opened(make, 3, [env, spare]) as envs:  # a fresh copy tells memory from unseeded noise
        return [type(w).__name__ for w in wrappers] if len(envs) == 3 and _probe(envs[2]) == first else []


def _probe(env: FlatEnv) -> list[float]:
    codec = make_actions(env.env.action_space, torch.device("cpu"))
    action, seen = codec.decode(torch.zeros(codec.size, dtype=torch.float32)).numpy(), env.reset(seed=0)[0].tolist()
    for _ in range(_STEPS):
        obs, reward, *ends, _ = env.step(action)
        seen += np.append(obs, reward).tolist()
        if any(ends):
            break
    return seen
