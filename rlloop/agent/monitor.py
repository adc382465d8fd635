"""Follows a search from outside the planner: its best candidate so far, and the clock."""

import math
import time

import torch
from torch import Tensor

from rlloop.protocols import Score


class OutOfTime(Exception):
    """Raised through the planner, by its objective."""


class SearchMonitor:
    def __init__(self, seconds: float | None = None) -> None:
        self._last = time.perf_counter()
        self._deadline, self._took = math.inf if seconds is None else self._last + seconds, 0.0
        self.best: Tensor | None = None  # [B,1,H,A], as the planner sees it
        self.score = torch.empty(0)  # [B]
        self.chosen: Tensor | None = None  # [B,A], likewise

    @property
    def left(self) -> float:
        return self._deadline - time.perf_counter()

    def following(self, objective: Score) -> Score:
        """The first batch of candidates is always scored, and each later one if it should end in time."""
        self._last = time.perf_counter()

        def followed(normalised: Tensor) -> Tensor:
            if self.best is not None and self._last + self._took > self._deadline:
                raise OutOfTime
            scores = objective(normalised)
            self._see(normalised.detach(), scores.detach())
            return scores

        return followed

    def _see(self, normalised: Tensor, scores: Tensor) -> None:
        top, index = scores.nan_to_num(-math.inf, -math.inf, -math.inf).max(1)
        best = normalised.gather(1, index.view(-1, 1, 1, 1).expand(-1, 1, *normalised.shape[2:]))
        if self.best is not None and self.best.shape == best.shape:
            best, top = best.where((top >= self.score).view(-1, 1, 1, 1), self.best), top.maximum(self.score)
        self.best, self.score = best, top
        if top.is_cuda:
            torch.cuda.synchronize(top.device)
        now = time.perf_counter()
        self._last, self._took = now, now - self._last
