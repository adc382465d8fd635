"""From action sequences to the steps that they would bring."""

from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from rlloop.envs.actions import Actions
from rlloop.problem.problem import Goal
from rlloop.protocols import Model, Rollout, Trajectories

_FURTHER = [2.0**n - 1 for n in range(12)]  # how far a rollout is carried on, in its own lengths
_HALVINGS = 12


@dataclass
class Imagination:
    model: Model
    actions: Actions
    goal: Goal
    rollout: Rollout
    reference: Rollout  # runs where gradients are asked for
    particles: int = 1
    sample_noise: bool = False

    def noise(self, z: Tensor, horizon: int, rng: Generator) -> Tensor | None:
        """[H,E,B,P,Z]. One draw serves all candidates, so luck cancels out of their ranking."""
        shape = (horizon, self.model.members, z.shape[0], self.particles, z.shape[1])
        return torch.randn(shape, generator=rng, dtype=z.dtype, device=z.device) if self.sample_noise else None

    def unroll(
        self,
        z: Tensor,
        actions: Tensor,
        rng: Generator | None,
        follow_actor: bool = False,
        previous: Tensor | None = None,
    ) -> Trajectories:
        """z[B,Z], actions[B,N,H,A] -> every candidate on every member. previous[B,V] is the last action.

        With no `rng` it is a forecast: each member's mean, and with no `previous` either, no cost of moving.
        """
        noise = None
        if rng is not None:
            actions, noise = self.actions.break_ties(actions, rng), self.noise(z, actions.shape[2], rng)
        paths = (self.reference if actions.requires_grad else self.rollout)(z, actions, noise, follow_actor)
        if self.goal.has_functions:
            paths = self.goal.imagined(paths, self.model.output(paths.states), self.actions.decode(paths.actions))
        if self.goal.move_cost is not None and (rng is not None or previous is not None):
            paths = self.goal.charged(paths, self.actions.decode(paths.actions), previous)
        return paths

    def forecast(self, z: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """z[B,Z], actions[B,H,V] -> each member's mean obs[E,B,H+1,O], rewards[E,B,H] and terminated[E,B,H]."""
        paths = self.unroll(z, self.actions.encode(actions)[:, None], None)
        ended = paths.terminated > 0
        columns = (self.model.output(paths.states), paths.end_rewards.where(ended, paths.rewards), ended)
        obs, rewards, ended = (column[:, :, :, 0, 0].movedim(0, 2) for column in columns)
        return obs, rewards, ended

    @torch.no_grad()
    def stranded(self, paths: Trajectories) -> Tensor | None:
        """Steps spent where the user's function ends episodes, [E,B,P,N], for the envs that are already there.

        For them every plan ends at once, so returns cannot show the way out. A rollout that is still inside at its
        end is carried on in a straight line, so a way out that is longer than the horizon shows too.
        """
        obs, actions = self.model.output(paths.states), self.actions.decode(paths.actions)
        inside = self.goal.ends(obs[0], actions[0], obs[0]).maximum(paths.terminated[0])
        stranded = (inside.mean((0, 2)) > 0.5).all(1)
        if not (torch.compiler.is_exporting() or stranded.any()):
            return None

        def still_inside(lengths: Tensor) -> Tensor:
            further = obs[-1] + lengths[..., None] * (obs[-1] - obs[0])
            return self.goal.ends(further, actions[-1], further) > 0

        # Between `low`, which is inside, and `high`, which is not: first by doubling, and then by halving.
        low, high = (torch.full_like(inside, length) for length in (0, _FURTHER[-1]))
        for attempt in (*(torch.full_like(inside, length) for length in _FURTHER), *[None] * _HALVINGS):
            middle = (low + high) / 2 if attempt is None else attempt.minimum(high)
            stays = still_inside(middle) & (middle < high)
            low, high = middle.where(stays, low), high.where(stays, middle)
        return (paths.terminated.sum(0) + paths.terminated[-1] * high * len(actions)) * stranded.view(-1, 1, 1)
