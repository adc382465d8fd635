"""Two rooms that share a wall and the weather, each with its own heater. Needs only gymnasium and numpy.

Observation  [measured temperatures (2, C), set-points (2, C), outside temperature (C)]
Action       [heater powers (2, %)]
Hidden       the radiators' temperatures, and the commands in the dead time
Cost a step  the sum of |T - set-point| + 0.02 |power move|, on the true temperatures
"""

from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np

MOVE_COST, LENGTH = 0.02, 200


class Rooms(gym.Env):
    observation_space = gym.spaces.Box(-50, 80, (5,))
    action_space = gym.spaces.Box(0, 100, (2,))
    _GAIN, _LOSS, _WALL = np.array([0.55, 0.45]), np.array([0.020, 0.014]), 0.03

    def __init__(self, length: int = LENGTH) -> None:
        self._length = length

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._targets = np.column_stack([self._steps(50, 110, 18.5, 22.5) for _ in range(2)])
        self._outside = self._steps(30, 90, -2, 10)
        self._noise = self.np_random.normal(0, 0.05, (self._length + 1, 2))
        self._k, self._air = 0, np.full(2, self.np_random.uniform(19, 22))
        self._radiators = self._LOSS * (self._air - self._outside[0]) / 0.02  # at rest
        self.power = self._radiators / self._GAIN
        self._pipe = deque([self.power] * 2)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        power = np.clip(action, 0, 100)
        move, self.power = float(np.abs(power - self.power).sum()), power
        self._pipe.append(power)
        self._radiators += 0.25 * (self._GAIN * self._pipe.popleft() - self._radiators)
        lost = self._LOSS * (self._air - self._outside[self._k]) + self._WALL * (self._air - self._air[::-1])
        self._air = self._air + 0.02 * self._radiators - lost
        cost = float(np.abs(self._air - self._targets[self._k]).sum()) + MOVE_COST * move
        self._k += 1
        return self._observe(), -cost, False, self._k >= self._length, {"move": move, "violation": False}

    def _steps(self, shortest: int, longest: int, low: float, high: float) -> np.ndarray:
        count = self._length // shortest + 1
        levels, holds = self.np_random.uniform(low, high, count), self.np_random.integers(shortest, longest, count)
        return np.repeat(levels, holds)[: self._length + 1]

    def _observe(self) -> np.ndarray:
        return np.float32([*self._air + self._noise[self._k], *self._targets[self._k], self._outside[self._k]])


class TwoPIs:
    """One for each room, in velocity form."""

    def __init__(self, gain: Any, reset_time: Any) -> None:
        self._gain, self._reset_time = np.array(gain), np.array(reset_time)

    def reset(self, power: np.ndarray) -> None:
        self._error, self._power = np.zeros(2), power

    def act(self, obs: np.ndarray) -> np.ndarray:
        """obs[B,5] -> powers[B,2]"""
        error = obs[:, 2:4] - obs[:, :2]
        move = self._gain * (error - self._error + error / self._reset_time)
        self._error, self._power = error, np.clip(self._power + move, 0, 100)
        return self._power
