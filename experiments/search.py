"""Planners on a fixed model: return against budget, known dynamics, new goals, and two searches over choices."""

from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Generator, Tensor

import rlloop
from experiments import envs
from experiments.common import save, scratch, shown, train
from rlloop.envs.flat import FlatEnv
from rlloop.envs.opening import opened
from rlloop.protocols import Score
from rlloop.training.evaluation import Played, play


class Categorical:
    """CEM over a table of probabilities for one Discrete action, [B,1,H,A]: the alternative to an argmax."""

    def __init__(self, action_dim: int, horizon: int, population: int, iterations: int, floor: float) -> None:
        self._shape, self._floor = (horizon, action_dim), floor
        self._population, self._iterations = population, iterations

    def init(self, batch: int) -> Tensor:
        return torch.full((batch, 1, *self._shape), 1 / self._shape[1])

    def __call__(self, objective: Score, plan: Tensor, rng: Generator, proposals: Tensor | None) -> tuple:
        for _ in range(self._iterations):
            odds = plan.lerp(self.init(len(plan)), self._floor)
            race = odds / -torch.rand(len(plan), self._population, *self._shape, generator=rng).log()
            choices = (race == race.amax(-1, keepdim=True)).float()
            if proposals is not None:
                choices[:, : proposals.shape[1]] = (proposals + 1) / 2
            top = objective(2 * choices - 1).topk(max(1, self._population // 10), 1).indices
            weights = torch.softmax(-0.7 * torch.arange(top.shape[1]), 0)[:, None, None]
            plan = (choices[torch.arange(len(plan))[:, None], top] * weights).sum(1, keepdim=True)
        return 2 * plan[:, 0, 0] - 1, torch.cat([plan[:, :, 1:], plan[:, :, -1:]], 2), {}


def episodes(controller: rlloop.Controller, env_id: str = "Pendulum-v1") -> list[Played]:
    return play(controller._agent, partial(opened, lambda: FlatEnv(gym.make(env_id), env_id)), range(1000, 1020))


def mean_return(*args: Any) -> float:
    return float(np.mean([sum(episode.rewards) for episode in episodes(*args)]))


def budgets(runs: list[Path]) -> list[dict[str, Any]]:
    rows = []
    for planner in ("cem", "icem", "mppi", "random", "gradient"):
        for population in (4, 8, 32, 128):
            overrides = [f"planner={planner}", f"planner.population={population}"]
            controllers = [rlloop.load(run, overrides=overrides) for run in runs]
            steady = [population] * controllers[0].config["planner"]["iterations"]
            rollouts = sum(getattr(controllers[0]._agent.planner, "_populations", steady))
            returns = [mean_return(controller) for controller in controllers]
            rows.append(shown({"what": "budget", "planner": planner, "rollouts": rollouts, "returns": returns}))
    return rows


def new_goals(run: Path) -> dict[str, Any]:
    """Medians over the last 50 steps of 20 episodes."""
    tilt, spin = (
        np.array(
            [e.observations[-50:] for e in episodes(rlloop.load(run, overrides=[f"reward=experiments.envs.{goal}"]))]
        )
        for goal in ("tilt", "spin")
    )
    angle, speed = np.median(np.arctan2(tilt[..., 1], tilt[..., 0])), np.median(spin[..., 2])
    return {"what": "new goal", "tilt_angle": float(angle), "spin_speed": float(speed)}


def known_dynamics() -> float:
    env = gym.make("Pendulum-v1")
    spaces = (env.observation_space, env.action_space)
    return mean_return(rlloop.mpc(envs.pendulum_dynamics, envs.pendulum_reward, *spaces))


def choices(root: Path) -> list[dict[str, Any]]:
    """With no value, and a long horizon, so that the search is what counts."""
    rows = []
    for env_id in ("CartPole-v1", "Acrobot-v1"):
        runs = [root / f"{env_id}_{seed}" for seed in range(3)]
        for seed, run in enumerate(runs):
            train(f"env=gym env.id={env_id} seed={seed} steps=2000 eval.episodes=0", run)
        for floor in (None, 0.1, 0.5):
            returns = []
            for run in runs:
                swap = ["planner._target_=experiments.search.Categorical", f"planner.floor={floor}"] if floor else []
                controller = rlloop.load(run, overrides=["value=none", "planner.horizon=40", *swap])
                returns.append(mean_return(controller, env_id))
            search = "argmax" if floor is None else f"categorical, floor {floor}"
            rows.append(shown({"what": "choices", "env": env_id, "search": search, "returns": returns}))
    return rows


def main() -> None:
    torch.set_num_threads(1)
    with scratch() as root:
        runs = [root / str(seed) for seed in range(3)]
        for seed, run in enumerate(runs):
            train(f"env=pendulum seed={seed} steps=800 eval.episodes=0", run)
        rows = [*budgets(runs), *(shown(new_goals(run)) for run in runs)]
        rows.append(shown({"what": "known dynamics", "return": known_dynamics()}))
        save("search", [*rows, *choices(root)])


if __name__ == "__main__":
    main()
