"""E perceptrons side by side, with their optimiser.

Activations are feature-major, [E,features,rows], and all weights are views of one flat tensor. The
backward pass is written out because at these sizes autograd's bookkeeping costs more than the arithmetic.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Generator, Tensor
from torch.nn.functional import silu

Tape = list[Any]  # what a forward pass keeps for the backward one


class MLP:
    def __init__(
        self, members: int, sizes: Sequence[int], device: torch.device, rng: Generator, norm: bool = False
    ) -> None:
        """`rng` is a CPU generator, so that a seed gives the same weights on every device.

        With `norm`, each hidden layer is scaled to a root mean square of 1, which bounds the outputs far from the data.
        """
        self.members, self.sizes, self.norm = members, list(sizes), norm
        params = torch.zeros(members * sum((n_in + 1) * n_out for n_in, n_out in pairwise(sizes)))
        layers = self.split(params)
        for weight, bias in layers[:-1]:
            weight.normal_(0, weight.shape[2] ** -0.5, generator=rng)
            bias.normal_(0, 0.3, generator=rng)
        layers[-1][0].normal_(0, 0.1 * sizes[-2] ** -0.5, generator=rng)
        self.params = params.to(device)
        self.layers = self.split(self.params)

    def split(self, flat: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Views of `flat` as each layer's weight[E,out,in] and bias[E,out,1]."""
        shapes = [(self.members, n_out, n) for n_in, n_out in pairwise(self.sizes) for n in (n_in, 1)]
        parts = flat.split([members * n_out * n for members, n_out, n in shapes])
        views = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        return list(zip(views[::2], views[1::2], strict=True))

    def __call__(self, x: Tensor, tape: Tape | None = None) -> Tensor:
        """x[E,in,M] or [in,M] -> [E,out,M]"""
        x = x.expand(self.members, -1, -1)
        for i, (weight, bias) in enumerate(self.layers):
            out, last, factor = torch.baddbmm(bias, weight, x), i == len(self.layers) - 1, None
            if self.norm and not last:
                factor = (out * out).sum(1, keepdim=True).div_(out.shape[1]).add_(1e-5).rsqrt_()
                out.mul_(factor)
            if tape is not None:
                tape.append((x, out, factor))
            x = out if last else silu(out, inplace=tape is None)
        return x

    def back(self, tape: Tape, i: int, grad: Tensor) -> Tensor:
        """The gradient at layer i's sums, grad[E,out,M] -> that at the previous layer's, or at the input."""
        grad = torch.bmm(self.layers[i][0].mT, grad)
        if not i:
            return grad
        _, out, factor = tape[i - 1]
        grad = torch.ops.aten.silu_backward(grad, out)
        if factor is not None:
            grad.addcmul_(out, (grad * out).sum(1, keepdim=True), value=-1 / out.shape[1]).mul_(factor)
        return grad

    def input_gradient(self, tape: Tape, grad: Tensor) -> Tensor:
        """The gradient at the output, grad[E,out,M] -> that at the input, [E,in,M]."""
        for i in reversed(range(len(tape))):
            grad = self.back(tape, i, grad)
        return grad

    def copy(self) -> "MLP":
        other = type(self)(self.members, self.sizes, self.params.device, Generator(), self.norm)
        other.params.copy_(self.params)
        return other

    def trainer(self, weight_decay: float) -> "Trainer":
        return Trainer(self, weight_decay)


class Trainer:
    """Backpropagation and AdamW for one MLP. All of its state is tensors that change in place."""

    def __init__(self, net: MLP, weight_decay: float = 0.0) -> None:
        self._net, self._weight_decay = net, weight_decay
        self.grad = torch.zeros_like(net.params)
        self._layer_grads = net.split(self.grad)
        self._moments = net.params.new_zeros(2, len(net.params))
        self._steps = net.params.new_zeros(())
        self._rates = net.params.new_tensor([0.1, 0.01])

    def tensors(self) -> dict[str, Tensor]:
        return {"moments": self._moments, "steps": self._steps}

    def backward(self, tape: Tape, grad: Tensor) -> None:
        """Set `self.grad` from the loss's gradient at the output, grad[E,out,M]."""
        for i in reversed(range(len(tape))):
            weight_grad, bias_grad = self._layer_grads[i]
            torch.bmm(grad, tape[i][0].mT, out=weight_grad)
            torch.sum(grad, 2, keepdim=True, out=bias_grad)
            if i:
                grad = self._net.back(tape, i, grad)

    def step(self, learning_rate: Tensor) -> None:
        # Plain averages over the first steps stand in for Adam's bias correction.
        fast, slow = torch.maximum(self._rates, self._steps.add_(1).reciprocal())
        mean, square = self._moments
        mean.lerp_(self.grad, fast)
        square.lerp_(self.grad.square().add_(1e-20), slow)  # the floor also keeps slow denormals out
        direction = square.rsqrt().mul_(mean).add_(self._net.params, alpha=self._weight_decay)
        self._net.params.addcmul_(direction, learning_rate, value=-1)


def falling_rates(top: float, steps: int, device: torch.device) -> Tensor:
    """[steps] learning rates for one round. They fall, so that the planner always gets settled weights."""
    return torch.linspace(1, 0.05, steps, device=device) * top
