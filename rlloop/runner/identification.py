"""Identifies a table's plant by the prediction-error method, where that method applies."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlloop.config.schema import Config
from rlloop.data.sampler import held_out
from rlloop.data.tables import Log
from rlloop.envs.actions import Actions, BoxActions
from rlloop.identification import stages
from rlloop.identification.excitation import is_open_loop
from rlloop.identification.identified import Forecasts, Identified
from rlloop.identification.linear_structure import best_linear
from rlloop.identification.predictor import Record
from rlloop.identification.step_figures import step_figures
from rlloop.models.ensemble import CALIBRATED
from rlloop.models.history import MAX_STATE, Layout
from rlloop.models.intervals import HELD_OUT
from rlloop.support.seeding import derive_seed

DEAD_TIME = 200  # the most, in samples
_OUTPUTS, _PAIRS = 6, 36  # the most
_READINGS, _SEGMENT = 100, 40  # the fewest: of each output, and the rows of a usual segment


class Identification(NamedTuple):
    identified: Identified
    record: Record
    held_out: Forecasts
    facts: dict[str, Any]  # for fit.json


def obstacle(config: Config, log: Log, actions: Actions) -> str | None:
    """What the method does not work with, if there is any such thing here."""
    signals, count = config.signals, len(config.signals.outputs)
    pairs, asked = count * (actions.size + len(signals.disturbances)), "model.method" not in config.auto
    obstacles = {
        "model.physics": config.model.physics,
        "model.network": config.model.network,
        "a given model.history": not (asked or "model.history" in config.auto),
        "a given model.hidden": not (asked or "model.hidden" in config.auto or signals.reward or signals.terminated),
        "signals.periods": signals.periods,
        "discrete actions": not isinstance(actions, BoxActions),
        f"more than {_OUTPUTS} outputs": count > _OUTPUTS,
        f"more than {_PAIRS} pairs of an input and an output": pairs > _PAIRS,
        f"fewer than {_READINGS} readings of an output": log.read.sum(0).min() < _READINGS,
        f"segments of under {_SEGMENT} rows": 2 * np.median(log.ages) < _SEGMENT,
        "an output that never moves": not np.ptp(log.obs[:, :count], axis=0).all(),
    }
    return next((name for name, present in obstacles.items() if present), None)


def identify(config: Config, log: Log, normalised: Tensor, layout: Layout, half: Tensor) -> Identification:
    """normalised[N,A] are the actions, and half[A] is half of the range of each."""
    roles, size = layout.signals, len(layout.signals.outputs)
    columns = torch.cat([torch.tensor(log.obs[:, [*roles.outputs, *roles.disturbances]]), normalised], 1).double()
    centre, scale = columns.mean(0), columns.std(0).where(columns.std(0) > 1e-12 * columns.abs().amax(0), 1.0)
    table = (columns - centre) / scale
    record = Record(table[:, :size], table[:, size:], torch.tensor(log.read), torch.tensor(log.ages))
    rng = torch.Generator().manual_seed(derive_seed(config.seed, "identification"))
    lengths = np.diff(np.flatnonzero(log.ages == 0), append=len(log.ages)).tolist()
    held = held_out(lengths, HELD_OUT if "offline.holdout" in config.auto else max(config.offline.holdout, 0.1), rng)

    criterion, longest = stages.one_step(record), MAX_STATE // (layout.observed + layout.action_size) - 12
    linear = best_linear(record, criterion, min(DEAD_TIME, max(longest, 0)))
    open_loop = None if roles.setpoints or roles.prices else is_open_loop(log.at_readings(), config.signals)
    chosen = stages.choose(record, held, linear, open_loop, rng)
    tested = Identified(chosen.tested, centre, scale, torch.tensor(log.intervals))

    figures = step_figures(linear, criterion.windows(linear.predictor, record, held | True), rng)
    inputs = [*(config.signals.observed[i] for i in roles.disturbances), *map(str, config.signals.actions)]
    units = scale[size:] * torch.cat([torch.ones(len(roles.disturbances)), half.where(half > 0, 1.0)])
    seconds, responses = log.sample_time or 1, dict[str, dict]()
    for (j, i), own in sorted(figures.items()):
        gain = float(scale[i] / units[j])
        factors = {"gain": gain, "ramp_rate": gain / seconds, "dead_time": seconds, "time_constant": seconds}
        responses.setdefault(config.signals.observed[i], {})[inputs[j]] = {
            name: figure and [float(f"{x * factors[name]:.5g}") for x in figure] for name, figure in own.items()
        }
    structure = {"order": chosen.final.order, "hidden_units": len(chosen.final.readout)}
    facts = structure | {"simulation_length": chosen.simulations, "step_responses": responses}
    forecasts = tested.forecasts(chosen.linear, record, held, CALIBRATED)
    return Identification(replace(tested, predictor=chosen.final), record, forecasts, facts)
