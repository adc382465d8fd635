"""A rate limit on the set-points that a plan pursues. It keeps a nonlinear model to the speeds that its data show."""

import torch
from torch import Tensor

from rlloop.data.roles import Roles
from rlloop.models.ranges import LARGEST


class SetpointRamp:
    def __init__(self, rates: Tensor, signals: Roles, horizon: int) -> None:
        """rates[T,2] are the fastest fall and rise in a step, for each set-point."""
        self.rates, setpoints = rates, list(signals.setpoints)
        self._paired = torch.arange(signals.observed, device=rates.device)  # each set-point's output
        for setpoint, output in zip(setpoints, signals.outputs, strict=False):
            self._paired[setpoint] = output
        self._reach = rates.new_full((2, horizon, 1, signals.observed), LARGEST)
        self._reach[:, :, 0, setpoints] = rates.T[:, None] * torch.arange(1, horizon + 1).to(rates)[:, None]
        self._reach[0] *= -1

    def __call__(self, z: Tensor) -> Tensor:
        """z[B,Z] -> as `Context.ramp`: how far each output could have gone by the end of each step."""
        return z[:, self._paired] + self._reach
