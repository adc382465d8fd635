"""Tunes a controller by closed-loop simulation on its log, one setting at a time."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rlloop.build.backends import rebuilt
from rlloop.build.parts import Parts
from rlloop.config.schema import Config
from rlloop.identification.arx import LOOKAHEAD
from rlloop.identification.replay import Outcome, Replay

TUNED = ("planner.setpoint_rate", "planner.linearisations", "planner.horizon", "planner.moves", "model.observer_speed")
_GAIN = 0.005  # the least share of the cost that a change must save, beside one standard error
_VIOLATION = 20.0  # what a step past a limit counts as, in usual steps' costs
_MOST = 0.7  # the share of the largest excursion over which a speed is measured
_FASTEST, _WORSE = 0.05, 1.5  # the share of the steps that are fast, and how much larger their errors may be


def changed(config: Config, settings: dict[str, Any]) -> Config:
    config = config.following({})
    config.auto |= settings.keys()
    return config.following(settings)


class Tuner:
    def __init__(self, parts: Parts, replay: Replay, logged: Outcome) -> None:
        self._parts, self._replay, self.settings = parts, replay, dict[str, Any]()
        knots = parts.agent.search.knots
        self._solves, self._scale = bool(knots and knots.solver), float(logged.costs.abs().sum())
        self._logged, self._best = self._scores(logged), torch.zeros(0)
        self._kept = logged.violations == 0  # a speed that led past a limit is no example

    def run(self, keys: Collection[str]) -> dict[str, Any]:
        """-> the settings for those of `TUNED` that are among the `keys`."""
        if "planner.setpoint_rate" in keys and (rates := self._rates()):
            self.settings["planner.setpoint_rate"] = rates
        for key, ladders in self._options():
            if key in keys:
                self._best = self._best if len(self._best) else self._try({})
                any(self._climb(key, ladder) for ladder in ladders)
        return self.settings

    def _options(self) -> Iterator[tuple[str, list[Sequence]]]:
        """For each setting, the values on either side of its first."""
        parts, longest = self._parts, len(self._replay.predicted) // 2
        assert parts.model is not None
        if self._solves and not (parts.model.is_linear() or parts.agent.problem.levels):
            yield "planner.linearisations", [(1, 3)]
        dead_time = parts.config.planner.horizon - LOOKAHEAD
        longer = [horizon for k in range(1, 5) if (horizon := dead_time + LOOKAHEAD * 2**k) <= longest]
        yield "planner.horizon", [longer, [dead_time + LOOKAHEAD * 2 // 3, dead_time + LOOKAHEAD // 3]]
        if self._solves and not (parts.agent.problem.levels and parts.agent.problem.levels.stepped.all()):
            yield "planner.moves", [(24,), (6, 3)]
        yield "model.observer_speed", [(2.0, 4.0), (0.5,)]

    def _climb(self, key: str, ladder: Sequence) -> bool:
        """Goes on while it gains, or while it stands still behind the logged controller. True if it has gained."""
        for value in ladder:
            scores = self._try({key: value})
            gains = self._best - scores
            needed = max(_GAIN * self._scale, float(gains.std() * len(gains) ** 0.5))
            if gains.sum() > needed:
                self.settings[key], self._best = value, scores
            elif gains.sum() < -needed or self._best.sum() < self._logged.sum():
                break
        return key in self.settings

    def _try(self, more: dict[str, Any]) -> Tensor:
        """A solver's plan is near enough to the search's to compare settings by, and far quicker."""
        quick = {"planner.population": 8, "planner.iterations": 1} if self._solves else {}
        config = changed(self._parts.config, self.settings | more | quick)
        return self._scores(self._replay.under(rebuilt(self._parts, config).agent))

    def _scores(self, outcome: Outcome) -> Tensor:
        return (outcome.costs + _VIOLATION * self._scale * outcome.violations).double()

    def _rates(self) -> list[list[float]] | None:
        """How fast the log's large falls and rises are. No simulation vouches for more, unless the plant is linear."""
        model, replay, config = self._parts.model, self._replay, self._parts.config
        assert model is not None
        if not config.tracks or config.signals.periods:
            return None
        count = len(config.signals.setpoints)
        kept = self._kept if self._kept.any() else ~self._kept
        changes = (replay.predicted - model.output(replay.states[:-1]))[:, kept, :count].flatten(0, 1)
        squares = replay.innovations[:, kept, :count].flatten(0, 1).square()
        fast = squares.where(changes.abs() >= changes.abs().quantile(1 - _FASTEST, dim=0), torch.nan)
        if model.is_linear() and not (fast.nanmean(0) > _WORSE**2 * squares.nanmean(0)).any():
            return None
        outputs = replay.states[:, kept, :count]
        moves = (outputs[lag:] - outputs[:-lag] for lag in range(1, len(outputs)))
        furthest = torch.stack([torch.stack([-move, move], 3).amax((0, 1)).abs() for move in moves])  # [lags,T,2]
        lags = (furthest >= _MOST * furthest.amax(0)).int().argmax(0)
        return [[float(f"{rate:.3g}") for rate in pair] for pair in furthest.gather(0, lags[None])[0] / (1 + lags)]
