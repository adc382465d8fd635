"""Plays seeded episodes, with no exploration and no effect on training."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import numpy as np
import torch

from rlloop.acting.agent import Agent
from rlloop.envs.flat import FlatEnv
from rlloop.protocols import Metrics
from rlloop.support.seeding import derive_seed

DEFAULT_MAX_STEPS = 1000  # for an env that declares no time limit
AT_ONCE = 20


@dataclass
class Played:
    observations: list[np.ndarray]  # T+1 of [O]
    actions: list[np.ndarray] = field(default_factory=list)  # T of [V]
    rewards: list[float] = field(default_factory=list)
    steps: int = 0
    terminated: bool = False


def play(
    agent: Agent,
    make_env: Callable[[], FlatEnv],
    seeds: Sequence[int],
    max_steps: int | None = None,
    curiosity: float = 0.0,
    at_once: int = AT_ONCE,
    on_step: Callable[[FlatEnv], None] = lambda env: None,
) -> list[Played]:
    """One episode from each reset seed, `at_once` of them planned together."""
    played = []
    for start in range(0, len(seeds), at_once):
        some = seeds[start : start + at_once]
        with ExitStack() as stack:
            envs = [stack.enter_context(make_env()) for _ in some]
            played += _play_together(agent, envs, some, max_steps, curiosity, on_step)
    return played


def summarise(agent: Agent, played: list[Played]) -> Metrics:
    returns = [sum(episode.rewards) for episode in played]
    metrics = {
        "eval/return": np.mean(returns),
        "eval/return_std": np.std(returns),
        "eval/length": np.mean([episode.steps for episode in played]),
    }
    imagination = agent.imagination
    if imagination.value is not None:
        ends = np.array([[episode.observations[0], episode.observations[-1]] for episode in played])
        values = imagination.value(agent.model.encode(torch.tensor(ends, device=agent.device))).cpu().numpy()
        realised = []
        for episode, last in zip(played, values[:, 1], strict=True):
            rewards = np.array([*episode.rewards, 0.0 if episode.terminated else last])
            rewards[-2] += imagination.terminal_reward * episode.terminated
            realised.append(rewards @ imagination.discount ** np.arange(len(rewards)))
        metrics |= {"value/predicted_return": values[:, 0].mean(), "value/realised_return": np.mean(realised)}
    return {name: float(number) for name, number in metrics.items()}


def _play_together(
    agent: Agent,
    envs: list[FlatEnv],
    seeds: Sequence[int],
    max_steps: int | None,
    curiosity: float,
    on_step: Callable[[FlatEnv], None],
) -> list[Played]:
    limit = max_steps or (np.inf if envs[0].has_time_limit else DEFAULT_MAX_STEPS)
    played = [Played([env.reset(seed=seed)[0]]) for env, seed in zip(envs, seeds, strict=True)]
    plan, going = agent.planner.init(len(envs)), np.ones(len(envs), bool)
    while going.any():
        rows = np.arange(len(envs)) if agent.fixed_batch else going.nonzero()[0]
        obs = np.stack([played[i].observations[-1] for i in rows])
        seed = derive_seed(seeds[0], "evaluate", max(len(episode.actions) for episode in played))
        decision = agent.act(obs, np.zeros(len(rows), bool), plan[rows], seed, curiosity)
        plan[rows] = decision.plan
        for i, values in zip(rows[going[rows]], decision.values[going[rows]], strict=True):
            env, episode = envs[i], played[i]
            after, reward, episode.terminated, truncated, _ = env.step(values)
            episode.observations.append(after)
            episode.actions.append(values)
            episode.rewards.append(reward)
            episode.steps = env.episode_steps
            over = episode.terminated or truncated
            going[i] = not over and episode.steps < limit
            if not (going[i] or over or env.has_time_limit):
                message = f"{env.name} declares no time limit, so evaluation stops at eval.max_steps={limit}"
                warnings.warn(message, stacklevel=1)
            on_step(env)
    return played
