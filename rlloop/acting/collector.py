"""Steps the training envs and stores what happens."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rlloop.data.buffer import ReplayBuffer
from rlloop.envs.flat import FlatEnv
from rlloop.support.errors import UserError
from rlloop.support.seeding import derive_seed


@dataclass
class _Episode:
    """One env's episode in progress: with its seed, the actions are enough to replay it."""

    number: int = 0
    actions: list[np.ndarray] = field(default_factory=list)
    reward: float = 0.0
    steps: int = 0
    started: bool = False


class Collector:
    """If an env raises, nothing has been recorded of that step, so the run can still be saved."""

    def __init__(self, make_env: Callable[[], FlatEnv], num_envs: int, buffer: ReplayBuffer, seed: int) -> None:
        # Autoreset would either invent a step from the final observation or hide that observation.
        self._vector = SyncVectorEnv([make_env] * num_envs, autoreset_mode=AutoresetMode.DISABLED)
        self._envs = cast(list[FlatEnv], self._vector.envs)
        self._buffer, self._seed = buffer, seed
        self._episodes = [_Episode() for _ in range(num_envs)]
        self._obs = np.zeros((num_envs, *buffer._shape), np.float32)
        self.steps = 0

    def observe(self) -> tuple[np.ndarray, np.ndarray]:
        """Start the episodes that are due; give obs[B,O] and first[B]."""
        due = np.array([not episode.started for episode in self._episodes])
        if due.any():
            self._reset(due)
        return self._obs, np.array([not episode.actions for episode in self._episodes])

    def step(self, values: np.ndarray) -> list[tuple[float, int]]:
        """Take the actions values[B,V]; give the return and length of each episode that ended."""
        try:
            obs, rewards, terminated, truncated, _ = self._vector.step(values)
        except UserError as error:
            raise UserError(f"step {self.steps + 1} of the run: {error}") from error
        ended = []
        for i, (env, episode) in enumerate(zip(self._envs, self._episodes, strict=True)):
            self._buffer.add(self._obs[i], values[i], rewards[i], obs[i], terminated[i], truncated[i], stream=i)
            self.steps += env.episode_steps - episode.steps
            episode.actions.append(values[i].copy())
            episode.reward += float(rewards[i])
            episode.steps = env.episode_steps
            if terminated[i] or truncated[i]:
                ended.append((episode.reward, episode.steps))
                self._episodes[i] = _Episode(episode.number + 1)
        self._obs = np.asarray(obs)
        return ended

    def close(self) -> None:
        self._vector.close()

    def state_dict(self) -> dict[str, Any]:
        episodes = [
            {"number": e.number, "actions": torch.from_numpy(np.array(e.actions, np.float32)), "reward": e.reward}
            for e in self._episodes
        ]
        begun = np.array([[bool(episode.actions)] for episode in self._episodes])
        return {"steps": self.steps, "obs": torch.tensor(np.where(begun, self._obs, 0)), "episodes": episodes}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Replays the episodes in progress, since pickling an env can silently lose its state."""
        self.steps = state["steps"]
        self._episodes = [_Episode(saved["number"]) for saved in state["episodes"]]
        self.observe()
        for i, (env, saved) in enumerate(zip(self._envs, state["episodes"], strict=True)):
            episode, over = self._episodes[i], False
            for values in saved["actions"].numpy():
                self._obs[i], reward, terminated, truncated, _ = env.step(values)
                episode.actions.append(values)
                episode.reward += reward
                if over := terminated or truncated:
                    break
            episode.steps = env.episode_steps
            same = episode.reward == saved["reward"] and np.array_equal(self._obs[i], state["obs"][i].numpy())
            if episode.actions and (over or not same):
                warnings.warn(f"{env.name} did not replay exactly, so a new episode starts here", stacklevel=2)
                self._buffer.end_episode(i)
                self._episodes[i] = _Episode(episode.number + 1)

    def _reset(self, mask: np.ndarray) -> None:
        seeds: Any = [derive_seed(self._seed, "episode", i, e.number) for i, e in enumerate(self._episodes)]
        obs, _ = self._vector.reset(seed=seeds, options=None if mask.all() else {"reset_mask": mask})
        self._obs[mask] = np.asarray(obs)[mask]
        for i in mask.nonzero()[0]:
            self._episodes[i].started = True
