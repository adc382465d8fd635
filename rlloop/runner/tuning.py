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
_GAIN, _SURE = 0.008, 1.5  # the least that a change must save: a share of the cost, and standard errors
_VIOLATION = 20.0  # what a step past a limit counts as, in usual steps' costs
_CLIFF = 0.25  # a share of the cost whose loss shows a setting to be near the edge of what works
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
        self._tried: dict[tuple[str, Any], Tensor] = {}
        self._kept = logged.violations == 0  # a speed that led past a limit is no example

    def run(self, keys: Collection[str]) -> dict[str, Any]:
        """-> the settings for those of `TUNED` that are among the `keys`."""
        if "planner.setpoint_rate" in keys and (rates := self._rates()):
            self.settings["planner.setpoint_rate"] = rates
        for key, ladders in self._options():
            if key in keys:
                self._best = self._best if len(self._best) else self._try({})
                if not any(self._climb(key, ladder) for ladder in ladders):
                    self._back_off(key, ladders)
        return self.settings

    def _options(self) -> Iterator[tuple[str, list[Sequence]]]:
        """For each setting, the values on either side of its first."""
        parts, longest = self._parts, len(self._replay.predicted) // 2
        assert parts.model is not None
        if self._solves and not (parts.model.is_linear() or parts.agent.problem.levels):
            yield "planner.linearisations", [(1,)]
        dead_time = parts.config.planner.horizon - LOOKAHEAD
        longer = [horizon for k in range(1, 5) if (horizon := dead_time + LOOKAHEAD * 2**k) <= longest]
        yield "planner.horizon", [longer, [dead_time + LOOKAHEAD * 2 // 3, dead_time + LOOKAHEAD // 3]]
        if self._solves and not (parts.agent.problem.levels and parts.agent.problem.levels.stepped.all()):
            horizon = self.settings.get("planner.horizon", parts.config.planner.horizon)
            yield "planner.moves", [[24] * (horizon > 16), [moves for moves in (6, 3) if moves < horizon]]
        yield "model.observer_speed", [(2.0, 4.0), (0.5,)]
        if "planner.linearisations" in self.settings:  # last, since it slows every simulation
            yield "planner.linearisations", [(3,)]

    def _climb(self, key: str, ladder: Sequence) -> bool:
        """Goes on while it gains, or while it stands still behind the logged controller. True if it has gained."""
        for value in ladder:
            scores = self._tried[key, value] = self._try({key: value})
            gains = self._best - scores
            needed = max(_GAIN * self._scale, _SURE * float(gains.std() * len(gains) ** 0.5))
            if gains.sum() > needed:
                self.settings[key], self._best = value, scores
            elif gains.sum() < -needed or self._best.sum() < self._logged.sum():
                break
        return key in self.settings

    def _back_off(self, key: str, ladders: list[Sequence]) -> None:
        """Where the next value on one side fails and the other does as well, the latter leaves room for error."""
        nearest = sorted((float(self._tried[key, one[0]].sum() - self._best.sum()), one[0]) for one in ladders if one)
        if len(nearest) == 2 and nearest[0][0] < 2 * _GAIN * self._scale and nearest[1][0] > _CLIFF * self._scale:
            self.settings[key], self._best = nearest[0][1], self._tried[key, nearest[0][1]]

    def _try(self, more: dict[str, Any]) -> Tensor:
        """A solver's plan is near enough to the search's to compare settings by, and far quicker."""
        quick = {"planner.population": 8, "planner.iterations": 1} if self._solves else {}
        config = changed(self._parts.config, self.settings | more | quick)
        return self._scores(self._replay.under(rebuilt(self._parts, config).agent))

    def _scores(self, outcome: Outcome) -> Tensor:
        return (outcome.costs + _VIOLATION * self._scale * outcome.violations).double()

    def _rates(self) -> list[list[float]] | None:
        """How fast the log's large falls and rises are, if a wrong model could let the plant run away at more."""
        model, replay, config = self._parts.model, self._replay, self._parts.config
        assert model is not None
        if not config.tracks or config.signals.periods:
            return None
        count, kept = len(config.signals.setpoints), self._kept if self._kept.any() else ~self._kept
        changes = (replay.predicted - model.output(replay.states[:-1]))[..., :count].flatten(0, 1).abs()
        squares = replay.innovations[..., :count].flatten(0, 1).square()
        fast = squares.where(changes >= changes.quantile(1 - _FASTEST, dim=0), torch.nan)
        linear = model.is_linear() and not (fast.nanmean(0) > _WORSE**2 * squares.nanmean(0)).any()
        if linear or not replay.runs_away():
            return None
        outputs = replay.states[replay.burn_in :, kept, :count]
        moves = (outputs[lag:] - outputs[:-lag] for lag in range(1, len(outputs)))
        furthest = torch.stack([torch.stack([-move, move], 3).amax((0, 1)).abs() for move in moves])  # [lags,T,2]
        lags = (furthest.square() / torch.arange(1, len(outputs))[:, None, None]).argmax(0)  # where they level off
        return [[float(f"{rate:.3g}") for rate in pair] for pair in furthest.gather(0, lags[None])[0] / (1 + lags)]
