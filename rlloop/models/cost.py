"""The expected cost of a step, learned from `info["cost"]`."""

import torch
from torch import Tensor

from rlloop.envs.actions import Actions
from rlloop.models.ensemble import Ensemble
from rlloop.models.mlp import MLP

HIDDEN = (64, 64)


class CostModel:
    """`net` maps a standardised observation, a normalised action and the next observation to the cost over `scale`."""

    def __init__(self, model: Ensemble, actions: Actions, net: MLP) -> None:
        self._model, self._actions, self.net = model, actions, net
        self.scale = net.params.new_zeros(())  # the usual size of a cost that is not 0
        self.rows = net.params.new_zeros(())  # that it has learned from

    def tensors(self) -> dict[str, Tensor]:
        return {"params": self.net.params, "scale": self.scale, "rows": self.rows}

    def __call__(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        """obs[*,O], action[*,V], next_obs[*,O] -> [*]"""
        return self.net(self.inputs(obs, action, next_obs).flatten(0, -2).T).view(obs.shape[:-1]) * self.scale

    def inputs(self, obs: Tensor, action: Tensor, next_obs: Tensor) -> Tensor:
        """-> [*,2O+A]"""
        mean, inverse = map(self._model.output, (self._model.inputs.mean, self._model.inputs.inverse))
        return torch.cat([(obs - mean) * inverse, self._actions.encode(action), (next_obs - mean) * inverse], -1)
