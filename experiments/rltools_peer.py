"""RLtools' side of the race. It refuses to share a process with torch, so it has its own environment."""

import json
import os
import sys
import time

import gymnasium as gym
import numpy as np
from rltools import SAC


def solve(env_id: str, threshold: float, every: int, seed: int) -> list[list[float]]:
    """With its defaults. It is evaluated off the clock, on the reset seeds that rlloop uses."""

    def make() -> gym.Env:
        env = gym.wrappers.RescaleAction(gym.make(env_id, disable_env_checker=True), -1, 1)
        env.reset(seed=seed)
        return env

    state, env, curve, seconds = SAC(make, enable_evaluation=False, STEP_LIMIT=20_000).State(seed), make(), [], 0.0
    for steps in range(every, 20_000, every):
        began, total = time.perf_counter(), 0.0
        for _ in range(every):
            state.step()
        seconds += time.perf_counter() - began
        for start in range(1000, 1020):
            obs, over = env.reset(seed=start)[0], False
            while not over:
                obs, reward, terminated, truncated, _ = env.step(np.float32(state.action(obs)))
                total, over = total + float(reward), terminated or truncated
        curve.append([steps, seconds, total / 20])
        if total / 20 >= threshold:
            break
    return curve


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # its C++ prints too
    for line in sys.stdin:
        print(json.dumps(solve(**json.loads(line)[1])), file=answers, flush=True)
