"""A decision against pytorch_mppi and TorchRL, the rollout against SGEMM, and the gain from a second thread."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from experiments.agents import LARGE, SMALL, deciding, untrained
from experiments.common import Timer, interleave, peers, save, shown, timer
from rlloop.support.machine import computing

SIDE = 1024
SQUARE = np.ones((SIDE, SIDE), np.float32)


def on_threads(threads: int, seconds: Timer) -> Timer:
    def limited() -> float:
        with threadpool_limits(threads, "blas"), computing(threads):
            seconds()  # wakes this pool, and outlasts the other's spinning
            return seconds()

    return limited


def sgemms(threads: int) -> dict[str, Timer]:
    """NumPy and torch bring different BLAS libraries, and the faster one counts."""
    square = torch.from_numpy(SQUARE)
    products = {"numpy": lambda: SQUARE @ SQUARE, "torch": lambda: square @ square}
    return {f"sgemm_{name}_{threads}": on_threads(threads, timer(work, 3)) for name, work in products.items()}


def fastest_sgemm(times: dict[str, float], threads: int) -> float:
    return min(times[f"sgemm_{name}_{threads}"] for name in ("numpy", "torch"))


def against_peers(call: Callable[..., Any], name: str, overrides: str, calls: int) -> dict[str, Any]:
    parts = untrained(overrides)
    model, planner = parts.config.model, parts.config.planner
    size = {"members": model.members, "hidden": model.hidden, "calls": calls}
    size |= {key: getattr(planner, key) for key in ("horizon", "population", "iterations")}
    rollout, actions = parts.agent.imagination.rollout, torch.rand(1, planner.population, planner.horizon, 1)
    timers = {
        "rlloop": timer(deciding(parts), calls),
        **{
            peer: partial(call, "decision", peer=peer, **size)
            for peer in ("pytorch_mppi", "pytorch_mppi_bare", "torchrl")
        },
        "rollout": timer(lambda: rollout(torch.ones(1, 3), actions, None, False), 4 * calls),
    }
    times = interleave(timers | sgemms(1), 21)
    # Only the multiply-adds that the rollout needs count: not its activations, nor the deviations.
    sizes = [*parts.model.net.sizes[:-1], parts.model.state_size + 3]
    flops = 2 * sum(a * b for a, b in pairwise(sizes)) * model.members * planner.population * planner.horizon
    sgemm_gflops = 2 * SIDE**3 / fastest_sgemm(times, 1) / 1e6
    return {
        "size": name,
        "ms": times,
        "speedup": min(times["pytorch_mppi"], times["torchrl"]) / times["rlloop"],
        "sgemm_gflops": sgemm_gflops,
        "share_of_sgemm": flops / times["rollout"] / 1e6 / sgemm_gflops,
    }


def second_thread() -> dict[str, Any]:
    decide = timer(deciding(untrained(SMALL), 16), 4)
    times = interleave({f"rlloop_{n}": on_threads(n, decide) for n in (1, 2)} | sgemms(1) | sgemms(2), 21)
    gain, sgemm_gain = times["rlloop_1"] / times["rlloop_2"], fastest_sgemm(times, 1) / fastest_sgemm(times, 2)
    return {"size": "small, 16 envs", "ms": times, "gain": gain, "sgemm_gain": sgemm_gain}


def main() -> None:
    with peers() as call, computing(1):
        rows = [shown(against_peers(call, *size)) for size in (("small", SMALL, 20), ("large", LARGE, 1))]
    save("latency", [*rows, shown(second_thread())])


if __name__ == "__main__":
    main()
