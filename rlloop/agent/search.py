"""What the planner searches over: whole actions, offsets to the actor's, or moves."""

import math

import torch
from torch import Generator, Tensor

from rlloop.agent.actor_critic import ActorCritic, pushes
from rlloop.agent.imagination import Imagination
from rlloop.agent.monitor import OutOfTime, SearchMonitor
from rlloop.agent.move_blocking import MoveBlocking, RateLimit
from rlloop.agent.objective import TIE
from rlloop.planners._search import shift
from rlloop.protocols import Objective, Planner, Score, Trajectories, WholeSearch
from rlloop.support.errors import UserError

Found = tuple[Tensor, Tensor, dict[str, Tensor]]  # what a planner gives


class Search:
    def __init__(
        self,
        imagination: Imagination,
        objective: Objective,
        value: ActorCritic | None,
        planner: Planner,
        horizon: int,
        proposals: int = 0,
        offsets: bool = False,
        knots: MoveBlocking | None = None,
        rate: RateLimit | None = None,
        kernel: WholeSearch | None = None,
    ) -> None:
        """With `offsets`, the planner's points are added to the actor's, which steers each rollout back from a bad
        step. With `knots`, they are moves. With a horizon of 0, the value acts alone."""
        self.imagination, self.objective, self.value, self.planner = imagination, objective, value, planner
        self.horizon, self.rate, self.needs_gradients = horizon, rate, bool(getattr(planner, "needs_gradients", False))
        self._actions, self.proposals, self.offsets, self.knots = imagination.actions, proposals, offsets, knots
        self._kernel = kernel
        self._columns = self._actions.size * (knots.shapes if knots else 1)  # as the planner sees them

    def __call__(
        self,
        z: Tensor,
        previous: Tensor,
        plan: Tensor,
        rng: Generator,
        optimism: float,
        monitor: SearchMonitor | None = None,
    ) -> Found:
        """z[B,Z], the last action[B,V] or NaN, and plan[B,...] -> the normalised[B,A] to act on, the next plan and stats."""
        value = self.value
        if not self.horizon and value is not None:
            return value.choose(z, rng, optimism), plan, {}
        if self._kernel and (len(z) == 1 or torch.get_num_threads() == 1):  # it has one thread
            normalised, plan, stats, best = self._kernel(z, plan, rng, optimism, monitor.left if monitor else math.inf)
            if monitor:
                monitor.best, monitor.chosen = best, normalised
        else:
            normalised, plan, stats = self._search(z, previous, plan, rng, optimism, monitor)
        return value.act(z) + normalised if value is not None and self.offsets else normalised, plan, stats

    def _search(
        self, z: Tensor, previous: Tensor, plan: Tensor, rng: Generator, optimism: float, monitor: SearchMonitor | None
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
            # Ties go to the actor. Where every safe plan scores the same, a free search drifts to the edge.
            apart = candidates if self.offsets else candidates - known[:, :1]
            return scores.addcmul(apart.square().mean((2, 3)), value.scale, value=-TIE)

        normalised, plan, stats = self._run(objective, plan, rng, known, monitor)
        if self.knots:
            normalised = self.knots.spread(normalised[:, None, None], self._start(previous))[:, 0, 0]
        return normalised, plan, stats

    def unroll(self, z: Tensor, previous: Tensor, candidates: Tensor, rng: Generator | None) -> Trajectories:
        """candidates[B,N,*,*], as the planner sees them."""
        normalised = self.knots.spread(candidates, self._start(previous)) if self.knots else candidates
        normalised = self.rate.planned(normalised, previous) if self.rate else normalised
        return self.imagination.unroll(z, normalised, rng, self.offsets, previous)

    def _start(self, previous: Tensor) -> Tensor:
        return self._actions.encode(previous).nan_to_num(0.0).clamp(-1, 1)

    def _run(
        self, objective: Score, plan: Tensor, rng: Generator, known: Tensor | None, monitor: SearchMonitor | None
    ) -> Found:
        """Holds the planner to its side of the seam, where a wrong shape could broadcast into nonsense."""
        batch, size, name = len(plan), self._columns, type(self.planner).__name__
        objective = monitor.following(objective) if monitor else objective

        def checked(normalised: Tensor) -> Tensor:
            if normalised.ndim != 4 or len(normalised) != batch or normalised.shape[3] != size:
                raise UserError(f"{name} scored shape {tuple(normalised.shape)}: it must be ({batch}, N, H, {size})")
            if normalised.requires_grad and not self.needs_gradients:
                raise UserError(f"{name} asks the objective for gradients: give its class `needs_gradients = True`")
            returns = objective(normalised.float())
            if normalised.requires_grad and torch.is_grad_enabled() and not returns.requires_grad:
                raise UserError(f"{name} needs gradients, but these actions, reward and dynamics give none")
            return returns

        try:
            found = self.planner(checked, plan, rng, known)
        except OutOfTime:
            assert monitor is not None and monitor.best is not None
            sequences = plan.shape[2:] == monitor.best.shape[2:]  # else the plan is the planner's own kind of thing
            plan = shift(monitor.best).expand_as(plan) if sequences else self.planner.init(batch)
            found = monitor.best[:, 0, 0], plan, {"best_return": monitor.score}
        if found[0].shape != (batch, size):
            raise UserError(f"{name} gave an action of shape {tuple(found[0].shape)}: it must be {(batch, size)}")
        if monitor:
            monitor.chosen = found[0].detach()
        return found

    def _propose(self, z: Tensor, rng: Generator) -> Tensor | None:
        """[B,K,H,A]: the actor's own rollout, then ones that it steers back after a random first push."""
        if not self.proposals:
            return None
        offsets = z.new_zeros(len(z), self.proposals, self.horizon, self._actions.size)
        offsets[:, 1:, 0] = pushes(offsets[:, 1:, 0].shape, rng, z.device)
        paths = self.imagination.unroll(z, offsets, rng, follow_actor=True)
        return paths.actions[:, 0, :, 0].permute(1, 2, 0, 3).nan_to_num(0.0)
