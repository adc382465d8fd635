"""The terminal value and the policy prior."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Generator, Tensor

from rlloop.models.ensemble import Ensemble
from rlloop.models.mlp import MLP


class Value:
    """Two critics and a deterministic policy, on the ensemble's normalised states.

    With `of_actions`, the critics also take an action, and a state's value is that of the prior's action there.
    """

    def __init__(
        self,
        model: Ensemble,
        action_size: int,
        hidden: Sequence[int],
        rng: Generator,
        twin: Callable[[MLP], MLP],
        pessimism: float = 1.0,
        of_actions: bool = False,
    ) -> None:
        self.normalise, self.of_actions, device = model.normalise, of_actions, model.device
        self._pessimism, self._can_end = pessimism, model.can_end
        sizes = [model.state_size + of_actions * action_size, *hidden, 1]
        self.critics = twin(MLP.random(2, sizes, device, rng, norm=of_actions))
        self.prior = twin(MLP.random(1, [model.state_size, *hidden, action_size], device, rng))
        self._units = self.prior.params.new_tensor([0.0, 0.0, math.inf, -math.inf])
        # A value is centre + scale * output, within the range [low, high] that real rewards allow.
        self.centre, self.scale, self.low, self.high = self._units

    def tensors(self) -> dict[str, Tensor]:
        return {"critics": self.critics.params, "prior": self.prior.params, "units": self._units}

    def __call__(self, z: Tensor) -> Tensor:
        """z[*,Z] -> [*]"""
        inputs = self.normalise(z).flatten(0, -2).T
        if self.of_actions:
            inputs = torch.cat([inputs, self.prior(inputs)[0].clamp(-1, 1)])
        return self.read(self.critics(inputs)).view(z.shape[:-1])

    def read(self, outputs: Tensor) -> Tensor:
        """Critics' outputs[2,1,M] -> values[M], from their mean at a pessimism of 0 to the lower one at 1.

        The planner seeks out overestimates. Once episodes can end, those are costly, and the lower one always counts.
        """
        output = torch.minimum(*outputs[:, 0])
        if self._pessimism < 1:
            output = outputs[:, 0].mean(0).lerp(output, self._can_end.clamp_min(self._pessimism))
        value = torch.addcmul(self.centre, output, self.scale)
        return value.clamp(self.low, self.high).where(self.low <= self.high, 0.0)

    def ceiling(self) -> Tensor:
        """Values above this are too near the best possible to tell apart, and a planner would chase their errors."""
        return (self.high - 0.5 * self.scale).maximum(self.low).where(self.low <= self.high, 0.0)

    def act(self, z: Tensor) -> Tensor:
        """z[*,Z] -> [*,A], before snapping."""
        return self.prior(self.normalise(z).flatten(0, -2).T)[0].T.unflatten(0, z.shape[:-1])

    def widen_range(self, rewards: Tensor, dones: Tensor, discount: float) -> None:
        """Any return is a weighted mean of the rewards' worth if paid for ever, and of an end's reward."""
        going = 1 - dones
        worth = rewards / (1 - going * discount)
        usual = (worth * going).sum() / going.sum().clamp_min(1)
        self.centre.copy_(self.centre.where(self.low <= self.high, usual))
        self.low.clamp_(max=worth.min())
        self.high.clamp_(min=worth.max())

    def rescale(self, targets: Tensor, *copies: MLP, steps: int = 1) -> None:
        """Keep the targets near unit size in any units, without changing the critics' values or `copies`' (PopArt)."""
        rate = 0.01 * steps
        centre = self.centre.lerp(targets.mean(), rate)
        variance = self.scale.square().lerp((targets - centre).square().mean(), rate)
        scale = variance.sqrt().clamp_min(1e-6 * centre.abs() + 1e-15)
        for net in (self.critics, *copies):
            weight, bias = net.layers[-1]
            weight.mul_(self.scale / scale)
            bias.mul_(self.scale).add_(self.centre - centre).div_(scale)
        self.centre.copy_(centre)
        self.scale.copy_(scale)


def pushes(shape: tuple[int, ...], rng: Generator, device: torch.device) -> Tensor:
    """Random offsets [*,A] from the prior's action, sized from 0.06 to 2: the useful size depends on the task."""
    sizes = torch.rand(*shape[:-1], 1, generator=rng, dtype=torch.float32, device=device).mul_(math.log(0.03)).exp_()
    return torch.randn(shape, generator=rng, dtype=torch.float32, device=device).mul_(2 * sizes)
