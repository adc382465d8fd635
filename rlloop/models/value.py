"""The terminal value and the policy prior."""

import math
from collections.abc import Sequence

import torch
from torch import Generator, Tensor

from rlloop.models.ensemble import Ensemble
from rlloop.models.mlp import MLP


class Value:
    """Two critics and a deterministic policy, on the ensemble's normalised states."""

    def __init__(self, model: Ensemble, action_size: int, hidden: Sequence[int], rng: Generator) -> None:
        device = model.net.params.device
        self.normalise = model.normalise
        self.critics = MLP(2, [model.state_size, *hidden, 1], device, rng)
        self.prior = MLP(1, [model.state_size, *hidden, action_size], device, rng)
        self._units = torch.tensor([0.0, 0.0, math.inf, -math.inf], device=device)
        # A value is centre + scale * output, within the range [low, high] that real rewards allow.
        self.centre, self.scale, self.low, self.high = self._units

    def tensors(self) -> dict[str, Tensor]:
        return {"critics": self.critics.params, "prior": self.prior.params, "units": self._units}

    def __call__(self, z: Tensor) -> Tensor:
        """z[*,Z] -> [*]. The lower critic counts, since the planner seeks out overestimates."""
        outputs = self.critics(self.normalise(z).flatten(0, -2).T)
        value = torch.addcmul(self.centre, torch.minimum(*outputs[:, 0]), self.scale)
        return value.clamp(self.low, self.high).where(self.low <= self.high, 0.0).view(z.shape[:-1])

    def ceiling(self) -> Tensor:
        """Values above this are too near the best possible to tell apart, and a planner would chase their errors."""
        return (self.high - 0.5 * self.scale).maximum(self.low).where(self.low <= self.high, 0.0)

    def act(self, z: Tensor) -> Tensor:
        """z[*,Z] -> [*,A], before snapping."""
        return self.prior(self.normalise(z).flatten(0, -2).T)[0].T.unflatten(0, z.shape[:-1])


def pushes(shape: tuple[int, ...], rng: Generator, device: torch.device) -> Tensor:
    """Random offsets [*,A] from the prior's action, sized from 0.06 to 2: the useful size depends on the task."""
    sizes = torch.rand(*shape[:-1], 1, generator=rng, device=device).mul_(math.log(0.03)).exp_()
    return torch.randn(shape, generator=rng, device=device).mul_(2 * sizes)
