"""The CPU's backend. Importing it imports Numba, which is slow."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from rlloop.agent.actor_critic import ActorCritic
from rlloop.agent.imagination import Imagination
from rlloop.agent.linear_mpc import LinearMPC
from rlloop.agent.move_blocking import MoveBlocking
from rlloop.agent.objective import ExpectedReturn
from rlloop.agent.search import Search
from rlloop.agent.violations import Violations
from rlloop.backends import fused_plant
from rlloop.backends.fused_mlp import FusedMLP, FusedOptimiser
from rlloop.backends.fused_rollout import FusedARXRollout, FusedRollout
from rlloop.backends.fused_search import FusedCEM
from rlloop.backends.supported import VALUES, is_built_in
from rlloop.backends.taped_mlp import TapedMLP, TapedOptimiser
from rlloop.envs.actions import Actions
from rlloop.models.ensemble import Ensemble
from rlloop.models.gate import Gate
from rlloop.models.mlp import MLP
from rlloop.models.observer import Observer
from rlloop.planners import CEM
from rlloop.problem.problem import Problem
from rlloop.protocols import Backend, Loss, Model, Optimiser, Rollout, WholeSearch
from rlloop.training.losses import actor_loss, choice_loss, critic_loss, dynamics_loss, squared_loss

_SEARCH = (CEM, Imagination, ExpectedReturn, Problem)
_PLANT = (FusedARXRollout, MoveBlocking, Violations, type(None))
_STEPS: dict[tuple, str] = {
    (dynamics_loss,): "dynamics_steps",
    (critic_loss, actor_loss, choice_loss, squared_loss): "value_steps",
}


class Fused(Backend):
    name, fixed_batch = "fused", False

    def __init__(self, learn_in_kernels: bool) -> None:
        """Without `learn_in_kernels`, learning runs on torch, which spreads wide layers over threads."""
        self._in_kernels = learn_in_kernels

    def supports(self, model: Model, planner: str | None, problem: Problem) -> bool:
        return is_built_in(model)

    def network(self, reference: MLP) -> MLP:
        kind = FusedMLP if self._in_kernels else TapedMLP
        return kind(reference.members, reference.sizes, reference.params, reference.norm)

    def optimiser(self, network: Any, weight_decay: float) -> Optimiser:
        return (FusedOptimiser if self._in_kernels else TapedOptimiser)(network, weight_decay)

    def rollout(self, model: Ensemble, actions: Actions, value: ActorCritic | None) -> Rollout | None:
        if type(value) not in VALUES:
            return None
        return (FusedARXRollout if model.arx else FusedRollout)(model, actions, value)

    def output_rollout(self, model: Ensemble, actions: Actions) -> Rollout | None:
        return FusedARXRollout(model, actions, whole=False) if model.arx else None

    def search(self, search: Search) -> WholeSearch | None:
        """CEM on the learned reward alone, or on blocked moves with a plant's built-in terms and no value."""
        imagination, problem, knots = search.imagination, search.imagination.problem, search.knots
        parts, violations = (search.planner, imagination, search.objective, problem), search.objective.violations
        if tuple(map(type, parts)) != _SEARCH or not (search.horizon and self._in_kernels):
            return None
        if knots is None:
            plain = not (problem.terms or problem.termination) and problem.learned_reward
            return FusedCEM(search) if plain and type(imagination.rollout) is FusedRollout else None
        if tuple(map(type, (imagination.output_rollout, knots, violations, search.value))) != _PLANT:
            return None
        if violations is None or not fused_plant.is_listed(problem):
            return None
        return fused_plant.FusedBlockedCEM(search, knots, violations)

    def linear_plans(self, search: Search) -> Callable[..., Tensor] | None:
        kernel, knots = search.kernel, search.knots
        linear = knots is not None and type(knots.solver) is LinearMPC and not knots.nonlinear
        return kernel.linear_plans if linear and isinstance(kernel, fused_plant.FusedBlockedCEM) else None

    def observer(self, model: Ensemble, actions: Actions) -> Callable[..., Tensor] | None:
        observer = model.observer
        if type(observer) is not Observer or type(observer.gate) not in (Gate, type(None)):
            return None
        return fused_plant.FusedObserver(observer, FusedARXRollout(model, actions))

    def steps(self, *losses: Loss) -> Callable[..., Tensor] | None:
        if not self._in_kernels or losses not in _STEPS:
            return None
        from rlloop.backends import fused_steps  # a controller that only acts need not wait for them

        return getattr(fused_steps, _STEPS[losses])

    def solver(self) -> Callable[..., Tensor]:
        return fused_plant.iterate
