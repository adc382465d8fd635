"""Time and memory at ten times the population, the horizon, the envs and the capacity."""

from collections.abc import Callable

import numpy as np
import torch

import rlloop
from experiments.agents import SMALL, deciding, untrained
from experiments.common import in_fresh_process, interleave, peak_mb, save, shown, timer

BASE = {"population": 256, "horizon": 20, "envs": 1, "capacity": 100_000}


def work(what: str, size: int) -> Callable[[], object]:
    """A decision; or for the capacity, an add and a sample on a full buffer."""
    if what != "capacity":
        return (
            deciding(untrained(SMALL), size)
            if what == "envs"
            else deciding(untrained(f"{SMALL} planner.{what}={size}"))
        )
    buffer, obs, actions = rlloop.ReplayBuffer(size, 17, 6), np.ones((1000, 17)), np.ones((1000, 6))
    for _ in range(size // 1000):
        buffer.add(obs, actions, obs[:, 0], obs, False)
    return lambda: (buffer.add(obs[0], actions[0], 0.0, obs[0], False), buffer.sample(256))


def memory(what: str, size: int) -> float:
    """Peak megabytes above a process that has made the smallest decision."""
    torch.set_num_threads(1)
    work("population", 1)()
    idle = peak_mb()
    work(what, size)()
    return peak_mb() - idle


def main() -> None:
    torch.set_num_threads(1)
    rows = []
    for what, base in BASE.items():
        sizes, calls = (base, 10 * base), 500 if what == "capacity" else 5
        small, big = interleave({str(size): timer(work(what, size), calls) for size in sizes}, 21).values()
        megabytes = [in_fresh_process(memory, what, size) for size in sizes]
        rows.append(shown({"what": what, "sizes": sizes, "ms": [small, big], "ratio": big / small, "mb": megabytes}))
    save("scaling", rows)


if __name__ == "__main__":
    main()
