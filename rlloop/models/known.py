"""Dynamics that the user supplies, with nothing to learn."""

from collections.abc import Callable

from torch import Tensor

from rlloop.envs.actions import Actions
from rlloop.protocols import Model, Prediction


class KnownDynamics(Model):
    """One deterministic member. Reward and termination come from the problem."""

    def __init__(self, dynamics: Callable[[Tensor, Tensor], Tensor], actions: Actions) -> None:
        self._dynamics, self._actions, self.device = dynamics, actions, actions.device

    def step(self, z: Tensor, action: Tensor, noise: Tensor | None = None) -> Prediction:
        """z[1,M,Z], action[1,M,A]"""
        nothing = z.new_zeros(z.shape[:2])
        after = self._dynamics(z[0], self._actions.decode(action[0]))
        return Prediction(after.float()[None], nothing, nothing, nothing)
