"""The ensemble for an env that hides its velocities."""

import torch
from torch import Tensor

from rlloop.envs.actions import Actions
from rlloop.models.ensemble import Ensemble
from rlloop.models.mlp import MLP
from rlloop.models.modules import Modules


class Stacked(Ensemble):
    """A state is the observation, its last changes and the last actions, newest first, with zeros before the first.

    Changes, since a network would hardly see a small difference between two readings. The members predict the whole
    state, as if the env showed it.
    """

    def __init__(self, observed: int, history: int, actions: Actions, net: MLP | Modules) -> None:
        super().__init__(self.size(observed, history, actions.size), net)
        self.history, self._actions = history, actions
        self._sizes = [observed, (history - 1) * observed, (history - 1) * actions.size]

    @staticmethod
    def size(observed: int, history: int, action_size: int) -> int:
        return history * observed + (history - 1) * action_size

    def initial(self, batch: int) -> Tensor:
        return self.can_end.new_zeros(batch, self.state_size)

    def observe(self, carry: Tensor, obs: Tensor, previous_action: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        before, *older = carry.split(self._sizes, 1)
        newest = (obs - before, self._actions.encode(previous_action.nan_to_num()))
        lags = torch.cat([torch.cat(pair, 1)[:, : pair[1].shape[1]] for pair in zip(newest, older, strict=True)], 1)
        z = torch.cat([obs, lags.masked_fill(first[:, None], 0)], 1)
        return z, z

    def recall(self, obs: Tensor, past: Tensor | None) -> Tensor:
        size = self._sizes[0]
        if past is None:
            return torch.cat([obs, obs.new_zeros(len(obs), self.state_size - size)], 1)
        lags = (-torch.cat([obs[:, None], past[..., :size]], 1).diff(dim=1), self._actions.encode(past[..., size:]))
        return torch.cat([obs, *(x.masked_fill(past[..., :1].isnan(), 0).flatten(1) for x in lags)], 1)

    def output(self, z: Tensor) -> Tensor:
        return z[..., : self._sizes[0]]
