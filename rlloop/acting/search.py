"""What the planner searches over: whole actions, offsets to the prior's, or moves."""

import math

import torch
from torch import Generator, Tensor

from rlloop.acting.moves import Knots, RateLimit
from rlloop.acting.watch import OutOfTime, Watch
from rlloop.imagine.imagination import Imagination
from rlloop.imagine.objective import TIE
from rlloop.models.value import Value, pushes
from rlloop.planners._search import shift
from rlloop.protocols import Objective, Planner, Score, Trajectories, WholeSearch
from rlloop.support.errors import UserError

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
        twin: WholeSearch | None = None,
    ) -> None:
        """With `offsets`, the planner's points are added to the prior's, which steers each rollout back from a bad
        step. With `knots`, they are moves. With a horizon of 0, the value acts alone."""
        self.imagination, self.objective, self.value, self.planner = imagination, objective, value, planner
        self.horizon, self.rate, self.needs_gradients = horizon, rate, bool(getattr(planner, "needs_gradients", False))
        self._actions, self.proposals, self.offsets, self.knots = imagination.actions, proposals, offsets, knots
        self._twin = twin
        self._columns = self._actions.size * (knots.shapes if knots else 1)  # as the planner sees them

    def __call__(
        self, z: Tensor, previous: Tensor, plan: Tensor, rng: Generator, optimism: float, watch: Watch | None = None
    ) -> Found:
        """z[B,Z], the last action[B,V] or NaN, and plan[B,...] -> the point[B,A] to act on, the next plan and stats."""
        value = self.value
        if not self.horizon and value is not None:
            return value.choose(z, rng, optimism), plan, {}
        if self._twin and (len(z) == 1 or torch.get_num_threads() == 1):  # it has one thread
            point, plan, stats, best = self._twin(z, plan, rng, optimism, watch.left if watch else math.inf)
            if watch:
                watch.best, watch.chosen = best, point
        else:
            point, plan, stats = self._search(z, previous, plan, rng, optimism, watch)
        return value.act(z) + point if value is not None and self.offsets else point, plan, stats

    def _search(
        self, z: Tensor, previous: Tensor, plan: Tensor, rng: Generator, optimism: float, watch: Watch | None
    ) -> Found:
        value = self.value
        known: Tensor | None = z.new_zeros(len(z), 1, 1 if self.knots else self.horizon, self._columns)
        if self.knots:  # each search starts from holding still, since the last one's knots have passed
            plan = self.planner.init(len(z))
        elif not self.offsets:
            known = self._propose(z, rng)

        def objective(candidates: Tensor) -> Tensor:
            scores = self.objective(self.unroll(z, previous, candidates, rng), optimism, capped=not self.offsets)
            if known is None or value is None or self.knots:
                return scores
            # Ties go to the prior. Where every safe plan scores the same, a free search drifts to the edge.
            apart = candidates if self.offsets else candidates - known[:, :1]
            return scores.addcmul(apart.square().mean((2, 3)), value.scale, value=-TIE)

        point, plan, stats = self._run(objective, plan, rng, known, watch)
        if self.knots:
            point = self.knots.spread(point[:, None, None], self._start(previous))[:, 0, 0]
        return point, plan, stats

    def unroll(self, z: Tensor, previous: Tensor, candidates: Tensor, rng: Generator | None) -> Trajectories:
        """candidates[B,N,*,*], as the planner sees them."""
        points = self.knots.spread(candidates, self._start(previous)) if self.knots else candidates
        points = self.rate.planned(points, previous) if self.rate else points
        return self.imagination.unroll(z, points, rng, self.offsets, previous)

    def _start(self, previous: Tensor) -> Tensor:
        return self._actions.encode(previous).nan_to_num(0.0).clamp(-1, 1)

    def _run(self, objective: Score, plan: Tensor, rng: Generator, known: Tensor | None, watch: Watch | None) -> Found:
        """Holds the planner to its side of the seam, where a wrong shape could broadcast into nonsense."""
        batch, size, name = len(plan), self._columns, type(self.planner).__name__
        objective = watch.following(objective) if watch else objective

        def checked(points: Tensor) -> Tensor:
            if points.ndim != 4 or len(points) != batch or points.shape[3] != size:
                raise UserError(f"{name} scored shape {tuple(points.shape)}: it must be ({batch}, N, H, {size})")
            if points.requires_grad and not self.needs_gradients:
                raise UserError(f"{name} asks the objective for gradients: give its class `needs_gradients = True`")
            returns = objective(points.float())
            if points.requires_grad and torch.is_grad_enabled() and not returns.requires_grad:
                raise UserError(f"{name} needs gradients, but these actions, reward and dynamics give none")
            return returns

        try:
            found = self.planner(checked, plan, rng, known)
        except OutOfTime:
            assert watch is not None and watch.best is not None
            sequences = plan.shape[2:] == watch.best.shape[2:]  # else the plan is the planner's own kind of thing
            plan = shift(watch.best).expand_as(plan) if sequences else self.planner.init(batch)
            found = watch.best[:, 0, 0], plan, {"best_return": watch.score}
        if found[0].shape != (batch, size):
            raise UserError(f"{name} gave an action of shape {tuple(found[0].shape)}: it must be {(batch, size)}")
        if watch:
            watch.chosen = found[0].detach()
        return found

    def _propose(self, z: Tensor, rng: Generator) -> Tensor | None:
        """[B,K,H,A]: the prior's own rollout, then ones that it steers back after a random first push."""
        if not self.proposals:
            return None
        offsets = z.new_zeros(len(z), self.proposals, self.horizon, self._actions.size)
        offsets[:, 1:, 0] = pushes(offsets[:, 1:, 0].shape, rng, z.device)
        paths = self.imagination.unroll(z, offsets, rng, follow_prior=True)
        return paths.actions[:, 0, :, 0].permute(1, 2, 0, 3).nan_to_num(0.0)
