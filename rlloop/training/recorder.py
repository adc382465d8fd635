"""Stores steps, and keeps count of them and of their episodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rlloop.data.buffer import ReplayBuffer
from rlloop.data.storage import add_row
from rlloop.envs.info import Info
from rlloop.protocols import Metrics


class Step(NamedTuple):
    obs: np.ndarray  # [O]
    action: np.ndarray  # [V]
    reward: float
    next_obs: np.ndarray
    terminated: bool
    truncated: bool
    cost: float | None = None
    blocked: np.ndarray | None = None  # [A], at `next_obs`


class Ended(NamedTuple):
    reward: float
    steps: int
    terminated: bool
    success: bool | None  # None if the env does not say
    last_reward: float
    success_once: bool = False
    cost: float | None = None


def episode_metrics(section: str, episodes: Sequence[Ended]) -> Metrics:
    rewards, steps, terminated, successes, _, once, costs = zip(*episodes, strict=True)
    columns = {"return": rewards, "length": steps, "terminated": terminated}
    if any(success is not None for success in successes):
        columns |= {"success": tuple(map(bool, successes)), "success_once": once}
    if any(cost is not None for cost in costs):
        columns["cost"] = tuple(cost or 0.0 for cost in costs)
    return {f"{section}/{name}": float(np.mean(column)) for name, column in columns.items()}


@dataclass
class Episode:
    number: int
    reward: float = 0.0
    steps: int = 0
    cost: float | None = None


class Recorder:
    def __init__(self, buffer: ReplayBuffer, streams: int) -> None:
        self.buffer, self.steps = buffer, 0
        self.episodes = [Episode(0) for _ in range(streams)]  # in progress, one for each env

    def add(self, stream: int, step: Step, steps: int, info: Info | None = None, sound: bool = True) -> list[Ended]:
        """`steps` counts the env's own, repeats included. Gives the episode, if this ends it.

        A step that is not `sound` is counted, and leaves a gap among the rows.
        """
        episode, info = self.episodes[stream], info or Info()
        if sound:
            add_row(self.buffer, step, stream)
        else:
            self.buffer.end_episode(stream)
        self.steps += steps
        episode.steps += steps
        episode.reward += step.reward
        episode.cost = episode.cost if step.cost is None else (episode.cost or 0.0) + step.cost
        if not (step.terminated or step.truncated):
            return []
        self.episodes[stream] = Episode(episode.number + 1)
        return [
            Ended(
                episode.reward,
                episode.steps,
                step.terminated,
                info.success,
                step.reward,
                info.success_once,
                episode.cost,
            )
        ]

    def abandon(self, stream: int) -> None:
        """Ends the stream's episode, if it has begun."""
        self.buffer.end_episode(stream)
        episode = self.episodes[stream]
        self.episodes[stream] = Episode(episode.number + bool(episode.steps))

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "episodes": [dict(vars(episode)) for episode in self.episodes]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Formats before 4 count an episode's decisions, and a replay then counts its steps."""
        self.steps = state["steps"]
        self.episodes = [
            Episode(
                saved["number"], saved["reward"], saved.get("steps", len(saved.get("actions", ()))), saved.get("cost")
            )
            for saved in state["episodes"]
        ]
