"""From rollouts to scores: the one place that masks, discounts and bootstraps."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from rlloop.agent.actor_critic import ActorCritic
from rlloop.agent.imagination import NO_CONTEXT
from rlloop.agent.violations import Violations
from rlloop.problem.problem import Problem
from rlloop.protocols import Context, Later, Trajectories
from rlloop.support.machine import readable

TIE = 1e-3  # the least cost of leaving the actor's plan, in standard deviations of the value


@dataclass
class ExpectedReturn:
    """It is differentiable wherever its rollouts are.

    `optimism` weighs the members' disagreement: above 0 as a bonus while collecting, and below 0 as a penalty offline,
    as in MOPO (Yu et al., 2020).
    """

    problem: Problem
    value: ActorCritic | None = None
    disagreement: Callable[[Tensor], Tensor] | None = None
    violations: Violations | None = None
    _tables: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict, init=False)

    def __call__(
        self, paths: Trajectories, optimism: float = 0.0, capped: bool = False, context: Context = NO_CONTEXT
    ) -> Tensor:
        """-> scores[B,N], by violation and then by return. With `capped`, the value counts up to its ceiling."""
        returns = _mean(self.particles(paths, optimism, capped))
        if self.violations is None or (violation := self.violations(paths, context)) is None:
            return returns
        # Any violation outweighs any difference of returns, and of the tie-breaks that are added to them.
        size = returns.detach().nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
        return returns - violation * (2 * size + (self.value.scale if self.value else 0) + 1e-20)

    def returns(self, paths: Trajectories, optimism: float = 0.0, later: Later | None = None) -> Tensor:
        """-> [B,N], the mean over members and particles. `later` stands in for the value."""
        return _mean(self.particles(paths, optimism, later=later))

    def particles(
        self, paths: Trajectories, optimism: float = 0.0, capped: bool = False, later: Later | None = None
    ) -> Tensor:
        """-> each particle's return, [E,B,P,N].

        A terminating step is paid and nothing after it is. Masks select, since 0 * NaN is NaN.
        """
        horizon, *rows = paths.rewards.shape
        earlier, discounts = self._tables_for(horizon, paths.rewards.device)
        rewards, dead = paths.rewards, None
        if not readable(rewards) or paths.terminated.numpy().any():  # on a CPU, looking costs less than masking
            terminated = paths.terminated.reshape(horizon, -1)
            dead = (earlier @ terminated).bool().view(-1, *rows)
            rewards = torch.where(terminated.bool().view(-1, *rows), self.problem.at_ends(paths.end_rewards), rewards)
        if optimism and self.disagreement is not None:
            rewards = rewards.add(self.disagreement(paths.states), alpha=optimism)
        returns = (discounts * (rewards if dead is None else rewards.masked_fill_(dead[:-1], 0))).sum(0)
        if self.value is not None:
            last = (later or self.value)(paths.states[-1])
            last = last.clamp_max(self.value.ceiling) if capped else last
            returns.add_(last if dead is None else last.masked_fill(dead[-1], 0), alpha=self.problem.discount**horizon)
        return returns

    def _tables_for(self, horizon: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """[H+1,H] that sums the steps before each one (far faster than cumsum), and discounts[H,1,1,1,1]."""
        if horizon not in self._tables:
            steps = torch.arange(horizon + 1, device=device)
            discounts = (self.problem.discount ** steps[:-1].double()).float().view(-1, 1, 1, 1, 1)
            self._tables[horizon] = (steps[:, None] > steps[:-1]).float(), discounts
        return self._tables[horizon]


def _mean(particles: Tensor) -> Tensor:
    """[E,B,P,N] -> [B,N]"""
    return particles[0, :, 0] if particles.shape[0] == particles.shape[2] == 1 else particles.mean((0, 2))
