"""An MLP's passes and its AdamW step, each in one call. A tile of rows goes through all layers in the cache.

The tape has a page for each member and tile, in rows of TILE: the input, then for each hidden layer its
normalising factor, its normalised sums and its activations.
"""

import numpy as np
from numba import njit

from rlloop.backends.kernels.caching import kernel
from rlloop.backends.kernels.simd import (
    BLOCK,
    TILE,
    dot_block,
    fma,
    gated,
    load,
    product_block,
    scratch,
    splat,
    sqrt,
    store,
    zip_high,
    zip_low,
)

Array = np.ndarray
_SHUFFLES = TILE.bit_length() - 1  # perfect shuffles of its rows that transpose a square
OPTIONS = {"nogil": True, "error_model": "numpy"}


@njit(forceinline=True)
def read(table: Array, first: int, tile: Array) -> None:
    """Columns `first` onward of table[F,M] -> tile[F,TILE], with zeros past the last."""
    lanes = min(TILE, table.shape[1] - first)
    if lanes < TILE:
        for i in range(len(table)):
            store(tile, i * TILE, splat(0.0))
    for i in range(np.uint64(len(table))):
        for lane in range(np.uint64(lanes)):
            tile[i * np.uint64(TILE) + lane] = table[i, np.uint64(first) + lane]


@kernel("f4[::1](f4[::1], i8[::1], b1, f4[:, :, :], f4[:, :, ::1], b1)", **OPTIONS)
def forward(params: Array, sizes: Array, norm: bool, x: Array, out: Array, keep: bool) -> Array:
    """x[E or 1,in,M] -> out[E,out,M rounded up to whole tiles]. Gives the tape, which is whole only with `keep`."""
    members, n_last, stride = out.shape
    tiles, page = stride // TILE, sizes[0] + 2 * sizes[1:-1].sum() + len(sizes) - 2
    tape = scratch(page * (members * tiles if keep else 1))
    for job in range(members * tiles):
        member, first = job // tiles, job % tiles * TILE
        inputs, offset = tape[keep * job * page * TILE :], 0
        read(x[member % len(x)], first, inputs)
        for layer in range(len(sizes) - 1):
            n_in, n_out, last = sizes[layer], sizes[layer + 1], layer == len(sizes) - 2
            weight, bias = offset + member * n_out * n_in, offset + members * n_out * n_in + member * n_out
            sums, squares = inputs[(n_in + 1) * TILE :], splat(0.0)
            for o in range(0, n_out, BLOCK):
                block = dot_block(params, weight + o * n_in, bias + o, n_out - 1 - o, inputs, n_in)
                for j in range(BLOCK):
                    if o + j < n_out and last:
                        store(out, (member * n_last + o + j) * stride + first, block[j])
                    elif o + j < n_out:
                        store(sums, (o + j) * TILE, block[j])
                        squares = fma(block[j], block[j], squares)
            if last:
                break
            factor = splat(1.0) / sqrt(fma(squares, splat(1 / n_out), splat(1e-5))) if norm else splat(1.0)
            store(inputs, n_in * TILE, factor)
            inputs = sums[n_out * TILE :]
            for o in range(n_out):
                value = load(sums, o * TILE) * factor
                store(sums, o * TILE, value)
                store(inputs, o * TILE, gated(value, value))
            offset += members * n_out * (n_in + 1)
    return tape


@njit(forceinline=True)
def _transpose(source: Array, at: int, rows: int, work: Array) -> int:
    """source[at:] as [rows,TILE], with zeros below -> where its transpose starts in work[2*TILE,TILE]."""
    half, square, to = TILE // 2, TILE * TILE, 0
    for i in range(half):
        a = load(source, at + i * TILE) if i < rows else splat(0.0)
        b = load(source, at + (i + half) * TILE) if i + half < rows else splat(0.0)
        store(work, 2 * i * TILE, zip_low(a, b))
        store(work, (2 * i + 1) * TILE, zip_high(a, b))
    for _ in range(_SHUFFLES - 1):
        at, to = to, square - to
        for i in range(half):
            a, b = load(work, at + i * TILE), load(work, at + (i + half) * TILE)
            store(work, to + 2 * i * TILE, zip_low(a, b))
            store(work, to + (2 * i + 1) * TILE, zip_high(a, b))
    return to


