"""The roles of a plant's signals."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import StrictStr

from rlloop.support.errors import UserError
from rlloop.support.parsing import ByColumn, Listed, Number, Whole, within


@dataclass
class Signals:
    """With a table these are column names. With an env, they are positions or keys of the observation."""

    outputs: Listed[StrictStr | Whole]
    setpoints: Listed[StrictStr | Whole]
    disturbances: Listed[StrictStr | Whole]
    actions: Listed[StrictStr | Whole]
    time: str | list[str] | None
    reward: str | None
    episode: str | None
    terminated: str | None
    tag: str | None = None
    value: str | None = None
    ranges: ByColumn[Listed[Number]] = field(default_factory=dict)
    periods: ByColumn[Annotated[Number, within(1e-30)]] = field(default_factory=dict)
    max_missing: Annotated[Whole, within(0, 1e6)] | None = 5
    prices: Listed[StrictStr | Whole] = field(default_factory=list)
    weights: Listed[Annotated[Number, within(0)] | None] | None = None
    bands: Listed[Annotated[Number, within(0)] | None] | None = None

    def __post_init__(self) -> None:
        for name, ends in self.ranges.items():
            if len(ends) != 2 or ends[0] >= ends[1]:
                raise UserError(f"signals.ranges gives {ends} for {name}: it must be [low, high]")
        if (self.tag is None) != (self.value is None) or (self.tag is not None and not self.clock):
            raise UserError("a log with a row for each change needs signals.tag, signals.value and signals.time")
        if len(self.clock) > 2:
            raise UserError("signals.time names one column, or [date, clock]")

    @property
    def observed(self) -> list[str]:
        return [str(name) for name in (*self.outputs, *self.setpoints, *self.disturbances, *self.prices)]

    @property
    def clock(self) -> list[str]:
        """The columns that hold the time."""
        return [self.time] if isinstance(self.time, str) else self.time or []

    def by_column(self, key: str, names: list[str]) -> dict:
        """`ranges` or `periods`, by each column's place among `names`."""
        places, found = {name.strip().casefold(): i for i, name in enumerate(names)}, {}
        for name, given in getattr(self, key).items():
            if (place := names.index(name) if name in names else places.get(name.strip().casefold())) is None:
                raise UserError(f"signals.{key} has {name}: use one of {', '.join(names)}")
            found[place] = given
        return found
