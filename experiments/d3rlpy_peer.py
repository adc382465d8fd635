"""d3rlpy's TD3+BC, with its defaults. It needs an older Gymnasium, so it has its own environment."""

import json
import os
import sys
import time

import d3rlpy
import gymnasium as gym
import numpy as np
import torch


def fit(file: str, env_id: str, seed: int, steps: int) -> dict[str, float]:
    torch.set_num_threads(1)
    d3rlpy.seed(seed)
    rows, began = np.load(file), time.process_time()
    timeouts = rows["timeouts"] & ~rows["terminals"]
    timeouts[-1] = not rows["terminals"][-1]
    data = d3rlpy.dataset.MDPDataset(
        rows["observations"], rows["actions"], rows["rewards"], rows["terminals"], timeouts
    )
    agent = d3rlpy.algos.TD3PlusBCConfig(observation_scaler=d3rlpy.preprocessing.StandardObservationScaler()).create()
    agent.fit(data, steps, steps, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False)
    seconds, env, total = time.process_time() - began, gym.make(env_id), 0.0
    for start in range(1000, 1010):
        obs, over = env.reset(seed=start)[0], False
        while not over:
            obs, reward, terminated, truncated, _ = env.step(agent.predict(obs[None])[0])
            total, over = total + float(reward), terminated or truncated
    return {"return": total / 10, "seconds": seconds}


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # it logs there
    for line in sys.stdin:
        print(json.dumps(fit(**json.loads(line)[1])), file=answers, flush=True)
