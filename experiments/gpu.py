"""On a GPU host: the CUDA tests, the headline command, and captured against eager. It needs no network."""

import argparse
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import rlloop
from experiments.agents import deciding, untrained
from experiments.common import HERE, RESULTS, interleave, outcome, save, scratch, shown, timer
from rlloop.build.parts import Parts
from rlloop.build.training import build_learners
from rlloop.data.sampler import Uniform
from rlloop.support.machine import find_device

PETS = (
    "env=gym value=none model.members=5 model.hidden=[200,200,200,200] model.particles=4 "
    "planner.population=350 planner.horizon=15 planner.iterations=5"
)


def command(*arguments: str, limit: int) -> dict[str, Any]:
    result = subprocess.run(
        [sys.executable, "-m", *arguments], capture_output=True, text=True, cwd=HERE.parent, timeout=limit
    )
    return {"exit": result.returncode, "output": (result.stdout + result.stderr)[-3000:]}


def judged(row: dict[str, Any], device: str) -> dict[str, Any]:
    """A run that fell back to a slower path proves nothing about the fast one."""
    return row | {"exit": int(row["backend"] != ("fused" if device == "cpu" else "cuda_graph"))}


def headline(device: str, seed: int) -> dict[str, Any]:
    with scratch() as path:
        row = command(
            "rlloop.train", "env=pendulum", f"device={device}", f"seed={seed}", f"hydra.run.dir={path}", limit=60
        )
        return row if row["exit"] else judged(outcome(path), device)


def learning(parts: Parts) -> Callable[[], object]:
    """100 gradient steps, with the drawing of their batches."""
    learner, device = build_learners(parts)[0], parts.agent.device
    buffer, obs = rlloop.ReplayBuffer(1000, 3, 1, device), np.random.default_rng(0).standard_normal((1001, 3))
    buffer.add(obs[:-1], np.tanh(obs[1:, :1]), obs[1:, 0], obs[1:], False)
    learner.observe(Uniform(buffer))
    rng = torch.Generator(device)
    return lambda: learner.update(Uniform(buffer), rng, 100)


def against_eager(work: Callable[[Parts], Callable[[], object]], overrides: str, states: int = 3) -> dict[str, Any]:
    """Each kind of work ends by reading its result, so the clock waits for the GPU."""
    agents = {name: untrained(f"{overrides} backend={name}", states) for name in ("fused", "torch")}
    fast = agents["fused"]
    times = interleave({name: timer(work(parts), 3) for name, parts in agents.items()}, 7)
    return judged(
        {"backend": fast.backend.name, "ms": times, "speedup": times["torch"] / times["fused"]}, fast.config.device
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu tries this script itself")
    parser.add_argument("--out", type=Path, default=RESULTS)
    args = parser.parse_args()
    device = args.device
    try:
        name = str(find_device(device, "--device"))
    except rlloop.UserError as error:
        sys.exit(f"error: {error}")
    torch.set_num_threads(1)
    stages = {
        "tests": partial(command, "pytest", "-q", "-m", "cuda", "--tb=short", "tests/backends/test_cuda.py", limit=150),
        **{f"headline, seed {seed}": partial(headline, device, seed) for seed in range(3)},
        "decision, pendulum": partial(against_eager, deciding, f"env=pendulum device={device}"),
        "decision, PETS": partial(against_eager, deciding, f"{PETS} device={device}", 4),
        "100 gradient steps": partial(against_eager, learning, f"env=pendulum device={device}"),
    }
    rows = [{"what": "device", "name": name if device == "cpu" else torch.cuda.get_device_name(name)}]
    for what, stage in stages.items():
        try:
            rows.append(shown({"what": what} | stage()))
        except Exception as error:  # time on a GPU is scarce, so the other stages still run
            rows.append(shown({"what": what, "exit": 1, "output": repr(error)}))
    save("gpu", rows, args.out)
    sys.exit(any(row.get("exit") for row in rows))


if __name__ == "__main__":
    main()
