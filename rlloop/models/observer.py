"""A steady-state Kalman filter behind a validation gate, with an integrating disturbance for offset-free MPC
(Pannocchia and Rawlings, 2003). A NARX model brings its own gain, and an ARX model's filter believes each reading.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlloop.data.roles import whole_periods
from rlloop.envs.actions import Actions
from rlloop.models.gate import Gate
from rlloop.models.history import Regressors
from rlloop.models.nominal import ARX, NARX
from rlloop.support.machine import readable

GAIN = 0.02  # the share of each innovation that joins the disturbance estimate, at most
UNUSUAL = 1.2  # the innovations' mean size, over their usual deviation, from which on the gain rises
_SETTLING = 100  # readings after which a filter has forgotten its start


class Observer:
    """Its carry is the last state, and then the gate's memory."""

    def __init__(
        self, stack: Regressors, arx: ARX, actions: Actions, predict: Callable[[Tensor, Tensor], Tensor], errors: Tensor
    ) -> None:
        """`predict` maps z[B,Z] and a normalised action[B,A] to the next state, with the usual errors[O]."""
        self.stack, self.arx, self._actions, self._predict = stack, arx, actions, predict
        self.gate: Gate | None = None
        self.errors = errors
        self.kernel: Callable[[Tensor, Tensor, Tensor, float], Tensor] | None = None  # of `_corrected`
        self.speed = 1.0  # scales the disturbance's gain; above 1, the readings are also filtered that much less
        self.gain = (
            arx.gain if isinstance(arx, NARX) else pad(GAIN * stack.moving.diag(), (stack.size - stack.observed, 0))
        )

    @property
    def settling(self) -> int:
        """The rows before the history that still tell something of the state."""
        return _SETTLING * int(self.arx.intervals.max()) if isinstance(self.arx, NARX) else 0

    @property
    def carried(self) -> int:
        return self.stack.size + (self.gate.size if self.gate else 0)

    def observe(self, carry: Tensor, obs: Tensor, previous_action: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
        size, taken = self.stack.size, self._actions.encode(previous_action.nan_to_num())
        carry = self.kernel(carry, obs, taken, self.speed) if self.kernel else self._corrected(carry, obs, taken)
        if not readable(first) or first.any():
            estimate, fresh = self.gate.start(obs) if self.gate else (obs, carry[:, size:])
            rested = self._at_rest(self.stack.nearest(estimate, self.stack.middle), previous_action)
            carry = torch.cat([rested, fresh], 1).where(first[:, None], carry)
        return carry, carry[:, :size]

    def from_past(self, obs: Tensor, past: Tensor | None) -> Tensor:
        if past is not None and past.shape[1] >= self.stack.history:
            return self._filtered(obs, past)
        obs = self.stack.nearest(obs, self.stack.middle)
        rested = self._at_rest(obs, obs.new_full((len(obs), self._actions.width), torch.nan))
        if past is None or self.stack.history == 1:
            return rested
        return torch.where(past[:, 0, :1].isfinite(), self.stack.from_past(obs, past), rested)

    def _filtered(self, obs: Tensor, past: Tensor) -> Tensor:
        """obs[1,O], after past[1,T,O+V], newest first. NaN is missing. It estimates no lasting disturbance."""
        stack, rows = self.stack, past[0, past[0, :, -1].isfinite()].flip(0)
        readings, actions = torch.cat([rows[:, : stack.observed], obs]), self._actions.encode(rows[:, stack.observed :])
        first = readings.gather(0, readings.isfinite().int().argmax(0)[None])
        z, gain = stack.resting(first, actions[:1]), pad(self.gain[:, : -stack.observed], (0, stack.observed))
        for step, (reading, action) in enumerate(zip(readings[1:, None], actions[:, None], strict=True)):
            expected = stack.advance(z, self.arx(z, action), action)
            seen = expected[:, : stack.observed]
            z = torch.cat([estimate := reading.where(reading.isfinite(), seen), expected[:, stack.observed :]], 1)
            if step >= min(stack.history - 1, len(actions) // 2):  # until then, the rest that it assumed would mislead
                z = z + (estimate - seen) @ gain
        return z

    def _corrected(self, carry: Tensor, obs: Tensor, normalised: Tensor) -> Tensor:
        """Predicts a step under the action[B,A], and takes in the reading. Gives the next carry."""
        stack, z, memory = self.stack, carry[:, : self.stack.size], carry[:, self.stack.size :]
        expected = self._predict(z, normalised)
        seen, readings, actions, disturbance = expected.split(stack.layout.sizes, -1)
        estimate = stack.nearest(obs, seen)
        if self.gate:
            estimate, jump, memory = self.gate(memory, obs, estimate, seen, z[:, : stack.observed])
            if jump is not None:  # an upset shifts the level: it is neither a speed nor a lasting disturbance
                seen, readings = seen + jump, readings + jump.repeat(1, stack.history - 1)
        readings = torch.cat([estimate, readings], 1)
        if stack.periods is not None:
            readings = readings - whole_periods(estimate - stack.middle, stack.periods).repeat(1, stack.history)
        innovation, lagged = (estimate - seen) * stack.moving, readings.shape[1]
        noise, integral = (
            self.gain[:, lagged + actions.shape[1] : -stack.observed],
            self.gain[:, -stack.observed :].sum(1),
        )
        change = innovation * self.speed * integral
        if isinstance(self.arx, NARX):
            share = self._filtering(memory)
            readings = readings + innovation * share @ self.gain[:, :lagged]
            # As far as it believes the readings, it integrates as an ARX model's filter does.
            change = share * change + innovation * (1 - share) * GAIN * max(self.speed, 1)
        disturbance = disturbance + torch.cat([innovation @ noise, change], 1)
        return torch.cat([readings, actions, disturbance, memory], 1)

    def _filtering(self, memory: Tensor) -> Tensor | float:
        """[B,O]: 1, or less where recent innovations are larger than noise explains, as at a start or in an upset.

        The estimate then moves to the reading, by covariance matching (Mehra, 1972).
        """
        if self.gate is None:
            return 1.0
        share = (UNUSUAL * self.errors / self.gate.innovations(memory).clamp_min(1e-30)).clamp_max(1).square()
        share = share / max(self.speed, 1)
        return share.where(self.gate.intervals == 1, 1.0)

    def _at_rest(self, obs: Tensor, action: Tensor) -> Tensor:
        """obs[M,O] under action[M,V] for ever. Where that is NaN, under the action that would hold it there."""
        usual = self.arx.centre[self.stack.size :].expand(len(obs), -1)
        holding = (usual - self.arx(self.stack.resting(obs, usual), usual) @ self.arx.to_rest).clamp(-1, 1)
        return self.stack.resting(obs, holding.where(action.isnan().any(1, keepdim=True), self._actions.encode(action)))
