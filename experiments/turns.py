"""Seconds of training against an earlier commit, in turns: python -m experiments.turns COMMIT"""

import argparse
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

from experiments.common import HERE, interleave, save, scratch, shown

# The settings that size the work are given, so that a changed default cannot pass for a change of speed.
CHEETAH = "planner.population=64 planner.horizon=3 model.taper=2500 value.updates=1 explore.warmup=500"
WORK = {"pendulum": "steps=1000", "cartpole": "steps=1500", "dmc_cheetah_run": f"steps=4000 {CHEETAH}"}


def seconds(tree: Path, preset: str) -> float:
    with scratch() as path:
        settings = [f"env={preset}", *WORK[preset].split(), "device=cpu", "eval.episodes=0", f"hydra.run.dir={path}"]
        subprocess.run([sys.executable, "-m", "rlloop.train", *settings], cwd=tree, check=True, capture_output=True)
        return json.loads((path / "summary.json").read_text())["train_seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    commit, rows = parser.parse_args().commit, []
    with scratch() as earlier:
        archive = subprocess.run(["git", "archive", commit], cwd=HERE.parent, check=True, capture_output=True)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive.stdout, check=True)
        for preset in WORK:
            times = interleave(
                {"now": partial(seconds, HERE.parent, preset), commit: partial(seconds, earlier, preset)}, 5
            )
            rows.append(shown({"preset": preset, "ms": times, "ratio": times["now"] / times[commit]}))
    save("turns", rows)


if __name__ == "__main__":
    main()
