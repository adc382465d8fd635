"""The CPU's backend. Importing it imports Numba, which is slow."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from rlloop.agent.actor_critic import ActorCritic
from rlloop.agent.imagination import Imagination
from rlloop.backends.fused_mlp import FusedMLP, FusedOptimiser
from rlloop.backends.fused_rollout import FusedPlantRollout, FusedRollout
from rlloop.backends.fused_search import FusedCEM
from rlloop.backends.taped_mlp import TapedMLP, TapedOptimiser
from rlloop.envs.actions import Actions
from rlloop.models.ensemble import Ensemble
from rlloop.models.mlp import MLP
from rlloop.models.plant import Plant
from rlloop.planners import CEM
from rlloop.protocols import Backend, Model, Optimiser, Planner, Rollout, WholeSearch


class Fused(Backend):
    name, fixed_batch = "fused", False

    def __init__(self, learn_in_kernels: bool) -> None:
        """Without `learn_in_kernels`, learning runs on torch, which spreads wide layers over threads."""
        self._in_kernels = learn_in_kernels

    def supports(self, model: Model, planner: Planner, functions: bool) -> bool:
        return isinstance(model, Ensemble) and isinstance(model.net, MLP)

    def network(self, reference: MLP) -> MLP:
        kind = FusedMLP if self._in_kernels else TapedMLP
        return kind(reference.members, reference.sizes, reference.params, reference.norm)

    def optimiser(self, network: Any, weight_decay: float) -> Optimiser:
        return (FusedOptimiser if self._in_kernels else TapedOptimiser)(network, weight_decay)

    def rollout(self, model: Ensemble, actions: Actions, value: ActorCritic | None) -> Rollout:
        if isinstance(model, Plant):
            return FusedPlantRollout(model, actions, value)
        return FusedRollout(model, actions, value)

    def search(self, planner: Planner, imagination: Imagination, *settings: Any) -> WholeSearch | None:
        if type(planner) is CEM and self._in_kernels and not isinstance(imagination.model, Plant):
            return FusedCEM(planner, imagination, *settings)
        return None

    def steps(self, name: str) -> Callable[..., Tensor] | None:
        if not self._in_kernels:
            return None
        from rlloop.backends import fused_steps  # a controller that only acts need not wait for them

        return getattr(fused_steps, f"{name}_steps", None)
