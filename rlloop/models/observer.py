"""A disturbance observer for offset-free MPC (Pannocchia and Rawlings, 2003), behind a validation gate."""

from collections.abc import Callable

import torch
from torch import Tensor

from rlloop.data.roles import whole_periods
from rlloop.envs.actions import Actions
from rlloop.models.gate import Gate
from rlloop.models.history import Regressors
from rlloop.models.nominal import ARX
from rlloop.support.machine import readable

GAIN = 0.02  # the share of each innovation that joins the disturbance estimate


class Observer:
    """Its carry is the last state, and then the gate's memory."""

    def __init__(
        self, stack: Regressors, arx: ARX, actions: Actions, predict: Callable[[Tensor, Tensor], Tensor]
    ) -> None:
        """`predict` maps z[B,Z] and a normalised action[B,A] to the next state."""
        self.stack, self.arx, self._actions, self._predict = stack, arx, actions, predict
        self.gate: Gate | None = None

    @property
    def carried(self) -> int:
        return self.stack.size + (self.gate.size if self.gate else 0)

    def observe(self, carry: Tensor, obs: Tensor, previous_action: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        z, memory = self._corrected(carry[:, : self.stack.size], carry[:, self.stack.size :], obs, previous_action)
        if not readable(first) or first.any():
            estimate, fresh = self.gate.start(obs) if self.gate else (obs, memory)
            rested = self._at_rest(self.stack.nearest(estimate, self.stack.middle), previous_action)
            z, memory = rested.where(first[:, None], z), fresh.where(first[:, None], memory)
        return torch.cat([z, memory], 1), z

    def from_past(self, obs: Tensor, past: Tensor | None) -> Tensor:
        obs = self.stack.nearest(obs, self.stack.middle)
        rested = self._at_rest(obs, obs.new_full((len(obs), self._actions.width), torch.nan))
        if past is None or self.stack.history == 1:
            return rested
        return torch.where(past[:, 0, :1].isfinite(), self.stack.from_past(obs, past), rested)

    def _corrected(self, z: Tensor, memory: Tensor, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
        """Predicts a step, and takes in the reading."""
        stack = self.stack
        expected = self._predict(z, self._actions.encode(action.nan_to_num()))
        seen, readings, actions, disturbance = expected.split(stack.layout.sizes, -1)
        estimate = stack.nearest(obs, seen)
        if self.gate:
            estimate, jump, memory = self.gate(memory, obs, estimate, seen, z[:, : stack.observed])
            if jump is not None:  # an upset shifts the level: it is neither a speed nor a lasting disturbance
                seen, readings = seen + jump, readings + jump.repeat(1, stack.history - 1)
        readings = torch.cat([estimate, readings], 1)
        if stack.periods is not None:
            readings = readings - whole_periods(estimate - stack.middle, stack.periods).repeat(1, stack.history)
        return torch.cat([readings, actions, disturbance + GAIN * stack.moving * (estimate - seen)], 1), memory

    def _at_rest(self, obs: Tensor, action: Tensor) -> Tensor:
        """obs[M,O] under action[M,V] for ever. Where that is NaN, under the action that would hold it there."""
        usual = self.arx.centre[self.stack.size :].expand(len(obs), -1)
        holding = (usual - self.arx(self.stack.resting(obs, usual), usual) @ self.arx.to_rest).clamp(-1, 1)
        return self.stack.resting(obs, holding.where(action.isnan().any(1, keepdim=True), self._actions.encode(action)))
