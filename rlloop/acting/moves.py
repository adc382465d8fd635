"""Actions as moves from the last one."""

import numpy as np
import torch
from torch import Tensor

from rlloop.envs.actions import BoxActions


class Knots:
    """Plans that move at a few steps, close together at first, and hold still between them.

    A planner's point p is a move of 2 p^3. So zeros hold still, and most of its range is fine adjustments.
    """

    def __init__(self, count: int, horizon: int, device: torch.device) -> None:
        times = [max(k, round((0.6 * horizon + 1) ** (k / max(1, count - 1))) - 1) for k in range(count)]
        self.count = count
        self._after = (torch.arange(horizon)[:, None] >= torch.tensor(times)).float().to(device)

    def spread(self, moves: Tensor, start: Tensor) -> Tensor:
        """moves[B,N,K,A], start[B,A] -> points[B,N,H,A]"""
        return (start[:, None, None] + self._after @ (2 * moves**3)).clamp(-1, 1)


class RateLimit:
    def __init__(self, actions: BoxActions, most: list[float]) -> None:
        """`most` is in the env's units, for all actions or for each."""
        space, self._actions = actions.space, actions
        # A little less, so that no rounding of an action breaks it.
        rounding = np.spacing(np.maximum(np.abs(space.low), np.abs(space.high)).astype(np.float32)).ravel()
        room = np.floor(most) + 0 * rounding if actions.whole else (np.array(most) - 2 * rounding).clip(0)
        self._most = torch.tensor(room, dtype=torch.float32, device=actions.device)

    def applied(self, action: Tensor, previous: Tensor) -> Tensor:
        """action[*,V] within reach of previous[*,V], which is NaN if unknown. The action space wins over both."""
        most = self._most.to(action.device)
        reachable = action.clamp(previous - most, previous + most).where(~previous.isnan(), action)
        return reachable.clamp(*(bound.to(action.device) for bound in (self._actions.low, self._actions.high)))

    def planned(self, points: Tensor, previous: Tensor) -> Tensor:
        """points[B,N,H,A] as they would be applied after previous[B,V]."""
        steps = [previous[:, None]]
        for action in self._actions.decode(points).unbind(2):
            steps.append(self.applied(action, steps[-1]))
        return self._actions.encode(torch.stack(steps[1:], 2))
