"""Learn on your own env, save the controller and load it."""

import gymnasium as gym
import numpy as np

import rlloop


class Tank(gym.Env):
    """Keep a leaking tank at 50 litres. Above 90 it overflows, which ends the episode."""

    observation_space, action_space = gym.spaces.Box(0, 200, (1,)), gym.spaces.Box(0, 10, (1,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self.level = self.np_random.uniform(20, 80)
        return np.float32([self.level]), {}

    def step(self, action: np.ndarray) -> tuple:
        self.level = 0.9 * self.level + float(action[0])
        return np.float32([self.level]), 1 - abs(self.level - 50) / 50, self.level > 90, False, {}


rlloop.learn(lambda: gym.wrappers.TimeLimit(Tank(), 40), {"steps": 300, "eval.episodes": 0}).save("outputs/tank")
controller, env = rlloop.load("outputs/tank"), Tank()
obs, _ = env.reset(seed=0)
for _ in range(20):
    obs, *_ = env.step(controller.act(obs))
print(f"The level is {obs[0]:.1f} litres")
