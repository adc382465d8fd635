"""Autograd and AdamW: trains any network on any loss."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from rlloop.protocols import Loss, Network

BETAS, EPSILON = (0.9, 0.99), 1e-10


class AutogradOptimiser:
    """All of its state is tensors that change in place."""

    def __init__(self, net: Network, weight_decay: float) -> None:
        self.net, self.weight_decay = net, weight_decay
        self.grad = torch.zeros_like(net.params)
        self.moments = net.params.new_zeros(2, len(net.params))
        self.steps = net.params.new_zeros(())

    def tensors(self) -> dict[str, Tensor]:
        return {"moments": self.moments, "steps": self.steps}

    def step(self, loss: Loss, inputs: Tensor, *given: Any, rate: Tensor) -> Tensor:
        figure = self.differentiate(loss, inputs, *given)
        self.descend(rate)
        return figure

    def differentiate(self, loss: Loss, inputs: Tensor, *given: Any) -> Tensor:
        """Sets `grad`, and gives the loss's figure."""
        with torch.enable_grad(), self.net.training() as weights:
            total, figure = loss(self.net(inputs), *given)
            grads = torch.autograd.grad(total, weights, materialize_grads=True)
        torch.cat([grad.flatten() for grad in grads], out=self.grad)
        return figure.detach()

    def descend(self, rate: Tensor) -> None:
        mean, square = self.moments
        settings: Any = {"beta1": BETAS[0], "beta2": BETAS[1], "eps": EPSILON, "weight_decay": self.weight_decay}
        settings |= {"lr": float(rate), "amsgrad": False, "maximize": False, "foreach": False}
        adamw([self.net.params], [self.grad], [mean], [square], [], [self.steps], **settings)


def falling_rates(top: float, steps: int, device: torch.device) -> Tensor:
    """[steps] learning rates for one round. They fall, so that the planner always gets settled weights."""
    return torch.linspace(1, 0.05, steps, dtype=torch.float32, device=device) * top
