"""Actions as moves from the last one."""

import numpy as np
import torch
from torch import Tensor

from rlloop.envs.actions import BoxActions


class MoveBlocking:
    """Plans that move at a few steps, the first of which is now, and hold still between them.

    A plan is a sum of shapes: a step at each knot, and a pulse from now until each later one. A pulse could be made of
    two steps, but a search would seldom find the pair. The planner sees all shapes as the columns of one step, and its
    point p sizes a shape as 2 p^3. So zeros hold still, and most of its range is fine adjustments.
    """

    def __init__(self, count: int, horizon: int, device: torch.device) -> None:
        times = [0, *(max(k, 0.4 * horizon / 2.4 ** (count - 1 - k)) for k in range(1, count))]
        steps = torch.arange(horizon)[:, None] >= torch.tensor(times)
        self.table = torch.cat([steps, ~steps[:, 1:]], 1).float().to(device)
        self.shapes = self.table.shape[1]

    def spread(self, sizes: Tensor, start: Tensor) -> Tensor:
        """sizes[B,N,1,S*A], start[B,A] -> normalised[B,N,H,A]"""
        moves = 2 * sizes[:, :, 0].unflatten(2, (self.shapes, -1)) ** 3
        return (start[:, None, None] + self.table @ moves).clamp(-1, 1)


class RateLimit:
    def __init__(self, actions: BoxActions, most: list[float]) -> None:
        """`most` is in the env's units, for all actions or for each."""
        space, self._actions = actions.space, actions
        # A little less, so that no rounding of an action breaks it.
        rounding = np.spacing(np.maximum(np.abs(space.low), np.abs(space.high)).astype(np.float32)).ravel()
        room = np.floor(most) if actions.whole else (np.array(most) - 2 * rounding).clip(0)
        self.most = torch.tensor(room, dtype=torch.float32, device=actions.device)

    def applied(self, action: Tensor, previous: Tensor) -> Tensor:
        """action[*,V] within reach of previous[*,V], which is NaN if unknown. The action space wins over both."""
        most = self.most.to(action.device)
        reachable = action.clamp(previous - most, previous + most).where(~previous.isnan(), action)
        return reachable.clamp(*(bound.to(action.device) for bound in (self._actions.low, self._actions.high)))

    def planned(self, normalised: Tensor, previous: Tensor) -> Tensor:
        """normalised[B,N,H,A] as they would be applied after previous[B,V]."""
        steps = [previous[:, None]]
        for action in self._actions.decode(normalised).unbind(2):
            steps.append(self.applied(action, steps[-1]))
        return self._actions.encode(torch.stack(steps[1:], 2))
