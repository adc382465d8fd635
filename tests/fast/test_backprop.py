import numpy as np
import pytest
import torch
from torch.nn.functional import rms_norm, silu

from rlloop.fast.fused_mlp import FusedMLP
from rlloop.models.mlp import MLP

CPU = torch.device("cpu")


def network(kind, seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 70, rng.integers(2, 6)).tolist()
    return kind(int(rng.integers(1, 4)), sizes, CPU, torch.Generator().manual_seed(seed), norm=seed % 2 == 1)


def by_autograd(net, x, grad):
    params, x = net.params.clone().requires_grad_(), x.clone().requires_grad_()
    *hidden, (weight, bias) = net.split(params)
    out = x
    for w, b in hidden:
        out = w @ out + b
        out = silu(rms_norm(out.mT, [out.shape[1]], eps=1e-5).mT if net.norm else out)
    out = weight @ out + bias
    out.backward(grad)
    return out.detach(), params.grad, x.grad


@pytest.mark.parametrize("kind", [MLP, FusedMLP])
@pytest.mark.parametrize("seed", range(12))
def test_outputs_and_gradients_equal_autograd(kind, seed):
    net, rows, rng = network(kind, seed), 1 + 13 * seed, torch.Generator().manual_seed(seed)
    x, grad = (torch.randn(net.members, net.sizes[i], rows, generator=rng) for i in (0, -1))
    trainer, tape = net.trainer(0.0), []
    out = net(x, tape)
    trainer.backward(tape, grad)
    got = (out, trainer.grad, net.input_gradient(tape, grad))
    torch.testing.assert_close(got, by_autograd(net, x, grad), rtol=2e-4, atol=2e-4)
    torch.testing.assert_close(net(x), out)


def test_the_fused_optimiser_follows_the_plain_one():
    nets = [network(kind, 3) for kind in (MLP, FusedMLP)]
    trainers = [net.trainer(0.1) for net in nets]
    for step in range(120):
        for trainer in trainers:
            trainer.grad.normal_(generator=torch.Generator().manual_seed(step))
            trainer.step(torch.tensor(0.01))
    torch.testing.assert_close(nets[1].params, nets[0].params, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(trainers[1].tensors(), trainers[0].tensors(), rtol=1e-4, atol=1e-4)
