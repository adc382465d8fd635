"""From a config to what is being solved: an env, or a dataset alone."""

import copy
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from rlloop.config.recipes import RESOLUTIONS
from rlloop.config.schema import Config
from rlloop.data.datasets import Dataset
from rlloop.envs.columns import Columns
from rlloop.envs.flat import FlatEnv
from rlloop.envs.goals import Goals, goals_of
from rlloop.envs.make import make_by_id, wrap
from rlloop.envs.opening import open_more, opened
from rlloop.envs.pictures import pictured
from rlloop.envs.spaces import rebuild
from rlloop.envs.statistics import keeping_statistics
from rlloop.envs.vector import Envs
from rlloop.support.errors import UserError
from rlloop.support.machine import find_device

EnvSource = Callable[..., gym.Env] | gym.Env | None  # None stands for `env.id`


@dataclass
class Task:
    name: str
    observation_space: gym.Space
    action_space: gym.Space
    envs: list[FlatEnv] = field(default_factory=list)  # in this process: to train on, or a sample of the workers'
    make: Callable[[], FlatEnv] | None = None
    spare: FlatEnv | None = None  # to evaluate on; without one, evaluation shares the training env
    training: Envs | None = None
    online: bool = False  # whether the user steps the plant
    goals: Goals | None = None

    def lend(self, count: int) -> AbstractContextManager[list[FlatEnv]]:
        """From one to `count` envs to evaluate on."""
        assert self.make is not None
        return opened(self.make, count if self.spare else 1, [self.spare or self.envs[0]])


def open_task(
    config: Config, source: EnvSource, dataset: Dataset | None, spaces: list[gym.Space] | None, stack: ExitStack
) -> Task:
    """Opens every kind of env that the run will need, so that none fails late. `spaces` are a checkpoint's."""
    if source is not None or config.env.id is not None:
        return _open_envs(config, source, stack, spaces is None)
    if dataset is None:
        raise UserError(
            "env.id is not set: give one, such as env.id=CartPole-v1. "
            "A run that was started from a function or an env object continues through rlloop.learn"
        )
    if config.steps:
        raise UserError(
            f"steps={config.steps} needs an env to step: set env.id, or steps=0 to learn from the data alone"
        )
    observation_space, action_space = spaces or _spaces_of_data(config, dataset)
    return Task(dataset.name, viewed(config, observation_space), action_space)


def as_saved(config: Config, saved: dict[str, Any] | None) -> Config:
    """A run under way sees pictures as it did."""
    if saved is None:
        return config
    config = config.following({"model.resolution": saved["config"]["model"]["resolution"]})
    config.auto -= {"model.resolution"}
    config.pixel_bytes = Columns(rebuild(saved["spaces"][0])).depth
    return config


def viewed(config: Config, space: gym.Space) -> gym.Space:
    """With its pictures marked. Where the user's settings speak of its cells, a grid stays a vector."""
    if "model.resolution" not in config.auto:
        return pictured(space, config.model.resolution, depth=config.pixel_bytes)
    in_units = config.reward or config.termination or config.limits.on_state or config.is_plant or config.model.physics
    return pictured(space, RESOLUTIONS[find_device(config.device).type], grids=not (in_units or config.model.linear))


def env_maker(config: Config, source: EnvSource = None, **extra: str) -> Callable[[], FlatEnv]:
    given, pixels = config.env.id or getattr(source, "__name__", "<lambda>"), config.env.pixels
    extra |= {"render_mode": "rgb_array"} if pixels and source is None else {}

    def make() -> FlatEnv:
        kwargs = copy.deepcopy(config.env.kwargs) | extra
        env = source if isinstance(source, gym.Env) else source(**kwargs) if source else make_by_id(given, kwargs)
        if not isinstance(env, gym.Env):
            raise UserError(f"{given} gave a {type(env).__name__}: make one gymnasium.Env, and set num_envs for more")
        spec = env.unwrapped.spec
        name = given if given != "<lambda>" else spec.id if spec else type(env.unwrapped).__name__
        if pixels and env.render_mode != "rgb_array":
            raise UserError(f'env.pixels needs {name} to be made with render_mode="rgb_array"')
        settings = (config.env.action_repeat, env is source, partial(viewed, config), pixels, config.has_signals)
        return FlatEnv(wrap(env, config.env.wrappers), name, *settings)

    return make


def _open_envs(config: Config, source: EnvSource, stack: ExitStack, new: bool) -> Task:
    if config.env.action_low is not None:
        raise UserError("env.action_low and env.action_high stand in for an env: with one, use env.wrappers")
    if config.model_only:
        raise UserError(
            "with an env, a table needs reward=, or a reward, set-points or prices in signals.*; or use env=gym"
        )
    if isinstance(source, gym.Env) and config.env.kwargs:
        raise UserError("env.kwargs are for making an env, and this one is made: pass a function instead")
    make, count = env_maker(config, source), config.num_envs
    envs: list[FlatEnv] = []
    workers = None
    if config.env.parallel:
        if isinstance(source, gym.Env):
            raise UserError("env.parallel makes an env in each process, and this one is made: pass a function instead")
        workers = stack.enter_context(closing(Envs([make] * count, config.env.id or "the env", False, parallel=True)))
        count = 0
    why = open_more(make, envs, max(1, count + (config.eval.episodes > 0)), stack)
    name = envs[0].name
    if why and count > 1:
        raise UserError(f"num_envs={count} needs more copies of {name}, but {why}; use num_envs=1")
    if why and not envs[0].borrowed:
        warnings.warn(f"{name} will be evaluated between its training episodes, since {why}", stacklevel=1)
    spare = envs[count] if len(envs) > count else None
    if suspects := keeping_statistics(envs[0], spare if config.eval.episodes else None, make):
        problem = (
            f"{name} under {', '.join(suspects)} keeps statistics from one episode to the next, so stored steps, new "
            "steps and evaluation will disagree: leave the wrapper out, since rlloop normalises for itself"
        )
        if new:
            raise UserError(problem)
        warnings.warn(problem, stacklevel=1)  # a stored run must still open
    spaces = (envs[0].seen, envs[0].env.action_space)
    training = workers or Envs([partial(envs.__getitem__, i) for i in range(count)], name, envs[0].borrowed, False)
    return Task(name, *spaces, envs[: max(count, 1)], make, spare, training, goals=goals_of(envs[0].env, spaces[0]))


def _spaces_of_data(config: Config, dataset: Dataset) -> tuple[gym.Space, gym.Space]:
    observation_space, action_space, size = dataset.spaces()
    low, high = config.env.action_low, config.env.action_high
    if low is not None and high is not None:
        if not {len(low), len(high)} <= {1, size} or np.any(np.greater(low, high)):
            raise UserError(f"env.action_low and env.action_high must each be 1 or {size} number(s), low below high")
        action_space = gym.spaces.Box(np.full(size, low, np.float32), np.full(size, high, np.float32))
    if action_space is None:
        raise UserError("with no env, give the bounds of the actions: env.action_low=... env.action_high=...")
    return observation_space, action_space
