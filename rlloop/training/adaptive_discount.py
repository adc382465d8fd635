"""Lowers the critics' discount for as long as they are measured to overestimate."""

import math

import torch
from torch import Tensor

_TOLERATED = 0.25  # an overestimate, in standard deviations of the value
_SIGNIFICANT = 2.0  # standard errors of its estimate, which noisy rewards would otherwise pass by chance
_ROWS = 1000  # that the Bellman residuals' mean and variance remember
_WILD = 10.0  # the most that a round's variance counts, in those of the value
_FALL, _RISE = 1e-3, 2.5e-4  # of the log horizon, for each row and each standard deviation of excess


class AdaptiveDiscount:
    """An actor that climbs the critics' gradient finds their errors, and bootstrapping sums those over the horizon.

    The critics then value doing nothing as highly as succeeding. A shorter horizon cures that, but misses late
    rewards, so it is used only as needed. The part of the future that it leaves out is paid the average reward, as in
    reward centering (Naik et al., 2024): values keep their size, and a termination costs what it did.
    """

    def __init__(self, discount: float, least: float, device: torch.device) -> None:
        self._most, self._least = discount, least
        self._state = torch.tensor([discount, 0.0, 0.0, 0.0, 0.0], dtype=torch.float32, device=device)
        # The horizon is over that of the run's own discount.
        self.discount, self._log_horizon, self._residual, self._variance, self._average = self._state

    def tensors(self) -> dict[str, Tensor]:
        return {"state": self._state}

    @property
    def adapts(self) -> bool:
        return self._least < self._most

    def restore(self) -> None:
        """Goes back to the run's own discount."""
        self._log_horizon.zero_()
        self.discount.fill_(self._most)

    def observe(self, rewards: Tensor, dones: Tensor) -> None:
        """Rewards[*] that were drawn from the whole buffer."""
        self._average.lerp_((rewards * (1 - dones)).sum() / (1 - dones).sum().clamp_min(1), 0.1)

    @property
    def remainder(self) -> Tensor:
        """What a step that does not terminate is paid for the future that is left out."""
        return (self._most - self.discount) * self._average / (1 - self._most)

    def shrunk(self, values: Tensor) -> Tensor:
        """Values[*] -> those that give the same one-step targets under the run's own discount."""
        return (self.remainder + self.discount * values) / self._most if self.adapts else values

    def measure(self, residuals: Tensor, scale: Tensor) -> dict[str, float]:
        """From values less their targets[M], on rows that the critics have not trained on."""
        count, residuals = len(residuals), (residuals / scale).nan_to_num(0, 0, 0)
        rate, horizon = min(count / _ROWS, 1), 1 / (1 - float(self.discount))
        self._residual.lerp_(residuals.mean().clamp(-1, 1), rate)
        self._variance.lerp_(residuals.var(correction=0).clamp_max(_WILD), rate)
        overestimate, error = horizon * float(self._residual), horizon * math.sqrt(self._variance / (2 * _ROWS))
        excess = min(max(overestimate - max(_TOLERATED, _SIGNIFICANT * error), -1), 1)
        shortest = math.log((1 - self._most) / (1 - self._least))
        self._log_horizon.sub_(count * excess * (_FALL if excess > 0 else _RISE)).clamp_(shortest, 0)
        self.discount.copy_(1 - (1 - self._most) / self._log_horizon.exp())
        return {"value/overestimate": overestimate, "value/discount": float(self.discount)}
