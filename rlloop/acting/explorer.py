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
        self, agent: Agent, num_envs: int, seed: int, correlation: float, bonus: float, noise: float = 0.0
    ) -> None:
        self._agent, self._seed, self._correlation, self.bonus = agent, seed, correlation, bonus
        self._std, self._actions = noise, make_actions(agent.imagination.actions.space, torch.device("cpu"))
        self._plan = agent.planner.init(num_envs)
        self._noise = self._next_noise = torch.zeros(num_envs, agent.imagination.actions.size)
        self._decisions = 0

    def choose(self, obs: np.ndarray, first: np.ndarray, warming_up: bool) -> Decision:
        """obs[B,O], first[B]. Nothing changes until `commit`, so a step that fails can be taken again."""
        seed = derive_seed(self._seed, "act", self._decisions)
        if not warming_up:
            decision = self._agent.act(obs, first, self._plan, seed, self.bonus)
            return decision._replace(values=self._shaken(decision.values, seed)) if self._std else decision
        fresh = torch.randn(self._noise.shape, generator=torch.Generator().manual_seed(seed))
        moved = self._correlation * self._noise + math.sqrt(1 - self._correlation**2) * fresh
        self._next_noise = torch.where(torch.from_numpy(first)[:, None], fresh, moved)
        values = self._agent.imagination.actions.decode(self._next_noise.to(self._agent.device))
        return Decision(values.cpu().numpy(), self._plan, {})

    @property
    def aimless(self) -> bool:
        """With no bonus, and every step so far worth the same, a search around the prior would only idle."""
        value = self._agent.imagination.value
        return value is not None and value.of_actions and not self.bonus and bool(value.low == value.high)

    def _shaken(self, values: np.ndarray, seed: int) -> np.ndarray:
        """values[B,V] plus noise on the planner's scale."""
        actions, noise = self._actions, np.random.default_rng(seed).standard_normal(self._noise.shape, np.float32)
        return actions.decode(actions.encode(torch.from_numpy(values)) + torch.from_numpy(self._std * noise)).numpy()

    def commit(self, decision: Decision) -> None:
        self._plan, self._noise = decision.plan, self._next_noise
        self._decisions += 1

    def state_dict(self) -> dict[str, Any]:
        return {"plan": self._plan.cpu(), "noise": self._noise, "decisions": self._decisions}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._plan = state["plan"].to(self._agent.device)
        self._noise = self._next_noise = state["noise"]
        self._decisions = state["decisions"]
