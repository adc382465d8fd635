"""The losses' gradients at a network's outputs, written out.

Each takes its loss's arguments, and gives that gradient and the loss's figure. A loss that has none here trains by
autograd.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlloop.models.ensemble import LOG_STD_LOW, LOG_STD_SPAN
from rlloop.protocols import Loss
from rlloop.training import losses


def _dynamics(
    out: Tensor, targets: Tensor, dones: Tensor, weights: Tensor, loss_weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    mean, logit, raw = out.split([targets.shape[1], 1, targets.shape[1]], 1)
    gate = raw.sigmoid()
    log_std = gate * LOG_STD_SPAN + LOG_STD_LOW
    std = log_std.exp()
    miss = (mean - targets).div_(std).mul_(weights)
    square = miss * miss
    figure = torch.add(log_std * weights, square, alpha=0.5).mean()
    raw_grad = (weights - square).mul_(std).mul_(torch.addcmul(gate, gate, gate, value=-1)).mul_(LOG_STD_SPAN)
    logit_grad = logit.clamp_min(-30).sigmoid_().sub_(dones)  # lower logits would make slow denormals
    grad = torch.cat([miss, logit_grad, raw_grad], 1)
    return grad if loss_weights is None else grad.mul_(loss_weights), figure


def _squared(out: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    miss = out - targets
    return miss, miss.square().mean()


def _critic(out: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    miss = out - targets
    return miss.clamp(-losses.HUBER, losses.HUBER).mul_(weights), miss.square_().mul_(weights).mean()


def _choice(out: Tensor, picks: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    miss = (out * picks).sum(1, keepdim=True).sub_(targets)
    weighted = miss * weights
    return weighted * picks, miss.mul_(weighted).mean()


def _actor(
    chosen: Tensor, critics: Any, states: Tensor, taken: Tensor, cloning_weight: float, action_penalty: float
) -> tuple[Tensor, Tensor]:
    values, tape = critics.taped(torch.cat([states, chosen[0].clamp(-1, 1)]))
    gradient = critics.input_gradient(tape, torch.ones_like(values))[:, len(states) :].sum(0)
    size = gradient.abs()
    pulls = (chosen * (cloning_weight + action_penalty)).sub_(taken, alpha=cloning_weight)
    return (chosen * size).sub_(gradient).addcmul_(pulls, size.mean()), -values.mean()


GRADIENTS: dict[Loss, Callable[..., tuple[Tensor, Tensor]]] = {
    losses.dynamics_loss: _dynamics,
    losses.squared_loss: _squared,
    losses.critic_loss: _critic,
    losses.choice_loss: _choice,
    losses.actor_loss: _actor,
}
