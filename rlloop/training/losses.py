"""Every loss. Each takes a network's outputs[E,out,M], and gives the sum to descend and a figure to log."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, huber_loss

from rlloop.models.ensemble import Heads, log_std
from rlloop.protocols import Network

HUBER = 1.0  # a critic's misses count in full up to this many standard deviations of the value


def dynamics_loss(
    out: Tensor, targets: Tensor, dones: Tensor, weights: Tensor, loss_weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """targets and their weights of 0 or 1, [E,T,M]; dones[E,1,M]; loss_weights[out,1] scales an output's say.

    Each target's negative log-likelihood is weighted by its own deviation (beta-NLL with beta 1/2, Seitzer et al.,
    2022). Plain likelihood gives up on the hard rows.
    """
    heads = Heads.of(out.shape[1])
    spread = log_std(out[:, heads.spreads])
    std = spread.exp()
    surprise = weights * (spread + 0.5 * ((out[:, heads.means] - targets) / std).square())
    say = std.detach() if loss_weights is None else std.detach() * loss_weights[heads.means]
    ends = binary_cross_entropy_with_logits(out[:, heads.end], dones[:, 0], reduction="sum")
    return (say * surprise).sum() + ends, surprise.mean()


def squared_loss(out: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """targets[out,M]"""
    squares = (out - targets).square()
    return 0.5 * squares.sum(), squares.mean()


def critic_loss(out: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """targets[M], weights[M]"""
    misses = huber_loss(out, targets.expand_as(out), "none", HUBER)
    return (weights * misses).sum(), (weights * (out - targets).square()).mean()


def choice_loss(out: Tensor, picks: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The sum of the outputs that picks[out,M] marks, against targets[M] with weights[M].

    Misses count in full: with chance moves, a rare disaster is no outlier.
    """
    squares = weights * ((out * picks).sum(1) - targets).square()
    return 0.5 * squares.sum(), squares.mean()


def actor_loss(
    chosen: Tensor, critics: Network, states: Tensor, taken: Tensor, cloning_weight: float, action_penalty: float
) -> tuple[Tensor, Tensor]:
    """chosen[1,A,M] at states[Z,M], where the planner took taken[A,M]. The figure is minus the critics' mean.

    This is the deterministic policy gradient, inverted near the bounds (Hausknecht and Stone, 2016): each column is
    drawn to the bound that the gradient points at. The cloning term and the penalty on the action's size are weighed
    against the gradient's mean size, much as in TD3+BC (Fujimoto and Gu, 2021).
    """
    action = chosen[0].detach().clamp(-1, 1).requires_grad_()
    values = critics(torch.cat([states, action]))
    (gradient,) = torch.autograd.grad(values.sum(), action)
    climbing = gradient.abs() * (chosen - gradient.sign()).square()
    pulls = gradient.abs().mean() * (cloning_weight * (chosen - taken).square() + action_penalty * chosen.square())
    return 0.5 * (climbing + pulls).sum(), -values.mean()
