"""The CPU's accelerator. Importing it imports Numba, which is slow."""

from collections.abc import Callable, Iterable

from torch import Tensor

from rlloop.fast.fused_rollout import FusedRollout
from rlloop.fast.taped_mlp import TapedMLP, TapedTrainer
from rlloop.models.ensemble import Ensemble
from rlloop.models.mlp import MLP
from rlloop.protocols import Function, Model, Planner, Trainer


class Fused:
    name, fixed_batch, rollout = "fused", False, FusedRollout

    def __init__(self, learn_in_kernels: bool) -> None:
        self._network: type[TapedMLP] = TapedMLP
        self.trainer: Callable[..., Trainer] = TapedTrainer
        if learn_in_kernels:
            from rlloop.fast.fused_mlp import FusedMLP, FusedTrainer  # importing them compiles them

            self._network, self.trainer = FusedMLP, FusedTrainer

    def supports(self, model: Model, planner: Planner, functions: bool) -> bool:
        return type(model) is Ensemble and isinstance(model.net, MLP)

    def network(self, reference: MLP) -> MLP:
        return self._network(reference.members, reference.sizes, reference.params, reference.norm)

    def compile(self, function: Function, mutated: Iterable[Tensor]) -> Function:
        return function
