"""Steps the training envs, and has what happens recorded."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from rlloop.acting.recorder import Ended, Recorder, Step
from rlloop.envs.vector import Envs
from rlloop.support.errors import UserError
from rlloop.support.seeding import derive_seed


@dataclass
class _Script:
    """An episode in progress: with its seed, the actions are enough to replay it."""

    seed: int
    actions: list[np.ndarray] = field(default_factory=list)


class Collector:
    """If an env raises, nothing has been recorded of that step, so the run can still be saved."""

    def __init__(self, envs: Envs, recorder: Recorder, seed: int) -> None:
        self._envs, self._recorder, self._seed = envs, recorder, seed
        self._scripts: dict[int, _Script] = {}  # of the envs that have been reset
        self._obs = np.zeros((len(envs), envs.observed), np.float32)

    @property
    def between_episodes(self) -> bool:
        return not any(script.actions for script in self._scripts.values())

    def observe(self) -> tuple[np.ndarray, np.ndarray]:
        """Start the episodes that are due; give obs[B,O] and first[B]."""
        if len(self._scripts) < len(self._envs):
            self._reset({i: _Script(self._seed_of(i) % 2**31) for i in self._due()})  # many simulators take an int32
        return self._obs, np.array([not episode.steps for episode in self._recorder.episodes])

    def step(self, action: np.ndarray) -> list[Ended]:
        """Take action[B,V]; give the episodes that ended."""
        try:
            outcomes = self._envs.play(dict(enumerate(action[:, None])))
        except UserError as error:
            raise UserError(f"step {self._recorder.steps + 1} of the run: {error}") from error
        ended = []
        for i, (obs, reward, terminated, truncated, steps, success) in outcomes.items():
            step = Step(self._obs[i], action[i], reward, obs, terminated, truncated)
            self._scripts[i].actions.append(action[i].copy())
            if over := self._recorder.add(i, step, steps - self._recorder.episodes[i].steps, success):
                ended += over
                del self._scripts[i]
        self._obs = np.array([outcome.obs for outcome in outcomes.values()])
        return ended

    def release(self) -> None:
        """Ends the episodes in progress, so that something else may step the envs."""
        for i in range(len(self._envs)):
            self._abandon(i)

    def state_dict(self) -> dict[str, Any]:
        """The recorder's, with what a replay needs."""
        state, obs = self._recorder.state_dict(), np.zeros_like(self._obs)
        for i, script in self._scripts.items():
            if script.actions:
                state["episodes"][i] |= {"seed": script.seed, "actions": torch.from_numpy(np.array(script.actions))}
                obs[i] = self._obs[i]
        return state | {"obs": torch.from_numpy(obs)}

    def replay(self, state: dict[str, Any], allowed: bool = True) -> None:
        """Plays the recorder's episodes in progress again, since pickling an env can silently lose its state."""
        scripts = {}
        for i, saved in enumerate(state["episodes"]):
            if allowed and len(saved.get("actions", ())) and not self._envs.borrowed:  # it may be a real plant
                # Formats 1 and 2 hold no seed, and theirs had 32 bits.
                scripts[i] = _Script(saved.get("seed", self._seed_of(i)), list(saved["actions"].numpy()))
            else:
                self._abandon(i)
        if scripts:
            self._reset({i: _Script(self._seed_of(i) % 2**31) for i in self._due()} | scripts)
        for i, outcome in self._envs.play({i: script.actions for i, script in scripts.items()}).items():
            episode, self._obs[i] = self._recorder.episodes[i], outcome.obs
            same = outcome.reward == episode.reward and np.array_equal(outcome.obs, state["obs"][i])
            if same and not (outcome.terminated or outcome.truncated):
                episode.steps = outcome.episode_steps
            else:
                warnings.warn(f"{self._envs.name} did not replay exactly, so a new episode starts here", stacklevel=2)
                self._abandon(i)

    def _abandon(self, i: int) -> None:
        self._recorder.abandon(i)
        self._scripts.pop(i, None)

    def _due(self) -> list[int]:
        return [i for i in range(len(self._envs)) if i not in self._scripts]

    def _seed_of(self, i: int) -> int:
        return derive_seed(self._seed, "episode", i, self._recorder.episodes[i].number)

    def _reset(self, scripts: dict[int, _Script]) -> None:
        for i, obs in self._envs.begin({i: script.seed for i, script in sorted(scripts.items())}).items():
            self._obs[i] = obs
        self._scripts |= scripts
