"""From pictures to a short code, and back. The rest of the agent takes the code for a reading."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Generator, Tensor, nn
from torch.nn.functional import pad, silu

from rlloop.envs.columns import Columns
from rlloop.envs.pictures import Picture
from rlloop.support.seeding import seeded_globally

_GRID, _COARSE = 16, 6  # the longest side whose cells are each a thing, and the side to which any other is halved
_WIDE = 128


class Encoder:
    """An encoded observation is its vector parts, and then the code of its pictures."""

    members = 1

    def __init__(self, columns: Columns, code: int, action_size: int, device: torch.device, rng: Generator) -> None:
        self.columns, self.code, self.size = columns, code, columns.vectors + code
        with seeded_globally(rng.initial_seed(), torch.device("cpu")):
            towers, widths = zip(*map(_tower, columns.pictures), strict=True)
            parts = {
                "towers": nn.ModuleList(towers),
                "top": _layers(sum(widths), _WIDE, code),
                "painter": _layers(code, _WIDE, _WIDE, columns.pixels),
                # Only for training: what it must foretell is what the code is made to hold.
                "seer": _layers(2 * self.size + action_size, _WIDE, _WIDE, code + 2),
            }
        self._nets = nn.ModuleDict(parts).float().to(device)
        self._weights = list(self._nets.parameters())
        self.params = torch.cat([weight.detach().flatten() for weight in self._weights])
        nn.utils.vector_to_parameters(self.params, self._weights)  # they are now views of it
        self._nets.requires_grad_(False)
        # The networks see each pixel less the first frames' mean, which takes out a still background.
        self.background = self.params.new_zeros(columns.pixels)
        self.contrast = self.params.new_full((), 1 / 255)

    def tensors(self) -> dict[str, Tensor]:
        return {"params": self.params, "background": self.background, "contrast": self.contrast}

    def __call__(self, x: Tensor) -> Tensor:
        """Normalised pixels[M,*] -> code[M,C]"""
        planes = zip(self._nets["towers"], self.columns.planes(x), strict=True)  # type: ignore[call-overload]
        return self._nets["top"](silu(torch.cat([tower(picture) for tower, picture in planes], 1)))

    def normalise(self, pixels: Tensor) -> Tensor:
        return (pixels - self.background).mul_(self.contrast)

    def paint(self, code: Tensor) -> Tensor:
        """code[*,C] -> normalised pixels"""
        return self._nets["painter"](code)

    def foretell(self, inputs: Tensor) -> Tensor:
        """An encoded reading, its change and an action[M,*] -> the code's change, the reward and the end's logit."""
        return self._nets["seer"](inputs)

    def encode(self, obs: Tensor) -> Tensor:
        """obs[M,O] -> encoded[M,*]"""
        vectors, pixels = self.columns.split(obs)
        code = self(self.normalise(pixels))
        return torch.cat([vectors, code], 1) if self.columns.vectors else code

    def decode(self, encoded: Tensor) -> Tensor:
        """encoded[*,*] -> obs[*,O]"""
        vectors, code = encoded.split([self.columns.vectors, self.code], -1)
        return self.columns.joined(vectors, (self.paint(code) / self.contrast + self.background).clamp(0, 255))

    @contextmanager
    def training(self) -> Iterator[list[nn.Parameter]]:
        self._nets.requires_grad_(True)
        try:
            yield self._weights
        finally:
            self._nets.requires_grad_(False)


class Convolution(nn.Conv2d):
    """Off the CPU it is a matrix product. cuDNN rounds to TF32, and its gradients differ from run to run."""

    def forward(self, x: Tensor) -> Tensor:
        """x[M,in,H,W] -> [M,out,H',W']"""
        if x.is_cpu:
            return super().forward(x)
        assert self.bias is not None
        side, stride = self.kernel_size[0], self.stride[0]
        patches = pad(x, [int(self.padding[0])] * 4).unfold(2, side, stride).unfold(3, side, stride)
        return torch.einsum("mchwij,ocij->mohw", patches, self.weight) + self.bias[:, None, None]


def _tower(picture: Picture) -> tuple[nn.Module, int]:
    """Convolutions that suit its size, and the count of their outputs."""
    sides, channels = picture.sides, picture.channels
    if max(sides) <= _GRID:
        return nn.Sequential(Convolution(channels, 16, 3, 1, 1), nn.Flatten()), 16 * math.prod(sides)
    layers: list[nn.Module] = []
    while max(sides) > _COARSE:
        wider = 32 if layers else 16
        layers += [Convolution(channels, wider, 3, 2, 1), nn.SiLU()]
        sides, channels = (-(-sides[0] // 2), -(-sides[1] // 2)), wider
    return nn.Sequential(*layers[:-1], nn.Flatten()), channels * math.prod(sides)


def _layers(*sizes: int) -> nn.Module:
    return nn.Sequential(*[x for pair in pairwise(sizes) for x in (nn.Linear(*pair), nn.SiLU())][:-1])
