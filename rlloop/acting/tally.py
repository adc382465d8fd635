"""Counts how often each choice has been made in each discrete state."""

import zlib

import numpy as np
import torch
from torch import Tensor

_CELLS = 2**16  # states share them by a hash


class Tally:
    """A network takes a choice that fails nearly everywhere to fail everywhere, and would never try it again."""

    def __init__(self, choices: int, groups: int) -> None:
        self.counts, self._groups = torch.zeros(_CELLS // choices, choices, dtype=torch.int32), groups

    def neglected(self, obs: np.ndarray) -> Tensor:
        """obs[B,O] -> [B,A]. Each choice is due once, and then again as the log of the visits grows."""
        counts = self.counts[self._rows(obs)]
        return counts < 0.5 * (counts.sum(1, keepdim=True) / self._groups).log1p()

    def add(self, obs: np.ndarray, points: Tensor) -> None:
        """points[B,A]"""
        self.counts.index_add_(0, self._rows(obs), (points > 0).int())

    def _rows(self, obs: np.ndarray) -> Tensor:
        return torch.tensor([zlib.crc32(row.nonzero()[0].astype("<u4").tobytes()) % len(self.counts) for row in obs])
