"""Dynamics that the user supplies."""

from collections.abc import Callable

from torch import Tensor

from rlloop.envs.actions import Actions
from rlloop.models.observed import FullyObserved
from rlloop.protocols import Prediction


class KnownDynamics(FullyObserved):
    """One deterministic member. Reward and termination come from the user's functions, when scoring."""

    members = 1

    def __init__(self, dynamics: Callable[[Tensor, Tensor], Tensor], actions: Actions) -> None:
        super().__init__(actions.device)
        self._dynamics, self._actions = dynamics, actions

    def step(self, z: Tensor, action: Tensor, noise: Tensor | None = None) -> Prediction:
        """z[1,M,Z], action[1,M,A]"""
        nothing = z.new_zeros(z.shape[:2])
        after = self._dynamics(z[0], self._actions.decode(action[0]))
        return Prediction(after.float()[None], nothing, nothing, nothing)
