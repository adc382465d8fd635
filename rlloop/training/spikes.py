"""Keeps dozens of erratic observations, such as contact forces, from swamping the rest."""

import torch
from torch import Tensor

from rlloop.models.ensemble import Ensemble
from rlloop.models.moments import Moments
from rlloop.support.state import nest

_MANY = 12  # fewer spiky columns do no harm, and may matter
_QUIET = 0.03  # not 0, so that a network can still learn to listen


class Spikes:
    """A column is spiky if it often stands still, and otherwise jumps by as much as it ever varies."""

    def __init__(self, model: Ensemble) -> None:
        self._model, device = model, model.device
        self._jumps = Moments(model.state_size, device)
        self.loss_weights = model.can_end.new_ones(model.heads.outputs, 1)  # of each model output's gradient

    def tensors(self) -> dict[str, Tensor]:
        return {"loss_weights": self.loss_weights} | nest(jumps=self._jumps.tensors())

    def downweight(self, changes: Tensor) -> None:
        """Take in changes[M,Z]. Call it after each update of the model's normalisers, which undoes it."""
        model, jumps, heads = self._model, self._jumps, self._model.heads
        jumps.update(changes.abs(), changes != 0)
        still = jumps.count < 0.7 * model.targets.count[heads.change]
        erratic = model.targets.std[heads.change] > 0.5 * model.inputs.std
        graded = jumps.std > 0.01 * jumps.mean  # flags and one-hots always jump by the same amount
        spiky = still & erratic & graded
        spiky &= spiky.sum() >= _MANY
        model.inputs.inverse.copy_((_QUIET / jumps.mean).where(spiky, model.inputs.inverse))
        self.loss_weights[heads.change, 0] = self.loss_weights[heads.change_spreads, 0] = torch.where(
            spiky, _QUIET, 1.0
        )
