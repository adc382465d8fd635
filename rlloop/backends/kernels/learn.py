"""Whole gradient steps, many to a call: the passes and AdamW of `backprop.py`, with each loss's gradient between them.

A net is its params, sizes and whether it normalises. Its optimiser is the padded gradient, the moments, the count of
steps as [1], and the betas, epsilon and weight decay as [4].
"""

import numpy as np
from numba import njit

from rlloop.backends.kernels.backprop import OPTIONS, Array, adamw, backward, forward, read
from rlloop.backends.kernels.caching import kernel
from rlloop.backends.kernels.simd import TILE, exp, fma, gated, if_greater, load, scratch, splat, store

_NET, _ADAM = "Tuple((f4[::1], i8[::1], b1))", "Tuple((f4[::1], f4[:, ::1], f4[::1], f8[::1]))"


@njit(forceinline=True)
def _outputs(members: int, features: int, rows: int) -> Array:
    return np.empty((members, features, -(-rows // TILE) * TILE), np.float32)


@njit(forceinline=True)
def _descend(net: tuple, adam: tuple, tape: Array, grad: Array, rate: float) -> None:
    total, moments, steps, settings = adam
    backward(net[0], net[1], net[2], tape, grad, total, np.empty((0, 1, 1), np.float32))
    steps[0] += 1
    adamw(net[0], total, moments, steps[0], settings[0], settings[1], settings[2], rate, settings[3])


@kernel(f"f8({_NET}, {_ADAM}, f4[:, :, :, ::1], f4[::1], f4[::1], f4, f4)", **OPTIONS)
def fit_dynamics(
    net: tuple, adam: tuple, tables: Array, rates: Array, loss_weights: Array, low: float, span: float
) -> float:
    """tables[S,E,features,M], as `DynamicsLearner` lays them out -> the sum of the S figures."""
    members, rows, n_in, count = tables.shape[1], tables.shape[3], net[1][0], net[1][-1] // 2
    out, given, figure, lanes = _outputs(members, 2 * count + 1, rows), scratch(2 * count + 1), 0.0, scratch(1)
    stride = out.shape[2]
    for s in range(len(tables)):
        tape, surprise = forward(net[0], net[1], net[2], tables[s, :, :n_in], out, True), splat(0.0)
        for job in range(members * (stride // TILE)):
            member, first = job // (stride // TILE), job % (stride // TILE) * TILE
            read(tables[s, member, n_in:], first, given)
            at = member * (2 * count + 1) * stride + first
            for i in range(count):
                mean, raw, weight = at + i * stride, at + (count + 1 + i) * stride, load(given, (count + 1 + i) * TILE)
                gate = gated(splat(1.0), load(out, raw))
                log_std = fma(gate, splat(span), splat(low))
                std = exp(log_std, 1.0, 0.0)
                miss = (load(out, mean) - load(given, i * TILE)) / std * weight
                surprise = surprise + fma(splat(0.5) * miss, miss, log_std * weight)
                store(out, mean, miss * splat(loss_weights[i]))
                gradient = (weight - miss * miss) * std * (gate - gate * gate)
                store(out, raw, gradient * splat(span * loss_weights[count + 1 + i]))
            logit = load(out, at + count * stride)
            logit = if_greater(splat(-30.0), logit, splat(-30.0), logit)  # lower ones would make slow denormals
            store(out, at + count * stride, gated(splat(1.0), logit) - load(given, count * TILE))
        store(lanes, 0, surprise)
        figure += lanes.sum() / (members * count * rows)
        _descend(net, adam, tape, out[:, :, :rows], rates[s])
    return figure


@njit(forceinline=True)
def _fit_critics(net: tuple, adam: tuple, table: Array, rate: float, huber: float) -> float:
    """table[Z+A+2,M]. Critics with one output take the action, and the others have an output for each choice."""
    n_in, n_out, rows, figure = net[1][0], net[1][-1], table.shape[1], 0.0
    out, targets, weights = _outputs(2, n_out, rows), table[-2], table[-1]
    tape = forward(net[0], net[1], net[2], table[None, :n_in], out, True)
    for member in range(2):
        miss = out[member, 0]
        for i in range(1, n_out):
            for row in range(rows):
                miss[row] += out[member, i, row] * (table[n_in + i - 1, row] > 0)
        for row in range(rows):
            miss[row] -= targets[row]
            figure += weights[row] * miss[row] * miss[row]
            miss[row] = weights[row] * (min(max(miss[row], -huber), huber) if n_out == 1 else miss[row])
        for i in range(1, n_out):
            for row in range(rows):
                out[member, i, row] = miss[row] * (table[n_in + i - 1, row] > 0)
    _descend(net, adam, tape, out[:, :, :rows], rate)
    return figure / (2 * rows)


@njit(forceinline=True)
def _climb(critics: tuple, actor_batch: Array, chosen: Array, cloning_weight: float, action_penalty: float) -> float:
    """Turns the actor's chosen[A,N] into the gradient there. lesson[Z+A,N] is the states and the actions taken."""
    rows, size = actor_batch.shape[1], len(actor_batch) - len(chosen)
    pairs, values, gradients = actor_batch.copy(), _outputs(2, 1, rows), _outputs(2, len(actor_batch), rows)
    for i in range(len(chosen)):
        for row in range(rows):
            pairs[size + i, row] = min(max(chosen[i, row], np.float32(-1)), np.float32(1))
    tape = forward(critics[0], critics[1], critics[2], pairs[None], values, True)
    figure = -values[:, :, :rows].mean()
    values[:] = 1
    backward(critics[0], critics[1], critics[2], tape, values[:, :, :rows], np.empty(0, np.float32), gradients)
    gradient = gradients[0, size:, :rows] + gradients[1, size:, :rows]
    usual = np.float32(np.abs(gradient).mean())
    for i in range(len(chosen)):
        for row in range(rows):
            own, pull = chosen[i, row], cloning_weight * (chosen[i, row] - actor_batch[size + i, row])
            chosen[i, row] = own * abs(gradient[i, row]) - gradient[i, row] + usual * (pull + action_penalty * own)
    return figure


@njit(forceinline=True)
def _copy_best(critics: tuple, actor_batch: Array, chosen: Array, groups: Array) -> float:
    """As `_climb`, for choices."""
    rows, start, figure = actor_batch.shape[1], 0, 0.0
    out = _outputs(2, 1 + len(chosen), rows)
    forward(critics[0], critics[1], critics[2], actor_batch[None, : critics[1][0]], out, False)
    advantages = out[0, 1:] + out[1, 1:]
    for count in groups:
        for row in range(rows):
            best = start
            for i in range(start + 1, start + count):
                best = i if advantages[i, row] > advantages[best, row] else best
            for i in range(start, start + count):
                chosen[i, row] -= 1 if i == best else -1
                figure += chosen[i, row] ** 2
        start += count
    return figure / (rows * len(chosen))


@kernel(
    f"f4[::1]({_NET}, {_ADAM}, {_NET}, {_ADAM}, f4[:, :, ::1], f4[:, :, :], f4[::1], i8[::1], f4, f4, f4)", **OPTIONS
)
def fit_value(
    critics: tuple,
    critics_adam: tuple,
    actor: tuple,
    actor_adam: tuple,
    tables: Array,
    actor_batches: Array,
    rates: Array,
    groups: Array,
    huber: float,
    cloning_weight: float,
    action_penalty: float,
) -> Array:
    """tables[G,Z+A+2,M] and lessons[G,Z+A,N], as `ValueLearner` lays them out -> the last step's two figures."""
    figures, rows = np.zeros(2, np.float32), actor_batches.shape[2]
    chosen = _outputs(1, actor[1][-1], rows)
    for s in range(len(tables)):
        figures[0] = _fit_critics(critics, critics_adam, tables[s], rates[s], huber)
        tape = forward(actor[0], actor[1], actor[2], actor_batches[s : s + 1, : actor[1][0]], chosen, True)
        if len(groups):
            figures[1] = _copy_best(critics, actor_batches[s], chosen[0], groups)
        else:
            figures[1] = _climb(critics, actor_batches[s], chosen[0], cloning_weight, action_penalty)
        _descend(actor, actor_adam, tape, chosen[:, :, :rows], rates[s])
    return figures
