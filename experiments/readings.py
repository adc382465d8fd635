"""The checks on readings: python -m experiments.readings CASE [CASE ...]

In `clean`, each controller plays the same episodes with the checks and without, taking turns at each decision; it wants
an idle machine. `faults` learns the oven from logs with one fault each.
"""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import rlloop
from experiments.common import run_cases
from experiments.heater import Heater
from experiments.oven import Oven, under_pi
from experiments.plants import BOUNDS, DAY, SEEDS, heater_pi, write_log

ROLES = "signals.outputs=[PV] signals.setpoints=[SP] signals.actions=[OP] move_cost=0.1 limits.high=[85]"


def compared(run: Path, make: type) -> dict[str, Any]:
    controllers = [rlloop.load(run, overrides=[f"signals.max_missing={count}"]) for count in (5, "null")]
    costs, seconds, rejected = np.zeros(2), [[], []], 0
    for seed in SEEDS:
        envs = [make(), make()]
        readings = [env.reset(seed=seed)[0] for env in envs]
        for controller in controllers:
            controller.reset()
        for step in range(200):
            for i in (step % 2, 1 - step % 2):
                began = time.perf_counter()
                action = controllers[i].act(readings[i][:2])
                seconds[i].append(time.perf_counter() - began)
                readings[i], reward, *_ = envs[i].step(action)
                costs[i] -= reward / len(SEEDS)
            rejected += int(controllers[0]._agent.missed(controllers[0]._last.carry).any())
    checked, unchecked = 1e3 * np.median(seconds, 1)
    row = {"readings": 200 * len(SEEDS), "rejected": rejected, "cost": costs[0], "cost_unchecked": costs[1]}
    return row | {"ms": checked, "ms_unchecked": unchecked, "ratio": checked / unchecked}


def clean(root: Path) -> Iterator[dict[str, Any]]:
    write_log(root / "Heater.csv", Heater(length=DAY), heater_pi, "PV,SP,OP", 2)
    np.savetxt(root / "Oven.csv", under_pi(), "%.2f", ",", header="time,PV,SP,OP", comments="")
    for plant in (Heater, Oven):
        for seed in range(3):
            name = plant.__name__
            settings = f"dataset={root}/{name}.csv {BOUNDS} {ROLES} seed={seed} hydra.run.dir={root}/{name}{seed}"
            run = rlloop.learn(None, settings.split()).run_dir
            yield {"plant": name, "seed": seed} | compared(run, plant)


def faults(root: Path) -> Iterator[dict[str, Any]]:
    logs = {name: under_pi() for name in ("none", "spike", "action", "frozen")}
    logs["spike"][300, 1], logs["action"][300, 3], logs["frozen"][300:500, 1] = 850, -9999, logs["none"][300, 1]
    for name, rows in logs.items():
        np.savetxt(root / f"{name}.csv", rows, "%.2f", ",", header="time,PV,SP,OP", comments="")
        row: dict[str, Any] = {"fault": name}
        for bounds, given in (("log's range", "steps=0 device=cpu"), ("0 to 100", BOUNDS)):
            settings = f"dataset={root}/{name}.csv {given} {ROLES} hydra.run.dir={root}/{name}{len(row)}"
            controller, oven, errors = rlloop.learn(None, settings.split()), Oven(), []
            obs = oven.reset(seed=1000)[0]
            for target in np.repeat([70, 55, 80], 40):
                obs = oven.step(controller.act([obs[0], target], oven.pipe[-1:]))[0]
                errors.append(abs(oven.heat - target))
            row[bounds] = float(np.mean(errors))
        yield row


if __name__ == "__main__":
    run_cases("readings", __doc__, clean, faults)
