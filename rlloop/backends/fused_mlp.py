"""The taped network and its trainer, on the CPU kernels."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from rlloop.backends.kernels import backprop
from rlloop.backends.kernels.simd import TILE
from rlloop.backends.taped_mlp import Tape, TapedMLP, TapedOptimiser
from rlloop.training.optimiser import BETAS, EPSILON

_NO_TOTAL, _NO_BOTTOM = np.zeros(0, np.float32), np.zeros((0, 1, 1), np.float32)


class FusedMLP(TapedMLP):
    @cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, bool]:
        return self.params.numpy(), np.array(self.sizes, np.int64), self.norm

    def __call__(self, x: Tensor) -> Tensor:
        followed = x.requires_grad or self.layers[0][0].requires_grad  # autograd cannot see into a kernel
        return super().__call__(x) if followed else self.taped(x, keep=False)[0]

    def taped(self, x: Tensor, keep: bool = True) -> tuple[Tensor, Tape]:
        rows = x.shape[-1]
        out = self._padded(self.sizes[-1], rows)
        inputs = x.expand(self.members, self.sizes[0], rows).numpy()  # also a check, since the kernel makes none
        tape = backprop.forward(*self.arrays, inputs, out, keep)
        return torch.from_numpy(out[..., :rows]), tape

    def input_gradient(self, tape: Tape, grad: Tensor) -> Tensor:
        bottom = self._padded(self.sizes[0], grad.shape[2])
        backprop.backward(*self.arrays, tape, grad.numpy(), _NO_TOTAL, bottom)
        return torch.from_numpy(bottom[..., : grad.shape[2]])

    def _padded(self, features: int, rows: int) -> np.ndarray:
        return np.empty((self.members, features, -(-rows // TILE) * TILE), np.float32)


class FusedOptimiser(TapedOptimiser):
    def __init__(self, net: FusedMLP, weight_decay: float) -> None:
        super().__init__(net, weight_decay)
        padded = net.params.new_zeros(len(net.params) + TILE)  # the kernel writes whole vectors
        self._arrays, self._total, self.grad = net.arrays, padded.numpy(), padded[:-TILE]
        settings = np.array([*BETAS, EPSILON, weight_decay])
        self.arrays = net.arrays, (self._total, self.moments.numpy(), self.steps.view(1).numpy(), settings)

    def descend(self, rate: Tensor) -> None:
        steps = self.steps.numpy()
        steps += 1
        state = (self._arrays[0], self._total, self.moments.numpy(), float(steps))
        backprop.adamw(*state, *BETAS, EPSILON, rate.item(), self.weight_decay)

    def _backward(self, tape: Tape, grad: Tensor) -> None:
        backprop.backward(*self._arrays, tape, grad.numpy(), self._total, _NO_BOTTOM)
