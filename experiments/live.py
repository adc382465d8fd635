"""The user's own loop: python -m experiments.live CASE [CASE ...]

`kills` sends it SIGKILL, `trust` checks the intervals and the surprise, and `timing` wants an idle machine.
"""

import random
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import rlloop
from experiments.common import HERE, run_cases
from experiments.heater import LIMIT, Heater
from experiments.plants import LIVE
from rlloop.data.storage import stored_buffer
from rlloop.run import checkpoint

WARMED = ["explore.policy=experiments.heater.PI", f"limits.high=[{LIMIT}]"]


def steps_of(agent: Any, env: gym.Env, seed: int = 0) -> Iterator[tuple[float, float]]:
    """For ever: each step's reward, and the seconds that `act` and `record` took."""
    obs = env.reset(seed=seed)[0]
    while True:
        began = time.perf_counter()
        action = agent.act(obs)
        paused = time.perf_counter()
        after, reward, terminated, truncated, _ = env.step(action)
        began += time.perf_counter() - paused
        agent.record(obs, action, reward, after, terminated, truncated)
        yield float(reward), time.perf_counter() - began
        agent.update()
        obs = env.reset()[0] if terminated or truncated else after


def opened(env: gym.Env, path: Path | str, *overrides: str, background: bool = False) -> Any:
    settings = ["device=cpu", f"hydra.run.dir={path}", *overrides]
    return rlloop.online(env.observation_space, env.action_space, settings, background)


def victim(path: str, background: bool) -> None:
    env = gym.make("Pendulum-v1")
    agent = opened(env, path, "checkpoint.every=20", "learn.every=20", background=background)
    for reward, _ in steps_of(agent, env, agent.steps):
        print(agent.steps, reward, flush=True)


def kills(root: Path) -> Iterator[dict[str, Any]]:
    """One folder throughout, so each start is also a recovery."""
    rng, promised = random.Random(0), {}
    for kill in range(20):
        code = f"from experiments.live import victim; victim({str(root)!r}, {kill % 2})"
        pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        with subprocess.Popen([sys.executable, "-c", code], cwd=HERE.parent, **pipes) as process:
            lines = [process.stdout.readline()]
            time.sleep(rng.uniform(0, 0.4))
            process.kill()
            lines += process.stdout.readlines()
        promised |= {int(line.split()[0]): np.float32(line.split()[1]) for line in lines if line.endswith("\n")}
        rewards = stored_buffer(root, checkpoint.read(root)).rewards[:, 0].numpy()
        lost = sum(row > len(rewards) or rewards[row - 1] != reward for row, reward in promised.items())
        yield {"background": bool(kill % 2), "recorded": max(promised), "lost": int(lost)}


def coverage(controller: rlloop.Controller, env: gym.Env, columns: slice) -> dict[str, float]:
    """One step ahead, at every decision. Twenty ahead, from every 50th step, with the plan applied as it stands."""
    near, far = [], []
    for seed in range(1000, 1030):
        obs, previous = env.reset(seed=seed)[0], None
        controller.reset()
        for step in range(120):
            why, previous = controller.decide(obs, previous), None
            obs = env.step(why.action)[0]
            near.append(((why.low[0] <= obs) & (obs <= why.high[0]))[columns])
            if step % 30 == seed % 30:
                for before, previous in pairwise(why.plan[:20]):
                    controller.act(obs, before)  # so that its memory follows
                    obs = env.step(previous)[0]
                far.append(((why.low[19] <= obs) & (obs <= why.high[19]))[columns])
    return {"coverage_1": float(np.mean(near)), "coverage_20": float(np.mean(far))}


def surprise(controller: rlloop.Controller, env: gym.Env) -> float:
    figures = []
    for seed in range(1000, 1003):
        obs = env.reset(seed=seed)[0]
        controller.reset()
        for _ in range(200):
            why = controller.decide(obs)
            obs = env.step(why.action)[0]
            figures.append(why.surprise)
    return float(np.mean(figures))


def trust(root: Path, seeds: range = range(3)) -> Iterator[dict[str, Any]]:
    for seed in seeds:
        with opened(env := gym.make("Pendulum-v1"), root / f"pendulum{seed}", f"seed={seed}") as agent:
            for _ in zip(range(1001), steps_of(agent, env, seed), strict=False):
                pass
        yield {"env": "Pendulum", "seed": seed} | coverage(rlloop.load(agent.run_dir), env.unwrapped, slice(None))
        settings = [*LIVE.split(), *WARMED, "steps=2000", f"seed={seed}", f"hydra.run.dir={root}/heater{seed}"]
        controller = rlloop.learn(None, settings)
        surprises = {f"surprise_{gain}": surprise(controller, Heater(gain=gain)) for gain in (1.0, 1.6)}
        yield {"env": "Heater", "seed": seed} | coverage(controller, Heater(length=300), slice(1)) | surprises


def timing(root: Path) -> Iterator[dict[str, Any]]:
    for name, env, settings in (("Pendulum", gym.make("Pendulum-v1"), []), ("Heater", Heater(), WARMED)):
        with opened(env, root / name, *settings, background=True) as agent:
            # At 200 Hz, learning is at work for much of the time.
            seconds = [
                (time.sleep(0.005), step[1])[1] for _, step in zip(range(2000), steps_of(agent, env), strict=False)
            ]
        median, worst = 1e3 * np.percentile(seconds[500:], [50, 99])
        yield {"env": name, "what": "background", "median_ms": median, "p99_ms": worst, "ratio": worst / median}
        usual = np.median(latencies(rlloop.load(root / name), env))
        hurried = latencies(rlloop.load(root / name, overrides={"planner.deadline_ms": usual / 2}), env)
        worst = np.percentile(hurried, 99)
        yield {"env": name, "what": "deadline", "usual_ms": usual, "p99_ms": worst, "ratio": worst / (usual / 2)}


def latencies(controller: rlloop.Controller, env: gym.Env) -> list[float]:
    times = []
    for seed in range(5):
        obs = env.reset(seed=seed)[0]
        controller.reset()
        for _ in range(200):
            began = time.perf_counter()
            action = controller.act(obs)
            times.append(1e3 * (time.perf_counter() - began))
            obs = env.step(action)[0]
    return times


if __name__ == "__main__":
    run_cases("live", __doc__, kills, trust, timing)
