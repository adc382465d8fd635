"""The manual's oven: it settles at 20 plus the power, three samples late."""

import gymnasium as gym
import numpy as np


class Oven(gym.Env):
    """The observation is the reading and the set-point, which is drawn from `targets` every 40 samples."""

    observation_space, action_space = gym.spaces.Box(0, 150, (2,)), gym.spaces.Box(0, 100, (1,))

    def __init__(self, targets: tuple[float, float] = (50, 90), start: float = 60, noise: float = 0.1) -> None:
        self.targets, self.start, self.noise = targets, start, noise

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.heat, self.pipe, self.steps = self.start, [self.start - 20] * 3, 0
        return self._read(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.pipe.append(float(np.clip(action[0], 0, 100)))
        self.heat += 0.1 * (20 + self.pipe.pop(0) - self.heat)
        self.steps += 1
        move = abs(self.pipe[-1] - self.pipe[-2])
        cost = abs(self.heat - self.target) + 0.1 * move
        return self._read(), -cost, False, False, {}

    def _read(self) -> np.ndarray:
        if self.steps % 40 == 0:
            self.target = self.np_random.uniform(*self.targets)
        return np.float32([self.heat + self.np_random.normal(0, self.noise), self.target])


def under_pi(rows: int = 1000, oven: Oven | None = None, seed: int = 0) -> np.ndarray:
    """[rows,4]: time, PV, SP and OP"""
    oven, log = oven or Oven(), []
    obs, integral = oven.reset(seed=seed)[0], oven.start - 20
    for row in range(rows):
        integral += 0.08 * (obs[1] - obs[0])
        log.append([10 * row, *obs, np.clip(integral + 0.8 * (obs[1] - obs[0]), 0, 100)])
        obs = oven.step(log[-1][3:])[0]
    return np.round(np.array(log, float), 2)
