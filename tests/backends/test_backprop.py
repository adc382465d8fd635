"""The written-out gradients and AdamW, against autograd and torch's own optimiser."""

import numpy as np
import pytest
import torch

from rlloop.backends.cpu import Fused
from rlloop.backends.gradients import GRADIENTS
from rlloop.build.agent import Reference
from rlloop.models.mlp import MLP
from rlloop.training import losses

ACCELERATORS = {"torch": Reference(), "taped": Fused(False), "fused": Fused(True)}
CASES = [losses.dynamics_loss, losses.squared_loss, losses.critic_loss, losses.actor_loss, losses.choice_loss]


def network(backend, seed, members, n_in, n_out):
    hidden = np.random.default_rng(seed).integers(1, 70, seed % 4).tolist()
    rng = torch.Generator().manual_seed(seed)
    net = MLP.random(members, [n_in, *hidden, n_out], torch.device("cpu"), rng, norm=seed % 2 == 1)
    net.layers[-1][0].mul_(10)
    return ACCELERATORS[backend].network(net)


def problem(backend, loss, seed):
    """A trainer, its inputs, and what the loss judges by."""
    torch.manual_seed(seed)
    members, size, rows = 1 + seed % 3, 1 + 5 * seed, 1 + 13 * seed
    inputs, n_out = torch.randn(size, rows), 3
    if loss is losses.dynamics_loss:
        loss_weights = torch.rand(5, 1).repeat(2, 1)
        loss_weights = torch.cat([loss_weights[:5], torch.ones(1, 1), loss_weights[5:]])
        flags = torch.rand(members, 1, rows).round(), torch.rand(members, 5, rows).round()
        n_out, given = 11, (torch.randn(members, 5, rows), *flags, loss_weights, 2 * torch.rand(5, 1) * (seed > 0))
    elif loss is losses.actor_loss:
        drawn = (torch.randn(3, rows), torch.rand(3, rows), torch.rand(rows), torch.rand(2))
        members, n_out, given = 1, 6, (network(backend, seed + 1, 2, size + 3, 1), inputs, *drawn)
    elif loss is losses.critic_loss:
        n_out, given = 1, (2 * torch.randn(rows), torch.rand(rows))
    elif loss is losses.choice_loss:
        taken = torch.rand(1, rows).round()
        given = (
            torch.cat([taken * 0 + 1, taken, 1 - taken]),
            torch.randn(rows),
            torch.rand(rows),
            torch.rand(rows),
            [2],
        )
    else:
        given = (torch.randn(3, rows),)
    return ACCELERATORS[backend].optimiser(network(backend, seed, members, size, n_out), 0.1), inputs, given


def gradient(backend, loss, seed, wrap=lambda loss: loss):
    optimiser, inputs, given = problem(backend, loss, seed)
    return optimiser.net(inputs), optimiser.differentiate(wrap(loss), inputs, *given), optimiser.grad


@pytest.mark.parametrize("backend", ["taped", "fused"])
@pytest.mark.parametrize("loss", GRADIENTS)
@pytest.mark.parametrize("seed", range(8))
def test_each_written_out_gradient_equals_autograd(backend, loss, seed):
    got, expected = gradient(backend, loss, seed), gradient("torch", loss, seed)
    torch.testing.assert_close(got[:2], expected[:2], rtol=2e-4, atol=2e-4)
    torch.testing.assert_close(got[2], expected[2], rtol=2e-4, atol=2e-4 * float(expected[2].abs().max()))


@pytest.mark.parametrize("backend", ["taped", "fused"])
@pytest.mark.parametrize("loss", CASES)
def test_a_loss_with_no_twin_trains_by_autograd(backend, loss):
    got = gradient(backend, loss, 3, lambda loss: lambda *arguments: loss(*arguments))
    torch.testing.assert_close(got[1:], gradient("torch", loss, 3)[1:])


@pytest.mark.parametrize("backend", ACCELERATORS)
def test_the_optimiser_is_adamw_under_gradients_that_change(backend):
    optimiser = problem(backend, losses.critic_loss, 2)[0]
    theirs = optimiser.net.params.clone().requires_grad_()
    adamw = torch.optim.AdamW([theirs], lr=0.01, betas=(0.9, 0.99), eps=1e-10, weight_decay=0.1)
    for step in range(150):
        theirs.grad = optimiser.grad.normal_(0.3, 10 ** (step // 30 - 2)).clone()
        optimiser.descend(torch.tensor(0.01))
        adamw.step()
    torch.testing.assert_close(optimiser.net.params, theirs.detach(), rtol=1e-4, atol=1e-4)
    state = adamw.state[theirs]
    torch.testing.assert_close(
        optimiser.moments, torch.stack([state["exp_avg"], state["exp_avg_sq"]]), rtol=1e-4, atol=1e-4
    )
