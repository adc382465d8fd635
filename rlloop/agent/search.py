"""How a plan is parameterised: as whole actions, as offsets to the actor's, or by move blocking.

A planner sees only a box of parameters and their scores, so it works with any of them.
"""

import math

import torch
from torch import Generator, Tensor

from rlloop.agent.actor_critic import perturbations
from rlloop.agent.imagination import Imagination
from rlloop.agent.monitor import OutOfTime, SearchMonitor
from rlloop.agent.move_blocking import MoveBlocking
from rlloop.agent.objective import TIE, ExpectedReturn
from rlloop.agent.setpoint_ramp import SetpointRamp
from rlloop.envs.masks import restricted
from rlloop.planners._search import shift
from rlloop.protocols import Context, Planner, Score, Trajectories, WholeSearch
from rlloop.support.errors import UserError

Found = tuple[Tensor, Tensor, dict[str, Tensor]]  # what a planner gives


class Search:
    def __init__(
        self,
        imagination: Imagination,
        objective: ExpectedReturn,
        planner: Planner,
        horizon: int,
        proposals: int = 0,
        offsets: bool = False,
        knots: MoveBlocking | None = None,
        ramp: SetpointRamp | None = None,
    ) -> None:
        """With `offsets`, plans are added to the actor's actions, which steers each rollout back from a bad step.

        With a horizon of 0, the actor acts alone.
        """
        self.imagination, self.objective, self.value, self.planner = imagination, objective, objective.value, planner
        self.horizon, self.needs_gradients = horizon, bool(getattr(planner, "needs_gradients", False))
        self._actions, self.proposals, self.offsets, self.knots = imagination.actions, proposals, offsets, knots
        self.ramp = ramp
        self.masked = torch.zeros(
            (), dtype=torch.float32, device=self._actions.device
        )  # 1 once it has learned under action masks
        self.optional = False  # whether the value alone gives all that the user asked for
        self.kernel: WholeSearch | None = None
        self._columns = knots.columns if knots else self._actions.size  # as the planner sees them

    def __call__(
        self,
        z: Tensor,
        context: Context,
        plan: Tensor,
        rng: Generator,
        optimism: float,
        monitor: SearchMonitor | None = None,
    ) -> Found:
        """z[B,Z] and plan[B,...] -> the normalised action[B,A], the next plan and stats."""
        value, blocked = self.value, context.blocked
        # The model has never seen a masked choice, nor does it know later masks. The critics have learned both.
        alone = not self.horizon or (blocked is not None and self.optional and bool(self.masked))
        if alone and value is not None:
            return value.choose(z, rng, optimism, blocked), plan, {}
        context = self._ramped(z, context)
        if self.kernel and blocked is None and (len(z) == 1 or torch.get_num_threads() == 1):  # it has one thread
            left = monitor.left if monitor else math.inf
            action, plan, stats, best, chosen = self.kernel(z, context, plan, rng, optimism, left)
            if monitor:
                monitor.best, monitor.chosen = best, chosen
        else:
            action, plan, stats = self._search(z, context, plan, rng, optimism, monitor)
        return value.act(z) + action if value is not None and self.offsets else action, plan, stats

    def reference(self, z: Tensor, context: Context) -> Tensor | None:
        return self.knots.reference(z, self._ramped(z, context)) if self.knots else None

    def unroll(
        self, z: Tensor, context: Context, candidates: Tensor, reference: Tensor | None, rng: Generator | None
    ) -> Trajectories:
        """candidates[B,N,*,*], as the planner sees them."""
        actions = self.knots.expand(candidates, reference) if self.knots and reference is not None else candidates
        actions = self._projected(actions, context) if self.imagination.problem.on_actions else actions
        actions = actions if context.blocked is None else restricted(actions, context.blocked[:, None, None])
        whole = rng is None or self.value is not None
        return self.imagination.unroll(z, actions, rng, self.offsets, context, whole)

    def _ramped(self, z: Tensor, context: Context) -> Context:
        return context._replace(ramp=self.ramp(z)) if self.ramp and context.ramp is None else context

    def _search(
        self, z: Tensor, context: Context, plan: Tensor, rng: Generator, optimism: float, monitor: SearchMonitor | None
    ) -> Found:
        value, reference = self.value, self.reference(z, context)
        known: Tensor | None = z.new_zeros(len(z), 1, self.horizon, self._columns)
        if self.knots:  # there is no warm start, since the last plan's knots have passed
            plan, known = self.planner.init(len(z)), self.knots.proposals[None, :, None].repeat(len(z), 1, 1, 1)
        elif not self.offsets:
            known = self._propose(z, context, rng)

        def objective(candidates: Tensor) -> Tensor:
            paths = self.unroll(z, context, candidates, reference, rng)
            scores = self.objective(paths, optimism, not self.offsets, context)
            if known is None or value is None or self.knots:
                return scores
            # The control cost of MPPI (Williams et al., 2017). A free search would mostly find the critics' errors.
            apart = (candidates if self.offsets else candidates - known[:, :1]).flatten(2)
            return scores - apart.square().sum(2) * (value.scale * (value.offset_cost + TIE / apart.shape[2]))

        action, plan, stats = self._run(objective, plan, rng, known, monitor)
        if self.knots and reference is not None:
            action = self.knots.expand(action[:, None, None], reference)[:, 0, 0]
        return action, plan, stats

    def _projected(self, normalised: Tensor, context: Context) -> Tensor:
        """[B,N,H,A], as the constraints on actions would let them be applied."""
        assert context.previous is not None
        problem, ages = self.imagination.problem, None if context.ages is None else context.ages[:, None]
        steps = [(problem.levels.nearest(context.previous) if problem.levels else context.previous)[:, None]]
        for action in self._actions.decode(normalised).unbind(2):
            steps.append(problem.project(action, steps[-1], ages))
            ages = None if ages is None else torch.where(steps[-1] == steps[-2], ages + 1, 1.0)
        return self._actions.encode(torch.stack(steps[1:], 2))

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

    def _propose(self, z: Tensor, context: Context, rng: Generator) -> Tensor | None:
        """[B,K,H,A]: the actor's own rollout, then ones that it steers back after a random first perturbation."""
        if not self.proposals:
            return None
        offsets = z.new_zeros(len(z), self.proposals, self.horizon, self._actions.size)
        offsets[:, 1:, 0] = perturbations(offsets[:, 1:, 0].shape, rng, z.device)
        paths = self.imagination.unroll(z, offsets, rng, True, Context(preview=context.preview))
        return paths.actions[:, 0, :, 0].permute(1, 2, 0, 3).nan_to_num(0.0)
