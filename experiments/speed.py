"""Ratios of speed, in turns, on an idle machine: python -m experiments.speed CASE [CASE ...]"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym

from experiments.common import HERE, interleave, peers, save, scratch, shown, train
from experiments.solve import until_solved

EARLIER = "1560ac4"
CHEETAH = "env=gym env.id=shimmy:dm_control/cheetah-run-v0 env.action_repeat=2"
_DECIDING = """
import sys, time, rlloop
controller = rlloop.load(sys.argv[1])
controller.observation_space.seed(0)
obs = controller.observation_space.sample()
for _ in sys.stdin:
    began = time.perf_counter()
    for _ in range(100):
        controller.act(obs)
    print((time.perf_counter() - began) / 100, flush=True)
"""


class Sleeping(gym.Wrapper):
    def step(self, action: Any) -> Any:
        time.sleep(0.05)
        return self.env.step(action)


@contextmanager
def checked_out(commit: str) -> Iterator[Path]:
    with scratch() as tree:
        archive = subprocess.run(["git", "archive", commit], cwd=HERE.parent, check=True, capture_output=True)
        subprocess.run(["tar", "-x", "-C", tree], input=archive.stdout, check=True)
        yield tree


def trained_in(tree: Path, overrides: str, path: Path) -> dict[str, Any]:
    command = [sys.executable, "-m", "rlloop.train", *overrides.split(), "device=cpu", f"hydra.run.dir={path}"]
    subprocess.run(command, cwd=tree, check=True, capture_output=True)
    return json.loads((path / "summary.json").read_text())


def seconds(overrides: str) -> float:
    with scratch() as path:
        return train(f"{overrides} eval.episodes=0", path)["train_seconds"]


def rltools() -> Iterator[dict[str, Any]]:
    with peers("rltools_peer") as call:
        for seed in range(5):
            for name, overrides in (("env=pendulum", "env=pendulum"), ("env=gym", "env=gym env.id=Pendulum-v1")):
                yield {"agent": name, "seed": seed, "solved": until_solved(f"{overrides} seed={seed}", -200, 50)[-1]}
            curve = call("solve", env_id="Pendulum-v1", threshold=-200, every=250, seed=seed)
            yield {"agent": "RLtools", "seed": seed, "solved": curve[-1]}


def decisions() -> Iterator[dict[str, Any]]:
    """Both commits act on one run, which the earlier one trains."""

    def ask(process: subprocess.Popen) -> float:
        print(file=process.stdin, flush=True)
        return float(process.stdout.readline())

    with checked_out(EARLIER) as earlier, scratch() as root:
        for preset, steps in (("pendulum", 150), ("dmc_cheetah_run", 1100)):
            trained_in(earlier, f"env={preset} steps={steps} eval.episodes=0", root / preset)
            with ExitStack() as stack:
                command, pipes = (
                    [sys.executable, "-c", _DECIDING, root / preset],
                    dict.fromkeys(("stdin", "stdout"), -1),
                )
                trees = {"now": HERE.parent, EARLIER: earlier}
                sides = {name: subprocess.Popen(command, cwd=tree, text=True, **pipes) for name, tree in trees.items()}
                times = interleave({name: partial(ask, stack.enter_context(side)) for name, side in sides.items()}, 21)
            yield {"preset": preset, "ms": times, "ratio": times[EARLIER] / times["now"]}


def threads() -> Iterator[dict[str, Any]]:
    times = {count: seconds(f"{CHEETAH} steps=20000 threads={count}") for count in (1, 2)}
    yield {"seconds": times, "ratio": times[1] / times[2]}


def parallel() -> Iterator[dict[str, Any]]:
    settings = "env=pendulum num_envs=8 steps=240 env.wrappers=[{_target_:experiments.speed.Sleeping}]"
    times = {flag: seconds(f"{settings} env.parallel={flag}") for flag in ("false", "true")}
    yield {"seconds": times, "ratio": times["false"] / times["true"]}


def race(trees: dict[str, Path], name: str, seed: int) -> dict[str, Any]:
    with scratch() as path:
        for steps in range(40_000, 100_001, 10_000):
            summary = trained_in(trees[name], f"{CHEETAH} seed={seed} steps={steps} eval.every=0 eval.episodes=5", path)
            if reached := summary["eval_return"] >= 700:
                break
    return {"commit": name, "seed": seed, "steps": steps, "seconds": summary["train_seconds"], "reached": reached}


def cheetah() -> Iterator[dict[str, Any]]:
    """Seconds of training until an evaluation reaches 700. The commits alternate, two runs at a time."""
    with checked_out(EARLIER) as earlier, ThreadPoolExecutor(2) as pool:
        trees = {"now": HERE.parent, EARLIER: earlier}
        for job in [pool.submit(race, trees, name, seed) for seed in range(3) for name in trees]:
            yield job.result()


def main() -> None:
    cases = {case.__name__: case for case in (rltools, decisions, threads, parallel, cheetah)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=cases)
    for case in parser.parse_args().cases:
        save(f"speed_{case}", [shown(row) for row in cases[case]()])


if __name__ == "__main__":
    main()
