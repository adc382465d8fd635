"""Plants against tuned PI loops: python -m experiments.plants CASE [CASE ...] [--log FILE]

`heater` and `rooms` learn from a day's log under PI, which is made here; `--log` gives the heater another, and
`longer` times ten days of it.
The others learn the heater from steps of their own: `online` with the reward, the roles and the limit given, `unaided`
with nothing, and `warmed` with the limit and its PI.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import minimize
from torch import Tensor

import rlloop
from experiments.common import in_fresh_process, peak_mb, save, scratch, shown
from experiments.envs import Watched
from experiments.heater import LIMIT, PI, Heater
from experiments.rooms import MOVE_COST, Rooms, TwoPIs

Policy = Callable[[np.ndarray], np.ndarray]  # obs[B,O] -> actions[B,V]
SEEDS, DAY = range(1000, 1020), 8640
LIVE = "env.id=experiments.heater:Heater-v0 eval.episodes=0 device=cpu"
BOUNDS = "steps=0 device=cpu env.action_low=0 env.action_high=100"
HEATER = "signals.outputs=[TIC101.PV] signals.setpoints=[TIC101.SP] signals.actions=[TIC101.OP]"
HEATER_PROBLEM = f"{BOUNDS} {HEATER} move_cost=0.1 limits.high=[{LIMIT}]"
ROOMS = "signals.outputs=[T1,T2] signals.setpoints=[S1,S2] signals.disturbances=[outside] signals.actions=[P1,P2]"


def tracking(obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
    return -(next_obs[:, 0] - obs[:, 1]).abs()


def judge(
    make: Callable, start: Callable[[list], Policy], seeds: Sequence[int] = SEEDS, **options: float
) -> dict[str, Any]:
    """An episode's mean cost and travel, all samples over the limit, and the mean steps until it is first kept."""
    envs = [make() for _ in seeds]
    obs = np.array([env.reset(seed=seed, options=options)[0] for env, seed in zip(envs, seeds, strict=True)])
    policy, rows = start(envs), []
    for _ in range(200):
        results = [env.step(action) for env, action in zip(envs, policy(obs), strict=True)]
        obs = np.array([result[0] for result in results])
        rows.append([(-reward, info["move"], info["violation"]) for _, reward, _, _, info in results])
    cost, travel, over = np.moveaxis(np.array(rows), 2, 0)
    means = {"cost": cost.sum(0).mean(), "travel": travel.sum(0).mean(), "over": over.sum()}
    return {name: float(x) for name, x in (means | {"first_under": over.argmin(0).mean()}).items()}


def learned(controller: rlloop.Controller) -> Callable[[list], Policy]:
    def start(envs: list) -> Policy:
        memory = [None]

        def policy(obs: np.ndarray) -> np.ndarray:
            actions, memory[0] = controller.predict(obs[:, : controller.observation_space.shape[0]], memory[0])
            return actions

        return policy

    return start


def heater_pi(envs: list) -> Policy:
    loops = [PI() for _ in envs]
    return lambda obs: np.array([loop.act(one) for loop, one in zip(loops, obs, strict=True)])


def rooms_pi(settings: np.ndarray) -> Callable[[list], Policy]:
    def start(envs: list) -> Policy:
        loops = TwoPIs(*np.exp(settings).reshape(2, 2))
        loops.reset(np.array([env.power for env in envs]))
        return loops.act

    return start


def write_log(
    file: Path, env: Any, start: Callable[[list], Policy], header: str, columns: int, count: int = DAY
) -> None:
    obs, rows = env.reset(seed=500)[0], []
    policy = start([env])
    for step in range(count):
        action = policy(obs[None])[0].round(2)
        rows.append([10 * step, *obs[:columns], *action])
        obs = env.step(action)[0]
    np.savetxt(file, rows, "%.2f", ",", header=f"timestamp,{header}", comments="")


def write_heater_log(file: Path, rows: int = DAY) -> None:
    write_log(file, Heater(length=rows), heater_pi, "TIC101.PV,TIC101.SP,TIC101.OP", 2, rows)


