"""The torch faces of a plant's kernels: its observer, its linear MPC and its search."""

import time

import numpy as np
import torch
from torch import Generator, Tensor

from rlloop.agent import beam_search
from rlloop.agent.linear_mpc import RELAXATION, LinearMPC
from rlloop.agent.move_blocking import MoveBlocking
from rlloop.agent.search import Search
from rlloop.agent.violations import INNOVATION, PRIORITY, Violations
from rlloop.backends.fused_rollout import FusedARXRollout, array
from rlloop.backends.fused_search import FusedSearch
from rlloop.backends.kernels.linear_mpc import Beam, Solver, admm, linear_plans
from rlloop.backends.kernels.observer import Gating, observe
from rlloop.backends.kernels.plant_search import blocked_cem
from rlloop.backends.kernels.terms import Known, Terms
from rlloop.envs.actions import BoxActions
from rlloop.models import gate
from rlloop.models.ensemble import Ensemble
from rlloop.models.observer import GAIN, UNUSUAL, Observer
from rlloop.models.ranges import LARGEST
from rlloop.problem.constraints import RateLimit
from rlloop.problem.costs import EconomicCost, MoveCost, TrackingCost
from rlloop.problem.problem import Problem
from rlloop.protocols import Context, Searched

_GATE = tuple(np.array([gate.SIGMAS, gate.CONFIRMED, gate.RATE, gate.LIVE, gate.FROZEN], np.float32))
_NONE = [np.zeros((0,) * axes, np.float32) for axes in range(5)]  # by the count of axes
_NO_PLACES = np.zeros(0, np.int64)
_NO_BEAM = Beam(_NO_PLACES, _NO_PLACES, _NONE[2], _NONE[2], _NONE[2], _NONE[1], 0, 0, LARGEST)


def is_listed(problem: Problem) -> bool:
    return not problem.other_terms and problem.termination is None and bool(problem.costs or problem.learned_reward)


class FusedObserver:
    def __init__(self, observer: Observer, rollout: FusedARXRollout) -> None:
        stack, own = observer.stack, observer.gate
        periods = torch.zeros_like(stack.middle) if stack.periods is None else stack.periods
        tables = (observer.gain, observer.errors, periods, stack.middle)
        self._rollout, self._filtering = rollout, (*(x.numpy() for x in tables), GAIN, UNUSUAL)
        self._gate = Gating(_NONE[2], _NONE[2], _NONE[3], _NONE[1], 0, np.float32(LARGEST), _GATE)
        if own is not None:
            tables = (own.ranges.table, own.widths, own.bounds, own.intervals)
            self._gate = Gating._make([*(x.numpy() for x in tables), own.max_missing, np.float32(LARGEST), _GATE])

    def __call__(self, carry: Tensor, obs: Tensor, normalised: Tensor, speed: float) -> Tensor:
        given = (array(carry), array(obs), array(normalised))
        return torch.from_numpy(observe(self._rollout.plant(), self._filtering, self._gate, float(speed), *given))


def iterate(
    matrix: Tensor, solution: Tensor, start: Tensor, low: Tensor, high: Tensor, reach: Tensor, iterations: int
) -> Tensor:
    """As in `agent/linear_mpc.py`."""
    matrices, rows = (array(matrix), array(solution.mT)), zip(*map(array, (start, low, high, reach)), strict=True)
    moves = [admm(*(x[b % len(x)] for x in matrices), *own, iterations, RELAXATION) for b, own in enumerate(rows)]
    return torch.from_numpy(np.stack(moves))


