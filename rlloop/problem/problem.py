"""What a controller is asked for. Planners, the critics' targets, `decide` and the exports all read this one value."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from rlloop.data.roles import Roles
from rlloop.problem.constraints import ActionConstraint, Bounds, Levels, RateLimit, StateConstraint
from rlloop.problem.costs import Cost, EconomicCost, MoveCost, TrackingCost, Transition
from rlloop.protocols import Steps, Trajectories, TransitionFunction

Term = TypeVar("Term")
_COMPILED = (TrackingCost, EconomicCost, MoveCost, Bounds, RateLimit, Levels)


@dataclass(frozen=True)
class Problem:
    signals: Roles
    costs: tuple[Cost, ...] = ()
    constraints: tuple[StateConstraint | ActionConstraint, ...] = ()
    learned_reward: bool = True  # whether the costs come off the env's own reward, as the model learns it, or off 0
    discount: float = 1.0
    terminal_reward: float = 0.0
    termination: TransitionFunction | None = None  # in place of the learned one
    risk: float = 0.05  # of a violation, at each step of a plan
    forfeit: Callable[[Tensor], Tensor] | None = None  # ends' rewards -> what each step that they cut off would pay

    @property
    def terms(self) -> tuple:
        return (*self.costs, *self.constraints)

    @cached_property
    def other_terms(self) -> list[type]:
        """The kinds that the kernels and the C runtime have not written out. Only bounds may come more than once."""
        kinds = [type(term) for term in self.terms if type(term) is not Bounds]
        return [kind for kind in kinds if kind not in _COMPILED or kinds.count(kind) > 1]

    @cached_property
    def on_states(self) -> list[StateConstraint]:
        return [term for term in self.constraints if isinstance(term, StateConstraint)]

    @cached_property
    def bounded(self) -> list[tuple[Bounds, int]]:
        """Each column that has bounds, after its term."""
        return [(term, i) for term in self.on_states if type(term) is Bounds for i in term.columns]

    @cached_property
    def on_actions(self) -> list[ActionConstraint]:
        return [term for term in self.constraints if isinstance(term, ActionConstraint)]

    @cached_property
    def levels(self) -> Levels | None:
        return next((term for term in self.constraints if isinstance(term, Levels)), None)

    @property
    def steps_forfeited(self) -> float:
        return self.discount / max(1 - self.discount, 0.01)

    def find(self, kind: type[Term]) -> Term | None:
        """The first term of exactly this type."""
        return next((term for term in self.terms if type(term) is kind), None)

    def reward(self, step: Transition, own: Tensor) -> Tensor:
        """-> [*], where own[*] is the env's reward."""
        rewards = own if self.learned_reward else torch.zeros_like(own)
        for cost in self.costs:
            rewards = rewards - cost(step)
        return rewards

    def ends(self, step: Transition) -> Tensor:
        """-> [*], 0 or 1, by the user's function."""
        assert self.termination is not None
        return (step.apply(self.termination)[..., 0] != 0).float()

    def at_ends(self, rewards: Tensor) -> Tensor:
        """What steps with these rewards are worth if they terminate."""
        if self.forfeit is not None:
            return rewards.add(self.forfeit(rewards), alpha=self.steps_forfeited)
        return rewards + self.terminal_reward if self.terminal_reward else rewards

    def project(self, action: Tensor, previous: Tensor, ages: Tensor | None) -> Tensor:
        """The action[*,V] as every constraint on actions allows it."""
        for term in self.on_actions:
            action = term.project(action, previous, ages)
        return action

    def real(self, steps: Steps) -> Steps:
        """Stored windows as they are planned for, with the terminal reward in their rewards."""
        rewards, dones = steps.rewards, steps.dones
        if self.costs or self.termination is not None:  # the first move of a window is not known
            earlier = torch.cat([steps.actions[..., :1, :], steps.actions[..., :-1, :]], -2)
            step = Transition(steps.states, steps.actions, steps.next_states, earlier)
            rewards = self.reward(step, rewards[..., 0])[..., None]
        if self.termination is not None:  # it cannot judge an end whose observation the log did not keep
            dones = self.ends(step)[..., None].where(steps.known, dones)
        return steps._replace(rewards=self.at_ends(rewards).where(dones > 0, rewards), dones=dones)

    def imagined(self, paths: Trajectories, step: Transition) -> Trajectories:
        """`paths` as this problem pays and ends them, given their transitions[H,E,B,P,N]."""
        own = paths.rewards
        if self.learned_reward and self.termination is None:
            costs = self.reward(step, torch.zeros_like(own))
            return paths._replace(rewards=own + costs, end_rewards=paths.end_rewards + costs)
        if self.learned_reward:  # an end's reward belongs to the kind of end that the data showed, and is paid once
            own = paths.end_rewards.where((paths.terminated > 0) & (paths.terminated.cumsum(0) == 1), own)
        rewards, terminated = self.reward(step, own), paths.terminated if self.termination is None else self.ends(step)
        return paths._replace(rewards=rewards, end_rewards=rewards, terminated=terminated)
