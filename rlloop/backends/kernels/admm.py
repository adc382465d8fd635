"""The iterations of `agent/linear_mpc.py` in one call."""

import numpy as np

from rlloop.backends.kernels.caching import kernel
from rlloop.backends.kernels.rollout import Array


@kernel(nogil=True, error_model="numpy")
def admm(
    matrix: Array, solution: Array, start: Array, low: Array, high: Array, reach: Array, iterations: int, rate: float
) -> Array:
    moves, rows = start.copy(), low.shape[1]
    for b in range(len(start)):
        split, dual, own = np.zeros(rows, np.float32), np.empty(rows, np.float32), moves[b]
        forward, back = matrix[b % len(matrix)], solution[b % len(solution)]
        for _ in range(iterations):
            own[:] = start[b]
            for i in range(rows):
                dual[i] = min(max(split[i] - min(max(split[i], low[b, i]), high[b, i]), -reach[b, i]), reach[b, i])
                pull = split[i] - dual[i] - dual[i]
                for j in range(len(own)):
                    own[j] += pull * back[i, j]
            for j in range(len(own)):
                for i in range(rows):
                    dual[i] += own[j] * forward[j, i]
            for i in range(rows):
                split[i] += np.float32(rate) * (dual[i] - split[i])
    return moves
