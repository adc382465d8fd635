"""Steps the training envs and stores what happens."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rlloop.data.buffer import ReplayBuffer
from rlloop.envs.flat import FlatEnv
from rlloop.protocols import Metrics
from rlloop.support.errors import UserError
from rlloop.support.seeding import derive_seed


class Ended(NamedTuple):
    reward: float
    steps: int
    terminated: bool
    success: bool | None  # None if the env does not say
    last_reward: float


def episode_metrics(section: str, episodes: Sequence[Ended]) -> Metrics:
    rewards, steps, terminated, successes, _ = zip(*episodes, strict=True)
    columns = {"return": rewards, "length": steps, "terminated": terminated}
    if any(success is not None for success in successes):
        columns["success"] = tuple(map(bool, successes))
    return {f"{section}/{name}": float(np.mean(column)) for name, column in columns.items()}


@dataclass
class _Episode:
    """One env's episode in progress: with its seed, the actions are enough to replay it."""

    number: int
    seed: int
    actions: list[np.ndarray] = field(default_factory=list)
    reward: float = 0.0
    steps: int = 0
    started: bool = False


class Collector:
    """If an env raises, nothing has been recorded of that step, so the run can still be saved."""

    def __init__(self, envs: Sequence[FlatEnv], buffer: ReplayBuffer, seed: int) -> None:
        # Autoreset would either invent a step from the final observation or hide that observation.
        makers = [partial(envs.__getitem__, i) for i in range(len(envs))]
        self._vector: Any = SyncVectorEnv(makers, autoreset_mode=AutoresetMode.DISABLED)  # type: ignore[arg-type]
        self._envs, self._buffer, self._seed = envs, buffer, seed
        self._episodes = [self._episode(i, 0) for i in range(len(envs))]
        self._obs = np.zeros((len(envs), *buffer.states.shape[1:]), np.float32)
        self.steps = 0

    @property
    def episodes(self) -> int:
        """How many are over."""
        return sum(episode.number for episode in self._episodes)

    @property
    def between_episodes(self) -> bool:
        return not any(episode.actions for episode in self._episodes)

    def observe(self) -> tuple[np.ndarray, np.ndarray]:
        """Start the episodes that are due; give obs[B,O] and first[B]."""
        due = np.array([not episode.started for episode in self._episodes])
        if due.any():
            self._reset(due)
        return self._obs, np.array([not episode.actions for episode in self._episodes])

    def step(self, action: np.ndarray) -> list[Ended]:
        """Take action[B,V]; give the episodes that ended."""
        try:
            obs, rewards, terminated, truncated, _ = self._vector.step(action)
        except UserError as error:
            raise UserError(f"step {self.steps + 1} of the run: {error}") from error
        ended = []
        for i, (env, episode) in enumerate(zip(self._envs, self._episodes, strict=True)):
            self._buffer.add(self._obs[i], action[i], rewards[i], obs[i], terminated[i], truncated[i], stream=i)
            self.steps += env.episode_steps - episode.steps
            episode.actions.append(action[i].copy())
            episode.reward += float(rewards[i])
            episode.steps = env.episode_steps
            if terminated[i] or truncated[i]:
                ended.append(Ended(episode.reward, episode.steps, bool(terminated[i]), env.success, float(rewards[i])))
                self._episodes[i] = self._episode(i, episode.number + 1)
        self._obs = np.asarray(obs)
        return ended

    def release(self) -> None:
        """Ends the episodes in progress, so that something else may step the envs."""
        for i, episode in enumerate(self._episodes):
            self._abandon(i, bool(episode.actions))

    def state_dict(self) -> dict[str, Any]:
        episodes = [
            {"number": e.number, "seed": e.seed, "reward": e.reward}
            | {"actions": torch.from_numpy(np.array(e.actions, np.float32))}
            for e in self._episodes
        ]
        begun = np.array([[bool(episode.actions)] for episode in self._episodes])
        return {"steps": self.steps, "obs": torch.tensor(np.where(begun, self._obs, 0)), "episodes": episodes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replays the episodes in progress, since pickling an env can silently lose its state."""
        self.steps, replays = state["steps"], []
        for i, (env, saved) in enumerate(zip(self._envs, state["episodes"], strict=True)):
            self._episodes[i], begun = self._episode(i, saved["number"]), len(saved["actions"]) > 0
            if begun and env.borrowed:  # it may be a real plant
                self._abandon(i)
            elif begun:  # formats 1 and 2 hold no seed, and theirs had 32 bits
                self._episodes[i].seed = saved.get("seed", derive_seed(self._seed, "episode", i, saved["number"]))
                replays.append(i)
        self.observe()
        for i in replays:
            if not self._replay(i, state["episodes"][i], state["obs"][i].numpy()):
                message = f"{self._envs[i].name} did not replay exactly, so a new episode starts here"
                warnings.warn(message, stacklevel=2)
                self._abandon(i)

    def _replay(self, i: int, saved: dict[str, Any], obs: np.ndarray) -> bool:
        env, episode = self._envs[i], self._episodes[i]
        for action in saved["actions"].numpy():
            self._obs[i], reward, terminated, truncated, _ = env.step(action)
            episode.actions.append(action)
            episode.reward += reward
            if terminated or truncated:
                return False
        episode.steps = env.episode_steps
        return episode.reward == saved["reward"] and np.array_equal(self._obs[i], obs)

    def _abandon(self, i: int, begun: bool = True) -> None:
        self._buffer.end_episode(i)
        self._episodes[i] = self._episode(i, self._episodes[i].number + begun)

    def _episode(self, i: int, number: int) -> _Episode:
        return _Episode(number, derive_seed(self._seed, "episode", i, number) % 2**31)  # many simulators take an int32

    def _reset(self, mask: np.ndarray) -> None:
        seeds = [episode.seed for episode in self._episodes]
        obs, _ = self._vector.reset(seed=seeds, options=None if mask.all() else {"reset_mask": mask})
        self._obs[mask] = np.asarray(obs)[mask]
        for i in mask.nonzero()[0]:
            self._episodes[i].started = True
