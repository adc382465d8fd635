"""Exports against the Python controller: python -m experiments.deployed [RUN ...] [--timed]

Each plays the same 20 episodes. A run from a table is taken to be the heater's. Given no run, it trains the manual's
four. With `--timed`, the first run's size, start-up and latency are measured instead, on an idle machine.
"""

import argparse
import compileall
import ctypes
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import onnxruntime

import rlloop
from experiments.common import interleave, save, scratch, shown, timer, train
from experiments.heater import Heater
from experiments.learning import cheetah_run
from experiments.plants import HEATER_PROBLEM, write_heater_log
from rlloop.envs.flat import FlatEnv
from rlloop.runner.task import env_maker

Act = Callable[[np.ndarray, bool], np.ndarray]  # a flat observation, and whether it is the first -> a flat action
FAST = ["cc", "-std=c99", "-O3", "-march=native"]


def in_python(run: Path) -> Act:
    controller = rlloop.load(run, trust=True)

    def act(obs: np.ndarray, first: bool) -> np.ndarray:
        if first:
            controller.reset()
        return np.ravel(controller.act(gym.spaces.unflatten(controller.observation_space, obs)))

    return act


def exported(folder: Path) -> Act:
    facts = json.loads((folder / "controller.json").read_text())
    state, action = np.zeros(facts["state_size"], np.float32), np.zeros(len(facts["actions"]), np.float32)
    unknown, reading = np.full_like(action, np.nan), np.zeros(len(facts["observations"]), np.float32)
    if is_c := (folder / "controller.c").exists():
        subprocess.run(
            [*FAST, "-shared", "-fPIC", "controller.c", "-lm", "-o", "controller.so"], cwd=folder, check=True
        )
        function = ctypes.CDLL(str(folder / "controller.so")).rlloop_act
        pointers = [x.ctypes.data_as(ctypes.c_void_p) for x in (reading, unknown, state, action)]
    else:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(folder / "controller.onnx", options)

    def act(obs: np.ndarray, first: bool) -> np.ndarray:
        reading[:] = obs
        if first:
            state[:] = 0
        if is_c:
            function(*pointers)
        else:
            action[:], state[:] = session.run(None, {"obs": reading, "previous_action": unknown, "state": state})
        return action

    return act


def judged(act: Act, env: FlatEnv, size: int, most: float) -> dict[str, float]:
    total = over = broken = 0
    for seed in range(1000, 1020):
        obs, done, last = env.reset(seed=seed)[0], False, None
        while not done:
            action = act(obs[:size], last is None).copy()
            broken += last is not None and np.abs(action - last).max() > most
            obs, reward, terminated, truncated, _ = env.step(action)
            total, done, last = total + reward, terminated or truncated, action
            over += getattr(env.unwrapped, "temperature", 0) > 85
    return {"return": total / 20, "over": int(over), "moves_broken": int(broken)}


def costs(run: Path, root: Path, acts: dict[str, Act], obs: np.ndarray) -> dict[str, Any]:
    subprocess.run([*FAST, "controller.c", "examples/example.c", "-lm", "-o", "example"], cwd=root / "c", check=True)
    compileall.compile_dir(Path(rlloop.__file__).parent, quiet=1)  # as pip does, and has done for torch
    first = "import sys, rlloop; c = rlloop.load(sys.argv[1], overrides=sys.argv[2:]); c.act(c.observation_space.low)"
    commands = {
        "import torch": [sys.executable, "-c", "import torch"],
        "python": [sys.executable, "-c", first, run],
        "python, backend=torch": [sys.executable, "-c", first, run, "backend=torch"],
        "onnx": [sys.executable, root / "onnx/examples/example.py"],
        "c": [root / "c/example"],
    }
    starts = {
        name: timer(lambda c=c: subprocess.run(c, check=True, capture_output=True)) for name, c in commands.items()
    }
    sizes = subprocess.run(["size", root / "c/controller.so"], check=True, capture_output=True, text=True).stdout
    return {
        "start_ms": interleave(starts, 5),
        "decision_ms": interleave({name: timer(lambda act=act: act(obs, False), 50) for name, act in acts.items()}, 21),
        "onnx_bytes": (root / "onnx/controller.onnx").stat().st_size,
        "c_bytes": int(sizes.split()[-3]),
        "c_memory": next(line for line in (root / "c/README.md").read_text().splitlines() if "bytes" in line),
    }


def trained() -> Iterator[Path]:
    with scratch() as root:
        write_heater_log(root / "log.csv")
        heater = f"dataset={root}/log.csv {HEATER_PROBLEM} limits.move=20"
        for number, settings in enumerate(("env=pendulum steps=600", "env=cartpole steps=3000", heater)):
            train(f"{settings} eval.episodes=0", root / str(number))
            yield root / str(number)
    yield cheetah_run()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path)
    parser.add_argument("--timed", action="store_true")
    args, rows = parser.parse_args(), []
    for run in islice(args.runs or trained(), 1 if args.timed else None):
        controller = rlloop.load(run, trust=True)
        config, size = controller._parts.config, controller._parts.intervals.observed
        with scratch() as root, FlatEnv(Heater(), "Heater") if config.from_table else env_maker(config)() as env:
            acts = {"python": in_python(run)}
            for kind in ("onnx", "c"):
                command = [sys.executable, "-m", "rlloop.deploy", f"run={run}", f"out={root / kind}", f"format={kind}"]
                subprocess.run(command, check=True)
                acts[kind] = exported(root / kind)
            if args.timed:
                rows.append(shown(costs(run, root, acts, env.reset(seed=0)[0][:size])))
                continue
            most = min(config.limits.move or [np.inf])
            rows.append(shown({"env": env.name} | {name: judged(act, env, size, most) for name, act in acts.items()}))
    save("deployed_costs" if args.timed else "deployed", rows)


if __name__ == "__main__":
    main()
