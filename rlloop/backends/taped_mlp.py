"""Backpropagation and AdamW written out in torch: at these sizes, autograd's bookkeeping costs more than the sums."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from rlloop.backends.gradients import GRADIENTS
from rlloop.models.mlp import MLP, NORM_FLOOR, product
from rlloop.protocols import Loss
from rlloop.training.optimiser import BETAS, EPSILON, AutogradOptimiser

Tape = Any  # what a forward pass keeps for the backward one


class TapedMLP(MLP):
    def taped(self, x: Tensor) -> tuple[Tensor, Tape]:
        """x[E,in,M] or [in,M] -> [E,out,M]"""
        x, tape = x.expand(self.members, -1, -1), []
        for i, (weight, bias) in enumerate(self.layers):
            out, last, factor = product(weight, x, bias), i == len(self.layers) - 1, None
            if self.norm and not last:
                factor = (out * out).sum(1, keepdim=True).div_(out.shape[1]).add_(NORM_FLOOR).rsqrt_()
                out.mul_(factor)
            tape.append((x, out, factor))
            x = out if last else silu(out)
        return x, tape

    def back(self, tape: Tape, i: int, grad: Tensor) -> Tensor:
        """The gradient at layer i's sums, grad[E,out,M] -> that at the previous layer's, or at the input."""
        grad = product(self.layers[i][0].mT, grad)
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


class TapedOptimiser(AutogradOptimiser):
    """It reads no GPU tensor on the host, so a CUDA graph can hold a whole step."""

    net: TapedMLP

    def __init__(self, net: TapedMLP, weight_decay: float) -> None:
        super().__init__(net, weight_decay)
        self._layer_grads = net.split(self.grad)

    def differentiate(self, loss: Loss, inputs: Tensor, *given: Any) -> Tensor:
        if loss not in GRADIENTS:
            return super().differentiate(loss, inputs, *given)
        out, tape = self.net.taped(inputs)
        grad, figure = GRADIENTS[loss](out, *given)
        self._backward(tape, grad)
        return figure

    def descend(self, rate: Tensor) -> None:
        """Epsilon goes under the root, where it also keeps slow denormals out."""
        mean, square = self.moments
        mean.lerp_(self.grad, 1 - BETAS[0])
        square.lerp_(self.grad.square().add_(EPSILON**2), 1 - BETAS[1])
        self.steps.add_(1)
        steps: Any = float(self.steps) if self.steps.is_cpu else self.steps  # on a CPU, plain numbers cost less
        unbias = (1 - BETAS[1] ** steps) ** 0.5 / (1 - BETAS[0] ** steps)
        direction = square.rsqrt().mul_(mean).mul_(unbias).add_(self.net.params, alpha=self.weight_decay)
        self.net.params.addcmul_(direction, rate, value=-1)

    def _backward(self, tape: Tape, grad: Tensor) -> None:
        """Set `self.grad` from the gradient at the output, grad[E,out,M]."""
        for i in reversed(range(len(tape))):
            weight_grad, bias_grad = self._layer_grads[i]
            if grad.shape[2] == 1:  # see `product`
                torch.mul(grad, tape[i][0].mT, out=weight_grad)
            else:
                torch.bmm(grad, tape[i][0].mT, out=weight_grad)
            torch.sum(grad, 2, keepdim=True, out=bias_grad)
            if i:
                grad = self.net.back(tape, i, grad)
