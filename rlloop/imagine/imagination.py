"""From action sequences to returns: the one place that masks, discounts and bootstraps."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Generator, Tensor

from rlloop.envs.actions import Actions
from rlloop.models.value import Value
from rlloop.protocols import Rollout, Trajectories, TransitionFunction


@dataclass
class Imagination:
    rollout: Rollout
    actions: Actions
    members: int
    discount: float
    particles: int = 1
    sample_noise: bool = False
    terminal_reward: float = 0.0
    reward: TransitionFunction | None = None
    termination: TransitionFunction | None = None
    value: Value | None = None
    disagreement: Callable[[Tensor], Tensor] | None = None
    _tables: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict, init=False)

    def unroll(self, z: Tensor, actions: Tensor, rng: Generator | None, follow_prior: bool = False) -> Trajectories:
        """z[B,Z], actions[B,N,H,A] -> every candidate on every member. With no `rng`, each member's mean."""
        noise = None
        if rng is not None:
            actions = self.actions.break_ties(actions, rng)
            if self.sample_noise:
                # One draw serves all N candidates, so luck cancels out of their ranking.
                shape = (actions.shape[2], self.members, z.shape[0], self.particles, z.shape[1])
                noise = torch.randn(shape, generator=rng, device=z.device)
        paths = self.rollout(z, actions, noise, follow_prior)
        if self.reward is None and self.termination is None:
            return paths
        values = self.actions.decode(paths.actions)
        rewards, terminated = self.relabel(paths.states[:-1], values, paths.states[1:], paths.rewards, paths.terminated)
        end_rewards = paths.end_rewards if self.reward is None else rewards
        return paths._replace(rewards=rewards, end_rewards=end_rewards, terminated=terminated)

    def relabel(
        self, obs: Tensor, values: Tensor, next_obs: Tensor, rewards: Tensor, terminated: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Replace rewards[*] and terminated[*] by the user's functions of obs[*,Z], values[*,V], next_obs[*,Z]."""
        rows = [x.flatten(0, -2) for x in (obs, values, next_obs)]
        if self.reward is not None:
            rewards = self.reward(*rows).float().reshape(rewards.shape)
        if self.termination is not None:
            terminated = (self.termination(*rows) != 0).float().reshape(terminated.shape)
        return rewards, terminated

    def score(self, paths: Trajectories, curiosity: float = 0.0, ceiling: Tensor | None = None) -> Tensor:
        """-> returns[B,N], averaged over members and particles. `curiosity` weighs their disagreement.

        The terminal value counts up to `ceiling`.
        A terminating step is paid and nothing after it is. Masks select, since 0 * NaN is NaN.
        """
        horizon, *rows = paths.rewards.shape
        earlier, discounts = self._tables_for(horizon, paths.rewards.device)
        rewards, dead = paths.rewards, None
        if not rewards.is_cpu or paths.terminated.numpy().any():  # on a CPU, looking costs less than masking
            terminated = paths.terminated.reshape(horizon, -1)
            dead = (earlier @ terminated).bool().view(-1, *rows)
            end_rewards = paths.end_rewards + self.terminal_reward if self.terminal_reward else paths.end_rewards
            rewards = torch.where(terminated.bool().view(-1, *rows), end_rewards, rewards)
        if curiosity and self.disagreement is not None and self.members > 1:
            rewards = rewards.add(self.disagreement(paths.states), alpha=curiosity)
        returns = (discounts * (rewards if dead is None else rewards.masked_fill_(dead[:-1], 0))).sum(0)
        if self.value is not None:
            last = self.value(paths.states[-1])
            last = last if ceiling is None else last.clamp_max(ceiling)
            returns.add_(last if dead is None else last.masked_fill(dead[-1], 0), alpha=self.discount**horizon)
        return returns[0, :, 0] if rows[0] == rows[2] == 1 else returns.mean((0, 2))

    def _tables_for(self, horizon: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """[H+1,H] that sums the steps before each one (far faster than cumsum), and discounts[H,1,1,1,1]."""
        if horizon not in self._tables:
            steps = torch.arange(horizon + 1, device=device)
            discounts = (self.discount ** steps[:-1].double()).float().view(-1, 1, 1, 1, 1)
            self._tables[horizon] = (steps[:, None] > steps[:-1]).float(), discounts
        return self._tables[horizon]
