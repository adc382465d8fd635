"""The checks on readings: made from the settings, and kept in step with what the model has seen."""

import numpy as np
import torch
from gymnasium import Space, spaces

from rlloop.build.problem import by_column
from rlloop.config.schema import Config
from rlloop.envs.spaces import bounds, is_discrete, leaves
from rlloop.models.gate import Gate
from rlloop.models.intervals import Intervals
from rlloop.models.plant import Plant
from rlloop.models.ranges import Ranges
from rlloop.protocols import Model


def make_ranges(config: Config, space: Space, device: torch.device) -> Ranges:
    turns = {i: [-period, 2 * period] for i, period in by_column(config, space, "periods").items()}
    return Ranges(bounds(space), turns | by_column(config, space, "ranges"), device)


def make_gate(config: Config, space: Space, plant: Plant, ranges: Ranges) -> Gate | None:
    if not config.has_signals or config.signals.max_missing is None:
        return None
    flags = np.concatenate([np.full(spaces.flatdim(leaf), is_discrete(leaf)) for leaf in leaves(space)])
    return Gate(ranges, np.isin(np.arange(len(flags)), plant.layout.outputs) & ~flags, config.signals.max_missing)


def refit(config: Config, model: Model, intervals: Intervals, ranges: Ranges) -> None:
    seen = intervals.range[:, : intervals.observed].cpu().double().numpy()
    if not np.isfinite(seen).all():
        return
    wide = seen.copy()
    if isinstance(model, Plant):
        layout = model.layout
        # A set-point may have stood still, and can go wherever an output has been.
        for i, column in enumerate(layout.setpoints):
            pair = seen[:, [column, *(layout.outputs[i : i + 1] if config.from_table else layout.outputs)]]
            wide[:, column] = pair.min(), pair.max()
        if model.gate:
            wraps = np.array(layout.periods or 0) > 0
            model.gate.fit(model.errors.cpu().numpy(), seen, float(model.inputs.count[0]), wraps)
    span, size = wide[1] - wide[0], np.abs(wide).max(0)
    if config.from_table:  # a log shows the plant's working range
        margins = np.maximum(3 * span, size)
    elif config.is_guarded:  # a warm-up shows only a corner of it
        margins = np.maximum(10 * np.maximum(3 * span, size), 100)
    else:  # a simulator's forces can jump by orders of magnitude
        margins = np.maximum(30 * size, 1000)
    ranges.fit(wide, np.where(size > 0, margins, 1000 * max(size.max(), 1)))
