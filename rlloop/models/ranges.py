"""The range check on readings, which Python and the exports share."""

from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

Array = TypeVar("Array", np.ndarray, Tensor)

LARGEST = 1e30  # from here on a bound stands for infinity, and a reading is none
_STEP = 0.1  # of a range: how far past the last reading the next may lie, wherever that was


def in_range(obs: Array, last: Array, table: Array) -> Array:
    """obs[B,O] after the believed last[B,O], or NaN -> whether each can be a reading. Some plants leave any range."""
    return ((obs >= table[0]) & (obs <= table[1])) | (abs(obs - last) <= table[2])


class Ranges:
    """`table` is [3,O]: each column's lowest and highest reading, and its largest step outside those."""

    def __init__(self, declared: np.ndarray, given: dict[int, list[float]], device: torch.device) -> None:
        """declared[2,O] are the space's bounds, which envs often overstep. `given` ranges hold exactly."""
        self._given, (low, high) = given, declared.clip(-LARGEST, LARGEST)
        self.width = np.where((low > -LARGEST) & (high < LARGEST), high - low, np.inf)
        self._declared = np.array([low - self.width, high + self.width])
        for column, (low, high) in given.items():
            self.width[column] = high - low
        self.table = torch.empty(3, len(self.width), dtype=torch.float32, device=device)
        self._set(self._declared)

    def fit(self, seen: np.ndarray, margins: np.ndarray) -> None:
        """seen[2,O] is the data's range. Columns without declared bounds may lie `margins` outside it."""
        unbounded, (low, high) = np.isinf(self.width), self._declared
        margins = np.where(unbounded, margins, ((seen[0] < low) | (seen[1] > high)) * (seen[1] - seen[0]))
        found = np.array([seen[0] - margins, seen[1] + margins])
        self._set(np.where(unbounded, found, [np.minimum(low, found[0]), np.maximum(high, found[1])]))

    @property
    def stated(self) -> np.ndarray:
        """`array`, less the ranges that only the data suggests."""
        return np.where(np.isinf(self.width), np.array([[-LARGEST], [LARGEST], [0]], np.float32), self.array)

    def _set(self, bounds: np.ndarray) -> None:
        width = bounds[1] - bounds[0]
        table = np.vstack([bounds.clip(-0.99 * LARGEST, 0.99 * LARGEST), np.where(np.isinf(width), 0, _STEP * width)])
        for column, ends in self._given.items():
            table[:, column] = [*ends, 0]
        self.array = table.clip(-LARGEST, LARGEST).astype(np.float32)  # the same, for the host
        self.table.copy_(torch.from_numpy(self.array))
