"""`MLP` and `Trainer` on the CPU kernels. They hold the same tensors, so checkpoints do not tell them apart."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from rlloop.fast.kernels import backprop
from rlloop.fast.kernels.simd import TILE
from rlloop.models.mlp import MLP, Tape, Trainer

_NO_TOTAL, _NO_BOTTOM = np.zeros(0, np.float32), np.zeros((0, 1, 1), np.float32)


class FusedMLP(MLP):
    @cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, bool]:
        return self.params.numpy(), np.array(self.sizes, np.int64), self.norm

    def __call__(self, x: Tensor, tape: Tape | None = None) -> Tensor:
        rows = x.shape[-1]
        out = self._padded(self.sizes[-1], rows)
        inputs = x.expand(self.members, self.sizes[0], rows).numpy()  # also a check, since the kernel makes none
        written = backprop.forward(*self.arrays, inputs, out, tape is not None)
        if tape is not None:
            tape.append(written)
        return torch.from_numpy(out[..., :rows])

    def input_gradient(self, tape: Tape, grad: Tensor) -> Tensor:
        bottom = self._padded(self.sizes[0], grad.shape[2])
        backprop.backward(*self.arrays, tape[0], grad.numpy(), _NO_TOTAL, bottom)
        return torch.from_numpy(bottom[..., : grad.shape[2]])

    def trainer(self, weight_decay: float) -> Trainer:
        return FusedTrainer(self, weight_decay)

    def _padded(self, features: int, rows: int) -> np.ndarray:
        return np.empty((self.members, features, -(-rows // TILE) * TILE), np.float32)


class FusedTrainer(Trainer):
    def __init__(self, net: FusedMLP, weight_decay: float) -> None:
        super().__init__(net, weight_decay)
        padded = net.params.new_zeros(len(net.params) + TILE)  # the kernel writes whole vectors
        self._arrays, self._total, self.grad = net.arrays, padded.numpy(), padded[:-TILE]

    def backward(self, tape: Tape, grad: Tensor) -> None:
        backprop.backward(*self._arrays, tape[0], grad.numpy(), self._total, _NO_BOTTOM)

    def step(self, learning_rate: Tensor) -> None:
        steps = self._steps.numpy()
        steps += 1
        fast, slow = np.maximum(self._rates.numpy(), 1 / steps)
        rate, decay = learning_rate.item(), self._weight_decay
        backprop.adamw(self._arrays[0], self._total, self._moments.numpy(), fast, slow, rate, decay)
