"""The CPU's accelerator. Importing it imports Numba, which is slow."""

from collections.abc import Callable, Iterable

from torch import Tensor

from rlloop.envs.actions import Actions
from rlloop.fast.fused_rollout import FusedPlantRollout, FusedRollout
from rlloop.fast.taped_mlp import TapedMLP, TapedTrainer
from rlloop.models.ensemble import Ensemble
from rlloop.models.mlp import MLP
from rlloop.models.plant import Plant
from rlloop.models.value import Value
from rlloop.protocols import Function, Model, Planner, Rollout, Trainer


class Fused:
    name, fixed_batch = "fused", False

    def __init__(self, learn_in_kernels: bool) -> None:
        self._network: type[TapedMLP] = TapedMLP
        self.trainer: Callable[..., Trainer] = TapedTrainer
        if learn_in_kernels:
            from rlloop.fast.fused_mlp import FusedMLP, FusedTrainer  # importing them compiles them

            self._network, self.trainer = FusedMLP, FusedTrainer

    def supports(self, model: Model, planner: Planner, functions: bool) -> bool:
        return isinstance(model, Ensemble) and isinstance(model.net, MLP)

    def network(self, reference: MLP) -> MLP:
        return self._network(reference.members, reference.sizes, reference.params, reference.norm)

    def rollout(self, model: Ensemble, actions: Actions, value: Value | None) -> Rollout:
        return (
            FusedPlantRollout(model, actions, value)
            if isinstance(model, Plant)
            else FusedRollout(model, actions, value)
        )

    def compile(self, function: Function, mutated: Iterable[Tensor]) -> Function:
        return function
