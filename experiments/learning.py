"""Learning curves, seed by seed: python -m experiments.learning SUITE [SUITE ...] [--jobs 2] [--only TRIAL | --again]

Each finished run's result is kept at once. Started again, it skips those, and continues the runs that it had begun.
"""

import argparse
import json
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from experiments.common import HERE, RESULTS, peak_mb, read, save, shown, train
from experiments.envs import Rescaled
from rlloop.run import logs


class Trial(NamedTuple):
    overrides: str
    stops: tuple[int, ...]  # the steps at which it is evaluated
    seeds: int = 3
    episodes: int = 20


def own(name: str) -> str:
    return f"env=gym env.id=experiments.envs:{name}-v0"


def rescaled(scale: float) -> str:
    return f"env=gym env.id=Pendulum-v1 env.wrappers=[{{_target_:experiments.envs.Rescaled,scale:{scale}}}]"


def control(task: str) -> str:
    return f"env=gym env.id=shimmy:dm_control/{task}-v0 env.action_repeat=2"


def meta_world(task: str, repeat: int = 2) -> str:
    kwargs = f"+env.kwargs.env_name={task}-v3 +env.kwargs.seed=0 +env.kwargs.max_episode_steps=200"
    return f"env=gym env.id=metaworld:Meta-World/MT1 {kwargs} env.action_repeat={repeat}"


