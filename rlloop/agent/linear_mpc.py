"""Linear MPC on the ARX model's step responses, as in dynamic matrix control, solved by ADMM (Boyd et al., 2011).

The variables are the actions' moves. Every term that it knows is a sum over rows of a weight times the
distance of an affine function of the moves from an interval. It only proposes: the search scores its plan on the whole
model and the whole problem, so a term that is not listed here still takes effect.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlloop.agent.beam_search import BeamSearch
from rlloop.agent.violations import Violations
from rlloop.data.roles import whole_periods
from rlloop.envs.actions import BoxActions
from rlloop.models.ensemble import Ensemble
from rlloop.models.nominal import step_responses
from rlloop.models.ranges import LARGEST
from rlloop.problem.constraints import Bounds, RateLimit
from rlloop.problem.costs import CostLimit, EconomicCost, MoveCost, TrackingCost, UserReward
from rlloop.problem.problem import Problem
from rlloop.protocols import Context

RELAXATION = 1.7
_PENALTY = 20.0  # of a violation by one deviation, in typical stage costs; each priority has ten times the last's
_MOVE = 0.3  # a typical normalised one
_RHO, _RHO_LIMITS = 10.0, 1.0  # ADMM's step sizes, in units of each row's typical cost and size


def iterate(
    matrix: Tensor, solution: Tensor, start: Tensor, low: Tensor, high: Tensor, reach: Tensor, iterations: int
) -> Tensor:
    """-> moves[B,n]. matrix[*,n,m] maps moves to rows, and solution[*,m,n] and start[B,n] map back.

    Their first axes are 1 or B. The rest are [B,m].
    """
    start, low, high, reach = (x[:, None] for x in (start, low, high, reach))
    split, least = torch.zeros_like(low), -reach
    for _ in range(iterations):
        dual = (split - split.clamp(low, high)).clamp(least, reach)
        moves = start + split.sub(dual, alpha=2) @ solution
        split = split.lerp(dual + moves @ matrix, RELAXATION)
    return moves[:, 0]


class Program(NamedTuple):
    """What a decision asks of the rows."""

    low: Tensor  # [B,m]
    high: Tensor
    charged: Tensor  # [B,m] false for the first move, where the last action is not known
    gradient: Tensor  # [B,n]: the price of each move


class LinearMPC:
    """The rows are: at each step, the tracked outputs and the limited columns; then the moves, their rates and sums.

    Actions with levels are first relaxed, and then chosen by a beam search. The others are then solved for again.
    """

    def __init__(
        self, violations: Violations, horizon: int, moves: int, iterations: int, kernel: Callable | None = None
    ) -> None:
        """A plan has this many `moves` of each action."""
        model, actions, problem = violations.imagination.model, violations.imagination.actions, violations.problem
        assert isinstance(model, Ensemble) and isinstance(actions, BoxActions)
        self._violations, self._model, self._actions, self._problem = violations, model, actions, problem
        self.horizon, self.iterations, self._iterate = horizon, iterations, kernel or iterate
        self.tracking, self.economic = problem.find(TrackingCost), problem.find(EconomicCost)
        self._limits = problem.bounded
        self.tracked = self.tracking.outputs if self.tracking else []
        self.columns = self.tracked + [column for _, column in self._limits]
        self.times = _block_starts(horizon, moves)
        self.steps = (torch.arange(horizon)[:, None] >= torch.tensor(self.times)).float().to(model.device)  # [H,K]
        self.limited = torch.arange(len(self.columns), device=model.device) >= len(self.tracked)
        self.stepped = problem.levels.stepped if problem.levels else actions.half < 0
        self.mixed = bool(self.stepped.any() > self.stepped.all())
        self.refresh()

    @staticmethod
    def suits(problem: Problem) -> bool:
        """Whether it knows what the problem is mainly about."""
        known = {UserReward, CostLimit}.isdisjoint(map(type, problem.costs)) and all(
            type(term) is Bounds for term in problem.on_states
        )
        return known and not problem.learned_reward

    def refresh(self) -> None:
        """Factorises. Call it when the model has changed."""
        model, problem, arx, horizon = self._model, self._problem, self._model.arx, self.horizon
        assert arx is not None
        half, deviation = self._actions.half.double(), 1 / model.output(model.inputs.inverse).double()[self.columns]
        responses = step_responses(arx.linear(), arx.layout, horizon)[..., self.columns].mT
        responses = responses.nan_to_num().clamp(-1e15, 1e15) * (half > 0)
        effects = torch.stack([torch.cat([0 * responses[:t], responses[: horizon - t]]) for t in self.times], 2)
        weights = self.tracking.weights.tolist() if self.tracking else []
        bands = (
            [0.0] * len(weights) if not self.tracking or self.tracking.bands is None else self.tracking.bands.tolist()
        )
        cost = float(half.new_tensor(weights) @ deviation[: len(weights)]) + 1e-20  # of a typical step
        if self.economic:
            prices = (model.inputs.mean.abs() + model.inputs.std)[self.economic.prices]
            cost += float((prices * half[: len(prices)]).sum())
        # Each row has its interval, its penalty, and ADMM's step size.
        rows = [
            (-band, band, own, _RHO * own / float(size))
            for band, own, size in zip(bands, weights, deviation, strict=False)
        ]
        for (term, i), size in zip(self._limits, deviation[len(weights) :].tolist(), strict=True):
            penalty = _PENALTY * 10.0 ** self._violations.priorities.index(term.priority) * cost / size
            rows.append((float(term.low[i]), float(term.high[i]), penalty, _RHO_LIMITS * cost / size**2))
        charge, rate, ones = problem.find(MoveCost), problem.find(RateLimit), half.new_ones(len(self.times), len(half))
        moving, most = charge.weights * half if charge else 0 * half, rate.most / half if rate else half + LARGEST
        most = most * half.new_tensor(self.times).diff(prepend=-half.new_ones(1))[:, None]
        rho = _RHO_LIMITS * cost / _MOVE**2
        groups = [
            (0, 0, moving, _RHO * moving / _MOVE),
            (-most, most, LARGEST, rho * bool(rate)),
            (-1, 1, LARGEST, rho),
        ]
        own = (torch.stack([(ones * x).flatten() for x in group], 1) for group in groups)
        low, high, penalty, step = torch.cat([half.new_tensor(rows).view(-1, 4).repeat(horizon, 1), *own]).T
        eye = torch.eye(ones.numel()).to(half)
        matrix = torch.cat(
            [effects.flatten(2).flatten(0, 1), eye, eye, eye.view(*ones.shape, -1).cumsum(0).flatten(0, 1)]
        )
        inverse = torch.linalg.pinv(matrix.T * step @ matrix, rtol=1e-14, hermitian=True)
        tables = (
            matrix.T,
            step[:, None] * matrix @ inverse,
            inverse,
            low,
            high,
            penalty / (step + 1e-300),
            penalty,
            step,
        )
        self.matrix, self.solution, self.inverse, self.low, self.high, self.reach, self.penalty, self.rho = (
            x.nan_to_num().clamp(-LARGEST, LARGEST).float().contiguous() for x in tables
        )
        place = torch.arange(len(low), device=low.device) - horizon * len(self.columns)
        self._first = (place >= 0) & (place < 2 * len(eye)) & (place % len(eye) < len(half))  # the first move's rows
        self._fixed = (place >= 2 * len(eye)) & self.stepped[place % len(half)]  # the sums of actions with levels
        self.beam = (
            BeamSearch(problem.levels, self._actions, responses.float(), moving.float()) if problem.levels else None
        )
        # A beam cannot see that buying now saves later, so with prices it follows the relaxed plan's outputs.
        self.follow = (cost / deviation * self.limited * bool(self.economic)).float()

    @torch.no_grad()
    def __call__(self, z: Tensor, start: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """z[B,Z] and the normalised action[B,A] now -> two plans[B,H,A].

        The second is the best. In the first, actions with levels are held, and if no others are mixed in, all are.
        """
        if levels := self._problem.levels:
            start = self._actions.encode(levels.nearest(self._actions.decode(start)))
        held, count = start[:, None].expand(-1, self.horizon, -1), self.horizon * len(self.columns)
        program, (low, high), moves = self.first_solution(z, held, context)

        def solve(low: Tensor, high: Tensor) -> Tensor:
            return self.solve(
                program._replace(low=low, high=high), self.matrix[None], self.solution[None], self.inverse
            )

        def by_step(rows: Tensor) -> Tensor:
            return rows[:, :count].unflatten(1, (self.horizon, -1))

        if not self.beam:
            return held, held + self.changes(moves)
        relaxed, lowest, highest = by_step(moves @ self.matrix), by_step(low), by_step(high)

        def stage_cost(outputs: Tensor, h: int) -> Tensor:
            beyond = (outputs - outputs.clamp(lowest[:, h, None], highest[:, h, None])).abs()
            return beyond @ self.penalty[: len(self.columns)] + (outputs - relaxed[:, h, None]).abs() @ self.follow

        assert context.ages is not None
        continuous = by_step((moves * ~self.stepped.repeat(len(self.times))) @ self.matrix)
        plan, outputs = self.beam(continuous, start, context.ages, stage_cost)
        if not self.mixed:
            return held, plan
        low, high = low.where(~self._fixed, 0), high.where(~self._fixed, 0)
        effect = pad((outputs - continuous).flatten(1), (0, low.shape[1] - count))
        still, moved = (self.changes(solve(low - shift, high - shift)) * ~self.stepped for shift in (0, effect))
        return held + still, plan + moved

    def first_solution(
        self, z: Tensor, held: Tensor, context: Context
    ) -> tuple[Program, tuple[Tensor, Tensor], Tensor]:
        """From the free response to held[B,H,A]: the program, its bounds on the rows' changes, and the moves[B,n]."""
        obs = self.forecast(z, held[:, None], context)
        program = self._program(obs[:, 0], held[:, 0], context)
        free = pad(self.outputs(obs, context)[:, 0], (0, 3 * len(self.inverse)))
        shifted = program._replace(low=program.low - free, high=program.high - free)
        return program, shifted[:2], self.solve(shifted, self.matrix[None], self.solution[None], self.inverse)

    def solve(self, program: Program, matrix: Tensor, solution: Tensor, inverse: Tensor) -> Tensor:
        """-> moves[B,n]. inverse[*,n,n] is that of ADMM's Hessian, and the other two are as for `iterate`."""
        start, reach = -(program.gradient[:, None] @ inverse)[:, 0], self.reach * program.charged
        return self._iterate(matrix, solution, start, *program[:2], reach, self.iterations).nan_to_num(0, 0, 0)

    def changes(self, moves: Tensor) -> Tensor:
        """moves[*,n] -> what they add to the actions, [*,H,A]"""
        return self.steps @ moves.unflatten(-1, (len(self.times), -1))

    def forecast(self, z: Tensor, plans: Tensor, context: Context) -> Tensor:
        """plans[B,N,H,A] -> the whole model's mean observations[B,N,H+1,O]"""
        paths = self._violations.imagination.output_rollout(z, plans, None, False, context.preview)
        return self._model.output(paths.states)[:, :, :, 0].mean(1).permute(1, 2, 0, 3)

    def outputs(self, obs: Tensor, context: Context) -> Tensor:
        """obs[B,N,H+1,O] -> the rows of the tracking errors and the limited columns, [B,N,H*R]"""
        rows, targets = obs[:, :, 1:, self.columns], obs[:, :, :-1]
        if self.tracking:
            targets = targets if context.ramp is None else targets.clamp(*context.ramp.transpose(1, 2)[:, :, None])
            errors = rows[..., : len(self.tracked)] - targets[..., self.tracking.setpoints]
            if self.tracking.periods is not None:
                errors = errors - whole_periods(errors[:, :, :1], self.tracking.periods)
            rows = torch.cat([errors, rows[..., len(self.tracked) :]], 3)
        return rows.flatten(2)

    def _program(self, obs: Tensor, start: Tensor, context: Context) -> Program:
        """obs[B,H+1,O] holds the prices, and start[B,A] is where the moves begin."""
        gradient, rows = start.new_zeros(len(start), len(self.inverse)), len(self.low)
        offsets = pad(start.repeat(1, len(self.times)), (rows - len(self.inverse), 0))
        low, high = self.low - offsets, self.high - offsets
        if self._limits:
            margins = self._violations.margins(self.horizon, context)[..., self.columns] * self.limited
            margins, middle = pad(margins.transpose(0, 1).flatten(1), (0, 3 * len(self.inverse))), (low + high) / 2
            low, high = (low + margins).minimum(middle), (high - margins).maximum(middle)
        if self.economic:
            prices = self.steps.T @ obs[:, :-1, self.economic.prices]
            gradient = (pad(prices, (0, start.shape[1] - prices.shape[2])) * self._actions.half).flatten(1)
        assert context.previous is not None
        return Program(low, high, ~(self._first & context.previous[:, :1].isnan()), gradient)


def _block_starts(horizon: int, moves: int) -> list[int]:
    """The steps at which a plan may move. Their spacing starts at 1, and grows geometrically."""
    growth = 1.0
    while moves > 1 and sum(growth**k for k in range(moves)) < horizon:
        growth += 0.005
    return [int(sum(growth**k for k in range(count))) for count in range(min(moves, horizon))]
