"""From a config to what is being solved: an env, or a dataset alone."""

from collections.abc import Callable
from dataclasses import dataclass

import gymnasium as gym
import numpy as np

from rlloop.data.datasets import dataset_action_size, dataset_spaces
from rlloop.envs.flat import FlatEnv
from rlloop.envs.make import make_by_id, wrap
from rlloop.envs.spaces import observation_size
from rlloop.settings.config import Config
from rlloop.support.errors import UserError

EnvFunction = Callable[..., gym.Env]


@dataclass
class Task:
    name: str
    make: Callable[[], FlatEnv] | None  # None with no env
    observation_space: gym.Space
    action_space: gym.Space
    first_obs: np.ndarray  # [O] to rehearse on


def open_task(config: Config, function: EnvFunction | None, spaces: list[gym.Space] | None) -> Task:
    """Tries the env once, so that a bad one is refused before any work. `spaces` are a checkpoint's."""
    if function is not None or config.env.id is not None:
        if config.env.action_low is not None:
            raise UserError("env.action_low and env.action_high stand in for an env: with one, use env.wrappers")
        make = env_maker(config, function)
        with make() as env:
            return Task(env.name, make, env.env.observation_space, env.env.action_space, env.reset(seed=config.seed)[0])
    if config.dataset is None:
        raise UserError(
            "env.id is not set: give one, such as env.id=CartPole-v1. "
            "A run that was started from a function continues through rlloop.learn"
        )
    if config.steps:
        raise UserError(
            f"steps={config.steps} needs an env to step: set env.id, or steps=0 to learn from the data alone"
        )
    observation_space, action_space = spaces or _spaces_of_data(config, config.dataset)
    return Task(config.dataset, None, observation_space, action_space, np.ones(observation_size(observation_space)))


def env_maker(config: Config, function: EnvFunction | None = None, **extra: str) -> Callable[[], FlatEnv]:
    name, kwargs = config.env.id or getattr(function, "__name__", "the env"), config.env.kwargs | extra

    def make() -> FlatEnv:
        env = make_by_id(name, kwargs) if function is None else function(**kwargs)
        if not isinstance(env, gym.Env):
            raise UserError(f"{name} gave a {type(env).__name__}: make one gymnasium.Env, and set num_envs for more")
        return FlatEnv(wrap(env, config.env.wrappers), name, config.env.action_repeat)

    return make


def _spaces_of_data(config: Config, source: str) -> tuple[gym.Space, gym.Space]:
    observation_space, action_space = dataset_spaces(source)
    low, high = config.env.action_low, config.env.action_high
    if low is not None and high is not None:
        size = dataset_action_size(source)
        if not {len(low), len(high)} <= {1, size} or np.any(np.greater(low, high)):
            raise UserError(f"env.action_low and env.action_high must each be 1 or {size} number(s), low below high")
        action_space = gym.spaces.Box(np.full(size, low, np.float32), np.full(size, high, np.float32))
    if action_space is None:
        raise UserError("with no env, give the bounds of the actions: env.action_low=... env.action_high=...")
    return observation_space, action_space