def trained(overrides: str, make: Callable, root: Path, upset: bool = False) -> Iterator[dict[str, Any]]:
    for seed in range(3):
        began = time.process_time()
        controller = rlloop.learn(None, [*overrides.split(), f"seed={seed}", f"hydra.run.dir={root}/{seed}"])
        row = {"agent": "rlloop", "seed": seed, "cpu_seconds": time.process_time() - began, "peak_mb": peak_mb()}
        if (fit := root / f"{seed}/fit.json").exists():
            row |= {key: json.loads(fit.read_text())[key] for key in ("history", "horizon", "trust")}
        row |= judge(make, learned(controller))
        yield row | ({"from_92": judge(make, learned(controller), temperature=92)["first_under"]} if upset else {})


def heater(root: Path, log: Path | None) -> Iterator[dict[str, Any]]:
    if log is None:
        write_heater_log(log := root / "log.csv")
    yield {
        "agent": "PI",
        **judge(Heater, heater_pi),
        "from_92": judge(Heater, heater_pi, temperature=92)["first_under"],
    }
    yield from trained(f"dataset={log} signals.time=timestamp {HEATER_PROBLEM}", Heater, root, upset=True)


def online(root: Path, log: Path | None) -> Iterator[dict[str, Any]]:
    known = f"reward=experiments.plants.tracking signals.setpoints=[1] move_cost=0.1 limits.high=[{LIMIT}]"
    yield from trained(f"{LIVE} steps=3000 {known}", Heater, root)


def unaided(root: Path, log: Path | None) -> Iterator[dict[str, Any]]:
    yield from trained(f"{LIVE} steps=6000", Heater, root)


def warmed(root: Path, log: Path | None) -> Iterator[dict[str, Any]]:
    """PI then plays the episodes that training met."""
    settings = f"{LIVE} steps=4000 explore.policy=experiments.heater.PI limits.high=[{LIMIT}]"
    for row in trained(f"{settings} env.wrappers=[{{_target_:experiments.envs.Watched}}]", Heater, root):
        met = {seed: sum(over) for seed, over in Watched.episodes.items() if over}
        Watched.episodes.clear()
        yield row | {"over_in_training": sum(met.values()), "pi_over": judge(Heater, heater_pi, list(met))["over"]}


def growth(rows: int, folder: str) -> dict[str, float]:
    idle, began = peak_mb(), time.process_time()
    settings = f"dataset={folder}/{rows}.csv signals.time=timestamp {BOUNDS} {HEATER} hydra.run.dir={folder}/{rows}"
    rlloop.learn(None, settings.split())
    return {"rows": rows, "cpu_seconds": time.process_time() - began, "mb_above_idle": peak_mb() - idle}


def longer(root: Path, log: Path | None) -> Iterator[dict[str, Any]]:
    for rows in (DAY, 10 * DAY):
        write_heater_log(root / f"{rows}.csv", rows)
        yield in_fresh_process(growth, rows, str(root))


def rooms(root: Path, log: Path | None) -> Iterator[dict[str, Any]]:
    def cost(settings: np.ndarray) -> float:
        return judge(Rooms, rooms_pi(settings), range(20))["cost"]

    tuned = minimize(cost, np.log([8, 8, 40, 40]), method="Nelder-Mead", options={"maxfev": 150}).x
    yield {"agent": "PI", "gains and reset times": np.exp(tuned).tolist(), **judge(Rooms, rooms_pi(tuned))}
    write_log(root / "log.csv", Rooms(DAY), rooms_pi(tuned), "T1,T2,S1,S2,outside,P1,P2", 5)
    yield from trained(f"dataset={root}/log.csv {BOUNDS} {ROOMS} move_cost={MOVE_COST}", Rooms, root)


def main() -> None:
    cases = {"heater": heater, "online": online, "unaided": unaided, "warmed": warmed, "longer": longer, "rooms": rooms}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=cases)
    parser.add_argument("--log", type=Path)
    args = parser.parse_args()
    for case in args.cases:
        with scratch() as root:
            save(f"plant_{case}", [shown(row) for row in cases[case](root, args.log)])


if __name__ == "__main__":
    main()
