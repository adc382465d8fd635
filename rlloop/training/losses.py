"""Every loss. Each takes a network's outputs[E,out,M], and gives the sum to descend and a figure to log."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from rlloop.agent.actor_critic import PRIOR_STD
from rlloop.models.ensemble import Heads, log_std
from rlloop.protocols import Network
from rlloop.support.errors import UserError

GAUSSIAN = 0.5 * math.log(2 * math.pi)  # the constant that a dynamics loss's figure leaves out
SOFTNESS = 0.1  # the temperature at which advantages are read as a policy, in standard deviations of the value


def dynamics_loss(
    out: Tensor, targets: Tensor, dones: Tensor, weights: Tensor, loss_weights: Tensor, floors: Tensor
) -> tuple[Tensor, Tensor]:
    """targets and their weights of 0 or 1, [E,T,M]; dones[E,1,M]; loss_weights[out,1] scales an output's say.

    Each target's negative log-likelihood is weighted by its own deviation (beta-NLL with beta 1/2, Seitzer et al.,
    2022). Plain likelihood gives up on the hard rows. A mean's gradient is then its error over the deviation, which
    counts as at least floors[T,1].
    """
    heads = Heads.of(out.shape[1])
    spread = log_std(out[:, heads.spreads])
    std = spread.exp()
    means = out[:, heads.means].detach().lerp(out[:, heads.means], (std / std.maximum(floors)).detach())
    surprise = weights * (spread + 0.5 * ((means - targets) / std).square())
    say = std.detach() * loss_weights[heads.means]
    ends = binary_cross_entropy_with_logits(out[:, heads.end], dones[:, 0], reduction="sum")
    return (say * surprise).sum() + ends, surprise.mean()


def users_dynamics_loss(
    function: Callable[..., Tensor],
    out: Tensor,
    targets: Tensor,
    dones: Tensor,
    weights: Tensor,
    loss_weights: Tensor,
    floors: Tensor,
) -> tuple[Tensor, Tensor]:
    """As `dynamics_loss`, with the user's function of the means, deviations and targets in place of beta-NLL."""
    heads = Heads.of(out.shape[1])
    each = function(out[:, heads.means].mT, log_std(out[:, heads.spreads]).exp().mT, targets.mT)
    if not isinstance(each, Tensor) or each.shape != targets.mT.shape or not each.requires_grad:
        raise UserError(
            f"model.loss must return a tensor with gradients, of its arguments' shape {tuple(targets.mT.shape)}"
        )
    each = weights * each.mT
    if not each.isfinite().all():
        raise UserError("model.loss returned NaN or infinity")
    ends = binary_cross_entropy_with_logits(out[:, heads.end], dones[:, 0], reduction="sum")
    return (loss_weights[heads.means] * each).sum() + ends, each.mean() - GAUSSIAN


def squared_loss(out: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """targets[out,M]"""
    squares = (out - targets).square()
    return 0.5 * squares.sum(), squares.mean()


def critic_loss(out: Tensor, targets: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """targets[M], weights[M]. Misses count in full: a rare disaster is no outlier."""
    squares = weights * (out - targets).square()
    return 0.5 * squares.sum(), squares.mean()


def choice_loss(
    out: Tensor, picks: Tensor, targets: Tensor, weights: Tensor, cloning: Tensor, groups: list[int]
) -> tuple[Tensor, Tensor]:
    """The sum of the outputs that picks[out,M] marks, against targets[M] with weights[M].

    cloning[M] weighs the term of conservative Q-learning (Kumar et al., 2020), which lowers the choices not taken.
    """
    total, figure = critic_loss((out * picks).sum(1), targets, weights)
    likelihoods = torch.cat([(own / SOFTNESS).log_softmax(1) for own in out[:, 1:].split(groups, 1)], 1)
    return total - SOFTNESS * (cloning * picks[1:] * likelihoods).sum(), figure


def actor_loss(
    out: Tensor, critics: Network, states: Tensor, noise: Tensor, taken: Tensor, cloning: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """out[1,2A,M] at states[Z,M], with standard normal noise[A,M], the actions taken[A,M] and cloning[M].

    Minus the critics' value of a drawn action, plus weights[0] times the KL divergence from the prior, plus a cloning
    term that is weighed against the mean size of the critics' gradient, much as in TD3+BC (Fujimoto and Gu, 2021).
    The mean's part of the divergence counts by weights[1].

    The figures are minus that value, and for one column the divergence, the log deviation and the gradient's size.
    """
    mean, spread = out[0].chunk(2)
    spread = log_std(spread)
    action = torch.addcmul(mean, spread.exp(), noise).clamp(-1, 1)
    values = critics(torch.cat([states, action])).mean(0)
    size = torch.autograd.grad(values.sum(), action, retain_graph=True)[0].abs().mean()
    divergence = kl_divergence(weights[1] * mean.square(), spread)
    total = (weights[0] * divergence + 0.5 * size * cloning * (mean - taken).square()).sum() - values.sum()
    return total, torch.stack([-values.mean(), divergence.mean(), spread.mean(), size])


def kl_divergence(squared_mean: Tensor, spread: Tensor) -> Tensor:
    """Of a Gaussian with the log deviation `spread`, from the actor's prior."""
    return (squared_mean + (2 * spread).exp()) / (2 * PRIOR_STD**2) - spread + math.log(PRIOR_STD) - 0.5
