"""The fused CPU rollout. A tile of rows stays in the L1 cache, feature-major, for the whole horizon."""

from typing import Any

import numpy as np
from numba import njit, prange

from rlloop.backends.kernels.caching import kernel
from rlloop.backends.kernels.simd import (
    BLOCK,
    TILE,
    clamp,
    dot_block,
    dot_pair,
    exp,
    fma,
    gated,
    if_greater,
    load,
    scratch,
    splat,
    store,
)
from rlloop.backends.kernels.tables import Learned

Array = np.ndarray


@njit(forceinline=True)
def forward(
    params: Array, sizes: Array, members: int, member: int, needed: int, x: Array, work: Array, out: Array
) -> None:
    """One member of an MLP on x[in,TILE]; its first `needed` outputs go to out[out,TILE]."""
    offset, half = 0, len(work) // 2
    for layer in range(len(sizes) - 2):
        n_in, n_out = sizes[layer], sizes[layer + 1]
        y = work[half * (layer % 2) :]
        weight, bias = offset + member * n_out * n_in, offset + members * n_out * n_in + member * n_out
        for o in range(0, n_out, BLOCK):
            sums = dot_block(params, weight + o * n_in, bias + o, n_out - 1 - o, x, n_in)
            for j in range(BLOCK):
                store(y, (o + j) * TILE, gated(sums[j], sums[j]))
        offset += members * n_out * (n_in + 1)
        x = y
    n_in, n_out = sizes[-2], sizes[-1]
    weight, bias = offset + member * n_out * n_in, offset + members * n_out * n_in + member * n_out
    for o in range(0, needed, BLOCK):
        if needed - o <= 2:
            pair = dot_pair(params, weight + o * n_in, bias + o, n_out - 1 - o, x, n_in)
            store(out, o * TILE, pair[0])
            store(out, (o + 1) * TILE, pair[1])
            break
        sums = dot_block(params, weight + o * n_in, bias + o, n_out - 1 - o, x, n_in)
        for j in range(BLOCK):
            store(out, (o + j) * TILE, sums[j])


@njit(forceinline=True)
def snap(x: Array, start: int, size: int, groups: Array, grid: Array) -> None:
    """Clamp the action in rows `start` onward, or give each discrete group to its first largest column.

    grid[3,A] is a coarse Box's centres, half-widths and whether it is of integers. Any other has [3,0].
    """
    if len(groups) == 0:
        for i in range(start, start + size):
            store(x, i * TILE, clamp(load(x, i * TILE), 1.0))
    for i in range(grid.shape[1]):
        centre, half, whole = grid[0, i], grid[1, i], grid[2, i]
        for at in range((start + i) * TILE, (start + i + 1) * TILE):
            if half == 0:
                x[at] = 0
            elif whole:
                x[at] = (np.rint(centre + x[at] * half) - centre) / half
    for count in groups:
        top, winner = load(x, start * TILE), splat(0.0)
        for k in range(1, count):
            value = load(x, (start + k) * TILE)
            winner = if_greater(value, top, splat(k), winner)
            top = if_greater(value, top, value, top)
        for k in range(count):
            gap = winner - splat(k)
            store(x, (start + k) * TILE, if_greater(gap * gap, splat(0.5), splat(-1.0), splat(1.0)))
        start += count


@njit(forceinline=True)
def place(lanes: Array, first: int, z: Array, actions: Array, noise: Array, state: Array) -> None:
    """Give each lane of the tile that starts at row `first` its env, particle and candidate, and its state."""
    batch, count, particles = actions.shape[0], actions.shape[1], noise.shape[3]
    for lane in range(TILE):
        row = min(first + lane, batch * particles * count - 1)
        lanes[0, lane], lanes[1, lane], lanes[2, lane] = (
            row // (particles * count),
            row // count % particles,
            row % count,
        )
        for i in range(z.shape[1]):
            state[i * TILE + lane] = z[lanes[0, lane], i]


@njit(forceinline=True)
def take_actions(
    into: Array, start: int, lanes: Array, actions: Array, h: int, actor: tuple, x: Array, work: Array, y: Array
) -> None:
    """Put step h's actions in rows `start` onward, plus any actor's at the normalised state x."""
    params, sizes = actor
    for i in range(actions.shape[3]):
        for lane in range(TILE):
            into[np.uint64((start + i) * TILE + lane)] = actions[lanes[0, lane], lanes[2, lane], h, i]
    if len(params):
        forward(params, sizes, 1, 0, actions.shape[3], x, work, y)
        for i in range(actions.shape[3]):
            store(into, (start + i) * TILE, load(into, (start + i) * TILE) + load(y, i * TILE))


