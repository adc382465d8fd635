"""How the agent acts while it collects."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from rlloop.agent.agent import Agent, Decision, Situation
from rlloop.agent.trust_region import Region, TrustRegion
from rlloop.agent.visit_counts import VisitCounts
from rlloop.envs.actions import make_actions
from rlloop.support.seeding import derive_seed

Policy = Callable[[np.ndarray, np.ndarray], np.ndarray]  # obs[B,O], first[B] -> action[B,V]

_DUE = 100.0  # more than any noise
_FAR = 0.95  # the correlation of noise that is to reach distant states
_SMOOTH = 0.5  # and of that on planned actions: white noise mostly cancels before a body has moved
_DITHER, _SWITCHING = 0.1, 1.5  # of the changes of the noise, added to a user's policy: for a Box, and for choices
_WARY = 0.3  # of a Box's dither, where there are limits: no model guards them yet


class Phase(NamedTuple):
    warming_up: bool = False
    guarded: bool = False  # whether an action that is expected to break a limit gives way to the planner's
    far: bool = False  # whether the warm-up's noise is slowed down
    trusted: bool = False  # whether the model has clearly beaten predicting no change, on rows that were new to it
    ready: bool = True  # whether the planner may act on it
    proven: bool = False  # whether it learned from data that showed what the actions do, and needs no caution
    noise: float = 1.0  # the share of the exploration noise that is added


@dataclass(frozen=True)
class Exploration:
    correlation: float = 0.0
    bonus: float = 0.0
    noise: float | None = 0.0  # None for the actor's own deviation
    reach: float = 1.0  # the deviation of the warm-up's noise
    policy: Policy | None = None
    visit_counts: VisitCounts | None = None
    has_limits: bool = False
    trust_region: TrustRegion | None = None


class Explorer:
    """Correlated noise, or the user's policy, during the warm-up. Then planning, with a bonus for the members'
    disagreement, plus noise."""

    def __init__(self, agent: Agent, num_envs: int, seed: int, exploration: Exploration) -> None:
        self.agent, self._seed, self.exploration = agent, seed, exploration
        self._actions = make_actions(agent.actions.space, torch.device("cpu"))
        self.last, levels = agent.start(num_envs), agent.problem.levels
        self._choices = levels.stepped.cpu() if levels else torch.tensor(bool(agent.actions.groups))  # no small steps
        self._noise = self._next_noise = torch.zeros(num_envs, agent.actions.size, dtype=torch.float32)
        self._decisions, self._fresh = 0, False
        self._region = self._next_region = TrustRegion.start(self._noise)

    def situation(self, obs: np.ndarray, first: np.ndarray, *told: np.ndarray | None, forget: bool = True) -> Situation:
        """With `forget`, an episode's start has moved the actuator, as a simulator's reset does."""
        return Situation(obs, first | self._fresh, self.last.forgetting(first) if forget else self.last, *told)

    def choose(self, now: Situation, phase: Phase, followed: bool = False, explore: bool = True) -> Decision:
        """Nothing changes until `commit`, so a step that fails can be taken again."""
        agent, exploration, seed = self.agent, self.exploration, derive_seed(self._seed, "act", self._decisions)
        wanders, self._next_region = phase.warming_up and (explore or not phase.ready), self._region
        cautious = exploration.trust_region is not None and self._region.reach < 1 and not phase.proven
        if wanders or cautious:
            carry, z, _ = agent.observe(now)
            if cautious and exploration.trust_region:
                first, last = torch.tensor(now.first)[:, None], self._position(now)
                self._next_region = exploration.trust_region.next(self._region, z, last, first, phase.trusted)
        if wanders:
            obs = self._believed(now.obs, carry, z)
            action = self._wandered(now._replace(obs=obs), seed, phase.far, explore, cautious)
            decision = Decision(action, now.last.plan, carry, {})
        else:
            began = time.perf_counter()
            decision = self._planned(now, seed, exploration.bonus * explore, followed, cautious)
            decision.stats["latency_ms"] = np.array([1e3 * (time.perf_counter() - began)])
            if exploration.noise == 0 or not explore:
                return decision
            size = self._deviation(now).clamp_max(self._next_region.reach if cautious else math.inf)
            action = self._shaken(now, decision.action, seed, phase.noise * size)
        action = agent.constrained(action, now, decision.carry)
        # Far from the limits, an untrusted model's wide margins would only push the plant about.
        guarded = phase.guarded and (not cautious or phase.trusted or self._next_region.near)
        if guarded and not (safe := agent.forecast(now, decision._replace(action=action, monitor=None))[1]).all():
            decision = self._planned(now, seed, 0.0, followed, cautious) if wanders else decision
            action = np.where(safe[:, None], action, decision.action)
        return decision._replace(action=action)

    def commit(self, now: Situation, decision: Decision) -> None:
        self._region = self._next_region
        if self.exploration.visit_counts:
            self.exploration.visit_counts.add(now.obs, self._actions.encode(torch.from_numpy(decision.action)))
        self.last, self._noise, self._fresh = decision, self._next_noise, False
        self._decisions += 1

    def succeed(self, earlier: "Explorer") -> None:
        """Go on from where another agent's explorer was. Its memory is of no use, so the plant is taken to rest."""
        kept = self.agent.dwelling
        carry = torch.cat([earlier.last.carry[:, :kept], self.last.carry[:, kept:]], 1)
        self.last, self._fresh = self.last._replace(action=earlier.last.action, carry=carry), True
        self._noise, self._next_noise, self._decisions = earlier._noise, earlier._noise, earlier._decisions
        self._region = self._next_region = earlier._region

    def moved(self, action: np.ndarray) -> None:
        """The actuator stands at action[B,V], and may only just have come there."""
        carry = self.last.carry.clone()
        carry[:, : self.agent.dwelling] = 1
        self.last = self.last._replace(action=action, carry=carry)

    def state_dict(self) -> dict[str, Any]:
        last = {"action": torch.tensor(self.last.action), "plan": self.last.plan, "carry": self.last.carry}
        own = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in last.items()}
        own |= {"visit_counts": self.exploration.visit_counts.table} if self.exploration.visit_counts else {}
        own |= {"region": self._region._asdict()} if self.exploration.trust_region else {}  # type: ignore[dict-item]
        return own | {"noise": self._noise, "decisions": self._decisions, "fresh": self._fresh}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Formats 1 and 2 have no action and no carry, and their models need neither."""
        plan, carry = (state.get(name, self.last.carry).to(self.agent.device) for name in ("plan", "carry"))
        plan = plan if plan.shape == self.last.plan.shape else self.last.plan  # it was parameterised otherwise
        # A gate's memory ends the carry, and starts empty in a run that had none.
        carry = torch.nn.functional.pad(carry, (0, self.last.carry.shape[1] - carry.shape[1]))
        region = Region(**state["region"]) if "region" in state else self._region._replace(reach=1.0)
        self._region = self._next_region = region if state["decisions"] else self._region
        self.last = Decision(np.asarray(state.get("action", self.last.action)), plan, carry, {})
        self._noise = self._next_noise = state["noise"]
        self._decisions, self._fresh = state["decisions"], state.get("fresh", False)
        if self.exploration.visit_counts and "visit_counts" in state:
            self.exploration.visit_counts.table.copy_(state["visit_counts"])

    def _position(self, now: Situation) -> torch.Tensor:
        """[B,A]: the last action, normalised, or NaN."""
        action = torch.tensor(now.last.action)
        return self._actions.encode(action).masked_fill(action.isnan().any(1, keepdim=True), torch.nan)

    def _believed(self, obs: np.ndarray, carry: torch.Tensor, z: torch.Tensor) -> np.ndarray:
        """The user's policy would act on a bad reading too."""
        missed = self.agent.missed(carry)
        return np.where(missed > 0, self.agent.model.output(z).cpu().numpy(), obs) if missed.any() else obs

    def _planned(self, now: Situation, seed: int, optimism: float, followed: bool, cautious: bool) -> Decision:
        decision, codec = self.agent.act(now, seed, optimism, followed), self._actions
        if not cautious or codec.groups:
            return decision
        self._next_region, normalised = TrustRegion.confine(
            self._next_region, codec.encode(torch.from_numpy(decision.action))
        )
        action = np.where(self._choices.numpy(), decision.action, codec.decode(normalised).numpy())
        return decision._replace(action=self.agent.constrained(action, now, decision.carry))

    def _wandered(self, now: Situation, seed: int, far: bool, explore: bool, cautious: bool) -> np.ndarray:
        codec, first = self._actions, torch.from_numpy(now.first)[:, None]
        self._draw(now, seed, max(self.exploration.correlation, far * _FAR))
        if self.exploration.policy is None:
            normalised = self._next_noise * (1.0 if far or cautious else self.exploration.reach)
            if not explore:
                normalised = self._position(now).nan_to_num(0.0)
            elif cautious:
                normalised = TrustRegion.wander(self._next_region, normalised, self._choices)
            return self._decoded(normalised, now)
        # Changes sum to little, so a controller that starts from the last action does not drift away.
        size = torch.where(self._choices, _SWITCHING, _DITHER * (_WARY if self.exploration.has_limits else 1)).float()
        dither = size * explore * (self._next_noise - self._noise).masked_fill(first, 0)
        return self._decoded(codec.encode(torch.from_numpy(self.exploration.policy(now.obs, now.first))) + dither, now)

    def _decoded(self, normalised: torch.Tensor, now: Situation) -> np.ndarray:
        if now.blocked is not None:
            normalised = normalised.masked_fill(torch.tensor(now.blocked), -math.inf)
        return self._actions.decode(normalised).numpy()

    def _draw(self, now: Situation, seed: int, correlation: float) -> None:
        """The next standard normal noise, which follows the last within an episode."""
        fresh = torch.empty_like(self._noise).normal_(generator=torch.Generator().manual_seed(seed)).numpy()
        following = correlation * self._noise.numpy() + math.sqrt(1 - correlation**2) * fresh
        self._next_noise = torch.from_numpy(np.where(now.first[:, None], fresh, following))

    def _deviation(self, now: Situation) -> torch.Tensor:
        """[B,A], or one number"""
        if self.exploration.noise is not None:
            return torch.tensor(self.exploration.noise)
        assert self.agent.value is not None
        return self.agent.value.deviation(self.agent.observe(now)[1]).cpu()

    def _shaken(self, now: Situation, action: np.ndarray, seed: int, size: torch.Tensor) -> np.ndarray:
        """action[B,V] plus noise on the normalised scale."""
        self._draw(now, seed, _SMOOTH)
        normalised = torch.addcmul(self._actions.encode(torch.from_numpy(action)), size.float(), self._next_noise)
        if self.exploration.visit_counts:
            normalised += _DUE * self.exploration.visit_counts.neglected(now.obs)
        return self._decoded(normalised, now)
