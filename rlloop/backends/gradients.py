"""The losses' gradients at a network's outputs, written out.

Each takes its loss's arguments, and gives that gradient and the loss's figure. A loss that has none here trains by
autograd.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlloop.agent.actor_critic import PRIOR_STD
from rlloop.models.ensemble import LOG_STD_LOW, LOG_STD_SPAN
from rlloop.protocols import Loss
from rlloop.training import losses


def _dynamics(
    out: Tensor, targets: Tensor, dones: Tensor, weights: Tensor, loss_weights: Tensor, floors: Tensor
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
    grad = torch.cat([miss.mul_(std).div_(std.maximum(floors)), logit_grad, raw_grad], 1)
    return grad.mul_(loss_weights), figure


def _squared(out: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    miss = out - targets
    return miss, miss.square().mean()


def _critic(out: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    miss = out - targets
    weighted = miss * weights
    return weighted, miss.mul_(weighted).mean()


def _choice(
    out: Tensor, picks: Tensor, targets: Tensor, weights: Tensor, cloning: Tensor, groups: list[int]
) -> tuple[Tensor, Tensor]:
    weighted, figure = _critic((out * picks).sum(1, keepdim=True), targets, weights)
    grad, policy = weighted * picks, [own.softmax(1) for own in (out[:, 1:] / losses.SOFTNESS).split(groups, 1)]
    grad[:, 1:].addcmul_(torch.cat(policy, 1).sub_(picks[1:]), cloning)
    return grad, figure


def _actor(
    out: Tensor, critics: Any, states: Tensor, noise: Tensor, taken: Tensor, cloning: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    mean, raw = out[0].chunk(2)
    gate = raw.sigmoid()
    spread = gate * LOG_STD_SPAN + LOG_STD_LOW
    std = spread.exp()
    drawn = torch.addcmul(mean, std, noise)
    values, tape = critics.taped(torch.cat([states, drawn.clamp(-1, 1)]))
    gradient = critics.input_gradient(tape, torch.ones_like(values))[:, len(states) :].mean(0)
    size, inside, pull = gradient.abs().mean(), gradient * (drawn.abs() <= 1), weights[0] / PRIOR_STD**2
    mean_grad = (mean - taken).mul_(cloning * size).addcmul_(mean, pull * weights[1]).sub_(inside)
    raw_grad = (std * pull - inside * noise).mul_(std).sub_(weights[0]).mul_((gate - gate * gate) * LOG_STD_SPAN)
    divergence = losses.kl_divergence(weights[1] * mean.square(), spread)
    return torch.cat([mean_grad, raw_grad])[None], torch.stack([-values.mean(), divergence.mean(), spread.mean(), size])


GRADIENTS: dict[Loss, Callable[..., tuple[Tensor, Tensor]]] = {
    losses.dynamics_loss: _dynamics,
    losses.squared_loss: _squared,
    losses.critic_loss: _critic,
    losses.choice_loss: _choice,
    losses.actor_loss: _actor,
}
