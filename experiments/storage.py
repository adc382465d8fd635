"""The buffer against Stable-Baselines3's, a million logged rows, a long run's pace, and the default run's memory."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

import rlloop
from experiments.common import in_fresh_process, interleave, peak_mb, peers, save, scratch, shown, timer, train
from rlloop.data.datasets import Dataset
from rlloop.data.replay_store import ReplayStore
from rlloop.run import checkpoint, logs


def against_peer() -> list[dict[str, Any]]:
    buffer = rlloop.ReplayBuffer(10**6, 17, 6)
    row = (np.ones(17, np.float32), np.ones(6, np.float32), 1.0, np.ones(17, np.float32), False)
    for _ in range(10**6):
        buffer.add(*row)
    rows = []
    with peers() as call:
        for name, work in (("add", lambda: buffer.add(*row)), ("sample", lambda: buffer.sample(256))):
            times = interleave(
                {"rlloop": timer(work, 2000), "sb3": partial(call, "buffer", operation=name, calls=2000)}, 21
            )
            rows.append(shown({"what": name, "ms": times, "speedup": times["sb3"] / times["rlloop"]}))
    return rows


def move_rows(stage: str, folder: str, count: int) -> dict[str, float]:
    """Imports and saves the rows, or loads them."""
    torch.set_num_threads(1)
    path, idle, buffer = Path(folder), peak_mb(), rlloop.ReplayBuffer(count, 17, 6)
    steps = {
        "import": lambda: Dataset(f"{path}/log.npz").fill(buffer, spaces.Box(-9, 9, (17,)), spaces.Box(-1, 1, (6,))),
        "save": lambda: checkpoint.write(path, {"buffer": ReplayStore(path, buffer).save()}),
        "load": lambda: ReplayStore(path, buffer).load(checkpoint.read(path)["buffer"]),
    }
    seconds = {f"{name}_s": timer(steps[name])() for name in stage.split("_")}
    assert buffer.size == count
    return seconds | {f"{stage}_mb": peak_mb() - idle}


def logged_rows(count: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    shapes = {"observations": (17,), "next_observations": (17,), "actions": (6,), "rewards": ()}
    arrays = {name: rng.random((count, *shape), np.float32) for name, shape in shapes.items()}
    arrays |= {"terminals": np.zeros(count, bool), "timeouts": np.arange(count) % 1000 == 999}
    row = {"what": "rows", "count": count, "data_mb": sum(array.nbytes for array in arrays.values()) / 1e6}
    with scratch() as path:
        np.savez(path / "log.npz", **arrays)
        for stage in ("import_save", "load"):
            row |= in_fresh_process(move_rows, stage, str(path), count)
    return row


def pace() -> dict[str, Any]:
    """Two runs take turns at 1,000 more steps and a save, by the log's clock. A small model shows growth more."""
    settings = "env=pendulum eval.episodes=0 model.updates=0.5 planner.iterations=1"
    with scratch() as path:
        reached = {"10000": 10_000, "100000": 100_000}

        def go_on(name: str) -> float:
            first = reached[name] + 200  # the run has opened by then
            reached[name] += 1200
            train(f"{settings} steps={reached[name]}", path / name)
            clock = {line["step"]: line["time"] for line in logs.read(path / name)}
            return (clock[first + 1000] - clock[first]) / 1000

        times = interleave({name: partial(go_on, name) for name in reached}, 5)
    return {"what": "step", "ms": times, "ratio": times["100000"] / times["10000"]}


def default_run() -> float:
    with scratch() as path:
        train("env=pendulum", path)
    return peak_mb()


def main() -> None:
    torch.set_num_threads(1)
    rows = [*against_peer(), *(shown(logged_rows(count)) for count in (10**5, 10**6)), shown(pace())]
    began = time.perf_counter()
    megabytes = in_fresh_process(default_run)
    save("storage", [*rows, shown({"what": "default run", "mb": megabytes, "seconds": time.perf_counter() - began})])


if __name__ == "__main__":
    main()
