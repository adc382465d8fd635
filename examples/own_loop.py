"""Learn in a loop that you own, as on a rig. Here the rig is a drifting point that must stay at 0."""

import gymnasium as gym
import numpy as np

import rlloop

rng, obs, errors = np.random.default_rng(0), np.float32([1]), []
with rlloop.online(gym.spaces.Box(-20, 20, (1,)), gym.spaces.Box(-1, 1, (1,)), ["value=none"]) as agent:
    for _ in range(600):
        action = agent.act(obs)
        after = np.float32(0.95 * obs + 0.3 * action + 0.1 + rng.normal(0, 0.002))
        errors.append(abs(after[0]))
        agent.record(obs, action, -errors[-1], after)
        agent.update()
        obs = after
print(f"The mean error is now {np.mean(errors[-30:]):.2f}, and was {np.mean(errors[:100]):.2f} in the warm-up")