@njit(forceinline=True)
def _add_gradients(
    grad: Array, tape: Array, at: int, n_in: int, n_out: int, total: Array, weight: int, bias: int, work: Array
) -> None:
    """Adds a layer's gradient for one tile to `total`, from grad[out,TILE] and its inputs at tape[at]."""
    for start in range(0, n_in, TILE):
        inputs = _transpose(tape, at + start * TILE, n_in - start, work)
        for o in range(0, n_out, BLOCK):
            block = product_block(grad, o * TILE, (TILE, 1), n_out - 1 - o, work, inputs, TILE)
            for j in range(BLOCK):
                if o + j < n_out:  # lanes past the row's end add zeros
                    where = weight + (o + j) * n_in + start
                    store(total, where, load(total, where) + block[j])
    for o in range(0, n_out, TILE):
        lanes, sums = _transpose(grad, o * TILE, n_out - o, work), load(total, bias + o)
        for lane in range(TILE):
            sums = sums + load(work, lanes + lane * TILE)
        store(total, bias + o, sums)


@kernel("void(f4[::1], i8[::1], b1, f4[::1], f4[:, :, :], f4[::1], f4[:, :, ::1])", **OPTIONS)
def backward(params: Array, sizes: Array, norm: bool, tape: Array, top: Array, total: Array, bottom: Array) -> None:
    """From the gradient at the output, top[E,out,M], fill whichever is not empty.

    They are total[len(params)+TILE], the parameters' gradient, and bottom[E,in,M rounded up], the input's.
    """
    members, tiles = len(top), -(-top.shape[2] // TILE)
    page = len(tape) // (members * tiles)
    grad, below, work = scratch(sizes.max() + BLOCK), scratch(sizes.max() + BLOCK), scratch(2 * TILE)
    total[:] = 0
    for job in range(members * tiles):
        member, first = job // tiles, job % tiles * TILE
        read(top[member], first, grad)
        offset, at = len(params), (job + 1) * page
        for layer in range(len(sizes) - 2, -1, -1):
            n_in, n_out = sizes[layer], sizes[layer + 1]
            offset, at = offset - members * n_out * (n_in + 1), at - n_in * TILE
            weight, bias = offset + member * n_out * n_in, offset + members * n_out * n_in + member * n_out
            if len(total):
                _add_gradients(grad, tape, at, n_in, n_out, total, weight, bias, work)
            if not (layer or len(bottom)):
                break
            for i in range(0, n_in, BLOCK):
                block = product_block(params, weight + i, (1, n_in), n_in - 1 - i, grad, 0, n_out)
                for j in range(BLOCK):
                    store(below, (i + j) * TILE, block[j])
            grad, below = below, grad
            if not layer:
                for i in range(n_in):
                    store(bottom, (member * n_in + i) * tiles * TILE + first, load(grad, i * TILE))
                break

            at, along = at - (n_in + 1) * TILE, splat(0.0)
            for i in range(n_in):
                value = load(tape, at + (i + 1) * TILE)
                gate = gated(splat(1.0), value)
                gradient = load(grad, i * TILE) * fma(gate * value, splat(1.0) - gate, gate)
                store(grad, i * TILE, gradient)
                along = fma(gradient, value, along)
            if norm:
                along, factor = along * splat(-1 / n_in), load(tape, at)
                for i in range(n_in):
                    store(grad, i * TILE, fma(along, load(tape, at + (i + 1) * TILE), load(grad, i * TILE)) * factor)


@kernel("void(f4[::1], f4[::1], f4[:, ::1], f8, f8, f8, f4, f4, f4)", fastmath=True, **OPTIONS)
def adamw(
    params: Array,
    grad: Array,
    moments: Array,
    steps: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    rate: float,
    decay: float,
) -> None:
    means, squares, fast, slow = moments[0], moments[1], np.float32(1 - beta1), np.float32(1 - beta2)
    unbias, floor = np.float32(np.sqrt(1 - beta2**steps) / (1 - beta1**steps)), epsilon * epsilon
    for i in range(len(params)):
        means[i] += fast * (grad[i] - means[i])
        squares[i] += slow * (grad[i] * grad[i] + floor - squares[i])
        params[i] -= rate * (unbias * means[i] / np.sqrt(squares[i]) + decay * params[i])
