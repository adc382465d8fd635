"""From action sequences to the steps that they would bring, by trajectory sampling (TS-inf; Chua et al., 2018)."""

from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from rlloop.envs.actions import Actions
from rlloop.problem.costs import Transition
from rlloop.problem.problem import Problem
from rlloop.protocols import Context, Model, Rollout, Trajectories
from rlloop.support.machine import readable

NO_CONTEXT = Context()


@dataclass
class Imagination:
    model: Model
    actions: Actions
    problem: Problem
    rollout: Rollout
    reference: Rollout  # runs where gradients are asked for
    output_rollout: Rollout  # its states may hold only the observation
    particles: int = 1
    sample_noise: bool | Tensor = False  # or a flag[1] of 0 or 1, which may change in place

    @property
    def noisy(self) -> bool:
        """Whether to draw noise. A flag on a GPU is not read, and scales the noise instead."""
        flag = self.sample_noise
        return (isinstance(flag, Tensor) and not readable(flag)) or bool(flag)

    def noise(self, z: Tensor, horizon: int, rng: Generator) -> Tensor | None:
        """[H,E,B,P,Z]. Candidates share these common random numbers, so noise cancels out of their ranking."""
        if not self.noisy:
            return None
        shape = (horizon, self.model.members, z.shape[0], self.particles, z.shape[1])
        noise = torch.randn(shape, generator=rng, dtype=z.dtype, device=z.device)
        return noise * self.sample_noise if isinstance(self.sample_noise, Tensor) else noise

    def unroll(
        self,
        z: Tensor,
        actions: Tensor,
        rng: Generator | None,
        follow_actor: bool = False,
        context: Context = NO_CONTEXT,
        whole: bool = True,
    ) -> Trajectories:
        """z[B,Z], normalised actions[B,N,H,A] -> every candidate on every member.

        With no `rng` it is a forecast: each member's mean, and with no previous action either, no cost of moving.
        Unless `whole`, the states may hold only the observation.
        """
        noise = None
        if rng is not None:
            actions, noise = self.actions.break_ties(actions, rng), self.noise(z, actions.shape[2], rng)
        rollout = self.reference if actions.requires_grad else self.rollout if whole else self.output_rollout
        paths = rollout(z, actions, noise, follow_actor, context.preview)
        if not self.problem.costs and self.problem.termination is None:
            return paths
        step = self.transitions(paths)
        if context.ramp is not None:
            step = step._replace(obs=step.obs.clamp(*context.ramp[:, :, None, :, None, None]))
        if rng is not None or context.previous is not None:
            start = step.action[:1] if context.previous is None else context.previous[:, None, None]
            start = torch.where(start.isnan(), step.action[:1], start)
            step = step._replace(previous_action=torch.cat([start, step.action[:-1]]))
        return self.problem.imagined(paths, step)

    def transitions(self, paths: Trajectories) -> Transition:
        """[H,E,B,P,N,*], with no moves."""
        obs, actions = self.model.output(paths.states), self.actions.decode(paths.actions)
        return Transition(obs[:-1], actions, obs[1:], actions)

    def forecast(self, z: Tensor, actions: Tensor, context: Context = NO_CONTEXT) -> tuple[Tensor, Tensor, Tensor]:
        """z[B,Z], actions[B,H,V] -> each member's mean obs[E,B,H+1,O], rewards[E,B,H] and terminated[E,B,H]."""
        paths = self.unroll(z, self.actions.encode(actions)[:, None], None, context=context)
        ended = paths.terminated > 0
        columns = (self.model.output(paths.states), paths.end_rewards.where(ended, paths.rewards), ended)
        obs, rewards, ended = (column[:, :, :, 0, 0].movedim(0, 2) for column in columns)
        return obs, rewards, ended
