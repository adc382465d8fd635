"""Learn from ten episodes of a scripted policy, with no step in the env."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np

import rlloop

env, rows = gym.make("MountainCarContinuous-v0"), []
for seed in range(10):
    obs, over = env.reset(seed=seed)[0], False
    while not over:
        action = np.float32([1 if obs[1] > 0 else -1])  # push the way that the car is moving
        after, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, after, terminated, truncated))
        obs, over = after, terminated or truncated
keys = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
Path("outputs").mkdir(exist_ok=True)
np.savez("outputs/demonstrations.npz", **dict(zip(keys, zip(*rows, strict=True), strict=True)))

settings = {"dataset": "outputs/demonstrations.npz", "steps": 0, "offline.updates": 1250}
summary = json.loads((rlloop.learn("MountainCarContinuous-v0", settings).run_dir / "summary.json").read_text())
print(f"The return is {summary['eval_return']:.0f}, and the demonstrations' is {summary['dataset_return']:.0f}")
