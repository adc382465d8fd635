"""The textbook plants of process.py, each learned from its log: python -m experiments.textbook control coverage

`control` gives the cost over that of the tuned conventional controller. `coverage` counts the logs on which each
stated 90% interval of a gain holds the truth.
"""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import rlloop
from experiments.common import run_cases
from experiments.process import SUITE, judge, write_log


def control(root: Path) -> Iterator[dict[str, Any]]:
    for name, plant in SUITE.items():
        for seed in (77, 78, 79):
            (folder := root / f"{name}{seed}").mkdir()
            began, row = time.process_time(), {"plant": name, "seed": seed}
            try:
                (cost, violations), (baseline, own) = judge(plant, folder, seed)
            except rlloop.UserError as error:
                yield row | {"refused": str(error).replace(str(folder), "")}
                continue
            row |= {"ratio": float(cost / baseline), "violations": int(violations), "baseline_violations": int(own)}
            yield row | {"cpu_seconds": time.process_time() - began}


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
    run_cases("textbook", __doc__, control, coverage)