class FusedBlockedCEM(FusedSearch):
    """CEM on blocked moves, with no value. `linear_plans` stands in for the solver's plan."""

    def __init__(self, search: Search, knots: MoveBlocking, violations: Violations) -> None:
        super().__init__(search, search.horizon)
        rollout, model = search.imagination.output_rollout, search.imagination.model
        assert isinstance(rollout, FusedARXRollout) and isinstance(model, Ensemble)
        self._rollout, self._knots, self._violations, self._terms = rollout, knots, violations, _terms_of(violations)
        plan, self._proposals = self._planner.init(1), array(knots.proposals)[None]
        self._settings = (*self._refitting(plan, plan), array(knots.table.T))
        self._matrix: Tensor | None = None  # the solver's, when its tables were last read
        self._errors, self._least = (model.errors.numpy(), model.inputs.count[:1].numpy()), (b"", _NONE[3])

    def __call__(
        self, z: Tensor, context: Context, plan: Tensor, rng: Generator, optimism: float, seconds: float
    ) -> Searched:
        began, batch = time.perf_counter(), len(z)
        rounds, horizon = self._affordable(seconds, batch)
        start = (array(z), array(self._knots.reference(z, context)), self._proposals.repeat(batch, 0))
        draws, _, noise = self._randomness(z, rounds, horizon, rng)
        given = (self._rollout.plant(len(noise[0]) > 0), self._goal, self._settings, self._terms, self._known(context))
        mean, best, score, std, action = map(
            torch.from_numpy, blocked_cem(*given, start, (draws, noise), float(optimism))
        )
        self._paces.append((time.perf_counter() - began) / (batch * rounds * horizon))
        return action, mean.view(plan.shape), {"best_return": score, "std": std}, best.view(plan.shape), mean

    def linear_plans(self, z: Tensor, context: Context) -> Tensor:
        """As `MoveBlocking.reference`."""
        solver = self._knots.solver
        assert solver is not None
        if solver.matrix is not self._matrix:  # it has factorised again
            self._tables, self._matrix = _tables_of(solver), solver.matrix
        given = (self._rollout.plant(), *self._tables, self._terms, self._known(context), array(z), self._horizon)
        return torch.from_numpy(linear_plans(*given))

    def _known(self, context: Context) -> Known:
        parts = zip((context.previous, context.ages, context.preview, context.ramp), (2, 2, 3, 4), strict=True)
        return Known._make([*(_NONE[axes] if x is None else array(x) for x, axes in parts), self._margins(context)])

    def _margins(self, context: Context) -> np.ndarray:
        """As `Violations.margins`. The part that follows from the model is kept until that changes."""
        if not self._terms.ranks:
            return _NONE[3]
        if (errors := b"".join(x.tobytes() for x in self._errors)) != self._least[0]:
            self._least = errors, array(self._violations.margins(self._horizon, Context()))
        if context.innovations is None:
            return self._least[1]
        return np.maximum(
            self._least[1], np.float32(self._violations.deviations * INNOVATION) * array(context.innovations)
        )


def _terms_of(violations: Violations) -> Terms:
    problem, actions = violations.problem, violations.imagination.actions
    assert isinstance(actions, BoxActions)
    tracking, economic, moves, rate = map(problem.find, (TrackingCost, EconomicCost, MoveCost, RateLimit))
    levels, zeros = problem.levels, torch.zeros_like(actions.low)
    limits = problem.bounded
    weights = tracking.weights if tracking else zeros[:0]
    others = (getattr(tracking, name, None) for name in ("bands", "periods"))
    return Terms(
        box=_rows(actions.low, actions.high, actions.centre, actions.half),
        whole=actions.whole,
        projects=bool(problem.on_actions),
        most=array(rate.most if rate else zeros + torch.inf),
        table=array(levels.table if levels else zeros[:, None]),
        levels=_rows(levels.stepped, levels.dwell, levels.most) if levels else _rows(zeros, zeros, zeros),
        tracked=np.array([tracking.outputs, tracking.setpoints] if tracking else [[], []], np.int64),
        tracking=_rows(weights, *(0 * weights if x is None else x for x in others)),
        prices=np.array(economic.prices if economic else [], np.int64),
        move_cost=array(moves.weights if moves else zeros),
        learned_reward=problem.learned_reward,
        limited=np.array(
            [[i for _, i in limits], [violations.priorities.index(t.priority) for t, _ in limits]], np.int64
        ),
        limits=np.array([[float(t.low[i]) for t, i in limits], [float(t.high[i]) for t, i in limits]], np.float32),
        ranks=len(violations.priorities),
        priority=PRIORITY,
    )


def _tables_of(mpc: LinearMPC) -> tuple[Solver, Beam]:
    solver = Solver(
        matrix=array(mpc.matrix),
        solution=array(mpc.solution.T),
        inverse=array(mpc.inverse),
        rows=_rows(mpc.low, mpc.high, mpc.reach, mpc.penalty),
        times=np.array(mpc.times, np.int64),
        columns=np.array(mpc.columns, np.int64),
        iterations=mpc.iterations,
        relaxation=RELAXATION,
    )
    if (beam := mpc.beam) is None:
        return solver, _NO_BEAM
    return solver, _NO_BEAM._replace(
        stepped=np.array(beam.stepped, np.int64),
        counts=np.array(beam.counts, np.int64),
        table=array(beam.table),
        each=_rows(beam.dwell, beam.most, beam.move_cost),
        responses=array(beam.responses.flatten(0, 1).T),
        follow=array(mpc.follow),
        delay=beam.delay,
        width=beam_search.WIDTH,
    )


def _rows(*rows: Tensor) -> np.ndarray:
    return np.array([row.numpy() for row in rows], np.float32)
