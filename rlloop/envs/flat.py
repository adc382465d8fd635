"""The one wrapper between a user's env and the rest of rlloop."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rlloop.envs.actions import make_actions
from rlloop.envs.spaces import flatten, observation_size
from rlloop.support.errors import UserError


class FlatEnv(gym.Wrapper):
    """Flat float32 observations and action values, action repeat, and a stop at non-finite numbers."""

    def __init__(self, env: gym.Env, name: str, action_repeat: int = 1) -> None:
        super().__init__(env)
        self.name, self.action_repeat = name, action_repeat
        self.episode_steps = 0  # counting repeats
        try:
            size = observation_size(env.observation_space)
            self._actions = make_actions(env.action_space, torch.device("cpu"))
        except UserError as error:
            raise UserError(f"{name}: {error}") from error
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,))
        self.action_space = gym.spaces.Box(-np.inf, np.inf, (self._actions.value_size,))

    @property
    def has_time_limit(self) -> bool:
        env = self.env
        while isinstance(env, gym.Wrapper) and not isinstance(env, gym.wrappers.TimeLimit):
            env = env.env
        return isinstance(env, gym.wrappers.TimeLimit)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        self.episode_steps = 0
        return self._flat(self.env.reset(seed=seed)[0]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(self.action_repeat):
            obs, reward, terminated, truncated, _ = self.env.step(self._actions.to_env(action))
            self.episode_steps += 1
            total += np.asarray(reward, np.float64).item()
            if math.isnan(total) or abs(total) > 3e38:  # the buffer is float32
                raise self._refusal(f"the reward is {reward}")
            if terminated or truncated:
                break
        return self._flat(obs), total, bool(terminated), bool(truncated), {}

    def frame(self) -> np.ndarray:
        """[height,width,3]"""
        try:
            return np.array(self.env.render())
        except gym.error.DependencyNotInstalled as error:
            raise UserError(f"{self.name} cannot render: {error}") from error

    def _flat(self, obs: Any) -> np.ndarray:
        try:
            flat = flatten(self.env.observation_space, obs)[0]
        except UserError as error:
            raise self._refusal(str(error)) from error
        if not np.isfinite(flat).all():
            column = int(np.isfinite(flat).argmin())
            raise self._refusal(f"the observation is {flat[column]} in column {column}")
        return flat

    def _refusal(self, problem: str) -> UserError:
        return UserError(
            f"{self.name}: {problem} at step {self.episode_steps} of an episode. "
            "Fix the env, or clean its output with env.wrappers"
        )
