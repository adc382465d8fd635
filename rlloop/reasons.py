"""Why a controller did what it did."""

import warnings
from typing import Any, NamedTuple

import numpy as np
import torch

from rlloop.agent.agent import Agent, Decision, Situation
from rlloop.build.parts import Parts
from rlloop.models.intervals import COVERAGE, STARTLING

_RECENT = 0.05  # the weight of the latest error in `surprise`
_ADAPT, _LEAST, _MOST = 0.2, 0.5, 10.0  # how fast intervals follow their misses, and the factors that they keep within
_TOLERATED, _ALARM = 1.6, 40.0  # a mean error, in usual ones; the sum of the excess over it that is a mismatch


class Reasons(NamedTuple):
    """All in the env's units. Observations are flattened, and any pictures are left out."""

    action: Any
    plan: np.ndarray  # [H,...], of which the first is `action`
    expected_return: float  # of the plan: discounted, less any cost of moving, with any value at its end
    forecast: np.ndarray  # [H,O], from the next reading on
    low: np.ndarray  # [H,O]: with `high`, a 90% interval that includes sensor noise
    high: np.ndarray
    feasible: bool  # False if no plan kept the limits
    novelty: float  # about 1 at the edge of the training data
    surprise: float  # recent one-step errors over those expected: about 1 while the plant is as it was learned
    rejected: tuple[int | str, ...]  # the readings that were not believed, by name or position
    mismatched: tuple[int | str, ...]  # the readings that have not behaved as the model says for a while


class Explainer:
    """It keeps the recent errors, from one episode to the next."""

    def __init__(self, learns: bool) -> None:
        """If the agent `learns`, errors that are not measured yet are about to be, and need no warning."""
        self._errors: torch.Tensor | float = 1.0
        self._stretch: torch.Tensor | float = 1.0
        self._evidence = torch.zeros(1)  # of a mismatch in each column, by Page's CUSUM test
        self._mismatched = torch.zeros(1, dtype=torch.bool)
        self._warned = self._learns = learns

    @torch.no_grad()
    def __call__(
        self, parts: Parts, before: Situation | None, now: Situation, decision: Decision, read_back: bool
    ) -> Reasons:
        """`before` is the situation one step earlier, if there was one. `read_back` is whether that was believed."""
        agent, intervals = parts.agent, parts.intervals
        paths, feasible = agent.forecast(now, decision)
        actions = agent.actions.decode(paths.actions[:, 0, 0, 0, 0]).cpu().numpy()
        actions[0] = decision.action[0]  # the same, but for rounding
        plan = np.array([agent.actions.to_env(action) for action in actions])
        centre, width = agent.model.output(paths.states[1:, :, 0, 0, 0]).mean(1), paths.rewards.new_zeros(())
        rejected = _named(agent, agent.missed(decision.carry)[0] >= 1)
        before = None if rejected else before
        if parts.model and agent.problem.signals.periods:  # back in the reading's own turn, if it wraps
            start = parts.model.output(paths.states[0, 0, 0, 0, 0])
            reading = torch.tensor(now.obs[0], device=agent.device)
            centre = centre + (parts.model.nearest(start, reading) - start).nan_to_num(0, 0, 0) * (not rejected)
        if agent.problem.on_states and intervals is not None and self._learns and not intervals.usual.any():
            feasible[:] = False  # an untested model vouches for nothing
        novelty = surprise = np.nan  # known dynamics have no data to go by
        if intervals is not None:
            novelty, surprise = (
                float(intervals.novelty(paths.states[0, 0, :, 0, 0])),
                self._surprise(parts, before, now),
            )
            width = intervals.half_widths(intervals.forecast(paths))[0] * self._stretch
        real = parts.encoder.columns.vectors if parts.encoder else None
        mean, low, high = (x[:, :real].cpu().numpy() for x in (centre, centre - width, centre + width))
        action, total = agent.actions.to_env(actions[0]), float(agent.objective.returns(paths))
        doubted = (*rejected, *["previous_action"] * (not read_back))
        if now.preview is not None and (used := agent.observe(now)[2].preview) is not None:
            doubted += ("preview",) * bool((used.isnan().cpu().numpy() & ~np.isnan(now.preview)).any())
        mismatched = _named(agent, self._mismatched[:real].numpy())
        return Reasons(action, plan, total, mean, low, high, bool(feasible[0]), novelty, surprise, doubted, mismatched)

    def _surprise(self, parts: Parts, before: Situation | None, now: Situation) -> float:
        """Takes in the last step's error first."""
        agent, intervals = parts.agent, parts.intervals
        assert intervals is not None and parts.model is not None
        if not intervals.usual.any():
            if not self._warned:
                message = "this model's errors are not measured yet, so its intervals are guesses and surprise is NaN"
                warnings.warn(f"{message}: a round of learning on new steps measures them", stacklevel=4)
                self._warned = True
            return np.nan
        if before is not None and not now.first[0]:
            normalised = agent.actions.encode(torch.tensor(now.last.action, device=agent.device))
            z = parts.model.undisturbed(agent.observe(before)[1])
            forecast = intervals.forecast(agent.imagination.unroll(z, normalised[:, None, None], None))
            seen = agent.model.nearest(
                agent.model.encode(torch.tensor(now.obs, device=agent.device)), forecast.centre[0]
            )
            miss = (seen - forecast.centre[0])[0].abs()
            miss /= intervals.half_widths(forecast)[0, 0] + 1e-30
            read = ~miss.isnan()  # an analyser's sample may not be due
            self._errors = self._errors + _RECENT * (miss.clamp_max(STARTLING) / intervals.usual - self._errors).where(
                read, 0
            )
            excess = (miss.clamp_max(STARTLING) / intervals.usual - _TOLERATED).where(read & (intervals.usual > 0), 0)
            excess[agent.problem.signals.exogenous] = 0
            self._watch(excess.cpu())
            # Adaptive conformal inference (Gibbs and Candes, 2021): a miss widens the next, and a hit narrows them.
            missed = (miss > self._stretch).float() - (1 - COVERAGE)
            self._stretch = (self._stretch * (_ADAPT * missed * read).exp()).clamp(_LEAST, _MOST)
        return float((self._errors * torch.ones_like(intervals.usual))[intervals.usual > 0].square().mean().sqrt())

    def _watch(self, excess: torch.Tensor) -> None:
        """An alarm lasts until the evidence has gone, so that it does not flicker."""
        self._evidence = (self._evidence + excess).clamp(0, _ALARM)
        self._mismatched = (self._evidence >= _ALARM) | (self._mismatched & (self._evidence > 0))


def _named(agent: Agent, marked: np.ndarray) -> tuple[int | str, ...]:
    """The columns where marked[O] is true, by name if they have any."""
    return tuple(agent.names[i] if agent.names else i for i in marked.nonzero()[0].tolist())
