"""Finds wrappers that keep statistics. Under one, old rows, new rows and evaluation all see different units."""

from collections.abc import Callable

import gymnasium as gym
import numpy as np
import torch
from gymnasium.utils.env_checker import data_equivalence

from rlloop.envs.actions import make_actions
from rlloop.envs.flat import FlatEnv
from rlloop.envs.opening import opened

_HARMLESS = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)
_STEPS = 3


def keeping_statistics(env: FlatEnv, spare: FlatEnv | None, make: Callable[[], FlatEnv]) -> list[str]:
    """The names of the wrappers at fault. Only `spare` and further copies are stepped, never `env`."""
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
    # Unseeded noise shows in a fresh copy. A generator of its own, unlike statistics, ignores what it has seen.
    with opened(make, 4, [env, spare]) as envs:
        if len(envs) < 4 or _probe(envs[2]) != first:
            return []
        if len(_probe(envs[3], 1, 0.1)) == len(first) and _probe(envs[3]) == again:
            return []
        # The env itself may remember, or ignore its seed.
        one, other = (copy.unwrapped.reset(seed=0)[0] for copy in envs[2:])
        return [type(w).__name__ for w in wrappers] if data_equivalence(one, other) else []


def _probe(env: FlatEnv, seed: int = 0, normalised: float = 0.0) -> list[float]:
    codec = make_actions(env.env.action_space, torch.device("cpu"))
    action = codec.decode(normalised * torch.linspace(0.5, 1, codec.size, dtype=torch.float32)).numpy()
    seen = env.reset(seed=seed)[0].tolist()
    for _ in range(_STEPS):
        obs, reward, *ends, _ = env.step(action)
        seen += np.append(obs, reward).tolist()
        if any(ends):
            break
    return seen
