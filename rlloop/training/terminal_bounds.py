"""Finds the thresholds past which episodes end, such as a height or an angle.

The termination head blurs such an edge and misses most ends. A planner then leans on the edge, and falls over it.
"""

import torch
from torch import Tensor

from rlloop.models.ensemble import Ensemble
from rlloop.protocols import Sampler, Steps
from rlloop.training.experience import Experience

_EVIDENCE = 3  # ends that a threshold must explain, beyond those that better ones do
_UNEXPLAINED = 0.2  # if thresholds leave a larger share of the ends, some other rule is at work, and none is kept


class TerminalBounds:
    """A threshold lies past every state from which an episode went on, so no known step is wrongly ended."""

    def __init__(self, model: Ensemble, experience: Experience) -> None:
        self._model, self._experience = model, experience
        # Of the observations that were no end: the most of each column's negative, and then of the column.
        self._extremes = model.can_end.new_full((2 * model.stack.observed,), -torch.inf)
        self._scanned = model.can_end.new_zeros(())

    def tensors(self) -> dict[str, Tensor]:
        return {"extremes": self._extremes, "scanned": self._scanned}

    def observe(self, steps: Steps) -> None:
        """M new rows, in the model's terms."""
        going = self._signed(steps.next_states).where(steps.known & (steps.dones == 0), -torch.inf)
        self._extremes.clamp_(min=self._signed(steps.states).maximum(going).amax(0))

    def fit(self, source: Sampler, near_ends: Sampler) -> None:
        """Greedy set cover: a body that falls is also extreme in other columns, which must get no threshold."""
        chunk, observed = self._experience.chunk, self._model.stack.observed
        if not self._scanned:  # a run may begin with rows that it never observed
            for piece in source.pieces(chunk):
                self.observe(self._experience.encoded(piece))
            self._scanned.fill_(1)
        low, high = self._model.terminal_bounds[:, :observed]
        if not len(near_ends):  # any thresholds are from rows that are gone, or from an earlier run
            low.masked_fill_(self._extremes[:observed] > -low, -torch.inf)
            high.masked_fill_(self._extremes[observed:] > high, torch.inf)
            return
        steps = self._experience.encoded(next(iter(near_ends.pieces(chunk))))  # thousands are plenty
        ends = self._signed(steps.next_states[(steps.known & (steps.dones > 0))[:, 0]])
        past, thresholds = ends > self._extremes, torch.full_like(self._extremes, torch.inf)
        left = past.new_ones(len(ends))
        while (counts := past[left].sum(0)).max() >= _EVIDENCE:
            column = counts.argmax()
            thresholds[column] = (self._extremes[column] + ends[left & past[:, column], column].min()) / 2
            left &= ~past[:, column]
        if left.sum() > _UNEXPLAINED * len(ends):
            thresholds.fill_(torch.inf)
        low.copy_(-thresholds[:observed])
        high.copy_(thresholds[observed:])

    def _signed(self, z: Tensor) -> Tensor:
        """z[M,Z] -> [M,2O]"""
        obs = self._model.output(z)
        return torch.cat([-obs, obs], 1)
