"""How far rollouts violate the constraints on the state. Chance constraints are met by constraint tightening."""

from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor

from rlloop.agent.imagination import Imagination
from rlloop.models.ensemble import Ensemble
from rlloop.models.intervals import Intervals
from rlloop.problem.costs import CostLimit, Transition
from rlloop.protocols import Context, Trajectories

PRIORITY = 100.0  # the weight of a priority's violations, over those of the next lower one
INNOVATION = 1.25  # a Gaussian's deviation over its mean size
_FURTHER = [2.0**n - 1 for n in range(12)]  # how far a rollout is carried on, in its own lengths
_HALVINGS = 12


@dataclass
class Violations:
    imagination: Imagination
    intervals: Intervals | None = None  # known dynamics have no error

    def __post_init__(self) -> None:
        self.problem = problem = self.imagination.problem
        self.deviations = NormalDist().inv_cdf(1 - problem.risk)
        # An end that pays is a goal, not a danger.
        self._avoids_ends = problem.termination is not None and problem.terminal_reward <= 0
        self._cost = problem.find(CostLimit)
        unranked = {0} if self._avoids_ends or self._cost else set()
        self.priorities = sorted({term.priority for term in problem.on_states} | unranked)

    def __call__(self, paths: Trajectories, context: Context) -> Tensor | None:
        """-> [B,N], summed over the steps up to any termination. It is 0 only where no particle violates any."""
        if not self.priorities:
            return None
        step, alive = self.imagination.transitions(paths), paths.terminated.cumsum(0) == paths.terminated
        margins, units = self.margins(len(step.obs), context)[:, None, :, None, None], self.units()
        totals: dict[int, Tensor | float] = dict.fromkeys(self.priorities, 0.0)
        for term in self.problem.on_states:
            excess = term.excess(step, margins, units).clamp_min(0).sum(-1)
            totals[term.priority] += excess.where(alive, 0).sum(0).mean((0, 2))
        if self._cost:
            totals[0] += self._cost.excess(step).where(alive, 0).sum(0).mean((0, 2))
        if self._avoids_ends and (inside := self._time_to_leave(paths, step)) is not None:
            totals[0] += inside.mean((0, 2))
        *lower, top = (step.obs.new_zeros(step.obs.shape[2:5:2]) + total for total in totals.values())
        # The logarithm keeps any size of a lower violation below the step that a higher one brings.
        steps = [*(total.log1p() + (total > 0) for total in lower), top + (top > 0)]
        return sum((PRIORITY**rank * total for rank, total in enumerate(steps[1:], 1)), steps[0])

    def margins(self, horizon: int, context: Context) -> Tensor:
        """[H,B,O], where B may be 1: the forecast's error at the accepted risk. Recent innovations can raise it."""
        if self.intervals is None:
            return self.units().new_zeros(horizon, 1, 1)
        errors = self.intervals.tightening(horizon)[:, None]
        if context.innovations is not None:
            errors = errors.maximum(INNOVATION * context.innovations)
        return self.deviations * errors

    def units(self) -> Tensor:
        """[O]: one over each column's usual size."""
        model = self.imagination.model
        if isinstance(model, Ensemble):
            return model.output(model.inputs.inverse)
        return torch.ones(self.problem.signals.observed, dtype=torch.float32, device=model.device)

    def slack(self, z: Tensor, normalised: Tensor) -> Tensor:
        """z[B,Z], normalised actions[B,A] -> how far each constraint is from being violated now, [B,K]."""
        obs, action = self.imagination.model.output(z), self.imagination.actions.decode(normalised)
        step, none = Transition(obs, action, obs, action), torch.zeros_like(obs)
        return -torch.cat([term.excess(step, none, none + 1) for term in self.problem.on_states], 1)

    @torch.no_grad()
    def _time_to_leave(self, paths: Trajectories, step: Transition) -> Tensor | None:
        """Steps spent where the user's function ends episodes, [E,B,P,N], for the envs that are already there.

        For them every plan ends at once, so returns cannot show the way out. A rollout that is still inside at its
        end is carried on in a straight line, so a way out that is longer than the horizon shows too.
        """

        def ends_at(obs: Tensor, action: Tensor) -> Tensor:
            return self.problem.ends(Transition(obs, action, obs, action))

        start, end = step.obs[0], step.next_obs[-1]
        inside = ends_at(start, step.action[0]).maximum(paths.terminated[0])
        stuck = (inside.mean((0, 2)) > 0.5).all(1)
        if not (torch.compiler.is_exporting() or stuck.any()):
            return None
        # Between `low`, which is inside, and `high`, which is not: first by doubling, and then by halving.
        low, high = (torch.full_like(inside, length) for length in (0, _FURTHER[-1]))
        for attempt in (*(torch.full_like(inside, length) for length in _FURTHER), *[None] * _HALVINGS):
            middle = (low + high) / 2 if attempt is None else attempt.minimum(high)
            stays = (ends_at(end + middle[..., None] * (end - start), step.action[-1]) > 0) & (middle < high)
            low, high = middle.where(stays, low), high.where(stays, middle)
        return (paths.terminated.sum(0) + paths.terminated[-1] * high * len(step.obs)) * stuck.view(-1, 1, 1)
