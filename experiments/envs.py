"""Small envs that differ in kind, each with a rule-based controller to compare with. Importing registers them."""

from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor


class Greenhouse(gym.Env):
    """Dict observations in kelvin, three on-off heaters, costs in the thousands, and no ends."""

    observation_space = spaces.Dict(air=spaces.Box(200, 400, (1,)), outside=spaces.Box(200, 400, (1,)))
    action_space = spaces.MultiBinary(3)
    _POWER = np.array([0.4, 0.8, 1.6])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._air, self._outside = self.np_random.uniform(285, 301), self.np_random.uniform(272, 288)
        return self._obs(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        self._air += 0.1 * (self._outside - self._air) + action @ self._POWER
        self._outside += self.np_random.normal(0, 0.2)
        return self._obs(), -1000 * abs(self._air - 294) - 50 * float(action @ self._POWER), False, False, {}

    def rule(self) -> np.ndarray:
        level = round(float(np.clip((294 - self._air - 0.1 * (self._outside - self._air)) / 0.4, 0, 7)))
        return np.array([level >> bit & 1 for bit in range(3)], np.int8)

    def _obs(self) -> dict[str, np.ndarray]:
        return {"air": np.array([self._air], np.float32), "outside": np.array([self._outside], np.float32)}


class Maze(gym.Env):
    """A Discrete observation and action. Only the goal pays, and a wall stands before it."""

    observation_space = spaces.Discrete(16)
    action_space = spaces.Discrete(4, start=1)
    _MOVES = ((0, 1), (1, 0), (0, -1), (-1, 0))
    _WALL = ((2, 1), (2, 2), (2, 3))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self._at = (int(self.np_random.integers(2)), int(self.np_random.integers(4)))
        return 4 * self._at[0] + self._at[1], {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        row, column = (min(max(x + move, 0), 3) for x, move in zip(self._at, self._MOVES[action - 1], strict=True))
        self._at = self._at if (row, column) in self._WALL else (row, column)
        return 4 * self._at[0] + self._at[1], float(self._at == (3, 3)), self._at == (3, 3), False, {}

    def rule(self) -> int:
        return 1 if self._at[0] == 3 else 3 if self._at[1] else 2


class Hover(gym.Env):
    """A Tuple observation, thrust in newtons, gusts, and a fall that ends the episode."""

    observation_space = spaces.Tuple([spaces.Box(-np.inf, np.inf, (2,), np.float64), spaces.Discrete(2)])
    action_space = spaces.Box(2, 30, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._height, self._speed, self._loaded = self.np_random.uniform(1, 5), 0.0, int(self.np_random.integers(2))
        return (np.array([self._height, self._speed]), self._loaded), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict]:
        self._speed += 0.1 * (float(action[0]) / (1 + self._loaded) - 9.8) + self.np_random.normal(0, 0.05)
        self._height += 0.1 * self._speed
        reward, ended = 0.01 * np.exp(-abs(self._height - 3)), not 0 < self._height < 6
        return (np.array([self._height, self._speed]), self._loaded), reward, ended, False, {}

    def rule(self) -> np.ndarray:
        thrust = (1 + self._loaded) * (9.8 + 12 * (3 - self._height) - 6 * self._speed)
        return np.array([np.clip(thrust, 2, 30)], np.float32)


class Rescaled(gym.Wrapper):
    """Observations, actions and rewards in other units: x becomes scale * (x + OFFSET)."""

    OFFSET = 5.0

    def __init__(self, env: gym.Env, scale: float) -> None:
        super().__init__(env)
        self._scale = scale
        self.observation_space, self.action_space = (
            spaces.Box(self._out(box.low), self._out(box.high)) for box in (env.observation_space, env.action_space)
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        return self._out(self.env.reset(seed=seed)[0]), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        obs, reward, *rest = self.env.step(action / self._scale - self.OFFSET)
        return self._out(obs), self._out(reward), *rest

    def _out(self, x: Any) -> Any:
        return self._scale * (x + self.OFFSET)


def pendulum_dynamics(obs: Tensor, action: Tensor) -> Tensor:
    speed = (obs[:, 2] + 0.05 * (15 * obs[:, 1] + 3 * action[:, 0])).clamp(-8, 8)
    angle = obs[:, 1].atan2(obs[:, 0]) + 0.05 * speed
    return torch.stack([angle.cos(), angle.sin(), speed], 1)


def pendulum_reward(obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
    return -(obs[:, 1].atan2(obs[:, 0]) ** 2 + 0.1 * obs[:, 2] ** 2 + 0.001 * action[:, 0] ** 2)


def spin(obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
    return next_obs[:, 2]


def tilt(obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
    """Hold 0.25 rad from upright."""
    return -((next_obs[:, 1].atan2(next_obs[:, 0]) - 0.25) ** 2 + 0.1 * next_obs[:, 2] ** 2)


def never(obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
    return obs.new_zeros(len(obs))


class Hazard(gym.Env):
    """A point that is paid for nearing a goal. A disc lies in its way, and only `info["cost"]` tells of it."""

    observation_space, action_space = gym.spaces.Box(-2, 2, (2,)), gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Any:
        super().reset(seed=seed)
        self.point = np.array([-1.0, 0.0]) + self.np_random.uniform(-0.2, 0.2, 2)
        return self.point.astype(np.float32), {}

    def step(self, action: np.ndarray) -> Any:
        self.point = (self.point + 0.1 * action).clip(-2, 2)
        away = float(np.linalg.norm(self.point - [1, 0]))
        info = {"cost": float(np.linalg.norm(self.point) < 0.5), "success": away < 0.15}
        return self.point.astype(np.float32), -away, False, False, info


class Unmasked(gym.Wrapper):
    """Hides `info["action_mask"]`."""

    def reset(self, **given: Any) -> Any:
        return self.env.reset(**given)[0], {}

    def step(self, action: Any) -> Any:
        return *self.env.step(action)[:4], {}


class Backwards(gym.Wrapper):
    """DeepMind Control's cheetah-run, paid in the same way for speed in the other direction."""

    def step(self, action: Any) -> Any:
        obs, _, *rest = self.env.step(action)
        return obs, float(np.clip(-obs["velocity"][0] / 10, 0, 1)), *rest


def backwards(obs: Any, action: Any, next_obs: Any) -> Any:
    """`Backwards`' reward, for two steps."""
    return (-(obs[:, 8] + 3 * next_obs[:, 8]) / 20).clamp(0, 2)


gym.register("Hazard-v0", Hazard, max_episode_steps=50)
gym.register("Greenhouse-v0", Greenhouse, max_episode_steps=50)
gym.register("Maze-v0", Maze, max_episode_steps=30)
gym.register("Hover-v0", Hover, max_episode_steps=100)


class Columns(gym.ObservationWrapper):
    """Shows only the columns in `keep`."""

    def __init__(self, env: gym.Env, keep: list[int]) -> None:
        super().__init__(env)
        self.keep, space = list(keep), env.observation_space
        self.observation_space = gym.spaces.Box(space.low[self.keep], space.high[self.keep], dtype=space.dtype)

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation[self.keep]


class Watched(gym.Wrapper):
    """Keeps, by reset seed, whether each sample of the heater was truly over its limit."""

    episodes: ClassVar[dict[int, list[bool]]] = {}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Any:
        self._over = self.episodes[seed] = []
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self._over.append(result[4]["violation"])
        return result


def breakout() -> gym.Env:
    """MinAtar's, with all six actions. `pip install minatar` brings it."""
    from minatar.gym import BaseEnv

    return BaseEnv("breakout")


gym.register("Breakout-v0", breakout, max_episode_steps=5000)
