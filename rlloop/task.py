"""From a config to what is being solved: the env, the dataset, or both."""

from collections.abc import Callable
from dataclasses import dataclass

import gymnasium as gym
import numpy as np

from rlloop.config import Config
from rlloop.envs.flat import FlatEnv
from rlloop.envs.make import make_by_id, wrap
from rlloop.errors import UserError

EnvFunction = Callable[[], gym.Env]


@dataclass
class Task:
    name: str
    make: Callable[[], FlatEnv]
    observation_space: gym.Space
    action_space: gym.Space
    first_obs: np.ndarray  # [O] a real observation, to rehearse on


def open_env(config: Config, function: EnvFunction | None = None) -> Task:
    """Makes one env and resets it, so that a bad one is refused before any work."""
    env_id, kwargs = config.env.id, config.env.kwargs
    if function is None and env_id is None:
        raise UserError(
            "env.id is not set: give one, such as env.id=CartPole-v1. "
            "A run that was started from a function continues through rlloop.learn"
        )
    name = env_id or getattr(function, "__name__", "the env")

    def make() -> FlatEnv:
        env = make_by_id(name, kwargs) if function is None else function(**kwargs)
        if not isinstance(env, gym.Env):
            raise UserError(f"{name} gave a {type(env).__name__}: make one gymnasium.Env, and set num_envs for more")
        return FlatEnv(wrap(env, config.env.wrappers), name, config.env.action_repeat)

    with make() as env:
        return Task(name, make, env.env.observation_space, env.env.action_space, env.reset(seed=config.seed)[0])
