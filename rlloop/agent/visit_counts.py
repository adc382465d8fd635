"""Counts how often each choice has been made in each discrete state."""

import zlib

import numpy as np
import torch
from torch import Tensor

_CELLS = 2**16


class VisitCounts:
    """A network takes a choice that fails nearly everywhere to fail everywhere, and would never try it again.

    A state's hash picks its row, and evicts any other state there. So one that never recurs is left to the value.
    """

    def __init__(self, choices: int, groups: int) -> None:
        self.table, self._groups = (
            torch.zeros(_CELLS // choices, 1 + choices, dtype=torch.int32),
            groups,
        )  # hash, counts

    def neglected(self, obs: np.ndarray) -> Tensor:
        """obs[B,O] -> [B,A]. From the second visit, each choice is due once, and again as the visits multiply."""
        counts = torch.stack([self._row(one)[1:] for one in obs])
        return counts < 0.5 * (counts.sum(1, keepdim=True) / self._groups).log1p()

    def add(self, obs: np.ndarray, normalised: Tensor) -> None:
        """normalised[B,A]"""
        for one, action in zip(obs, normalised, strict=True):
            row = self._row(one)
            row[1:] += action > 0
            self.table[row[0] % len(self.table)] = row

    def _row(self, obs: np.ndarray) -> Tensor:
        key = zlib.crc32(obs.nonzero()[0].astype("<u4").tobytes()) % 2**31
        row = self.table[key % len(self.table)]
        return row if row[0] == key else row.new_tensor([key, *[0] * (len(row) - 1)])
