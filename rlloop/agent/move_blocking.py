"""Move blocking (Cagienard et al., 2007): plans that move at a few steps, and hold still between them."""

from collections.abc import Callable

import torch
from torch import Tensor

from rlloop.agent.linear_mpc import LinearMPC
from rlloop.agent.nonlinear_mpc import NonlinearMPC
from rlloop.envs.actions import Actions
from rlloop.protocols import Context


class MoveBlocking:
    """The planner sees all of a plan's parameters as the columns of one step.

    An action is a sum of shapes: a step at each knot, and a pulse from now until each later one. A pulse could be made
    of two steps, but a search would seldom find the pair. A parameter p sizes a shape as 2 p^3, so most of its range is
    fine adjustments. They are added to the solver's plan, if there is one, which the last column scales.
    """

    def __init__(
        self, count: int, horizon: int, actions: Actions, solver: LinearMPC | None = None, linearisations: int = 0
    ) -> None:
        self.nonlinear = NonlinearMPC(solver, linearisations) if solver and linearisations else None
        times = [0, *(max(k, 0.4 * horizon / 2.4 ** (count - 1 - k)) for k in range(1, count))]
        steps = torch.arange(horizon)[:, None] >= torch.tensor(times)
        self.table = torch.cat([steps, ~steps[:, 1:]], 1).float().to(actions.device)
        self.shapes, self.solver, self._actions = self.table.shape[1], solver, actions
        self.columns = self.shapes * actions.size + (solver is not None)
        # Holding still is always a candidate, so that noise does not make the actuator chatter.
        self.proposals = self.table.new_zeros(1, self.columns)
        self.proposals[0, -1] = -1.0 if solver else 0.0
        self.kernel: Callable[[Tensor, Context], Tensor] | None = None  # of `reference`

    def reference(self, z: Tensor, context: Context) -> Tensor:
        """[B,2,H,A]: the normalised plan with the last column at -1, and what is added to that at 0."""
        if self.kernel:
            return self.kernel(z, context)
        assert context.previous is not None
        start = self._actions.encode(context.previous).nan_to_num(0.0).clamp(-1, 1)
        if self.solver is None:
            return start[:, None, None]
        held, moved = (self.nonlinear or self.solver)(z, start, context)
        return torch.stack([held, moved - held], 1)

    def expand(self, parameters: Tensor, reference: Tensor) -> Tensor:
        """parameters[B,N,1,C] -> normalised actions[B,N,H,A]"""
        sizes = parameters**3
        moves = sizes[:, :, 0, : self.shapes * self._actions.size].unflatten(2, (self.shapes, -1))
        plans = reference[:, :1].add(self.table @ moves, alpha=2)
        return (plans.addcmul(1 + sizes[..., -1:], reference[:, 1:]) if self.solver else plans).clamp(-1, 1)
