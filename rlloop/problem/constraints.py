"""How far a rollout goes past the user's limits."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from rlloop.envs.actions import Actions
from rlloop.protocols import Model, Trajectories, TransitionFunction


@dataclass
class Limits:
    model: Model
    actions: Actions
    low: Tensor  # [O], infinite where there is none
    high: Tensor
    function: TransitionFunction | None  # -> [M] or [M,K]; above 0 is a violation
    margins: Callable[[int], Tensor]  # H -> [H,O], the forecast's error at the accepted risk
    units: Callable[[], Tensor]  # -> [O], one over each column's usual size

    def __call__(self, paths: Trajectories) -> Tensor:
        """-> the violation[E,B,P,N], summed over the steps up to any termination."""
        obs, horizon = self.model.output(paths.states), len(paths.actions)
        margin = self.margins(horizon).view(horizon, 1, 1, 1, 1, -1)
        beyond = torch.maximum(obs[1:] + margin - self.high, self.low - obs[1:] + margin)
        violation = (beyond.clamp_min(0) * self.units()).sum(-1)
        if self.function is not None:
            before, action = (x.flatten(0, -2) for x in (obs[:-1], self.actions.decode(paths.actions)))
            sides = [self.function(before, action, (obs[1:] + side).flatten(0, -2)) for side in (margin, -margin)]
            violation = violation + torch.maximum(*(side.float() for side in sides)).clamp_min(0).view(
                *violation.shape, -1
            ).sum(-1)
        return violation.where(paths.terminated.cumsum(0) == paths.terminated, 0).sum(0)

    def slack(self, z: Tensor, normalised: Tensor) -> Tensor:
        """z[B,Z], normalised[B,A] -> how far each limit is from being broken now, [B,K]."""
        obs = self.model.output(z)
        own = (
            [-self.function(obs, self.actions.decode(normalised), obs).float().view(len(z), -1)]
            if self.function
            else []
        )
        return torch.cat([self.high - obs, obs - self.low, *own], 1)
