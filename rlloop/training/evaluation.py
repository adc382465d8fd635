"""Plays seeded episodes, with no exploration and no effect on training."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import numpy as np
import torch

from rlloop.agent.agent import Agent, Situation
from rlloop.envs.flat import FlatEnv
from rlloop.envs.info import Info
from rlloop.protocols import Metrics
from rlloop.support.seeding import derive_seed
from rlloop.training.recorder import Ended, episode_metrics

DEFAULT_MAX_STEPS = 1000  # for an env that declares no time limit
AT_ONCE = 20


@dataclass
class Played:
    observations: list[np.ndarray]  # T+1 of [O]
    actions: list[np.ndarray] = field(default_factory=list)  # T of [V]
    rewards: list[float] = field(default_factory=list)
    steps: int = 0
    terminated: bool = False
    info: Info = field(default_factory=Info)  # the last
    cost: float | None = None

    @property
    def ended(self) -> Ended:
        rewards, info = self.rewards, self.info
        return Ended(sum(rewards), self.steps, self.terminated, info.success, rewards[-1], info.success_once, self.cost)

    def states(self, agent: Agent) -> torch.Tensor:
        """[T+1,Z]: what the model made of each observation, when it came."""
        model, last, states = agent.model, agent.start(1), []
        obs = model.encode(torch.from_numpy(np.array(self.observations)).to(agent.device))
        if not (carry := model.initial(1)).numel():
            return model.from_past(obs, None)
        previous = torch.tensor(np.array([*last.action, *self.actions], np.float32), device=agent.device)
        columns = (x[:, None] for x in (obs, previous, torch.arange(len(obs), device=agent.device) == 0))
        for seen in zip(*columns, strict=True):
            carry, z = model.observe(carry, *seen)
            states.append(z)
        return torch.cat(states)


def play(
    agent: Agent,
    lend: Callable[[int], AbstractContextManager[list[FlatEnv]]],
    seeds: Sequence[int],
    max_steps: int | None = None,
    optimism: float = 0.0,
    on_step: Callable[[], None] = lambda: None,
) -> list[Played]:
    """One episode from each reset seed. `lend(n)` gives from one to n envs, and they are planned for together.

    `on_step` is called after the resets, and after each step.
    """
    played: list[Played] = []
    # With pictures, each copy of the env would have a renderer of its own, of some 80 MB.
    with lend(1 if getattr(agent.model, "encoder", None) else min(len(seeds), AT_ONCE)) as envs:
        while left := seeds[len(played) :]:
            begun = [Played([env.reset(seed=seed)[0]]) for env, seed in zip(envs, left, strict=False)]
            starts = {episode.observations[0].tobytes() for episode in begun[len(begun) > 2 :]}
            if len(starts) == 1:  # the copies may ignore their seeds, and then would all play one episode
                envs, begun = envs[:1], begun[:1]
            played += _play_together(agent, envs[: len(begun)], begun, left[0], max_steps, optimism, on_step)
    return played


def summarise(agent: Agent, played: list[Played]) -> Metrics:
    ended = [episode.ended for episode in played]
    metrics = episode_metrics("eval", ended) | {"eval/return_std": np.std([episode.reward for episode in ended])}
    problem = agent.problem
    if agent.value is not None:
        values = agent.value(torch.stack([episode.states(agent)[[0, -1]] for episode in played])).cpu().numpy()
        realised = []
        for episode, last in zip(played, values[:, 1], strict=True):
            rewards = np.array([*episode.rewards, 0.0 if episode.terminated else last])
            if episode.terminated:
                rewards[-2] = float(problem.at_ends(torch.tensor(rewards[-2], device=agent.device)))
            realised.append(rewards @ problem.discount ** np.arange(len(rewards)))
        metrics |= {"value/predicted_return": values[:, 0].mean(), "value/realised_return": np.mean(realised)}
    return {name: float(number) for name, number in metrics.items()}


def _play_together(
    agent: Agent,
    envs: list[FlatEnv],
    played: list[Played],
    first_seed: int,
    max_steps: int | None,
    optimism: float,
    on_step: Callable[[], None],
) -> list[Played]:
    limit = max_steps or (np.inf if envs[0].has_time_limit else DEFAULT_MAX_STEPS)
    decision, going = agent.start(len(envs)), np.ones(len(envs), bool)
    on_step()
    while going.any():
        obs, count = np.stack([episode.observations[-1] for episode in played]), max(len(e.actions) for e in played)
        seed = derive_seed(first_seed, "evaluate", count)
        now = Situation(obs, np.full(len(envs), count == 0), decision, *agent.told([env.info for env in envs]))
        decision = agent.act_where(going, now, seed, optimism, strict=False)
        for i in going.nonzero()[0]:
            env, episode = envs[i], played[i]
            after, reward, episode.terminated, truncated, _ = env.step(decision.action[i])
            episode.observations.append(after)
            episode.actions.append(decision.action[i])
            episode.rewards.append(reward)
            episode.steps, episode.info = env.episode_steps, env.info
            episode.cost = episode.cost if env.info.cost is None else (episode.cost or 0.0) + env.info.cost
            over = episode.terminated or truncated
            going[i] = not over and episode.steps < limit
            if not (going[i] or over or env.has_time_limit):
                message = f"{env.name} declares no time limit, so evaluation stops at eval.max_steps={limit}"
                warnings.warn(message, stacklevel=1)
            on_step()
    return played
