"""Ratios of speed, in turns, on an idle machine: python -m experiments.speed CASE [CASE ...]"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import rlloop
from experiments.agents import SMALL, deciding, untrained
from experiments.common import in_fresh_process, interleave, peak_mb, peers, run_cases, timer, train
from experiments.latency import SIDE, fastest_sgemm, sgemms
from experiments.learning import control
from experiments.process import SEEDS, SUITE, Heater, write_log
from experiments.solve import until_solved
from rlloop.agent.agent import Situation
from rlloop.backends.kernels.backprop import adamw, backward, forward
from rlloop.backends.kernels.simd import TILE

Rows = Iterator[dict[str, Any]]
Control = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, float]]  # obs, last action -> action, seconds


class Sleeping(gym.Wrapper):
    def step(self, action: Any) -> Any:
        time.sleep(0.05)
        return self.env.step(action)


def rltools(root: Path) -> Rows:
    with peers("rltools_peer") as call:
        for seed in range(5):
            for name, overrides in (("env=pendulum", "env=pendulum"), ("env=gym", "env=gym env.id=Pendulum-v1")):
                yield {"agent": name, "seed": seed, "solved": until_solved(f"{overrides} seed={seed}", -200, 50)[-1]}
            curve = call("solve", env_id="Pendulum-v1", threshold=-200, every=250, seed=seed)
            yield {"agent": "RLtools", "seed": seed, "solved": curve[-1]}


def bare(root: Path) -> Rows:
    """A whole small decision, against its network's 80 forward passes alone."""
    parts, nn = untrained(SMALL), torch.nn
    layers = [part for sizes in pairwise(parts.model.net.sizes) for part in (nn.Linear(*sizes), nn.SiLU())]
    net, inputs = nn.Sequential(*layers[:-1]), torch.randn(256, parts.model.net.sizes[0])
    passes = torch.inference_mode()(lambda: [net(inputs) for _ in range(80)])
    times = interleave({"rlloop": timer(deciding(parts), 20), "torch": timer(passes, 20)}, 21)
    yield {"ms": times, "ratio": times["torch"] / times["rlloop"]}


def critic(root: Path) -> Rows:
    """A gradient step of two critics of 2x128 on 192 rows: its products' rate, over SGEMM's."""
    net, rows = untrained("env=gym device=cpu value.hidden=[128,128]", 22).value.critics, 192
    given, count = (net.params.numpy(), np.array(net.sizes), net.norm), len(net.params)
    x = np.random.default_rng(0).standard_normal((1, net.sizes[0], rows), np.float32)
    out, total, moments = (np.zeros(shape, np.float32) for shape in ((2, 1, rows), count + TILE, (2, count)))

    def step() -> None:
        backward(*given, forward(*given, x, out, True), out, total, np.empty((0, 1, 1), np.float32))
        adamw(given[0], total, moments, 100, 0.9, 0.99, 1e-8, 1e-6, 0)

    times = interleave({"step": timer(step, 100)} | sgemms(1), 21)
    weights = [2 * a * b for a, b in pairwise(net.sizes)]
    flops = rows * (6 * sum(weights) - 2 * weights[0])  # the inputs need no gradient
    yield {"ms": times, "share_of_sgemm": flops / times["step"] / (2 * SIDE**3 / fastest_sgemm(times, 1))}


def plant(root: Path) -> Rows:
    """Heater, beside do-mpc with the same model, observer, horizon and margins. They take turns at each episode."""
    write_log(heater := SUITE["Heater"], root / "log.csv")
    settings = [f"dataset={root}/log.csv", "steps=0", f"hydra.run.dir={root}/run", *heater.settings()]
    controller = rlloop.learn(None, settings)
    with peers("do_mpc_peer") as call:
        call("build", **_problem(controller, heater))
        sides = {"rlloop": partial(_own, controller), "do-mpc": partial(_peer, controller, call)}
        played = [[_episode(heater, side(), seed) for side in sides.values()] for seed in SEEDS]
    for name, (costs, violations, ms) in zip(sides, np.transpose(played, (1, 2, 0)).tolist(), strict=True):
        yield {"agent": name, "cost": float(np.mean(costs)), "violations": sum(violations), "ms": float(np.median(ms))}


def wide(root: Path) -> Rows:
    yield in_fresh_process(twenty_loops, str(root))


