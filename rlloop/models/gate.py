"""A validation gate on a plant's innovations (Bar-Shalom and Fortmann, 1988), with a test for a frozen sensor.

A reading far from the model's prediction is missing, and the prediction stands in for it. If the next few agree with
it, it was a real upset. deploy/runtime/controller.c and backends/kernels/observer.py have the same steps.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlloop.models.ranges import LARGEST, Array, Ranges, in_range

SIGMAS = 8.0  # the gate's half-width, in prediction errors
AHEAD = 8  # missing readings over which it widens
CONFIRMED = 3  # further readings that make an outlier an upset
RATE = 0.1  # of the running means
LIVE = 0.6  # a sensor that changes at more than this share of its samples is not expected to stand still
FROZEN = 3.0  # gates by which such a sensor must have fallen behind the model
FLOOR = 0.02  # the narrowest half-width, as a share of the data's range
_YOUNG = 50  # rows, from which on a model's errors begin to mean something


class Memory(NamedTuple):
    """Each [B,O]"""

    raw: Tensor  # the last reading, believed or not
    missed: Tensor  # readings in a row that were not believed
    agreed: Tensor  # outliers in a row that agreed with the one before
    innovation: Tensor
    scale: Tensor  # the mean size of recent innovations, for where the model is worse than it was measured to be
    repeats: Tensor  # readings in a row that equalled the one before
    live: Tensor  # the share of readings that had changed, before those repeats
    drift: Tensor  # the sum of the innovations during them


class Gate:
    def __init__(self, ranges: Ranges, judged: np.ndarray, max_missing: int, intervals: Tensor | None = None) -> None:
        """Columns that are not judged[O], such as set-points, get the range check alone.

        intervals[O] are the usual samples between two readings. NaN in between counts as that part of a missing one.
        """
        self.intervals = torch.ones_like(ranges.table[0]) if intervals is None else intervals
        self.ranges, self._judged, self.max_missing = ranges, judged, max_missing
        self.size = len(Memory._fields) * len(judged)
        narrowest = np.where(judged, 0.2 * ranges.width, np.inf).clip(max=LARGEST).tolist()
        self.widths = ranges.table.new_tensor([narrowest] * AHEAD)  # by the count of missing readings
        # Lows and highs: of the data; of what is near it; and of where an upset can lead.
        self.bounds = ranges.table.new_tensor([[-LARGEST], [LARGEST]]).repeat(3, 1, len(judged))
        self.spans = ranges.table.new_zeros(len(judged))

    def fit(self, errors: np.ndarray, seen: np.ndarray, rows: float, wraps: np.ndarray) -> None:
        """errors[H,O] are the model's, by steps ahead; seen[2,O] is the range of its `rows` of data."""
        span, size = seen[1] - seen[0], np.abs(seen).max(0)
        floor = FLOOR * span + 0.25 * size * min(_YOUNG / rows, 1) ** 2
        widths = np.where(self._judged & (span > 0), SIGMAS * errors[:AHEAD] + floor, np.inf)
        margin = np.where(wraps, np.inf, np.maximum(0.5 * span, 0.25 * size))
        low, high = seen[0] - margin, seen[1] + margin
        # A dead sensor reads about zero, however long it goes on doing so.
        alive = np.where(low > 0, 0.2 * low, -np.inf), np.where(high < 0, 0.2 * high, np.inf)
        for tensor, array in ((self.widths, widths), (self.bounds, [seen, (low, high), alive]), (self.spans, span)):
            tensor.copy_(torch.tensor(np.array(array).clip(-LARGEST, LARGEST)))

    def missed(self, carry: Array) -> Array:
        """carry[B,C], which ends in the memory -> [B,O]"""
        return carry[:, len(self._judged) - self.size : 2 * len(self._judged) - self.size]

    def innovations(self, carry: Tensor) -> Tensor:
        """-> the mean size of the recent ones, [B,O], or 0 for a column that is not judged."""
        start = Memory._fields.index("scale") * len(self._judged) - self.size
        return carry[:, start : start + len(self._judged)] * (self.widths[0] < LARGEST)

    def start(self, raw: Tensor) -> tuple[Tensor, Tensor]:
        """An episode's first readings[B,O] -> the estimate[B,O] and the memory[B,*]. Nothing can stand in for them."""
        valid, middle = in_range(raw, raw + torch.nan, self.ranges.table), self.bounds[0].mean(0)
        estimate, zeros = raw.where(valid, middle), torch.zeros_like(raw)
        # The plant may not be at rest, and a strange first reading may be the false one.
        scale = torch.where(_inside(estimate, self.bounds[1]), FLOOR * self.spans, (estimate - middle).abs() / 4)
        missed = (~valid).float() * (self.max_missing + 1)
        return estimate, torch.cat([estimate, missed, zeros, zeros, scale, zeros, zeros, zeros], 1)

    def __call__(
        self, memory: Tensor, raw: Tensor, reading: Tensor, expected: Tensor, last: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """-> the estimate[B,O], the jump[B,O] of any upset that it takes in, and the next memory[B,*].

        `reading` is `raw` in the same turn as `expected`, where that wraps. `last` is the last estimate.
        """
        old = Memory(*memory.view(len(raw), len(Memory._fields), -1).unbind(1))
        waited = (old.missed + (1 + 1e-5) / self.intervals).clamp_max(self.max_missing + AHEAD)
        waiting, idle = torch.cat(old._replace(missed=waited), 1), raw.isnan() & (self.intervals > 1)
        old = old._replace(missed=old.missed.floor())
        valid = in_range(raw, last, self.ranges.table)
        innovation, repeated = (reading - expected).where(valid, 0), valid & (raw == old.raw)
        size, (scale, repeats, live, drift) = innovation.abs(), _running(old, innovation, repeated)
        width = self.widths.gather(0, old.missed.clamp_max(AHEAD - 1).long())
        near = size <= width.maximum(SIGMAS * old.scale) + (expected - last).abs()
        familiar, lively = _inside(reading, self.bounds[1]), old.live > LIVE
        # At the edge of the data, a reading that stands still may be a tank that is full, or a valve that is shut.
        behind = (drift.abs() > FROZEN * width) & _inside(reading, self.bounds[0])
        frozen = repeated & lively & (behind | (old.missed > 0))
        alike = (innovation * old.innovation.sign() > old.innovation.abs() / 3) & (size < 3 * old.innovation.abs())
        agreed = (old.agreed + (~repeated | (familiar & ~lively)).float()) * (alike & _inside(reading, self.bounds[2]))
        upset = (agreed >= CONFIRMED) | (familiar & (old.missed >= self.max_missing))
        believed = valid & ~frozen & (near | upset)

        jumped = believed & (size > self.widths[0]) & (~near | ~alike | (old.missed > 0))
        scale = torch.where(jumped, scale.maximum(size / 4), scale.where(believed, old.scale))
        guess = expected.clamp(last.minimum(self.bounds[1, 0]), last.maximum(self.bounds[1, 1]))
        missed = (old.missed + 1).clamp_max(self.max_missing + AHEAD) * ~believed
        kept = [raw.where(valid, LARGEST), missed, agreed * ~believed, innovation, scale, repeats, live, drift]
        return (
            reading.where(believed, guess),
            innovation * jumped,
            waiting.where(idle.repeat(1, len(kept)), torch.cat(kept, 1)),
        )


def _running(old: Memory, innovation: Tensor, repeated: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The next scale, repeats, live and drift."""
    changed = old.live * (1 - RATE) ** (old.repeats + 1) + RATE
    scale, live = old.scale + RATE * (abs(innovation) - old.scale), changed + (old.live - changed) * repeated
    return scale, (old.repeats + 1) * repeated, live, (old.drift + innovation) * repeated


def _inside(values: Tensor, bounds: Tensor) -> Tensor:
    return (values > bounds[0]) & (values < bounds[1])
