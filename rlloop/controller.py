"""The user's handle on an agent."""

import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space

from rlloop.acting.agent import Decision
from rlloop.assembly.parts import Parts
from rlloop.envs.spaces import flatten, is_batch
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
        self.sample_time: float | None = parts.sample_time
        self._warned = False
        self.reset()

    @property
    def config(self) -> dict[str, Any]:
        """A copy of the settings in use."""
        return self._parts.config.plain()

    def reset(self) -> None:
        """Call at each episode's start."""
        with self._computing():
            self._last, self._decisions = self._agent.start(1), 0

    def act(self, obs: Any, previous_action: Any = None) -> Any:
        """One decision, to be held for `action_repeat` env steps.

        `previous_action` is what was really applied since the last call, if not what that gave. Just after `reset`,
        it is where the actuator stands.
        """
        self._need_reward()
        first, seed, last = np.array([self._decisions == 0]), self._seed(self._decisions), self._last
        if previous_action is not None:
            last = last._replace(action=self._actions([previous_action], "previous_action"))
        with self._computing():
            self._last = self._agent.act(self._one(obs), first, last, seed, self._optimism)
        self._decisions += 1
        return self._parts.actions.to_env(self._last.action[0])

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, Any]:
        """As in Stable-Baselines3: call it at every env step, and pass `state` back. It holds repeated actions."""
        self._need_reward()
        observation = self._in_order(observation)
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

    def imagine(self, obs: Any, actions: Any, past: tuple[Any, Any] | None = None) -> Forecast:
        """The model's forecast from one observation under H actions, in the env's units.

        `past` is the T readings before `obs`, oldest first, and the action after each.
        """
        agent, given = self._agent, torch.from_numpy(self._actions(actions, "actions")).to(self._agent.device)
        if not self._parts.actions.allows(given).all():
            raise UserError(f"some of the actions lie outside {self.action_space}")
        if past is None and agent.model.history > 1 and not self._warned:
            self._warned = True
            warnings.warn("this model has memory, and without past= the plant is taken to be at rest", stacklevel=2)
        with agent.turn.lock, self._computing(), torch.no_grad():
            z = agent.model.recall(torch.tensor(self._one(obs), device=agent.device), self._past(past))
            seen, rewards, ended = (x[:, 0].cpu().numpy() for x in agent.imagination.forecast(z, given[None]))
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

    def _need_reward(self) -> None:
        if self._parts.config.model_only:
            raise UserError("this run is a model only: to act, it needs reward=, signals.reward or signals.setpoints")

    def _actions(self, actions: Any, name: str) -> np.ndarray:
        """Some of the env's actions -> [H,V]"""
        try:
            own = np.array(actions, np.float64)
            rows = self._parts.actions.from_env(own).astype(np.float32)
        except (TypeError, ValueError) as error:
            raise UserError(f"{name} does not fit the shape of {self.action_space}") from error
        if not len(rows) or not np.isfinite(rows).all():
            raise UserError(f"{name} is empty, or holds NaN or infinity")
        return rows

    def _past(self, past: tuple[Any, Any] | None) -> torch.Tensor | None:
        """-> [1,history-1,O+V], newest first"""
        lags = self._agent.model.history - 1
        if past is None or not lags or not len(past[1]):
            return None
        actions = self._actions(past[1], "past")
        readings = (
            self._flat(past[0]) if isinstance(past[0], Mapping) else np.concatenate(list(map(self._one, past[0])))
        )
        if len(readings) != len(actions):
            raise UserError(f"past has {len(readings)} readings and {len(actions)} actions: give one after each")
        table = np.full((1, lags, readings.shape[1] + actions.shape[1]), np.nan, np.float32)
        table[0, : len(actions)] = np.concatenate([readings, actions], 1)[::-1][:lags]
        return torch.from_numpy(table).to(self._agent.device)

    def _in_order(self, obs: Any) -> Any:
        """A table's signals may come by name."""
        if not (isinstance(obs, Mapping) and self._parts.config.from_table) or self.observation_space.shape is None:
            return obs
        names = self._parts.config.signals.observed
        if missing := [name for name in names if name not in obs]:
            raise UserError(f"the observation has no {missing[0]}: it needs {', '.join(names)}")
        return np.stack([obs[name] for name in names], -1)

    def _flat(self, obs: Any) -> np.ndarray:
        flat = flatten(self.observation_space, self._in_order(obs))
        if not np.isfinite(flat).all():
            raise UserError("the observation holds NaN or infinity")
        return flat

    def _one(self, obs: Any) -> np.ndarray:
        flat = self._flat(obs)
        if len(flat) != 1:
            raise UserError(f"expected one observation, not {len(flat)}: use predict for a batch")
        return flat
