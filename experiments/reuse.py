"""Learning from datasets, demonstrations and earlier runs: python -m experiments.reuse CASE [CASE ...]

$D4RL names a folder that holds the first 10,000 rows of each of D4RL's datasets, as in hopper-medium-v2.npz.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import rlloop
from experiments.common import peers, run_cases, train
from experiments.envs import Backwards
from experiments.learning import control, meta_world
from rlloop.run import logs

Rows = Iterator[dict[str, Any]]
DATASETS = {f"hopper-{kind}": "Hopper-v5" for kind in ("medium", "medium-replay", "expert")}
DATASETS |= {f"halfcheetah-{kind}": "HalfCheetah-v5" for kind in ("medium", "medium-replay")}
SEEDS = range(3)
_KEYS = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")


def file_of(name: str) -> str:
    return str(Path(os.environ["D4RL"], f"{name}-v2.npz"))


def offline(root: Path) -> Rows:
    for name, env in DATASETS.items():
        for seed in SEEDS:
            train(f"env=gym env.id={env} dataset={file_of(name)} steps=0 seed={seed}", path := root / f"{name}{seed}")
            summary = json.loads((path / "summary.json").read_text())
            keys = ("eval_return", "dataset_return", "expected_return", "train_seconds")
            yield {"name": name, "seed": seed} | {key: summary[key] for key in keys}


def peer(root: Path) -> Rows:
    with peers("d3rlpy_peer") as call:
        for name, env in DATASETS.items():
            yield {"name": name, "seed": 0} | call("fit", file=file_of(name), env_id=env, seed=0, steps=10_000)


def online(root: Path) -> Rows:
    settings = f"env=gym env.id=Hopper-v5 dataset={file_of('hopper-medium')} eval.every=5000"
    for seed in SEEDS:
        train(f"{settings} seed={seed} steps=0", root / str(seed))
        yield {"seed": seed} | train(f"{settings} seed={seed} steps=30000", root / str(seed))


def demonstrations(root: Path) -> Rows:
    """Ten episodes of each task's scripted policy. Both learners then play 20 others."""
    from metaworld.policies import ENV_POLICY_MAP

    for task in ("door-open", "push"):
        made = {"env_name": f"{task}-v3", "max_episode_steps": 200}
        script, env = ENV_POLICY_MAP[made["env_name"]](), gym.make("metaworld:Meta-World/MT1", seed=1, **made)
        rows = [step for _ in range(10) for step in _episode(env, script.get_action)[0]]
        arrays: dict[str, Any] = dict(zip(_KEYS, map(np.array, zip(*rows, strict=True)), strict=True))
        np.savez(file := root / f"{task}.npz", **arrays)
        for seed in SEEDS:
            settings = f"{meta_world(task, 1)} dataset={file} steps=0 seed={seed} eval.episodes=0 device=cpu"
            controller = rlloop.learn(None, [*settings.split(), f"hydra.run.dir={root}/{task}{seed}"])
            row: dict[str, Any] = {"name": task, "seed": seed}
            for name, policy in (("rlloop", controller.act), ("cloning", _cloned(arrays, seed))):
                env = gym.make("metaworld:Meta-World/MT1", seed=2, **made)
                row[name] = sum((controller.reset(), _episode(env, policy))[1][1] for _ in range(20))
            yield row


def backwards(root: Path) -> Rows:
    """From a cheetah-run of 50,000 steps, with the new reward as a wrapper and as a function."""
    cheetah = f"{control('cheetah-run')} eval.episodes=5"
    wrapped = f"{cheetah} env.wrappers=[{{_target_:experiments.envs.Backwards}}] eval.every=5000"
    yield {"name": "forwards"} | train(f"{cheetah} steps=50000 eval.every=25000", root / "old")
    yield {"name": "fresh"} | train(f"{wrapped} steps=50000 eval.every=10000", root / "fresh")
    yield {"name": "wrapper"} | train(f"{wrapped} steps=20000 start_from={root}/old", root / "wrapper")
    curve, env = [], Backwards(gym.make("shimmy:dm_control/cheetah-run-v0"))
    for steps in (0, 5000, 20_000):
        given = f"start_from={root}/old reward=experiments.envs.backwards eval.episodes=0"
        train(f"{cheetah} steps={steps} {given}", root / "function")
        controller = rlloop.load(root / "function", trust=True)
        score = np.mean([_held(env, controller, seed) for seed in range(1000, 1005)])
        curve.append([steps, logs.read(root / "function")[-1]["train/seconds"], float(score)])
    yield {"name": "function", "curve": curve}


def _held(env: gym.Env, controller: rlloop.Controller, seed: int) -> float:
    obs, state, total, over = env.reset(seed=seed)[0], None, 0.0, False
    while not over:
        action, state = controller.predict(obs, state)
        obs, reward, _, over, _ = env.step(action)
        total += float(reward)
    return total


def _episode(env: gym.Env, policy: Any) -> tuple[list[tuple], bool]:
    """Its rows, and whether it succeeded at any step."""
    obs, rows, success = env.reset()[0], [], False
    while not (rows and any(rows[-1][-2:])):
        action = np.clip(policy(obs.copy()), -1, 1).astype(np.float32)
        after, reward, terminated, truncated, info = env.step(action)
        rows.append((obs, action, reward, after, terminated, truncated))
        obs, success = after, success or bool(info["success"])
    return rows, success


def _cloned(arrays: dict[str, np.ndarray], seed: int) -> Any:
    """Behaviour cloning by least squares, with two layers of 256."""
    torch.manual_seed(seed)
    obs, actions = (torch.tensor(arrays[key]).float() for key in _KEYS[:2])
    mean, std, nn = obs.mean(0), obs.std(0) + 1e-3, torch.nn
    sizes = (obs.shape[1], 256), (256, 256), (256, actions.shape[1])
    net = nn.Sequential(nn.Linear(*sizes[0]), nn.ReLU(), nn.Linear(*sizes[1]), nn.ReLU(), nn.Linear(*sizes[2]))
    adam = torch.optim.Adam(net.parameters(), 1e-3, fused=True)
    for rows in torch.randint(len(obs), (3000, 128)):
        adam.zero_grad()
        (net((obs[rows] - mean) / std) - actions[rows]).square().mean().backward()
        adam.step()
    return lambda one: net((torch.tensor(one).float() - mean) / std).detach().numpy()


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_cases("reuse", __doc__, offline, peer, online, demonstrations, backwards)
