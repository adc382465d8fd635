"""The role of each column of a flat observation."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from rlloop.support.errors import UserError


class Roles(NamedTuple):
    """By position. Any column without another role is an output."""

    observed: int
    setpoints: tuple[int, ...] = ()
    disturbances: tuple[int, ...] = ()
    prices: tuple[int, ...] = ()
    periods: tuple[float, ...] = ()  # of each column, or 0 where it does not wrap; empty if none does
    names: Mapping[str, tuple[int, ...]] = {}  # a table's columns, or a Dict's keys

    @property
    def exogenous(self) -> list[int]:
        """The columns that no action moves."""
        return sorted((*self.setpoints, *self.disturbances, *self.prices))

    @property
    def outputs(self) -> list[int]:
        return sorted({*range(self.observed)} - {*self.exogenous})

    def preview(self, given: Any, horizon: int) -> np.ndarray | None:
        """{name or position: the values from the next reading on} -> [H,O], with NaN where none is given."""
        if given is not None and not isinstance(given, Mapping):
            raise UserError(f"a preview is a dict of each signal's next values, not a {type(given).__name__}")
        if not given:
            return None
        table, exogenous = np.full((max(horizon, 1), self.observed), np.nan, np.float32), self.exogenous
        for key, values in given.items():
            columns = list(self.names.get(key) or [int(key) if str(key).isdigit() else -1])
            if not {*columns} <= {*exogenous}:
                known = [name for name, own in self.names.items() if own[0] in exogenous] or exogenous
                advice = f"use {', '.join(map(str, known))}" if known else "name it in signals.*"
                raise UserError(f"the preview has {key!r}, which is no set-point, disturbance or price: {advice}")
            try:
                with np.errstate(over="ignore"):
                    rows = np.atleast_1d(np.asarray(values, np.float32))
                    rows = rows.reshape(len(rows), len(columns))[: len(table)]
            except (TypeError, ValueError) as error:
                raise UserError(f"the preview of {key} must have {len(columns)} number(s) for each step") from error
            table[: len(rows), columns] = rows
        return table


def whole_periods(change: Tensor, periods: Tensor) -> Tensor:
    """What to take off change[*,C] to go the shorter way round. periods[C] is 0 where a column does not wrap."""
    return (change / periods.where(periods > 0, float("inf"))).round() * periods
