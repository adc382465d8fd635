"""What is paid, and where episodes end: as learned, or as the user's functions say."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rlloop.protocols import Steps, Trajectories, TransitionFunction


@dataclass
class Goal:
    discount: float
    terminal_reward: float = 0.0
    reward: TransitionFunction | None = None
    termination: TransitionFunction | None = None
    move_cost: Tensor | None = None  # [V]
    forfeit: Callable[[Tensor], Tensor] | None = None  # ends' rewards -> what the steps that they cut off would pay

    @property
    def has_functions(self) -> bool:
        return self.reward is not None or self.termination is not None

    @property
    def steps_forfeited(self) -> float:
        return self.discount / max(1 - self.discount, 0.01)

    def real(self, steps: Steps) -> Steps:
        """Stored windows as they are planned for, with the terminal reward in their rewards."""
        rewards, dones, seen = steps.rewards, steps.dones, (steps.states, steps.actions, steps.next_states)
        if self.reward is not None:
            rewards = _over_rows(self.reward, *seen).float()[..., None]
        if self.termination is not None:  # it cannot judge an end whose observation the log did not keep
            dones = self.ends(*seen)[..., None].where(steps.known, dones)
        if self.move_cost is not None:  # the first move of a window is not known
            moves = steps.actions.diff(dim=-2, prepend=steps.actions[..., :1, :])
            rewards = rewards - (moves.abs() * self.move_cost).sum(-1, keepdim=True)
        return steps._replace(rewards=self.at_ends(rewards).where(dones > 0, rewards), dones=dones)

    def at_ends(self, rewards: Tensor) -> Tensor:
        """What steps with these rewards are worth if they terminate."""
        if self.forfeit is not None:
            return rewards.add(self.forfeit(rewards), alpha=self.steps_forfeited)
        return rewards + self.terminal_reward if self.terminal_reward else rewards

    def imagined(self, paths: Trajectories, obs: Tensor, actions: Tensor) -> Trajectories:
        """`paths` under the user's functions, given its obs[H+1,*,O] and actions[H,*,V] in the env's units."""
        seen = (obs[:-1], actions, obs[1:])
        if self.reward is not None:
            rewards = _over_rows(self.reward, *seen).float()
        else:  # an end's reward belongs to the kind of end that the data showed, and is paid once
            rewards = paths.end_rewards.where((paths.terminated > 0) & (paths.terminated.cumsum(0) == 1), paths.rewards)
        terminated = paths.terminated if self.termination is None else self.ends(*seen)
        return paths._replace(rewards=rewards, end_rewards=rewards, terminated=terminated)

    def charged(self, paths: Trajectories, actions: Tensor, previous: Tensor | None) -> Trajectories:
        """`paths` less the cost of moving through actions[H,E,B,P,N,V], from previous[B,V] where that is known."""
        assert self.move_cost is not None
        start = actions[:1] if previous is None else previous[:, None, None]
        start = torch.where(start.isnan(), actions[:1], start)
        cost = (actions.diff(dim=0, prepend=start).abs() * self.move_cost).sum(-1)
        return paths._replace(rewards=paths.rewards - cost, end_rewards=paths.end_rewards - cost)

    def ends(self, obs: Tensor, actions: Tensor, next_obs: Tensor) -> Tensor:
        """-> [*], 0 or 1, by the user's function."""
        assert self.termination is not None
        return (_over_rows(self.termination, obs, actions, next_obs) != 0).float()


def _over_rows(function: TransitionFunction, *columns: Tensor) -> Tensor:
    return function(*(x.flatten(0, -2) for x in columns)).reshape(columns[0].shape[:-1])
