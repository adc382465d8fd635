"""Nonlinear MPC by successive linearisation (Li and Biegler, 1989).

Each round takes the step responses around the best plan so far, by finite differences of the whole model, solves the
linear program on those, and searches the line to that solution.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlloop.agent.linear_mpc import LinearMPC, Program
from rlloop.models.ranges import LARGEST
from rlloop.protocols import Context

PERTURBATION = 0.01  # of a normalised action
SHARES = (0.0, 1.0, 0.75, 0.5, 0.35, 0.2, 0.1, 0.04)  # of a step that the line search tries


class NonlinearMPC:
    def __init__(self, linear: LinearMPC, rounds: int) -> None:
        self.linear, self.rounds, blocks = linear, rounds, len(linear.times)
        self._shares, self._size = linear.steps.new_tensor(SHARES)[:, None], len(linear.inverse)
        self._rows = linear.horizon * len(linear.columns)
        # From the actions' values in each block to their moves, and back.
        ones = torch.ones(blocks, blocks).triu()
        self._sums = torch.kron(ones, torch.eye(self._size // blocks)).to(linear.steps)
        self._differences = self._sums.inverse().round()

    @torch.no_grad()
    def __call__(self, z: Tensor, start: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """As `LinearMPC`."""
        linear, held = self.linear, start[:, None].expand(-1, self.linear.horizon, -1)
        program, _, step = linear.first_solution(z, held, context)
        starts = start.repeat(1, len(linear.times))[:, None]

        def outputs(moves: Tensor) -> Tensor:
            """moves[B,N,n] -> [B,N,H*R]"""
            return linear.outputs(linear.forecast(z, held[:, None] + linear.changes(moves), context), context)

        def line_search(moves: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
            """-> the best moves[B,1,n] within the actions' bounds, and their rows[B,1,m]."""
            values = (starts + (moves + self._shares * step[:, None]) @ self._sums).clamp(-1, 1)
            options = (values - starts) @ self._differences
            rows = torch.cat([outputs(options), options @ linear.matrix[:, self._rows :]], 2)
            best = self._costs(program, options, rows).argmin(1)[:, None, None]
            return options.take_along_dim(best, 1), rows.take_along_dim(best, 1)

        moves, rows = line_search(0 * starts, step)
        for _ in range(self.rounds):
            # One block at a time, and away from its nearer bound.
            sizes = torch.where(starts + moves @ self._sums > 0, -PERTURBATION, PERTURBATION).mT
            pulses = (outputs(moves + sizes * self._differences) - rows[..., : self._rows]) / sizes
            moves, rows = line_search(moves, self._step(program, rows[:, 0], self._sums @ pulses.nan_to_num(0, 0, 0)))
        return held, held + linear.changes(moves[:, 0])

    def _costs(self, program: Program, moves: Tensor, rows: Tensor) -> Tensor:
        """moves[B,N,n], rows[B,N,m] -> [B,N], less the constraints on actions, which are enforced elsewhere."""
        penalty = self.linear.penalty.where(self.linear.penalty < LARGEST, 0) * program.charged
        beyond = (rows - rows.clamp(program.low[:, None], program.high[:, None])).abs()
        return (beyond @ penalty[..., None] + moves @ program.gradient[..., None])[..., 0].nan_to_num(LARGEST, LARGEST)

    def _step(self, program: Program, rows: Tensor, responses: Tensor) -> Tensor:
        """From the plan that has rows[B,m], where each move adds responses[B,n,H*R] -> the change of moves[B,n]."""
        linear = self.linear
        matrix = pad(responses, (0, 3 * self._size)) + pad(linear.matrix[:, self._rows :], (self._rows, 0))
        weighted = (matrix * linear.rho).double()
        inverse = _inverse(weighted @ matrix.double().mT)
        shifted = program._replace(low=program.low - rows, high=program.high - rows)
        return linear.solve(shifted, matrix, (weighted.mT @ inverse).float(), inverse.float())


def _inverse(matrix: Tensor) -> Tensor:
    """Of positive definite [B,n,n], by Gauss-Jordan elimination, since ONNX has no inverse."""
    size = matrix.shape[1]
    eye = torch.eye(size, dtype=matrix.dtype, device=matrix.device)
    table = torch.cat([matrix, eye.expand_as(matrix)], 2)
    for k in range(size):
        table = table - (table[:, :, k, None] - eye[:, k, None]) * (table[:, None, k] / table[:, k, k, None, None])
    return table[..., size:]
