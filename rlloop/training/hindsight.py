"""Goal relabelling: hindsight experience replay for the critics (Andrychowicz et al., 2017), and more for the model."""

import math

import torch
from torch import Generator, Tensor

from rlloop.envs.goals import Goals, warn_unrelabelled
from rlloop.protocols import Sampler, Steps

_REPLAYED, _SCATTERED = 0.8, 0.5  # the shares of the critics' and of the model's rows that get another goal
_REACHED = 0.2  # in place of the first, where that goal is reached already: such rows would crowd out the rest
_POOL = 16_384  # rows that a round draws from
_UNEXPLAINED = 0.3  # the most of the rewards' size that `compute_reward` may leave out


class Hindsight:
    def __init__(self, goals: Goals, action_repeat: int) -> None:
        self._goals, self._repeat = goals, action_repeat
        self._state = torch.tensor([0, 0, -math.inf, -math.inf], dtype=torch.float64)
        # Sums over the steps that went on; and the best that `compute_reward` gave at those, and at terminations.
        self._unexplained, self._size, self._best_going, self._best_end = self._state

    def tensors(self) -> dict[str, Tensor]:
        return {"state": self._state}

    @property
    def applies(self) -> bool:
        return bool(self._unexplained <= _UNEXPLAINED * self._size)

    def observe(self, source: Sampler) -> None:
        """Call it once for each row. It checks the rewards, and finds whether reaching a goal ends an episode."""
        applied, goals = self.applies, self._goals
        for steps in source.pieces(4096):
            own = goals.reward(steps.next_states[:, goals.achieved], steps.states[:, goals.desired]).cpu()
            rewards, going = steps.rewards.cpu(), steps.dones.cpu() == 0
            self._unexplained += (rewards - self._repeat * own)[going].abs().sum()
            self._size += rewards[going].abs().sum()
            self._best_going.clamp_(min=own.where(going, -math.inf).max())
            self._best_end.clamp_(min=own.where(~going & steps.known.cpu(), -math.inf).max())
        if applied and not self.applies:
            warn_unrelabelled("its rewards are not those of compute_reward")

    def focused(self, source: Sampler, rng: Generator) -> Sampler:
        """Half of its rows come before the achieved goal moves. An object that nothing touches teaches nothing."""
        if not self.applies:
            return source
        goals, rows = self._goals, source.draw((min(len(source), _POOL if self._goals.batched else _POOL // 16),), rng)
        here = source.rows(rows).states[:, goals.achieved]
        there = source.rows(source.later(rows, rng)).next_states[:, goals.achieved]
        moving = rows[(goals.reward(here, there) < goals.reward(there, there))[:, 0]]
        return source.subset(torch.cat([rows, moving.repeat(len(rows) // len(moving))])) if len(moving) else source

    def replayed(self, steps: Steps, source: Sampler, rng: Generator) -> Steps:
        """Windows[M,L,*], most of them for a goal that their episode went on to achieve."""
        assert steps.rows is not None
        later = source.rows(source.later(steps.rows[:, 0, 0], rng)).next_states[:, None, self._goals.achieved]
        here = steps.states[:, :1, self._goals.achieved]
        unreached = self._goals.reward(here, later) < self._goals.reward(later, later)
        return self._aimed(steps, later, _uniform(later, rng) < torch.where(unreached, _REPLAYED, _REACHED))

    def scattered(self, steps: Steps, rng: Generator) -> Steps:
        """Rows[M,*], some for a goal near where they are. A goal from their future would give the next state away."""
        goals, here = self._goals, steps.states[:, self._goals.achieved]
        others = torch.cat([here, steps.states[:, goals.desired]])
        other = others[(_uniform(here, rng)[:, 0] * len(others)).long().clamp_max(len(others) - 1)]
        return self._aimed(steps, here.lerp(other, _uniform(here, rng).square()), _uniform(here, rng) < _SCATTERED)

    def _aimed(self, steps: Steps, goal: Tensor, chosen: Tensor) -> Steps:
        """With goal[M,*,G] where chosen[M,*,1], and the rewards and ends that follow."""
        if not self.applies:
            return steps
        goals, chosen = self._goals, chosen & steps.known.all(1, keepdim=True)
        achieved, own = steps.next_states[..., goals.achieved], steps.states[..., goals.desired]
        old, new = goals.reward(achieved, own), goals.reward(achieved, goal.where(chosen, own))
        dones = steps.dones
        if self._best_end > (best := float(self._best_going)):
            dones = ((new > best) | ((dones > 0) & (old <= best))).float().where(chosen, dones)

        def moved(obs: Tensor, to: Tensor, where: Tensor) -> Tensor:
            obs = obs.clone()
            obs[..., goals.desired] = to.where(where & ~obs[..., :1].isnan(), obs[..., goals.desired])
            return obs

        return steps._replace(
            states=moved(steps.states, goal, chosen),
            next_states=moved(steps.next_states, goal, chosen),
            past=None if steps.past is None else moved(steps.past, goal[..., None, :], chosen[..., None]),
            rewards=steps.rewards + self._repeat * (new - old),
            dones=dones,
        )


def _uniform(rows: Tensor, rng: Generator) -> Tensor:
    """rows[*,K] -> [*,1]"""
    return torch.rand(*rows.shape[:-1], 1, generator=rng, device=rng.device).to(rows.device)
