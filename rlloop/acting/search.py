"""What the planner searches over: whole actions, offsets to the prior's, or moves."""

import torch
from torch import Generator, Tensor

from rlloop.acting.moves import Knots, RateLimit
from rlloop.imagine.imagination import Imagination
from rlloop.models.value import Value, pushes
from rlloop.protocols import Objective, Planner, Score
from rlloop.support.errors import UserError

_TIE = 1e-3  # in standard deviations of the value
Found = tuple[Tensor, Tensor, dict[str, Tensor]]  # what a planner gives


class Search:
    def __init__(
        self,
        imagination: Imagination,
        objective: Objective,
        value: Value | None,
        planner: Planner,
        horizon: int,
        proposals: int = 0,
        offsets: bool = False,
        knots: Knots | None = None,
        rate: RateLimit | None = None,
    ) -> None:
        """With `offsets`, the planner's points are added to the prior's. With `knots`, they are moves."""
        self.imagination, self.objective, self.value, self.planner = imagination, objective, value, planner
        self.horizon, self.rate, self.needs_gradients = horizon, rate, bool(getattr(planner, "needs_gradients", False))
        self._actions, self._proposals, self._offsets, self._knots = imagination.actions, proposals, offsets, knots
        self._columns = self._actions.size * (knots.shapes if knots else 1)  # as the planner sees them

    def __call__(self, z: Tensor, previous: Tensor, plan: Tensor, rng: Generator, optimism: float) -> Found:
        """z[B,Z], the last action[B,V] or NaN, and plan[B,...] -> the point[B,A] to act on, the next plan and stats."""
        over = self._over_offsets if self._offsets else self._over_moves if self._knots else self._over_actions
        return over(z, previous, plan, rng, optimism)

    def _over_actions(self, z: Tensor, previous: Tensor, plan: Tensor, rng: Generator, optimism: float) -> Found:
        value, proposals = self.value, self._propose(z, rng)

        def objective(candidates: Tensor) -> Tensor:
            returns = self._score(z, previous, candidates, rng, optimism)
            if proposals is None or value is None:
                return returns
            # Ties go to the prior. Where every safe plan scores the same, a free search drifts to the edge.
            return returns.addcmul((candidates - proposals[:, :1]).square().mean((2, 3)), value.scale, value=-_TIE)

        return self._run(objective, plan, rng, proposals)

    def _over_offsets(self, z: Tensor, previous: Tensor, plan: Tensor, rng: Generator, optimism: float) -> Found:
        """The planner's actions are added to the prior's, which steers each rollout back from a bad step."""
        value = self.value
        assert value is not None

        def objective(offsets: Tensor) -> Tensor:
            returns = self.objective(self.imagination.unroll(z, offsets, rng, True, previous), optimism)
            return returns.addcmul(offsets.square().mean((2, 3)), value.scale, value=-_TIE)

        prior_alone = z.new_zeros(len(z), 1, self.horizon, self._actions.size)
        offset, plan, stats = self._run(objective, plan, rng, prior_alone)
        return value.act(z) + offset, plan, stats

    def _over_moves(self, z: Tensor, previous: Tensor, plan: Tensor, rng: Generator, optimism: float) -> Found:
        """Each search starts from holding still, since the last one's knots have passed."""
        knots, start = self._knots, self._actions.encode(previous).nan_to_num(0.0).clamp(-1, 1)
        assert knots is not None

        def objective(moves: Tensor) -> Tensor:
            return self._score(z, previous, knots.spread(moves, start), rng, optimism)

        still = z.new_zeros(len(z), 1, 1, self._columns)
        move, plan, stats = self._run(objective, self.planner.init(len(z)), rng, still)
        return knots.spread(move[:, None, None], start)[:, 0, 0], plan, stats

    def _score(self, z: Tensor, previous: Tensor, points: Tensor, rng: Generator, optimism: float) -> Tensor:
        points = self.rate.planned(points, previous) if self.rate else points
        return self.objective(self.imagination.unroll(z, points, rng, previous=previous), optimism, capped=True)

    def _run(self, objective: Score, plan: Tensor, rng: Generator, proposals: Tensor | None) -> Found:
        """Holds the planner to its side of the seam, where a wrong shape could broadcast into nonsense."""
        batch, size, name = len(plan), self._columns, type(self.planner).__name__

        def checked(points: Tensor) -> Tensor:
            if points.ndim != 4 or len(points) != batch or points.shape[3] != size:
                raise UserError(f"{name} scored shape {tuple(points.shape)}: it must be ({batch}, N, H, {size})")
            if points.requires_grad and not self.needs_gradients:
                raise UserError(f"{name} asks the objective for gradients: give its class `needs_gradients = True`")
            returns = objective(points.float())
            if points.requires_grad and torch.is_grad_enabled() and not returns.requires_grad:
                raise UserError(f"{name} needs gradients, but these actions, reward and dynamics give none")
            return returns

        found = self.planner(checked, plan, rng, proposals)
        if found[0].shape != (batch, size):
            raise UserError(f"{name} gave an action of shape {tuple(found[0].shape)}: it must be {(batch, size)}")
        return found

    def _propose(self, z: Tensor, rng: Generator) -> Tensor | None:
        """[B,K,H,A]: the prior's own rollout, then ones that it steers back after a random first push."""
        if not self._proposals:
            return None
        offsets = z.new_zeros(len(z), self._proposals, self.horizon, self._actions.size)
        offsets[:, 1:, 0] = pushes(offsets[:, 1:, 0].shape, rng, z.device)
        paths = self.imagination.unroll(z, offsets, rng, follow_prior=True)
        return paths.actions[:, 0, :, 0].permute(1, 2, 0, 3).nan_to_num(0.0)
