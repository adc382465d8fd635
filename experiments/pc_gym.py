"""PC-Gym's plants (Bloor et al., 2024), beside its NMPC oracle: python -m experiments.pc_gym oracle

It needs `pip install pcgym==0.1.8 "numpy<2.4"`. The oracle has the true equations and the whole state, with no noise.
rlloop gets 5,000 rows of random steps in the actions, and reads only the controlled outputs, with noise.
"""

import time
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pcgym import make_env
from pcgym.oracle import oracle as Oracle

import rlloop
from experiments.common import run_cases

ROWS, STEPS, EPISODES, HORIZON, NOISE = 5000, 40, 6, 20, 0.01  # the noise is a share of each output's deviation


class Plant(NamedTuple):
    model: str
    outputs: dict[str, int]  # each one's place in the state
    start: list[float]
    low: list[float]
    high: list[float]
    step: float  # in the model's unit of time

    def settings(self, state: np.ndarray, targets: np.ndarray, steps: int) -> dict[str, Any]:
        first = np.r_[state, targets]
        return {
            **{"model": self.model, "N": steps, "tsim": steps * self.step, "x0": first},
            "SP": {name: [target] * steps for name, target in zip(self.outputs, targets, strict=True)},
            "a_space": {"low": np.array(self.low), "high": np.array(self.high)},
            "o_space": {"low": 0 * first - 1e3, "high": 0 * first + 1e3},
            **{"normalise_a": False, "normalise_o": False, "integration_method": "casadi"},
            "r_scale": dict.fromkeys(self.outputs, 1.0),
        }

    def run(self, state: np.ndarray, policy: Any, steps: int) -> np.ndarray:
        """`policy` maps the step and the true outputs to an action -> the states after each step."""
        env, states = make_env(self.settings(state, np.zeros(len(self.outputs)), steps + 1)), [state]
        env.reset()
        for t in range(steps):
            action = np.array(policy(t, states[-1][list(self.outputs.values())]), float)
            states.append(env.step(action)[0][: len(state)].copy())
        return np.array(states[1:])

    def at_rest(self, action: np.ndarray) -> np.ndarray:
        return self.run(np.array(self.start), lambda *_: action, 200)[-1]


PLANTS = (
    Plant("cstr", {"Ca": 0}, [0.88, 324.0], [295.0], [302.0], 0.25),
    Plant("four_tank", {"h1": 0, "h2": 1}, [0.1, 0.1, 0.1, 0.1], [1.0, 1.0], [10.0, 10.0], 20.0),
    Plant(
        "multistage_extraction",
        {"X5": 8},
        [0.55, 0.3, 0.45, 0.25, 0.4, 0.2, 0.35, 0.15, 0.25, 0.1],
        [5.0, 10.0],
        [500.0, 1000.0],
        0.05,
    ),
    Plant("first_order_system", {"x": 0}, [0.5], [0.0], [1.0], 0.05),
)


def learn(plant: Plant, folder: Path, seed: int) -> tuple[rlloop.Controller, np.ndarray]:
    """-> the controller, and each output's deviation in the log. No controller followed the log's set-points."""
    rng, names = np.random.default_rng(seed), list(plant.outputs)
    held = np.cumsum(rng.random((ROWS, len(plant.low))) < 0.08, 0)
    actions = np.take_along_axis(rng.uniform(plant.low, plant.high, held.shape), held, 0)
    outputs = plant.run(np.array(plant.start), lambda t, _: actions[t], ROWS)[:, list(plant.outputs.values())]
    readings = outputs + NOISE * outputs.std(0) * rng.normal(size=outputs.shape)
    setpoints = np.repeat(outputs[rng.integers(ROWS, size=ROWS // STEPS)], STEPS, 0)
    signals = {
        "outputs": names,
        "setpoints": [f"{name}_SP" for name in names],
        "actions": [f"u{i}" for i in range(len(plant.low))],
    }
    table = np.c_[readings[:-1], setpoints[1:], actions[1:]]
    np.savetxt(f"{folder}.csv", table, "%.7g", ",", header=",".join(chain(*signals.values())), comments="")
    settings = {"dataset": f"{folder}.csv", "steps": 0, "seed": seed, "signals": signals, "hydra.run.dir": str(folder)}
    return rlloop.learn(None, settings | {"env.action_low": plant.low, "env.action_high": plant.high}), outputs.std(0)


def episode(plant: Plant, controller: rlloop.Controller, deviations: np.ndarray, seed: int) -> list[np.ndarray]:
    """From one steady state to the outputs of another -> rlloop's errors and the oracle's, in deviations."""
    rng, places, span = np.random.default_rng(seed), list(plant.outputs.values()), np.subtract(plant.high, plant.low)
    first, second = plant.low + span * rng.uniform(0.15, 0.85, (2, len(span)))
    state, targets, weights = plant.at_rest(first), plant.at_rest(second)[places], np.ones(len(plant.start))
    weights[places] = deviations**-2

    def policy(t: int, outputs: np.ndarray) -> Any:
        reading = outputs + NOISE * deviations * rng.normal(size=len(outputs))
        return controller.act(np.r_[reading, targets], None if t else first)

    controller.reset()
    theirs = Oracle(make_env, plant.settings(state, targets, STEPS), {"N": HORIZON, "Q": np.diag(weights)}).mpc()[0].T
    return [(states[:, places] - targets) / deviations for states in (plant.run(state, policy, STEPS), theirs)]


def oracle(root: Path) -> Iterator[dict[str, Any]]:
    for plant in PLANTS:
        began = time.process_time()
        controller, deviations = learn(plant, root / plant.model, 77)
        row = {"plant": plant.model, "fit_seconds": time.process_time() - began}
        errors = np.array([episode(plant, controller, deviations, 1000 + seed) for seed in range(EPISODES)])
        figures = {"squared": np.square(errors).sum((2, 3)).mean(0), "absolute": np.abs(errors).sum((2, 3)).mean(0)}
        yield row | {name: pair.tolist() for name, pair in figures.items()}


if __name__ == "__main__":
    run_cases("pc_gym", __doc__, oracle)
