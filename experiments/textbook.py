"""The textbook plants of process.py, each learned from its log: python -m experiments.textbook CASES

`control` gives the cost over that of the tuned conventional controller. `poor` does so for logs that should be
refused, once they are taken again with their step tests. `recovery` raises the heater's gain under `online`.
`coverage` counts the logs on which each stated 90% interval of a gain holds the truth.
"""

import json
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import rlloop
from experiments.common import run_cases
from experiments.process import POOR_LOGS, SUITE, Heater, Plant, judge, write_log

SEEDS, BEFORE, AFTER = (77, 78, 79), 320, 800


def judged(plant: Plant, folder: Path, seed: int, offsets: np.ndarray | None = None) -> dict[str, Any]:
    folder.mkdir()
    try:
        (cost, violations), (baseline, own) = judge(plant, folder, seed, offsets=offsets)
    except rlloop.UserError as error:
        return {"refused": str(error).replace(str(folder), "")}
    fit, summary = (json.loads((folder / "run" / name).read_text()) for name in ("fit.json", "summary.json"))
    row = {"ratio": float(cost / baseline), "violations": int(violations), "baseline_violations": int(own)}
    return (
        row | {"fit_seconds": summary["train_seconds"]} | {key: fit[key] for key in ("predicted_cost_ratio", "tuned")}
    )


def control(root: Path) -> Iterator[dict[str, Any]]:
    for (name, plant), seed in product(SUITE.items(), SEEDS):
        yield {"plant": name, "seed": seed} | judged(plant, root / f"{name}{seed}", seed)


def poor(root: Path) -> Iterator[dict[str, Any]]:
    for (number, (name, plant)), seed in product(enumerate(POOR_LOGS.items()), SEEDS):
        first, again = root / f"poor{number}-{seed}", root / f"again{number}-{seed}"
        row = {"plant": name, "seed": seed, "first": judged(plant, first, seed)}
        if "refused" in row["first"]:
            offsets = np.loadtxt(first / "run/step_test.csv", delimiter=",", skiprows=1)[:, 1:]
            row |= judged(plant, again, seed, offsets) | {"rows": len(offsets), "offsets": abs(offsets).max(0).tolist()}
            row["past_limits"] = [_past_limits(plant, folder / "log.csv") for folder in (first, again)]
        yield row


def _past_limits(plant: Plant, log: Path) -> float:
    """The share of its rows."""
    outputs = np.loadtxt(log, delimiter=",", skiprows=1)[:, 1 : 1 + len(plant.outputs)]
    return float(((outputs < (plant.floor or -np.inf)) | (outputs > (plant.ceiling or np.inf))).any(1).mean())


def recovery(root: Path) -> Iterator[dict[str, Any]]:
    for seed in SEEDS:
        plant, log, alarms = Heater(), root / f"{seed}.csv", []
        write_log(plant, log, seed)
        settings = [f"dataset={log}", f"seed={seed}", f"hydra.run.dir={root}/{seed}"]
        settings += [setting for setting in plant.settings() if not setting.startswith("env.")]
        with rlloop.online(plant.observation_space, plant.action_space, settings) as agent:
            obs, costs = plant.reset(seed=seed + 100)[0], []
            for step in range(BEFORE + AFTER):
                plant.gain, why = _gain(step), agent.decide(obs, plant.u)
                after, reward, *_ = plant.step(why.action)
                agent.record(obs, why.action, None, after)
                agent.update()
                obs, costs, alarms = after, [*costs, -reward], alarms + [step - BEFORE] * bool(why.mismatched)
        plant, baseline = Heater(), []
        obs, pi = plant.reset(seed=seed + 100)[0], plant.baseline(plant.gains)
        for step in range(BEFORE + AFTER):
            plant.gain = _gain(step)
            obs, reward, *_ = plant.step(pi(obs, plant.u))
            baseline.append(-reward)
        ours, theirs = np.reshape([costs[BEFORE:], baseline[BEFORE:]], (2, -1, 100)).sum(2)
        yield {"seed": seed, "ratios": (ours / theirs).tolist(), "mismatched": alarms[:1] + alarms[-1:]}


def _gain(step: int) -> float:
    return 1.6 if step >= BEFORE else 1.0


def coverage(root: Path) -> Iterator[dict[str, Any]]:
    column = SUITE["Column"]
    for name, gains, count in (("Heater", np.ones((1, 1)), 30), ("Column", column.gain * column.unit[:, None], 15)):
        plant = SUITE[name]
        for seed in range(300, 300 + count):
            write_log(plant, root / "log.csv", seed)
            settings = [f"dataset={root}/log.csv", "steps=0", f"seed={seed}", f"hydra.run.dir={root}/{name}{seed}"]
            fit = json.loads((rlloop.learn(None, settings + plant.settings()).run_dir / "fit.json").read_text())
            found = [[fit["step_responses"][y][u]["gain"] for u in plant.actions] for y in plant.outputs]
            low, _, high = np.moveaxis(np.array(found), 2, 0)
            held = ((low <= gains) & (gains <= high)).ravel().tolist()
            yield {"plant": name, "seed": seed, "held": held, "widths": ((high - low) / abs(gains)).ravel().tolist()}


if __name__ == "__main__":
    run_cases("textbook", __doc__, control, poor, recovery, coverage)
