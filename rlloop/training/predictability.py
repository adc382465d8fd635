"""How predictable each observation is. It sizes imagined rollouts, and keeps erratic columns from swamping the rest."""

import torch
from torch import Tensor

from rlloop.models.ensemble import Ensemble

_RATE, _WEIGHTS_RATE = 0.02, 0.1  # of the running sums, and of the weights, at each round
_TOLERATED = 2.0  # columns of pure noise that do no harm
_ALIKE = 1.1  # the ratio within which two columns' errors count as equal
_FLOOR = 0.003  # of a weight: not 0, so that a network can still learn to use the column
_RISE = 1.2  # the most by which a weight is multiplied in a round
_LOW = 0.01  # a weight below this does not rise again: trained networks would get an input a hundred times as large
_WILD = 3.0  # the most that a round's squared error counts, in variances
_UNMEASURED = 0.15  # the error that stands until there is one


class Predictability:
    """A column's unexplained share is its held-out squared error one step ahead, over its variance."""

    def __init__(self, model: Ensemble, continuous: Tensor) -> None:
        """continuous[O] is false for one-hots, which a Gaussian does not describe."""
        self._model, self._continuous = model, continuous
        self._sums = model.can_end.new_zeros(2, len(continuous))  # squared errors, and squared distances from the mean
        self.loss_weights = model.can_end.new_ones(model.heads.outputs, 1)  # of each model output's gradient
        self._weights = self.loss_weights[model.heads.change, 0]

    def tensors(self) -> dict[str, Tensor]:
        return {"loss_weights": self.loss_weights, "sums": self._sums}

    @property
    def error(self) -> float:
        """The root of the mean unexplained share, by the columns' weights."""
        unexplained = self._unexplained() if self._sums.any() else torch.full_like(self._weights, _UNMEASURED**2)
        varied = self._sums[1] > 0  # a constant is no proof of a good model
        counts = self._weights.square() * (varied | ~varied.any())
        return float(((unexplained.where(self._continuous, 1.0) * counts).sum() / counts.sum()).sqrt())

    def measure(self, predicted: Tensor, real: Tensor, known: Tensor) -> None:
        """Of the next observations[M,O], on rows that the model has not trained on, where known[M,1]."""
        mean = self._model.inputs.mean[: real.shape[1]]
        squares = torch.stack([predicted - real, real - mean]).square().where(known, 0).mean(1)
        squares = squares.nan_to_num(0, 0)
        # When a column that stood still first moves, every prediction is wild. That must not outweigh all later rounds.
        squares[0].clamp_(max=_WILD * squares[1].maximum(self._sums[1]))
        self._sums.lerp_(squares, _RATE)

    def reweigh(self) -> None:
        """Scales the inputs, and the outputs' gradients. Call it after each update of the normalisers, which undoes it.

        Once normalised, dozens of contact forces would drown a body's pose. A few noisy columns are left as they are.
        Only those that are no worse count against a column, so that adding noise never hides a useful one.
        """
        model, unexplained = self._model, self._unexplained() * self._continuous
        ranked = unexplained.sort().values
        noise = ranked.square().cumsum(0)[torch.searchsorted(ranked, _ALIKE * unexplained, right=True) - 1]
        excess = (noise / _TOLERATED - 1).clamp_min(0)
        wanted = 1 / (1 + (excess * unexplained**3) ** 2)
        wanted = (wanted / wanted.max()).clamp_min(_FLOOR)
        highest = self._weights * torch.where(self._weights > _LOW, _RISE, 1.0)
        self._weights.lerp_(wanted, _WEIGHTS_RATE).clamp_(max=highest)
        self.loss_weights[model.heads.change_spreads, 0] = self._weights
        std = model.inputs.std[model.heads.change]
        model.inputs.inverse[model.heads.change] = (self._weights / std).where(std > 0, self._weights)

    def adopt(self) -> None:
        """Takes the weights by which a trained model's inputs are scaled already."""
        std, inverse = (x[self._model.heads.change] for x in (self._model.inputs.std, self._model.inputs.inverse))
        self._weights.copy_((std * inverse).where(std > 0, inverse))

    def _unexplained(self) -> Tensor:
        return (self._sums[0] / self._sums[1]).nan_to_num(0, 1).clamp_max(1)