@njit(forceinline=True)
def draw(draws: Array, lanes: Array, noise: Array, i: int) -> Any:
    """Each lane's entry of column i of noise[B,P,Z]."""
    if lanes[0, 0] == lanes[0, -1] and lanes[1, 0] == lanes[1, -1]:
        return splat(noise[lanes[0, 0], lanes[1, 0], i])
    for lane in range(TILE):
        draws[lane] = noise[lanes[0, lane], lanes[1, lane], i]
    return load(draws, 0)


@kernel(nogil=True, error_model="numpy")
def unroll(
    model: Learned, actor: tuple, z: Array, actions: Array, noise: Array, out: Array, part: int, parts: int
) -> None:
    """Fill share `part` of `parts` of out[E,H+1,Z+A+3,M]: state, action, reward, end reward, terminated.

    z is [B,Z], actions [B,N,H,A] and noise [H,E,B,P,Z], or empty along H for none. M is B*P*N, rounded up
    to whole tiles. `actor` is empty for an open-loop rollout.
    """
    params, sizes, inputs, targets, can_end, bounds, groups, grid, log_std_low, log_std_span = model
    _, _, horizon, n_action = actions.shape
    members, _, features, stride = out.shape
    n_state, noisy = z.shape[1], len(noise) > 0
    width = max(sizes.max(), actor[1].max()) + BLOCK
    state, x, y, work = scratch(n_state), scratch(n_state + n_action), scratch(width), scratch(2 * width)
    draws = scratch(1)
    lanes = np.empty((3, TILE), np.uint64)
    tiles = stride // TILE

    for job in range(members * tiles * part // parts, members * tiles * (part + 1) // parts):
        member, first = job // tiles, job % tiles * TILE
        place(lanes, first, z, actions, noise, state)
        at = member * (horizon + 1) * features * stride + first

        for h in range(horizon):
            for i in range(n_state):
                value = load(state, i * TILE)
                store(out, at + i * stride, value)
                store(x, i * TILE, (value - splat(inputs[0, i])) * splat(inputs[2, i]))
            take_actions(x, n_state, lanes, actions, h, actor, x, work, y)
            snap(x, n_state, n_action, groups, grid)
            for i in range(n_state, n_state + n_action):
                store(out, at + i * stride, load(x, i * TILE))

            forward(params, sizes, members, member, n_state + 3 + noisy * n_state, x, work, y)
            ended = if_greater(load(y, (n_state + 2) * TILE), splat(0.0), splat(can_end[0]), splat(0.0))
            for i in range(n_state):
                change = load(y, i * TILE)
                if noisy:
                    log_std = gated(splat(log_std_span), load(y, (n_state + 3 + i) * TILE)) + splat(log_std_low)
                    change = fma(exp(log_std, 1.0, 0.0), draw(draws, lanes, noise[h, member], i), change)
                value = load(state, i * TILE) + fma(change, splat(targets[1, i]), splat(targets[0, i]))
                store(state, i * TILE, value)
                ended = if_greater(splat(bounds[0, i]), value, splat(can_end[0]), ended)
                ended = if_greater(value, splat(bounds[1, i]), splat(can_end[0]), ended)
            for i in range(n_state, n_state + 2):
                reward = fma(load(y, i * TILE), splat(targets[1, i]), splat(targets[0, i]))
                store(out, at + (n_action + i) * stride, reward)
            store(out, at + (features - 1) * stride, ended)
            at += features * stride

        for i in range(n_state):
            store(out, at + i * stride, load(state, i * TILE))


@kernel(parallel=True)
def unroll_threaded(
    model: Learned, actor: tuple, z: Array, actions: Array, noise: Array, out: Array, threads: int
) -> None:
    # A parallel loop takes no tuple of arrays.
    params, sizes, inputs, targets, can_end, bounds, groups, grid, low, span = model
    actor_params, actor_sizes = actor
    for part in prange(threads):
        again = Learned(params, sizes, inputs, targets, can_end, bounds, groups, grid, low, span)
        unroll(again, (actor_params, actor_sizes), z, actions, noise, out, np.int64(part), threads)
