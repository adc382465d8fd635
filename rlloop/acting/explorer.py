"""How the agent acts while it collects."""

import math
from typing import Any

import numpy as np
import torch

from rlloop.acting.agent import Agent, Decision
from rlloop.envs.actions import make_actions
from rlloop.support.seeding import derive_seed


class Explorer:
    """Correlated noise during the warm-up; then planning, with a bonus for the members' disagreement, plus noise."""

    def __init__(
        self,
        agent: Agent,
        num_envs: int,
        seed: int,
        correlation: float,
        bonus: float,
        noise: float = 0.0,
        patient: bool = False,
    ) -> None:
        """If `patient`, the warm-up lasts until there is something to plan for."""
        self._agent, self._seed, self._correlation, self.bonus = agent, seed, correlation, bonus
        self._std, self._patient = noise, patient
        self._actions = make_actions(agent.actions.space, torch.device("cpu"))
        self._last = agent.start(num_envs)
        self._noise = self._next_noise = torch.zeros(num_envs, agent.actions.size, dtype=torch.float32)
        self._decisions = 0

    def choose(self, obs: np.ndarray, first: np.ndarray, warming_up: bool, guarded: bool = False) -> Decision:
        """obs[B,O], first[B]. Nothing changes until `commit`, so a step that fails can be taken again.

        If `guarded`, a random action that is expected to break a limit gives way to the planner's.
        """
        agent, last, seed = self._agent, self._last.forgetting(first), derive_seed(self._seed, "act", self._decisions)
        planned = None if warming_up else agent.act(obs, first, last, seed, self.bonus)
        if planned is not None and not self._std:
            return planned
        action = self._wandered(first, seed) if planned is None else self._shaken(planned.action, seed)
        if agent.rate:
            action = agent.rate.applied(torch.from_numpy(action), torch.tensor(last.action)).numpy()
        if guarded and (unsafe := agent.breaches(obs, first, last, action)).any():
            planned = planned or agent.act(obs, first, last, seed)
            action = np.where(unsafe[:, None], planned.action, action)
        return (planned or Decision(action, last.plan, agent.watch(obs, first, last), {}))._replace(action=action)

    @property
    def aimless(self) -> bool:
        """With no bonus, and every step so far worth the same, a search around the prior would only idle."""
        value = self._agent.value
        return self._patient and value is not None and not self.bonus and bool(value.low == value.high)

    def commit(self, decision: Decision) -> None:
        self._last, self._noise = decision, self._next_noise
        self._decisions += 1

    def state_dict(self) -> dict[str, Any]:
        last = {"action": torch.tensor(self._last.action), "plan": self._last.plan, "carry": self._last.carry}
        own = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in last.items()}
        return own | {"noise": self._noise, "decisions": self._decisions}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Formats 1 and 2 have no action and no carry, and their models need neither."""
        plan, carry = (state.get(name, self._last.carry).to(self._agent.device) for name in ("plan", "carry"))
        self._last = Decision(np.asarray(state.get("action", self._last.action)), plan, carry, {})
        self._noise = self._next_noise = state["noise"]
        self._decisions = state["decisions"]

    def _wandered(self, first: np.ndarray, seed: int) -> np.ndarray:
        fresh = torch.empty_like(self._noise).normal_(generator=torch.Generator().manual_seed(seed))
        moved = self._correlation * self._noise + math.sqrt(1 - self._correlation**2) * fresh
        self._next_noise = torch.where(torch.from_numpy(first)[:, None], fresh, moved)
        return self._actions.decode(self._next_noise).numpy()

    def _shaken(self, action: np.ndarray, seed: int) -> np.ndarray:
        """action[B,V] plus noise on the planner's scale."""
        codec, noise = self._actions, np.random.default_rng(seed).standard_normal(self._noise.shape, np.float32)
        return codec.decode(codec.encode(torch.from_numpy(action)) + torch.from_numpy(self._std * noise)).numpy()
