"""The user's handle on an agent."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from rlloop.assembly.build import Parts
from rlloop.envs.spaces import flatten
from rlloop.run import checkpoint, folder
from rlloop.support.errors import UserError
from rlloop.support.machine import using_threads
from rlloop.support.seeding import derive_seed


class Forecast(NamedTuple):
    """Each member's mean prediction after each action. It runs on past a termination."""

    observations: np.ndarray  # [members,H,O], flattened
    rewards: np.ndarray  # [members,H]
    terminated: np.ndarray  # [members,H] bool


class _Memory(NamedTuple):
    """What `predict` carries from call to call."""

    plan: Tensor  # [B,...]
    values: np.ndarray  # [B,V] the action being held
    ages: np.ndarray  # [B] env steps since the episode's start


class Controller:
    """Made by `rlloop.learn`, `rlloop.load` or `rlloop.mpc`."""

    def __init__(self, parts: Parts, run_dir: Path | None = None, offline: bool = False) -> None:
        self._parts, self._agent, self._offline = parts, parts.agent, offline
        self._curiosity = -parts.config.offline.penalty if offline else 0.0
        self.run_dir = run_dir
        self.action_repeat: int = parts.config.env.action_repeat
        self.observation_space: Space = parts.observation_space
        self.action_space: Space = parts.actions.space
        self.reset()

    def reset(self) -> None:
        """Call at each episode's start."""
        self._plan, self._decisions = self._agent.planner.init(1), 0

    def act(self, obs: Any) -> Any:
        """One decision, to be held for `action_repeat` env steps."""
        values, self._plan = self._decide(self._one(obs), np.zeros(1, bool), self._plan, self._decisions)
        self._decisions += 1
        return self._parts.actions.to_env(values[0])

    def predict(
        self, observation: Any, state: Any = None, episode_start: Any = None, deterministic: bool = True
    ) -> tuple[np.ndarray, Any]:
        """As in Stable-Baselines3: call it at every env step, and pass `state` back. It holds repeated actions."""
        obs = self._flat(observation)
        actions, count = self._parts.actions, len(obs)
        if state is None:
            held = np.zeros((count, actions.value_size), np.float32)
            state = _Memory(self._agent.planner.init(count), held, np.zeros(count, int))
        if len(state.ages) != count:
            raise UserError(f"state is for {len(state.ages)} envs, but there are {count} observations")
        ages = np.where(False if episode_start is None else np.ravel(episode_start), 0, state.ages)
        due = (ages % self.action_repeat == 0).nonzero()[0]
        plan, values = state.plan.clone(), state.values.copy()
        if len(due):
            counter = int(ages.max()) // self.action_repeat if deterministic else int(torch.randint(2**31, ()))
            values[due], plan[due] = self._decide(obs[due], ages[due] == 0, plan[due], counter)
        batch = np.array([actions.to_env(row) for row in values])
        return batch if _is_batch(self.observation_space, observation) else batch[0], _Memory(plan, values, ages + 1)

    def imagine(self, obs: Any, actions: Any) -> Forecast:
        """The model's forecast from one observation under H actions, in the env's units."""
        codec, agent = self._parts.actions, self._agent
        values = torch.as_tensor(np.array(actions, np.float32), device=agent.device)
        if not values.ndim or not len(values) or values.numel() != len(values) * codec.value_size:
            raise UserError(f"actions has shape {tuple(values.shape)}: give H actions from {self.action_space}")
        values = values.reshape(len(values), -1)
        if not codec.allows(values).all():
            raise UserError(f"some of the actions lie outside {self.action_space}")
        with torch.no_grad(), using_threads(self._parts.config.threads):
            z = agent.model.encode(torch.tensor(self._one(obs), device=agent.device))
            paths = agent.imagination.unroll(z, codec.encode(values)[None, None], None)
        ended = paths.terminated > 0
        columns = (paths.states[1:], paths.end_rewards.where(ended, paths.rewards), ended)
        return Forecast(*(column[:, :, 0, 0, 0].transpose(0, 1).cpu().numpy().copy() for column in columns))

    def save(self, path: str | Path) -> None:
        """Write a folder that `rlloop.load` opens. It holds no buffer, so it cannot be resumed."""
        path = Path(path)
        if self._parts.model is None:
            raise UserError("a controller on known dynamics has nothing learned to save: call rlloop.mpc again")
        taken = (path / checkpoint.NAME).exists() and "training" in checkpoint.read(path, lazy=True)
        if taken or (path / folder.CONFIG).exists():
            raise UserError(f"{path} holds a training run, which is never overwritten: save to another folder")
        path.mkdir(parents=True, exist_ok=True)
        checkpoint.write(path, self._parts.contents(self._offline))

    def _decide(self, obs: np.ndarray, first: np.ndarray, plan: Tensor, counter: int) -> tuple[np.ndarray, Tensor]:
        config = self._parts.config
        with using_threads(config.threads):
            decision = self._agent.act(obs, first, plan, derive_seed(config.seed, "control", counter), self._curiosity)
        return decision.values, decision.plan

    def _rehearse(self, obs: np.ndarray) -> None:
        with using_threads(self._parts.config.threads):
            self._parts.rehearse(obs[None], self._curiosity)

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


def _is_batch(space: Space, obs: Any) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        key: Any = next(iter(space.keys())) if isinstance(space, spaces.Dict) else 0
        return _is_batch(space[key], obs[key])
    shape = space.shape or ()
    return np.ndim(obs) > len(shape) or np.size(obs) > math.prod(shape)
