"""E perceptrons side by side. Activations are feature-major, [E,features,rows]."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Self

import torch
from torch import Generator, Tensor
from torch.nn.functional import silu

NORM_FLOOR = 1e-5


class MLP:
    def __init__(self, members: int, sizes: Sequence[int], params: Tensor, norm: bool = False) -> None:
        """With `norm`, hidden layers are scaled to a root mean square of 1, which bounds outputs far from the data."""
        self.members, self.sizes, self.params, self.norm = members, list(sizes), params, norm
        self.layers = self.split(params)

    @classmethod
    def random(
        cls, members: int, sizes: Sequence[int], device: torch.device, rng: Generator, norm: bool = False
    ) -> Self:
        """`rng` is a CPU generator, so that a seed gives the same weights on every device."""
        count = members * sum((n_in + 1) * n_out for n_in, n_out in pairwise(sizes))
        net = cls(members, sizes, torch.zeros(count, dtype=torch.float32))
        for weight, bias in net.layers[:-1]:
            weight.normal_(0, weight.shape[2] ** -0.5, generator=rng)
            bias.normal_(0, 0.3, generator=rng)
        net.layers[-1][0].normal_(0, 0.1 * sizes[-2] ** -0.5, generator=rng)
        return cls(members, sizes, net.params.to(device), norm)

    def __call__(self, x: Tensor) -> Tensor:
        """x[E,in,M] or [in,M] -> [E,out,M]"""
        x = x.expand(self.members, -1, -1)
        for weight, bias in self.layers[:-1]:
            x = product(weight, x, bias)
            if self.norm:
                x = x * (x.square().mean(1, keepdim=True) + NORM_FLOOR).rsqrt()
            x = silu(x, inplace=not x.requires_grad)
        weight, bias = self.layers[-1]
        return product(weight, x, bias)

    @contextmanager
    def training(self) -> Iterator[list[Tensor]]:
        plain = self.layers
        self.layers = [(weight.detach().requires_grad_(), bias.detach().requires_grad_()) for weight, bias in plain]
        try:
            yield [tensor for layer in self.layers for tensor in layer]
        finally:
            self.layers = plain

    def tensors(self) -> dict[str, Tensor]:
        return {"params": self.params}

    def shift(self, bias: Tensor) -> None:
        """Add bias[out,1] to the outputs."""
        self.layers[-1][1].add_(bias)

    def copy(self) -> Self:
        return type(self)(self.members, self.sizes, self.params.clone(), self.norm)

    def split(self, flat: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Views of `flat` as each layer's weight[E,out,in] and bias[E,out,1]."""
        shapes = [(self.members, n_out, n) for n_in, n_out in pairwise(self.sizes) for n in (n_in, 1)]
        parts = flat.split([members * n_out * n for members, n_out, n in shapes])
        views = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        return list(zip(views[::2], views[1::2], strict=True))


def product(a: Tensor, b: Tensor, plus: Tensor | None = None) -> Tensor:
    """a[E,I,J] @ b[E,J,K] + plus.

    On CUDA, torch hands a `bmm` with J = 1 to Triton, which needs a C compiler. A backward pass sums over I and K.
    """
    if not a.is_cpu and 1 in (*a.shape[1:], b.shape[2]):
        summed = (a[..., None] * b[:, None]).sum(2)
        return summed if plus is None else summed + plus
    return torch.bmm(a, b) if plus is None else torch.baddbmm(plus, a, b)
