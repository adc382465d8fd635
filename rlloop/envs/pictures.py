"""Which parts of an observation are pictures, and how they are shrunk."""

import copy
import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from rlloop.support.errors import UserError

MAX_NUMBERS, MAX_CHANNELS = 2**22, 32
WORD = 257  # two bytes' steps to each of one byte's
_SHORTEST, _LARGE = 8, 1024  # a picture's side, and the count of numbers from which any array with two such is one


@dataclass(frozen=True)
class Picture:
    """Its height and width are neighbouring axes, and all others are channels."""

    shape: tuple[int, ...]
    low: float
    high: float
    whole: bool  # whether the env's numbers are integers or booleans
    resolution: int  # the longest side that is kept
    depth: int = 1  # bytes for each number

    @property
    def grain(self) -> int:
        """Stored steps to each of a byte's 255."""
        return WORD if self.depth == 2 else 1

    @property
    def axis(self) -> int:
        """That of the height: of the neighbours with the longest short side, a square if there is one."""
        pairs = list(zip(self.shape, self.shape[1:], strict=False))
        return max(range(len(pairs)), key=lambda i: (min(pairs[i]), pairs[i][0] == pairs[i][1], -i))

    @property
    def sides(self) -> tuple[int, int]:
        """Once shrunk, by the least whole factor that will do."""
        height, width = self.shape[self.axis : self.axis + 2]
        factor = math.ceil(max(height, width) / self.resolution)
        return math.ceil(height / factor), math.ceil(width / factor)

    @property
    def kept(self) -> tuple[int, ...]:
        return (*self.shape[: self.axis], *self.sides, *self.shape[self.axis + 2 :])

    @property
    def size(self) -> int:
        return math.prod(self.kept)

    @property
    def channels(self) -> int:
        return self.size // math.prod(self.sides)

    @property
    def levels(self) -> float:
        """A byte's steps to each of the env's units. Integers that fit are kept exactly."""
        span, top = self.high - self.low, 255 * self.grain
        return (top // span if self.whole and span <= top else top / span) / self.grain

    @property
    def is_exact(self) -> bool:
        return self.whole and self.kept == self.shape and self.high - self.low <= 255 * self.grain

    def read(self, values: np.ndarray) -> np.ndarray:
        """As `shrunk`. Frames in other units would be misread, so they are refused."""
        least, most, slack = values.min(), values.max(), 0 if self.whole else self.high - self.low
        if not self.low - slack <= least <= most <= self.high + slack:
            raise UserError(f"a picture holds {least:g} to {most:g}, and its space has {self.low:g} to {self.high:g}")
        if self.depth == 2 and 1 <= most - least < 4 / (self.levels * WORD) and self.high - self.low > 255 * WORD:
            raise UserError(f"a picture holds {least:g} to {most:g}, and would be stored as blank: narrow its bounds")
        if self.whole and values.shape[1] == math.prod(self.shape):
            if (values != values.round()).any():
                raise UserError(f"a picture holds fractions, and its space has whole numbers up to {self.high:g}")
            if self.is_exact:
                return values
        return self.shrunk(torch.from_numpy(values)).numpy()

    def shrunk(self, values: Tensor) -> Tensor:
        """values[K,*], flat -> [K,size], rounded as they will be stored."""
        if values.shape[1] != self.size:
            values = resized(values.reshape(len(values), *self.shape), 1 + self.axis, self.sides).flatten(1)
        return self.stored(values) / self.levels + self.low

    def stored(self, values: Tensor) -> Tensor:
        """From the env's units to the range of 0 to 255, in steps that can be stored."""
        steps = ((values - self.low) * (self.levels * self.grain)).round().clamp(0, 255 * self.grain)
        return steps if self.depth == 1 else steps / WORD

    def planes(self, values: Tensor) -> Tensor:
        """values[M,size] -> [M,channels,height,width]"""
        before = math.prod(self.shape[: self.axis])
        return values.reshape(len(values), before, *self.sides, -1).movedim(4, 2).flatten(1, 2)


def picture_of(space: Space) -> Picture | None:
    return getattr(space, "_picture", None)


def looks_like_image(space: Space) -> bool:
    if not isinstance(space, spaces.Box) or sum(n >= _SHORTEST for n in space.shape) < 2:
        return False
    return space.dtype == np.uint8 or math.prod(space.shape) >= _LARGE


def pictured(space: Space, resolution: int, grids: bool = True, depth: int = 2) -> Space:
    """An equal space, whose images are marked as pictures; and with `grids`, its arrays of booleans too.

    `depth` is the bytes for each number, in a picture that one would not hold exactly.
    """
    if isinstance(space, spaces.Dict | spaces.Tuple):
        own: Any = copy.copy(space)
        if isinstance(space, spaces.Dict):
            own.spaces = {key: pictured(part, resolution, grids, depth) for key, part in space.items()}
        else:
            own.spaces = tuple(pictured(part, resolution, grids, depth) for part in space)
        return own
    if not isinstance(space, spaces.Box | spaces.MultiBinary) or not 2 <= len(space.shape) <= 4 or 0 in space.shape:
        return space
    low, high = (float(space.low.min()), float(space.high.max())) if isinstance(space, spaces.Box) else (0.0, 1.0)
    whole = np.dtype(space.dtype).kind != "f"
    picture = Picture(space.shape, low, high, whole, resolution, 1 if whole and high - low <= 255 else depth)
    is_grid = picture.whole and (low, high) == (0, 1) and min(space.shape[picture.axis :][:2]) >= _SHORTEST
    own = copy.copy(space)
    own._picture = _checked(picture) if resolution and (looks_like_image(space) or (grids and is_grid)) else None
    return own


def resized(frames: Tensor, axis: int, sides: tuple[int, ...]) -> Tensor:
    """Along `axis` and the next. Each new pixel is the mean of the area that it covers."""
    before, (height, width), after = frames.shape[:axis], frames.shape[axis : axis + 2], frames.shape[axis + 2 :]
    rows = _shares(height, sides[0]) @ frames.reshape(math.prod(before), height, -1)
    return (_shares(width, sides[1]) @ rows.reshape(-1, width, math.prod(after))).reshape(*before, *sides, *after)


def rendered(frames: Any, side: int) -> np.ndarray:
    """frames[*,height,width,3] of any size -> bytes[*,side,side,3]"""
    frames = np.asarray(frames)
    if frames.dtype != np.uint8 or frames.ndim < 3 or frames.shape[-1] != 3 or not frames.size:
        raise UserError(f"a rendered frame is bytes of shape (height, width, 3), not {frames.dtype} of {frames.shape}")
    rows, columns = (max(1, n // (5 * side)) for n in frames.shape[-3:-1])  # five samples across a pixel will do
    frames = frames[..., rows // 2 :: rows, columns // 2 :: columns, :]
    return (
        resized(torch.from_numpy(frames.astype(np.float32, order="C")), frames.ndim - 3, (side, side))
        .round()
        .byte()
        .numpy()
    )


@cache
def _shares(old: int, new: int) -> Tensor:
    """[new,old]"""
    covered = (np.linspace(0, old, new + 1)[:, None] - np.arange(old)).clip(0, 1)
    return torch.tensor(np.diff(covered, axis=0) * new / old, dtype=torch.float32)


def _checked(picture: Picture) -> Picture:
    what = f"an image of shape {picture.shape}"
    if math.prod(picture.shape) > MAX_NUMBERS or picture.channels > MAX_CHANNELS:
        raise UserError(f"{what} is too large: the limits are {MAX_NUMBERS:,} numbers and {MAX_CHANNELS} channels")
    if not 0 < picture.high - picture.low < 1e30:
        raise UserError(f"{what} needs finite bounds, since it is stored as integers; or flatten it with env.wrappers")
    return picture
