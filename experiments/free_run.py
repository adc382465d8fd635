"""A free run over the last 30% of a log, against least squares: python -m experiments.free_run FILE OUTPUTS ACTIONS

OUTPUTS and ACTIONS are column names, separated by commas. Both models are fitted to the first 70%.
"""

import argparse
from pathlib import Path

import numpy as np

import rlloop
from experiments.common import save, scratch, shown
from rlloop.data.cells import numbers
from rlloop.data.columns import read_columns

LAGS = 4


def least_squares(y: np.ndarray, u: np.ndarray, split: int) -> np.ndarray:
    def inputs(readings: np.ndarray, t: int) -> np.ndarray:
        return np.concatenate([readings[t + 1 - LAGS : t + 1].ravel(), u[t + 1 - LAGS : t + 1].ravel(), [1]])

    weights = np.linalg.lstsq([inputs(y, t) for t in range(LAGS - 1, split - 1)], y[LAGS:split], rcond=None)[0]
    run = y.copy()
    for t in range(split, len(y) - 1):
        run[t + 1] = inputs(run, t) @ weights
    return run[split + 1 :]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    for name in ("outputs", "actions"):
        parser.add_argument(name, type=lambda text: text.split(","))
    args = parser.parse_args()
    names = [*args.outputs, *args.actions]
    text = read_columns(args.file, names)
    table = np.column_stack([numbers(name, text.cells[name], text) for name in names])
    (y, u), split, rows = np.split(table, [len(args.outputs)], 1), int(0.7 * len(table)), []

    def error(forecast: np.ndarray) -> float:
        return float(np.sqrt(np.square(forecast - y[split + 1 :]).mean()))

    with scratch() as root:
        np.savetxt(root / "log.csv", table[:split], delimiter=",", header=",".join(names), comments="")
        settings = {
            "dataset": root / "log.csv",
            "steps": 0,
            "signals": {"outputs": args.outputs, "actions": args.actions},
        }
        settings |= {"env.action_low": u.min(0), "env.action_high": u.max(0), "device": "cpu"}
        for seed in range(3):
            model = rlloop.learn(None, settings | {"seed": seed, "hydra.run.dir": root / str(seed)})
            forecast = model.imagine(y[split], u[split:-1], past=(y[:split], u[:split])).observations.mean(0)
            rows.append(
                shown({"seed": seed, "rlloop": error(forecast), "least_squares": error(least_squares(y, u, split))})
            )
    save(f"free_run_{args.file.stem}", rows)


if __name__ == "__main__":
    main()
