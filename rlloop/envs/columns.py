"""Where the pictures and the vector parts lie in a flat observation."""

import math

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from rlloop.envs.pictures import Picture, picture_of, resized
from rlloop.envs.spaces import leaves


class Columns:
    """A flat observation is laid out as Gymnasium's, but with each picture shrunk. `full` is the size before that."""

    def __init__(self, space: Space) -> None:
        self._parts = [(picture_of(leaf), int(spaces.flatdim(leaf))) for leaf in leaves(space)]
        self._sizes = [picture.size if picture else size for picture, size in self._parts]
        self.pictures: list[Picture] = [picture for picture, _ in self._parts if picture]
        self.size, self.full = sum(self._sizes), sum(size for _, size in self._parts)
        self.pixels = sum(picture.size for picture in self.pictures)
        self.vectors = self.size - self.pixels
        self.is_pixel = np.repeat([picture is not None for picture, _ in self._parts], self._sizes)
        self.is_whole = np.repeat([bool(picture and picture.is_exact) for picture, _ in self._parts], self._sizes)
        self.depth = max((picture.depth for picture in self.pictures), default=1)  # bytes for each pixel

    def shrunk(self, full: Tensor) -> Tensor:
        """[K,full] -> [K,O]"""
        parts = zip(self._parts, full.split([size for _, size in self._parts], 1), strict=True)
        return torch.cat([picture.shrunk(x) if picture else x for (picture, _), x in parts], 1)

    def enlarged(self, obs: Tensor) -> Tensor:
        """obs[O] -> [full]"""
        parts = zip(self._parts, obs.split(self._sizes), strict=True)
        return torch.cat(
            [resized(x.view(p.kept), p.axis, p.shape[p.axis :][:2]).flatten() if p else x for (p, _), x in parts]
        )

    def read(self, rows: np.ndarray) -> np.ndarray:
        """As `shrunk`, for a user's rows, whose pictures are checked. They may be shrunk already."""
        sizes = self._sizes if rows.shape[1] == self.size else [size for _, size in self._parts]
        parts = zip(self._parts, np.split(rows, np.cumsum(sizes)[:-1], 1), strict=True)
        return np.concatenate([picture.read(x) if picture else x for (picture, _), x in parts], 1)

    def split(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """obs[*,O] -> the vector parts side by side, and the pixels, from 0 to 255."""
        parts = [(picture, x) for (picture, _), x in zip(self._parts, obs.split(self._sizes, -1), strict=True)]
        vectors = [x for picture, x in parts if not picture]
        pixels = [picture.stored(x) for picture, x in parts if picture]
        return torch.cat(vectors or [obs[..., :0]], -1), torch.cat(pixels, -1)

    def joined(self, vectors: Tensor, pixels: Tensor) -> Tensor:
        """The inverse of `split`."""
        parts = []
        for (picture, _), size in zip(self._parts, self._sizes, strict=True):
            if picture:
                parts.append(pixels[..., :size] / picture.levels + picture.low)
                pixels = pixels[..., size:]
            else:
                parts.append(vectors[..., :size])
                vectors = vectors[..., size:]
        return torch.cat(parts, -1)

    def planes(self, pixels: Tensor) -> list[Tensor]:
        """pixels[M,*] -> each picture's [M,channels,height,width]"""
        parts = pixels.split([math.prod(picture.kept) for picture in self.pictures], 1)
        return [picture.planes(x) for picture, x in zip(self.pictures, parts, strict=True)]
