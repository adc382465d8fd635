"""The one wrapper between a user's env and the rest of rlloop."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from rlloop.envs.actions import make_actions
from rlloop.envs.info import Info
from rlloop.envs.masks import forbids
from rlloop.envs.pictures import rendered
from rlloop.envs.spaces import flatten, observation_size
from rlloop.support.errors import UserError

_STEP = "Gymnasium's 5 values (observation, reward, terminated, truncated, info)"


class FlatEnv(gym.Wrapper):
    """Flat float32 observations and actions, action repeat, and a stop at non-finite numbers."""

    def __init__(
        self,
        env: gym.Env,
        name: str,
        action_repeat: int = 1,
        borrowed: bool = False,
        view: Callable[[gym.Space], gym.Space] = lambda space: space,
        pixels: int | None = None,
        gaps: bool = False,
    ) -> None:
        """A `borrowed` env is the user's own object, and is left open. `view` marks a space's pictures.

        With `pixels`, the observation is the rendered frame. With `gaps`, a reading may be missing, and not finite.
        """
        super().__init__(env)
        self.name, self.action_repeat, self.borrowed, self._pixels = name, action_repeat, borrowed, pixels
        self.metadata = dict(env.metadata)  # a vector env writes to it
        self._closed, self._gaps = False, gaps
        self.episode_steps = 0  # counting repeats
        self.info = Info()
        try:
            self.seen = view(gym.spaces.Box(0, 255, (pixels, pixels, 3), np.uint8) if pixels else env.observation_space)
            size = observation_size(self.seen)
            self._actions = make_actions(env.action_space, torch.device("cpu"))
        except UserError as error:
            raise UserError(f"{name}: {error}") from error
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,))
        self.action_space = gym.spaces.Box(-np.inf, np.inf, (self._actions.width,))

    @property
    def has_time_limit(self) -> bool:
        env = self.env
        while isinstance(env, gym.Wrapper) and not isinstance(env, gym.wrappers.TimeLimit):
            env = env.env
        return isinstance(env, gym.wrappers.TimeLimit)

    @property
    def frame_rate(self) -> float:
        """Env steps a second."""
        if type(self.unwrapped).__module__.startswith("shimmy.dm_control"):  # its render_fps is milliseconds a step
            return 1 / self.unwrapped.dt  # type: ignore[attr-defined]
        return self.metadata.get("render_fps") or 30

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        self.episode_steps = 0
        result = self.env.reset(seed=seed)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise self._refusal("reset does not give (observation, info), as Gymnasium's API has it,")
        self._read(self.info.at_reset, result[1], self._actions)
        return self._flat(result[0]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        total, self.info = 0.0, self.info.at_decision()
        for repeat in range(self.action_repeat):
            if repeat and self.info.blocked is not None and forbids(self.info.blocked, action, self._actions):
                break
            self.episode_steps += 1
            try:
                result = self.env.step(self._actions.to_env(action))
            except ValueError as error:
                if "unpack (expected 5" not in str(error):
                    raise
                result = None  # one of Gymnasium's wrappers met it first
            if not (isinstance(result, tuple | list) and len(result) == 5):
                raise self._refusal(f"step does not give {_STEP}; old Gym's 4-tuple has one `done` for both ends,")
            obs, reward, terminated, truncated, info = result
            paid = self._number(reward, "the reward")
            # A reward may be made of the missing reading, and its step is never stored.
            total += 0 if self._gaps and not abs(paid) <= 3e38 and not np.isfinite(self._flat(obs)).all() else paid
            if not abs(total) <= 3e38:  # the buffer is float32
                raise self._refusal(f"the reward is {reward}")
            ends = self._number(terminated, "terminated") > 0, self._number(truncated, "truncated") > 0
            self._read(self.info.after_step, info, self._actions, any(ends))
            if any(ends):
                break
        return self._flat(obs), total, *ends, {}

    def close(self) -> None:
        if not (self.borrowed or self._closed):
            self._closed = True
            super().close()

    def frame(self) -> np.ndarray:
        """[height,width,3]"""
        try:
            return np.asarray(self.env.render())
        except gym.error.DependencyNotInstalled as error:
            raise UserError(f"{self.name} cannot render: {error}") from error

    def _read(self, method: Callable[..., Info], *arguments: Any) -> None:
        try:
            self.info = method(*arguments)
        except UserError as error:
            raise self._refusal(f"{error},") from error

    def _flat(self, obs: Any) -> np.ndarray:
        try:
            flat, *more = flatten(self.seen, rendered(self.frame(), self._pixels) if self._pixels else obs)
        except UserError as error:
            raise self._refusal(str(error)) from error
        except ValueError:
            raise self._refusal("the observation is empty") from None
        if more:
            raise self._refusal(
                f"the observation has {1 + len(more)} times the numbers that its space's shape declares"
            )
        if not (self._gaps or np.isfinite(flat).all()):
            column = int(np.isfinite(flat).argmin())
            raise self._refusal(f"the observation is {flat[column]} in column {column}")
        return flat

    def _number(self, value: Any, what: str) -> float:
        try:
            return float(value) if isinstance(value, int | float) else np.asarray(value, np.float64).item()
        except (TypeError, ValueError) as error:
            raise self._refusal(f"{what} is {value!r}, not one number,") from error

    def _refusal(self, problem: str) -> UserError:
        return UserError(
            f"{self.name}: {problem} at step {self.episode_steps} of an episode. "
            "Fix the env, or clean its output with env.wrappers"
        )
