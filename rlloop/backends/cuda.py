"""The GPU's backends."""

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor

from rlloop.agent.actor_critic import ActorCritic
from rlloop.agent.rollout import ReferenceRollout
from rlloop.backends.capture import Captured
from rlloop.backends.taped_mlp import TapedMLP, TapedOptimiser
from rlloop.backends.trimmed_rollout import TrimmedRollout
from rlloop.envs.actions import Actions
from rlloop.models.ensemble import Ensemble
from rlloop.models.mlp import MLP
from rlloop.models.plant import Plant
from rlloop.planners import CEM, ICEM, MPPI, RandomShooting
from rlloop.protocols import Backend, Function, Model, Optimiser, Planner, Rollout
from rlloop.support.errors import UserError, first_cause


class Trimmed(Backend):
    """The trimmed rollout and the written-out gradients, launch by launch."""

    name, fixed_batch = "cuda_trimmed", False

    def supports(self, model: Model, planner: Planner, functions: bool) -> bool:
        return isinstance(model, Ensemble) and isinstance(model.net, MLP)

    def network(self, reference: MLP) -> MLP:
        return TapedMLP(reference.members, reference.sizes, reference.params, reference.norm)

    def optimiser(self, network: TapedMLP, weight_decay: float) -> Optimiser:
        return TapedOptimiser(network, weight_decay)

    def rollout(self, model: Ensemble, actions: Actions, value: ActorCritic | None) -> Rollout:
        """A plant's networks are too small for trimming to pay; it gains from the graph."""
        return (ReferenceRollout if isinstance(model, Plant) else TrimmedRollout)(model, actions, value)


class Graphed(Trimmed):
    """The same, with a decision and a gradient step one graph launch each."""

    name, fixed_batch = "cuda_graph", True

    def __init__(self, device: torch.device, strict: bool) -> None:
        """A recording that fails is an error if `strict`. Otherwise that function runs unrecorded."""
        self._device, self._strict = device, strict

    def supports(self, model: Model, planner: Planner, functions: bool) -> bool:
        """A user's planner or function may do what a graph cannot hold."""
        known = type(planner) in (CEM, ICEM, MPPI, RandomShooting) and not functions
        return known and super().supports(model, planner, functions)

    def compile(self, function: Function, mutated: Iterable[Tensor]) -> Function:
        return Captured(function, mutated, self._device, self._failed)

    def _failed(self, error: Exception) -> None:
        problem = f"a CUDA graph could not be recorded ({first_cause(error)})"
        if self._strict:
            raise UserError(f"{problem}: use backend=torch") from error
        warnings.warn(f"{problem}, so that part runs without one", stacklevel=2)
        self.name = Trimmed.name
