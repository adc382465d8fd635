"""Kills a run 20 times at random moments, resumes it each time, and compares it with an unbroken one."""

import random
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

from experiments.common import save, scratch, shown
from rlloop.data.storage import logged_arrays, stored_buffer
from rlloop.run import checkpoint, logs

# Two MuJoCo envs, a ring that wraps, and saves so frequent that many kills land inside one.
SETTINGS = (
    "env=inverted_pendulum device=cpu num_envs=2 steps=600 buffer.capacity=250 explore.warmup=100 "
    "checkpoint.every=2 eval.every=300 eval.episodes=1 eval.max_steps=50"
)


def start(*arguments: str) -> subprocess.Popen:
    return subprocess.Popen([sys.executable, "-m", "rlloop.train", *arguments], stdout=subprocess.DEVNULL)


def started(path: Path) -> subprocess.Popen:
    process = start(*SETTINGS.split(), f"hydra.run.dir={path}")
    while not (path / logs.NAME).exists() and process.poll() is None:
        time.sleep(0.01)
    return process


def contents(path: Path) -> dict[str, Any]:
    """All that a run keeps, but its clocks."""
    saved = checkpoint.read(path)
    training = {
        key: value for key, value in saved["training"].items() if key not in ("progress", "log_bytes", "log_mark")
    }
    curves = [[line["step"], line.get("train/return", 0), line.get("eval/return", 0)] for line in logs.read(path)]
    rows = logged_arrays(stored_buffer(path, saved))
    return {"rows": rows, "weights": saved["weights"], "training": training, "curves": curves}


def main() -> None:
    rng, rows = random.Random(0), []
    with scratch() as root:
        process, began = started(root / "unbroken"), time.perf_counter()
        assert process.wait() == 0
        duration = time.perf_counter() - began
        while len(rows) < 20:
            with scratch() as path:
                process = started(path)
                time.sleep(rng.uniform(0, duration))
                process.kill()
                saved = checkpoint.read(path) if process.wait() and (path / checkpoint.NAME).exists() else None
                step = saved["training"]["collector"]["steps"] if saved else 0
                if process.returncode == 0 or step == 600:  # it had finished
                    continue
                row = {"saved_step": step, "during_save": any(path.glob("*.partial"))}
                assert start(f"resume={path}").wait() == 0
                try:
                    resumed, unbroken = contents(path), contents(root / "unbroken")
                    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0, equal_nan=True)  # NaN: an empty slot
                except AssertionError as error:
                    row["difference"] = str(error)
                rows.append(shown(row | {"equal": "difference" not in row}))
    save("kills", rows)


if __name__ == "__main__":
    main()