def quarters(steps: int) -> tuple[int, ...]:
    return tuple(range(steps // 4, steps + 1, steps // 4))


UNDER_WAY = HERE.parent / "outputs/experiments"
TUNING = (
    "quadruped-walk",
    "cheetah-run",
    "finger-spin",
    "hopper-stand",
    "cartpole-swingup_sparse",
    "pendulum-swingup",
    "reacher-hard",
    "acrobot-swingup",
)
HELD_OUT = (  # never tune on these
    "cartpole-balance",
    "cartpole-balance_sparse",
    "ball_in_cup-catch",
    "finger-turn_easy",
    "finger-turn_hard",
    "fish-swim",
    "hopper-hop",
    "quadruped-run",
    "reacher-easy",
    "walker-run",
    "walker-stand",
)
SEEN = ("cartpole-swingup", "walker-walk")  # their presets were tuned, and the recipe grew out of those
SMALL_RENDER = "{height:84,width:84,camera_id:0,render_flag_overrides:{shadow:false,reflection:false}}"
UNTUNED = {  # the env, its steps, seeds and episodes, and any overrides
    "half_cheetah": ("HalfCheetah-v5", 100_000, 3, 10, ""),
    "untuned_hopper": ("Hopper-v5", 100_000, 3, 10, ""),
    "walker": ("Walker2d-v5", 100_000, 3, 10, ""),
    "ant": ("Ant-v5", 100_000, 3, 10, ""),
    "humanoid": ("Humanoid-v5", 100_000, 3, 10, ""),
    "swimmer": ("Swimmer-v5", 100_000, 3, 10, ""),
    "parking": ("highway_env:parking-v0", 50_000, 3, 20, ""),
    "fetch_push": ("gymnasium_robotics:FetchPush-v4", 100_000, 3, 50, ""),
    "untuned_mountain_car": ("MountainCarContinuous-v0", 10_000, 3, 10, ""),
    "blind_pendulum": ("Pendulum-v1", 3000, 3, 20, " env.wrappers=[{_target_:experiments.envs.Columns,keep:[0,1]}]"),
    "blind_cartpole": ("CartPole-v1", 10_000, 3, 20, " env.wrappers=[{_target_:experiments.envs.Columns,keep:[0,2]}]"),
    "cliff_walking": ("CliffWalking-v1", 10_000, 3, 1, " eval.max_steps=200"),
    "frozen_lake": ("FrozenLake-v1", 30_000, 2, 500, ""),
    "lunar_lander": ("LunarLander-v3", 40_000, 2, 20, ""),
    "pixels_pendulum": ("Pendulum-v1", 20_000, 2, 20, " env.pixels=32"),
    "pixels_breakout": ("experiments.envs:Breakout-v0", 100_000, 2, 50, ""),
    "pixels_cartpole": (
        "shimmy:dm_control/cartpole-swingup-v0",
        *(100_000, 2, 10),
        f" env.action_repeat=2 env.pixels=84 +env.kwargs.render_kwargs={SMALL_RENDER}",
    ),
}
META_WORLD = (
    "assembly basketball button-press coffee-pull coffee-push disassemble hammer hand-insert lever-pull "
    "pick-place-wall push-back push reach stick-pull sweep"
)
ABLATED = {task: control(task) for task in ("cheetah-run", "finger-spin")}
ABLATED |= {env: f"env=gym env.id={env}" for env in ("Walker2d-v5", "Ant-v5")}
WITHOUT = "planner.horizon=0 planner.offsets=false value.imagined=0 value.imitation=0 value.horizon=1 explore.bonus=0"
UNMASKED = "termination=experiments.envs.never"
SCALES = {"1e-3": 1e-3, "1e3": 1e3}
SUITES = {
    "pendulum": {"pendulum": Trial("env=pendulum", tuple(range(200, 3001, 200)), 5)},
    "planners": {
        name: Trial(f"env=pendulum planner={name}", (800,)) for name in ("cem", "icem", "mppi", "random", "gradient")
    },
    "network": {"residual": Trial("env=pendulum model.network=experiments.networks.Residual", (800,))},
    "cartpole": {"cartpole": Trial("env=cartpole", (1000, 3000, 6000), 5)},
    "inverted_pendulum": {"inverted_pendulum": Trial("env=inverted_pendulum", (1000, 3000, 6000), 5)},
    "mountain_car": {"mountain_car": Trial("env=mountain_car", (2000, 4000, 8000), 5)},
    "acrobot": {"acrobot": Trial("env=acrobot", (2500, 5000, 10_000), 5)},
    "reacher": {"reacher": Trial("env=reacher", (2500, 5000, 10_000), 5)},
    "untuned": {
        name: Trial(f"env=gym env.id={name}", stops)
        for name, stops in {"Pendulum-v1": (600,), "CartPole-v1": (3000,), "InvertedPendulum-v5": (3000,)}.items()
    },
    "ablation": {
        name: Trial(f"env=gym env.id=CartPole-v1 {overrides}", (250, 500, 1000, 2000), 3, 5)
        for name, overrides in {
            "masking and value": "",
            "masking": "value=none discount=0.99",
            "value": UNMASKED,
            "neither": f"value=none discount=0.99 {UNMASKED}",
        }.items()
    },
    "own_envs": {name: Trial(own(name), (1000, 3000)) for name in ("Greenhouse", "Maze", "Hover")},
    "units": {
        "plain": Trial("env=gym env.id=Pendulum-v1", (3000,)),
        **{name: Trial(rescaled(scale), (3000,)) for name, scale in SCALES.items()},
    },
    "dmc_cartpole_swingup": {"cartpole-swingup": Trial("env=dmc_cartpole_swingup", quarters(50_000), 3, 10)},
    "dmc_walker_walk": {"walker-walk": Trial("env=dmc_walker_walk", quarters(100_000), 3, 10)},
    "hopper": {"Hopper-v5": Trial("env=hopper", quarters(100_000), 3, 10)},
    **{
        name: {env: Trial(f"env=gym env.id={env}{more}", quarters(steps), seeds, episodes)}
        for name, (env, steps, seeds, episodes, more) in UNTUNED.items()
    },
    **{
        name: {task: Trial(control(task), quarters(100_000), 3, 10) for task in tasks}
        for name, tasks in {"tuning": TUNING, "seen": SEEN, "held_out": HELD_OUT}.items()
    },
    "taxi": {
        name: Trial(f"env=gym env.id=Taxi-v4 {more}", tuple(range(2500, 12_501, 2500)), 3, 50)
        for name, more in {"mask": "", "no mask": "env.wrappers=[{_target_:experiments.envs.Unmasked}]"}.items()
    },
    "hazard": {limit: Trial(f"{own('Hazard')} limits.cost={limit}", (3000,)) for limit in ("0", "null")},
    "meta_world": {task: Trial(meta_world(task), quarters(100_000), 1) for task in META_WORLD.split()},
    "mechanisms": {
        f"{task}: {change}": Trial(f"{given} {change}", quarters(100_000)[:2], 1, 10)
        for task, given in ABLATED.items()
        for change in WITHOUT.split()
    }
    | {  # one seed does not tell whether imitation pays
        f"{env}: value.imitation=0": Trial(f"env=gym env.id={env} value.imitation=0", quarters(100_000)[:2], 3, 10)
        for env in ("Walker2d-v5", "Ant-v5", "Hopper-v5")
    },
    "offline": {"pendulum": Trial("env=pendulum dataset=LOG", (0,), 5)},
}


def write_random_episodes(file: Path, seed: int) -> None:
    """20 episodes of uniform actions on Pendulum, logged with no next observations."""
    env, rows = gym.make("Pendulum-v1"), []
    env.action_space.seed(seed)
    for episode in range(20):
        obs, over = env.reset(seed=20 * seed + episode)[0], False
        while not over:
            after, reward, ended, over, _ = env.step(action := env.action_space.sample())
            rows.append((obs, action, reward, ended, over))
            obs = after
    keys = ("observations", "actions", "rewards", "terminals", "timeouts")
    np.savez(file, **dict(zip(keys, zip(*rows, strict=True), strict=True)))


def baselines(name: str) -> dict[str, float]:
    """What uniform actions and the env's own rule get, on the evaluation's starts."""
    env, totals = gym.make(f"{name}-v0"), {"random": 0.0, "rule": 0.0}
    env.action_space.seed(0)
    for key, policy in zip(totals, (env.action_space.sample, env.unwrapped.rule), strict=True):
        for seed in range(1000, 1020):
            env.reset(seed=seed)
            over = False
            while not over:
                _, reward, terminated, truncated, _ = env.step(policy())
                totals[key], over = totals[key] + float(reward) / 20, terminated or truncated
    return totals


def run(suite: str, name: str, seed: int) -> dict[str, Any]:
    trial, path = SUITES[suite][name], UNDER_WAY / suite / f"{name},{seed}"
    path.mkdir(parents=True, exist_ok=True)
    if suite == "offline" and not (path / "log.npz").exists():
        write_random_episodes(path / "log.npz", seed)
    settings = f"{trial.overrides} seed={seed} eval.every=0 eval.episodes={trial.episodes} checkpoint.every=10000"
    summary = path / "run/summary.json"
    done = json.loads(summary.read_text())["steps"] if summary.exists() else 0
    for steps in [stop for stop in trial.stops if stop >= done] or trial.stops[-1:]:  # as an unbroken run would go
        result = train(f"{settings.replace('LOG', str(path / 'log.npz'))} steps={steps}", path / "run")
    if suite == "units" and name in SCALES:
        result["curve"] = [[*point[:2], point[2] / SCALES[name] - 200 * Rescaled.OFFSET] for point in result["curve"]]
    extra = baselines(name) if suite == "own_envs" else {}
    extra |= {
        key: figure for key, figure in logs.read(path / "run")[-1].items() if key in ("eval/success", "eval/cost")
    }
    costs = {"cpu_seconds": None if done else time.process_time(), "peak_mb": peak_mb()}  # a resumed run took longer
    return {"name": name, "seed": seed} | result | costs | extra


def cheetah_run() -> Path:
    """The folder of the tuning suite's cheetah-run with seed 1. It is trained first, if need be."""
    run("tuning", "cheetah-run", 1)
    return UNDER_WAY / "tuning/cheetah-run,1/run"


def finished(suite: str) -> list[dict[str, Any]]:
    return read(suite) if (RESULTS / f"{suite}.jsonl").exists() else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--seeds", type=int, default=100, help="at most this many of each trial")
    choice = parser.add_mutually_exclusive_group()  # or else the other trials' results would be discarded too
    choice.add_argument("--only", nargs="+", metavar="TRIAL", help="such as cheetah-run")
    choice.add_argument("--again", action="store_true", help="first discard the suites' results and runs")
    args = parser.parse_args()
    for suite in args.suites if args.again else ():
        (RESULTS / f"{suite}.jsonl").unlink(missing_ok=True)
        shutil.rmtree(UNDER_WAY / suite, ignore_errors=True)
    if unknown := set(args.only or ()) - {name for suite in args.suites for name in SUITES[suite]}:
        parser.error(f"these suites have no trial {', '.join(sorted(unknown))}")
    failures = []
    with ProcessPoolExecutor(args.jobs, get_context("spawn"), max_tasks_per_child=1) as pool:
        jobs = {
            pool.submit(run, suite, name, seed): (suite, name, seed)
            for suite in args.suites
            for name, trial in SUITES[suite].items()
            for seed in range(min(trial.seeds, args.seeds))
            if name in (args.only or [name])
            and not any((row["name"], row["seed"]) == (name, seed) for row in finished(suite))
        }
        for job in as_completed(jobs):
            suite, name, seed = jobs[job]
            if job.exception():  # the other runs go on
                failures.append(f"{suite}, {name}, seed {seed}: {job.exception()!r}")
                continue
            rows = [*finished(suite), shown(job.result())]  # read anew, since another process may have added some
            save(suite, sorted(rows, key=lambda row: (list(SUITES[suite]).index(row["name"]), row["seed"])))
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
