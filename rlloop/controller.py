"""The user's handle on an agent."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space

from rlloop.acting.agent import Decision
from rlloop.assembly.parts import Parts
from rlloop.envs.spaces import flatten, is_batch
from rlloop.protocols import encode
from rlloop.run import checkpoint, folder
from rlloop.support.errors import UserError
from rlloop.support.machine import computing
from rlloop.support.seeding import derive_seed


class Forecast(NamedTuple):
    """Each member's mean prediction after each action. It runs on past a termination."""

    observations: np.ndarray  # [members,H,O], flattened
    rewards: np.ndarray  # [members,H]
    terminated: np.ndarray  # [members,H] bool


class _State(NamedTuple):
    """What `predict` carries from call to call."""

    last: Decision
    ages: np.ndarray  # [B] env steps since the episode's start


class Controller:
    """Made by `rlloop.learn`, `rlloop.load` or `rlloop.mpc`."""

    def __init__(self, parts: Parts, run_dir: Path | None = None, offline: bool = False) -> None:
        self._parts, self._agent, self._offline = parts, parts.agent, offline
        self._optimism = -parts.config.offline.penalty if offline else 0.0
        self.run_dir = run_dir
        self.action_repeat: int = parts.config.env.action_repeat
        self.observation_space: Space = parts.observation_space
        self.action_space: Space = parts.actions.space
        self.reset()

    @property
    def config(self) -> dict[str, Any]:
        """A copy of the settings in use."""
        return self._parts.config.plain()

    def reset(self) -> None:
        """Call at each episode's start."""
        with self._computing():
            self._last, self._decisions = self._agent.start(1), 0

    def act(self, obs: Any) -> Any:
        """One decision, to be held for `action_repeat` env steps."""
        first, seed = np.array([self._decisions == 0]), self._seed(self._decisions)
        with self._computing():
            self._last = self._agent.act(self._one(obs), first, self._last, seed, self._optimism)
        self._decisions += 1
        return self._parts.actions.to_env(self._last.action[0])

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, Any]:
        """As in Stable-Baselines3: call it at every env step, and pass `state` back. It holds repeated actions."""
        obs = self._flat(observation)
        with self._computing():
            last, ages = state or _State(self._agent.start(len(obs)), np.zeros(len(obs), int))
            if len(ages) != len(obs):
                raise UserError(f"state is for {len(ages)} envs, but there are {len(obs)} observations")
            ages = np.where(False if episode_start is None else np.ravel(episode_start), 0, ages)
            if (due := ages % self.action_repeat == 0).any():
                counter = int(ages.max()) // self.action_repeat if deterministic else int(torch.randint(2**31, ()))
                last = self._agent.act_where(due, obs, ages == 0, last, self._seed(counter), self._optimism)
        batch = np.array([self._parts.actions.to_env(row) for row in last.action], self.action_space.dtype)
        return batch if is_batch(self.observation_space, observation) else batch[0], _State(last, ages + 1)

    def imagine(self, obs: Any, actions: Any) -> Forecast:
        """The model's forecast from one observation under H actions, in the env's units."""
        codec, agent = self._parts.actions, self._agent
        try:
            own = np.array(actions, np.float64)
        except (TypeError, ValueError) as error:
            raise UserError(f"actions are not numbers in rows of one size: give H from {self.action_space}") from error
        if not own.ndim or not len(own) or own.size != len(own) * codec.width:
            raise UserError(f"actions has shape {own.shape}: give H actions from {self.action_space}")
        given = torch.tensor(codec.from_env(own)[None], dtype=torch.float32, device=agent.device)
        if not codec.allows(given).all():
            raise UserError(f"some of the actions lie outside {self.action_space}")
        with agent.turn.lock, self._computing(), torch.no_grad():
            _, z = encode(agent.model, torch.tensor(self._one(obs), device=agent.device), codec.width)
            seen, rewards, ended = (column[:, 0].cpu().numpy() for column in agent.imagination.forecast(z, given))
        return Forecast(seen[:, 1:].copy(), rewards.copy(), ended.copy())

    def save(self, path: str | Path) -> None:
        """Write a folder that `rlloop.load` opens. It holds no buffer, so it cannot be resumed."""
        path = Path(path).expanduser()
        if self._parts.model is None:
            raise UserError("a controller on known dynamics has nothing learned to save: call rlloop.mpc again")
        taken = (path / checkpoint.NAME).exists() and "training" in checkpoint.read(path, lazy=True)
        if taken or (path / folder.CONFIG).exists():
            raise UserError(f"{path} holds a training run, which is never overwritten: save to another folder")
        checkpoint.write(path, self._parts.contents(self._offline))

    def _seed(self, counter: int) -> int:
        return derive_seed(self._parts.config.seed, "control", counter)

    def _computing(self) -> AbstractContextManager[None]:
        return computing(self._parts.config.threads)

    def _rehearse(self, obs: np.ndarray) -> None:
        with self._computing():
            self._parts.rehearse(obs[None], self._optimism)

    def _flat(self, obs: Any) -> np.ndarray:
        flat = flatten(self.observation_space, obs)
        if not np.isfinite(flat).all():
            raise UserError("the observation holds NaN or infinity")
        return flat

    def _one(self, obs: Any) -> np.ndarray:
        flat = self._flat(obs)
        if len(flat) != 1:
            raise UserError(f"expected one observation, not {len(flat)}: use predict for a batch")
        return flat
