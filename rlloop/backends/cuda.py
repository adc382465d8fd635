"""The GPU's backends."""

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor

from rlloop.agent.actor_critic import ActorCritic
from rlloop.backends.capture import Captured
from rlloop.backends.supported import VALUES, is_built_in
from rlloop.backends.taped_mlp import TapedMLP, TapedOptimiser
from rlloop.backends.trimmed_rollout import TrimmedRollout
from rlloop.envs.actions import Actions
from rlloop.models.ensemble import Ensemble
from rlloop.models.mlp import MLP
from rlloop.planners._names import SAMPLING
from rlloop.problem.costs import MoveCost
from rlloop.problem.problem import Problem
from rlloop.protocols import Backend, Function, Model, Optimiser, Rollout
from rlloop.support.errors import UserError, first_cause


class Trimmed(Backend):
    """The trimmed rollout and the written-out gradients, launch by launch."""

    name, fixed_batch = "cuda_trimmed", False

    def __init__(self, tf32: bool = True) -> None:
        self._tf32 = tf32

    def supports(self, model: Model, planner: str | None, problem: Problem) -> bool:
        return is_built_in(model)

    def network(self, reference: MLP) -> MLP:
        return TapedMLP(reference.members, reference.sizes, reference.params, reference.norm)

    def optimiser(self, network: TapedMLP, weight_decay: float) -> Optimiser:
        return TapedOptimiser(network, weight_decay)

    def rollout(self, model: Ensemble, actions: Actions, value: ActorCritic | None) -> Rollout | None:
        """A plant's networks are too small for trimming to pay; it gains from the graph."""
        if model.arx or type(value) not in VALUES:
            return None
        self.precision = "tf32" if self._tf32 else "float32"
        return TrimmedRollout(model, actions, value, self._tf32)


class Graphed(Trimmed):
    """The same, with a decision and a gradient step one graph launch each."""

    name, fixed_batch = "cuda_graph", True

    def __init__(self, device: torch.device, strict: bool, tf32: bool = True) -> None:
        """A recording that fails is an error if `strict`. Otherwise that function runs unrecorded."""
        super().__init__(tf32)
        self._device, self._strict = device, strict

    def supports(self, model: Model, planner: str | None, problem: Problem) -> bool:
        """A user's planner or function may do what a graph cannot hold."""
        plain = all(type(term) is MoveCost for term in problem.terms) and problem.termination is None
        return plain and planner in SAMPLING and super().supports(model, planner, problem)

    def compile(self, function: Function, mutated: Iterable[Tensor]) -> Function:
        return Captured(function, mutated, self._device, self._failed)

    def _failed(self, error: Exception) -> None:
        problem = f"a CUDA graph could not be recorded ({first_cause(error)})"
        if self._strict:
            raise UserError(f"{problem}: use backend=torch") from error
        warnings.warn(f"{problem}, so that part runs without one", stacklevel=2)
        self.name = Trimmed.name
