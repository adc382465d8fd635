"""The CPU's accelerator. Importing it imports Numba, which is slow."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from rlloop.envs.actions import Actions
from rlloop.fast.fused_mlp import FusedMLP, FusedTrainer
from rlloop.fast.fused_rollout import FusedPlantRollout, FusedRollout
from rlloop.fast.fused_search import FusedCEM
from rlloop.fast.taped_mlp import TapedMLP, TapedTrainer
from rlloop.imagine.imagination import Imagination
from rlloop.models.ensemble import Ensemble
from rlloop.models.mlp import MLP
from rlloop.models.plant import Plant
from rlloop.models.value import Value
from rlloop.planners import CEM
from rlloop.protocols import Accelerator, Model, Planner, Rollout, Trainer, WholeSearch


class Fused(Accelerator):
    name, fixed_batch = "fused", False

    def __init__(self, learn_in_kernels: bool) -> None:
        """Without `learn_in_kernels`, learning runs on torch, which spreads wide layers over threads."""
        self._in_kernels = learn_in_kernels

    def supports(self, model: Model, planner: Planner, functions: bool) -> bool:
        return isinstance(model, Ensemble) and isinstance(model.net, MLP)

    def network(self, reference: MLP) -> MLP:
        kind = FusedMLP if self._in_kernels else TapedMLP
        return kind(reference.members, reference.sizes, reference.params, reference.norm)

    def trainer(self, network: Any, weight_decay: float) -> Trainer:
        return (FusedTrainer if self._in_kernels else TapedTrainer)(network, weight_decay)

    def rollout(self, model: Ensemble, actions: Actions, value: Value | None) -> Rollout:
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
        from rlloop.fast import fused_steps  # a controller that only acts need not wait for them

        return getattr(fused_steps, f"{name}_steps", None)
