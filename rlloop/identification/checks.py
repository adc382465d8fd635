"""Fits the checks on readings to what the model has seen."""

import numpy as np

from rlloop.data.roles import Roles
from rlloop.models.ensemble import Ensemble
from rlloop.models.intervals import Intervals
from rlloop.models.ranges import Ranges

_PRICE_SPIKE = 1000  # a price may be this many times any that was seen


def refit(model: Ensemble, intervals: Intervals, ranges: Ranges, signals: Roles, logged: bool, guarded: bool) -> None:
    """`logged` is whether the data is a plant's log, and `guarded` whether the agent may be driving equipment."""
    seen = intervals.range[:, : intervals.observed].cpu().double().numpy()
    if not np.isfinite(seen).all():
        return
    wide, outputs = seen.copy(), signals.outputs
    for i, column in enumerate(signals.setpoints):  # it may have stood still, and can go wherever an output has been
        pair = seen[:, [column, *(outputs[i : i + 1] if logged else outputs)]]
        wide[:, column] = pair.min(), pair.max()
    if model.gate:
        wraps = np.array(signals.periods or 0) > 0
        model.gate.fit(model.errors.cpu().numpy(), seen, float(model.inputs.count[0]), wraps)
    span, size = wide[1] - wide[0], np.abs(wide).max(0)
    if logged:  # a log shows the plant's working range
        margins = np.maximum(3 * span, size)
    elif guarded:  # a warm-up shows only a corner of it
        margins = np.maximum(10 * np.maximum(3 * span, size), 100)
    else:  # a simulator's forces can jump by orders of magnitude
        margins = np.maximum(30 * size, 1000)
    margins[list(signals.prices)] = _PRICE_SPIKE * size[list(signals.prices)]
    ranges.fit(wide, np.where(size > 0, margins, 1000 * max(size.max(), 1)))
