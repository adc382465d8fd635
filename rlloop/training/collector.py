"""Steps the training envs, and has what happens recorded."""

import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from rlloop.data.storage import open_episode
from rlloop.envs.info import Info
from rlloop.envs.vector import Envs
from rlloop.support.errors import UserError
from rlloop.support.seeding import derive_seed
from rlloop.training.recorder import Ended, Recorder, Step

Believes = Callable[[np.ndarray, np.ndarray], np.ndarray]  # next_obs[B,O], terminated[B] -> whether to store, [B]


@dataclass
class _Script:
    """An episode in progress: with its seed, the actions are enough to replay it."""

    seed: int
    actions: list[np.ndarray] = field(default_factory=list)
    digests: list[int] = field(default_factory=list)  # of the first observation, and of the one after each action


def _digest(obs: np.ndarray) -> int:
    return zlib.crc32((obs.astype("<f4") + 0).tobytes())  # the sum turns -0 into 0


class Collector:
    """If an env raises, nothing has been recorded of that step, so the run can still be saved."""

    def __init__(self, envs: Envs, recorder: Recorder, seed: int) -> None:
        self._envs, self._recorder, self._seed = envs, recorder, seed
        self._scripts: dict[int, _Script] = {}  # of the envs that have been reset
        self._obs = np.zeros((len(envs), envs.observed), np.float32)
        self.infos = [Info()] * len(envs)  # each env's last

    @property
    def between_episodes(self) -> bool:
        return not any(script.actions for script in self._scripts.values())

    def observe(self) -> tuple[np.ndarray, np.ndarray]:
        """Start the episodes that are due; give obs[B,O] and first[B]."""
        if len(self._scripts) < len(self._envs):
            self._reset({i: _Script(self._seed_of(i) % 2**31) for i in self._due()})  # many simulators take an int32
        return self._obs, np.array([not episode.steps for episode in self._recorder.episodes])

    def step(self, action: np.ndarray, believes: Believes = lambda obs, ended: np.ones_like(ended)) -> list[Ended]:
        """Take action[B,V]; give the episodes that ended."""
        try:
            outcomes = self._envs.play(dict(enumerate(action)))
        except UserError as error:
            raise UserError(f"step {self._recorder.steps + 1} of the run: {error}") from error
        ended, after = [], np.array([outcome.obs for outcome in outcomes.values()])
        sound = believes(after, np.array([outcome.terminated for outcome in outcomes.values()]))
        for i, (obs, reward, terminated, truncated, steps, info) in outcomes.items():
            self.infos[i] = info
            step = Step(self._obs[i], action[i], reward, obs, terminated, truncated, info.cost, info.blocked)
            self._scripts[i].actions.append(action[i].copy())
            self._scripts[i].digests.append(_digest(obs))
            if over := self._recorder.add(i, step, steps - self._recorder.episodes[i].steps, info, sound[i]):
                ended += over
                del self._scripts[i]
        self._obs = after
        return ended

    def release(self) -> None:
        """Ends the episodes in progress, so that something else may step the envs."""
        for i in range(len(self._envs)):
            self._abandon(i)

    def state_dict(self) -> dict[str, Any]:
        """The recorder's, with what a replay needs."""
        state = self._recorder.state_dict()
        for i, script in self._scripts.items():
            if script.actions:
                state["episodes"][i] |= {"seed": script.seed, "actions": torch.from_numpy(np.array(script.actions))}
                state["episodes"][i]["digests"] = torch.tensor(script.digests)
        return state

    def replay(self, state: dict[str, Any], allowed: bool = True) -> None:
        """Plays the recorder's episodes in progress again, since pickling an env can silently lose its state.

        It may be a real plant, so an env gets an old action only while it has repeated every observation so far.
        """
        wanted = {}
        for i, saved in enumerate(state["episodes"]):
            if allowed and len(saved.get("actions", ())) and not self._envs.borrowed:
                # Formats 1 and 2 hold no seed, and theirs had 32 bits. Those before 5 hold no digests.
                actions, buffer = list(saved["actions"].numpy()), self._recorder.buffer
                digests = saved["digests"].tolist() if "digests" in saved else None
                digests = digests or list(map(_digest, open_episode(buffer, i, len(actions))))
                wanted[i] = _Script(saved.get("seed", self._seed_of(i)), actions, digests)
            else:
                self._abandon(i)
        if wanted:
            seeds = {i: self._seed_of(i) % 2**31 for i in self._due()} | {i: one.seed for i, one in wanted.items()}
            self._reset({i: _Script(seed) for i, seed in seeds.items()})
        totals, step = dict.fromkeys(wanted, 0.0), 0
        while wanted:
            for i, script in list(wanted.items()):
                same = self._scripts[i].digests[step:] == script.digests[step : step + 1]
                if same and step < len(script.actions):
                    continue
                self._scripts[i] = wanted.pop(i)
                if not (same and totals[i] == self._recorder.episodes[i].reward):
                    message = f"{self._envs.name} did not replay exactly, so a new episode starts here"
                    warnings.warn(message, stacklevel=2)
                    self._abandon(i)
            for i, outcome in self._envs.play({i: script.actions[step] for i, script in wanted.items()}).items():
                self._obs[i], self._recorder.episodes[i].steps = outcome.obs, outcome.episode_steps
                self.infos[i] = outcome.info
                self._scripts[i].digests.append(-1 if outcome.terminated or outcome.truncated else _digest(outcome.obs))
                totals[i] += outcome.reward
            step += 1

    def _abandon(self, i: int) -> None:
        self._recorder.abandon(i)
        self._scripts.pop(i, None)

    def _due(self) -> list[int]:
        return [i for i in range(len(self._envs)) if i not in self._scripts]

    def _seed_of(self, i: int) -> int:
        return derive_seed(self._seed, "episode", i, self._recorder.episodes[i].number)

    def _reset(self, scripts: dict[int, _Script]) -> None:
        for i, (obs, info) in self._envs.begin({i: script.seed for i, script in sorted(scripts.items())}).items():
            self._obs[i], self.infos[i], scripts[i].digests = obs, info, [_digest(obs)]
        self._scripts |= scripts
