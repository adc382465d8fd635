"""Steps and seconds of training to solve a task, against a model-free peer: python -m experiments.solve TASK [TASK ...]

The two take turns, on one thread.
"""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

from experiments.common import peers, save, scratch, shown, train

# preset: env, threshold, peer, seeds, and the steps between two evaluations of rlloop and of the peer
TASKS = {
    "pendulum": ("Pendulum-v1", -200, "SAC", 5, 50, 250),
    "cartpole": ("CartPole-v1", 475, "PPO", 5, 100, 512),
    "inverted_pendulum": ("InvertedPendulum-v5", 950, "SAC", 3, 250, 250),
}
GIVE_UP = 10_000


def until_solved(overrides: str, threshold: float, every: int) -> list[list[float]]:
    with scratch() as path:
        for steps in range(every, GIVE_UP + 1, every):
            curve = train(f"{overrides} steps={steps} eval.every=0 eval.episodes=20", path)["curve"]
            if curve[-1][2] >= threshold:
                break
    return curve


def race(call: Callable[..., Any], preset: str) -> Iterator[dict[str, Any]]:
    env_id, threshold, peer, seeds, every, peer_every = TASKS[preset]
    for seed in range(seeds):
        ours = until_solved(f"env={preset} seed={seed}", threshold, every)
        theirs = call("solve", peer=peer, env_id=env_id, threshold=threshold, every=peer_every, seed=seed)
        for agent, curve in (("rlloop", ours), (peer, theirs)):
            yield shown({"env": env_id, "threshold": threshold, "agent": agent, "seed": seed, "curve": curve})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    presets = parser.parse_args().tasks
    with peers() as call:
        for preset in presets:
            save(f"solve_{preset}", list(race(call, preset)))


if __name__ == "__main__":
    main()