def twenty_loops(folder: str, size: int = 20, rows: int = 5000) -> dict[str, float]:
    """Coupled lags with noise, logged for so many rows under PIs with dither, and then controlled for 200."""
    rng = np.random.default_rng(0)
    gains, lags = np.eye(size) + 0.08 * rng.normal(size=(size, size)), rng.uniform(0.1, 0.3, size)
    (level, integral, goal), table = np.zeros((3, size)), []

    def advance(action: np.ndarray) -> np.ndarray:
        """-> the next reading and set-point"""
        level[:] += lags * (gains @ action - level)
        goal[:] = np.where(rng.random(size) < 0.02, rng.uniform(-1, 1, size), goal)
        return np.r_[level + 0.02 * rng.normal(size=size), goal]

    obs = advance(integral)
    for _ in range(rows):
        integral += 0.1 * (error := obs[size:] - obs[:size])
        action = (integral + 0.5 * error + 0.1 * rng.normal(size=size)).clip(-3, 3)
        table.append(np.r_[obs, action])
        obs = advance(action)
    names = {role: [f"{role[0]}{i}" for i in range(size)] for role in ("outputs", "setpoints", "actions")}
    header = ",".join(name for own in names.values() for name in own)
    np.savetxt(f"{folder}/log.csv", table, "%.5g", ",", header=header, comments="")
    settings = {"dataset": f"{folder}/log.csv", "steps": 0, "signals": names, "move_cost": 0.05}
    began, times, errors = time.perf_counter(), [], []
    controller = rlloop.learn(None, settings | {"hydra.run.dir": f"{folder}/run"})
    seconds, decide = time.perf_counter() - began, _own(controller)
    for _ in range(200):
        action, took = decide(obs, action)
        obs = advance(action)
        times, errors = [*times, 1e3 * took], [*errors, np.abs(obs[size:] - obs[:size]).mean()]
    logged = np.abs(np.array(table)[:, size : 2 * size] - np.array(table)[:, :size]).mean()
    figures = {"fit_seconds": seconds, "peak_mb": peak_mb(), "ms": float(np.median(times))}
    return figures | {"error_over_logged": float(np.mean(errors) / logged)}


def threads(root: Path) -> Rows:
    settings = f"{control('cheetah-run')} steps=20000 eval.episodes=0 value.imagined=0"
    times = {count: train(f"{settings} threads={count}", root / str(count))["train_seconds"] for count in (1, 2)}
    yield {"seconds": times, "ratio": times[1] / times[2]}


def parallel(root: Path) -> Rows:
    settings = "env=pendulum num_envs=8 steps=240 eval.episodes=0 env.wrappers=[{_target_:experiments.speed.Sleeping}]"
    times = {flag: train(f"{settings} env.parallel={flag}", root / flag)["train_seconds"] for flag in ("false", "true")}
    yield {"seconds": times, "ratio": times["false"] / times["true"]}


def _episode(heater: Heater, decide: Control, seed: int) -> tuple[float, int, float]:
    """Its cost, its samples past the limit, and a decision's median milliseconds."""
    obs, cost, violations, times = heater.reset(seed=seed)[0], 0.0, 0, []
    for _ in range(heater.length):
        action, seconds = decide(obs, heater.u.copy())
        obs, reward, _, _, info = heater.step(action)
        cost, violations, times = cost - reward, violations + info["violation"], [*times, seconds]
    return cost, violations, 1e3 * float(np.median(times))


def _own(controller: rlloop.Controller) -> Control:
    def decide(obs: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, float]:
        began = time.perf_counter()
        return controller.act(obs, last), time.perf_counter() - began

    controller.reset()
    return decide


def _problem(controller: rlloop.Controller, heater: Heater) -> dict[str, Any]:
    model, actions = controller._parts.model, controller._parts.actions
    assert model.is_linear()
    points = torch.cat([100 * torch.eye(model.state_size + 1), torch.zeros(1, model.state_size + 1)])[None]
    after = model.step(points[..., :-1], actions.encode(points[..., -1:])).state[0]
    return {
        "step": torch.cat([(after[:-1] - after[-1]) / 100, after[-1:]]).tolist(),
        "horizon": controller.config["planner"]["horizon"],
        "bounds": [float(actions.low), float(actions.high)],
        **{"move_cost": heater.move_cost, "ceiling": heater.ceiling[0], "penalty": 20.0},
    }


def _peer(controller: rlloop.Controller, call: Callable[..., Any]) -> Control:
    """rlloop's observer works for it, off the clock."""
    agent, violations = controller._parts.agent, controller._parts.violations
    decisions = [agent.start(1)]

    def decide(obs: np.ndarray, last: np.ndarray) -> tuple[np.ndarray, float]:
        before = decisions[-1]._replace(action=np.float32([last]))
        carry, z, context = agent.observe(Situation(np.float32([obs]), np.array([len(decisions) == 1]), before))
        decisions.append(before._replace(carry=carry))
        margins = violations.margins(agent.search.horizon, context)[:, 0, 0].tolist()
        action, seconds = call("decide", state=[*z[0].tolist(), *last], margins=margins)
        return np.array([action]), seconds

    return decide


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_cases("speed", __doc__, rltools, bare, critic, plant, wide, threads, parallel)
