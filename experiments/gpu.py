"""On a GPU host: the CUDA tests, the headline command, and the GPU's paths against each other and a CPU core.

It needs no network.
"""

import argparse
import re
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

import rlloop
from experiments.agents import deciding, untrained
from experiments.common import HERE, RESULTS, interleave, outcome, save, scratch, shown, timer, train
from experiments.learning import SUITES, UNTUNED
from rlloop.agent.explorer import Phase
from rlloop.backends.cuda import Graphed
from rlloop.build.parts import Parts
from rlloop.build.resources import make_buffer
from rlloop.build.training import build_learners, make_learning
from rlloop.data.sampler import Uniform
from rlloop.envs.columns import Columns
from rlloop.support.machine import find_device

PETS = (
    "env=gym value=none model.members=5 model.hidden=[200,200,200,200] model.particles=4 "
    "planner.population=350 planner.horizon=15 planner.iterations=5"
)
SIZES = {  # observations, actions and overrides
    "Pendulum": (3, 1, ""),
    "Hopper": (11, 3, ""),
    "HalfCheetah": (17, 6, ""),
    "Ant": (105, 8, ""),
    "Humanoid": (348, 17, ""),
    "HalfCheetah, 512 wide": (17, 6, "model.hidden=[512,512] value.hidden=[512,512]"),
}
ROUND = 50


class Untrimmed(Graphed):
    """The reference's rollout, captured: what the trimmed one must beat."""

    def rollout(self, *parts: Any) -> None:
        return None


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
            "rlloop.train", "env=pendulum", f"device={device}", f"seed={seed}", f"hydra.run.dir={path}", limit=180
        )
        return row if row["exit"] else judged(outcome(path), device)


def learned(device: str, suite: str) -> dict[str, Any]:
    """A suite's first run, to compare with the same on a CPU."""
    (trial,) = SUITES[suite].values()
    with scratch() as path:
        every = f"steps={trial.stops[-1]} eval.every={trial.stops[0]} eval.episodes={trial.episodes}"
        return judged(train(f"{trial.overrides} {every} checkpoint.every=10000", path, device), device)


def learning(parts: Parts) -> Callable[[], object]:
    """100 gradient steps, with the drawing of their batches."""
    learner, device = build_learners(parts)[0], parts.agent.device
    buffer, obs = rlloop.ReplayBuffer(1000, 3, 1, device), np.random.default_rng(0).standard_normal((1001, 3))
    buffer.add(obs[:-1], np.tanh(obs[1:, :1]), obs[1:, 0], obs[1:], False)
    learner.observe(Uniform(buffer))
    rng = torch.Generator(device)
    return lambda: learner.update(Uniform(buffer), rng, 100)


def launches(work: Callable[[], object]) -> int:
    """Kernels and copies on the GPU."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        work()
    return sum(event.device_type.name == "CUDA" for event in profiled.events())


def paths(work: Callable[[Parts], Callable[[], object]], device: str, overrides: str, states: int) -> dict[str, Any]:
    """Each kind of work ends by reading its result, so the clock waits for the GPU."""
    agents = {name: untrained(f"{overrides} device={device} backend={name}", states) for name in ("fused", "torch")}
    if device != "cpu" and work is deciding:
        agents["untrimmed"] = untrained(f"{overrides} device={device}", states, Untrimmed(torch.device(device), True))
    on_gpu = list(agents) if device != "cpu" else []
    agents["cpu"] = untrained(f"{overrides} device=cpu", states)
    works = {name: work(parts) for name, parts in agents.items()}
    times = interleave({name: timer(one) for name, one in works.items()}, 9)
    counts = {name: launches(works[name]) for name in on_gpu}
    return judged({"backend": agents["fused"].backend.name, "ms": times, "launches": counts}, device)


def stepping(parts: Parts) -> Callable[[], None]:
    """A round's decisions and its learning, on a linear system that takes no time itself."""
    size, width, agent = parts.model.state_size, parts.actions.width, parts.agent
    buffer = make_buffer(parts.config, Columns(parts.observation_space), width, 10_000)
    learning, gain = make_learning(parts, buffer), np.random.default_rng(0).standard_normal((width, size))
    obs, explorer = np.zeros((1, size), np.float32), learning.explorer

    def one_round() -> None:
        for step in range(ROUND):
            now = explorer.situation(obs.copy(), np.array([not len(buffer)]))
            decision = explorer.choose(now, Phase(warming_up=not learning.schedule.rounds), followed=not step)
            if not step:
                agent.forecast(now, decision)
            explorer.commit(now, decision)
            obs[:] = 0.8 * obs + 0.1 * decision.action @ gain
            buffer.add(now.obs[0], decision.action[0], obs[0, 0], obs[0], False)
        learning.schedule.online_round()

    one_round()
    return one_round


def whole_steps(device: str, states: int, actions: int, overrides: str) -> dict[str, Any]:
    given = {"fused": f"env=gym {overrides} device={device}", "cpu": f"env=gym {overrides} device=cpu"}
    agents = {name: untrained(own, states, actions=actions) for name, own in given.items()}
    times = interleave({name: timer(stepping(parts)) for name, parts in agents.items()}, 3)
    return judged({"backend": agents["fused"].backend.name, "ms": {k: ms / ROUND for k, ms in times.items()}}, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu tries this script itself")
    parser.add_argument("--out", type=Path, default=RESULTS)
    parser.add_argument("--only", default="", metavar="REGEX", help="the stages whose names it finds")
    parser.add_argument("--learn", nargs="+", choices=UNTUNED, metavar="SUITE", help="whole runs instead, such as ant")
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
        "headline on a CPU": partial(headline, "cpu", 0),
        "decision, pendulum": partial(paths, deciding, device, "env=pendulum", 3),
        "decision, untuned": partial(paths, deciding, device, "env=gym", 17),
        "decision, PETS": partial(paths, deciding, device, PETS, 4),
        "100 gradient steps": partial(paths, learning, device, "env=pendulum", 3),
        **{f"step, {name}": partial(whole_steps, device, *size) for name, size in SIZES.items()},
    }
    if args.learn:
        stages = {suite: partial(learned, device, suite) for suite in args.learn}
    rows = [{"what": "device", "name": name if device == "cpu" else torch.cuda.get_device_name(name)}]
    for what, stage in stages.items():
        if not re.search(args.only, what):
            continue
        try:
            rows.append(shown({"what": what} | stage()))
        except Exception as error:  # time on a GPU is scarce, so the other stages still run
            rows.append(shown({"what": what, "exit": 1, "output": repr(error)}))
    save("gpu_learning" if args.learn else "gpu", rows, args.out)
    sys.exit(any(row.get("exit") for row in rows))


if __name__ == "__main__":
    main()
