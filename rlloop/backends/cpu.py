"""The CPU's backend. Importing it imports Numba, which is slow."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlloop.agent.actor_critic import ActorCritic
from rlloop.agent.imagination import Imagination
from rlloop.agent.linear_mpc import RELAXATION
from rlloop.agent.objective import ExpectedReturn
from rlloop.agent.search import Search
from rlloop.backends.fused_mlp import FusedMLP, FusedOptimiser
from rlloop.backends.fused_rollout import FusedARXRollout, FusedRollout
from rlloop.backends.fused_search import FusedCEM
from rlloop.backends.kernels.admm import admm
from rlloop.backends.supported import VALUES, is_built_in
from rlloop.backends.taped_mlp import TapedMLP, TapedOptimiser
from rlloop.envs.actions import Actions
from rlloop.models.ensemble import Ensemble
from rlloop.models.mlp import MLP
from rlloop.planners import CEM
from rlloop.problem.problem import Problem
from rlloop.protocols import Backend, Loss, Model, Optimiser, Rollout, WholeSearch
from rlloop.training.losses import actor_loss, choice_loss, critic_loss, dynamics_loss, squared_loss

_SEARCH = (CEM, Imagination, ExpectedReturn, Problem, FusedRollout)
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
        """CEM on the learned reward alone."""
        imagination, problem = search.imagination, search.imagination.problem
        parts = (search.planner, imagination, search.objective, problem, imagination.rollout)
        plain = not (problem.terms or problem.termination or search.knots) and problem.learned_reward
        if tuple(map(type, parts)) != _SEARCH or not (plain and search.horizon and self._in_kernels):
            return None
        return FusedCEM(search.planner, imagination, search.value, search.horizon, search.proposals, search.offsets)  # type: ignore[arg-type]

    def steps(self, *losses: Loss) -> Callable[..., Tensor] | None:
        if not self._in_kernels or losses not in _STEPS:
            return None
        from rlloop.backends import fused_steps  # a controller that only acts need not wait for them

        return getattr(fused_steps, _STEPS[losses])

    def solver(self) -> Callable[..., Tensor]:
        return _solve


def _solve(*arguments: Any) -> Tensor:
    return torch.from_numpy(admm(*(x.contiguous().numpy() for x in arguments[:-1]), arguments[-1], RELAXATION))
