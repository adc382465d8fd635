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


@kernel(f"f8({_NET}, {_ADAM}, f4[:, :, :, ::1], f4[::1], f4[::1], f4[::1], f4, f4)", **OPTIONS)
def fit_dynamics(
    net: tuple, adam: tuple, tables: Array, rates: Array, loss_weights: Array, floors: Array, low: float, span: float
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
                floor = splat(floors[i])
                store(out, mean, miss * splat(loss_weights[i]) * if_greater(floor, std, std / floor, splat(1.0)))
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
def _add_cloning(out: Array, picks: Array, cloning: Array, groups: Array, softness: float, grad: Array) -> None:
    """Adds to grad[A,M] that of the conservative term, at advantages out[A,M] where picks[A,M] is above 0."""
    for row in range(len(cloning)):
        start = 0
        for count in groups[: len(groups) * (cloning[row] > 0)]:
            own = out[start : start + count, row]
            odds = np.exp((own - own.max()) / softness)
            for i in range(count):
                grad[start + i, row] += cloning[row] * (odds[i] / odds.sum() - (picks[start + i, row] > 0))
            start += count


@njit(forceinline=True)
def _fit_critics(net: tuple, adam: tuple, table: Array, rate: float, groups: Array, softness: float) -> float:
    """table[Z+A+3,M]. Critics with one output take the action, and the others have an output for each choice."""
    n_in, n_out, rows, figure = net[1][0], net[1][-1], table.shape[1], 0.0
    out, grad, targets, weights = _outputs(2, n_out, rows), _outputs(2, n_out, rows), table[-3], table[-2]
    tape = forward(net[0], net[1], net[2], table[None, :n_in], out, True)
    for member in range(2):
        miss = grad[member, 0]
        for row in range(rows):
            miss[row] = out[member, 0, row] - targets[row]
        for i in range(1, n_out):
            for row in range(rows):
                miss[row] += out[member, i, row] * (table[n_in + i - 1, row] > 0)
        for row in range(rows):
            figure += weights[row] * miss[row] * miss[row]
            miss[row] *= weights[row]
        for i in range(1, n_out):
            for row in range(rows):
                grad[member, i, row] = miss[row] * (table[n_in + i - 1, row] > 0)
        _add_cloning(out[member, 1:], table[n_in:], table[-1], groups, softness, grad[member, 1:])
    _descend(net, adam, tape, grad[:, :, :rows], rate)
    return figure / (2 * rows)


@njit(forceinline=True)
def _climb(critics: tuple, table: Array, out: Array, noise: Array, weights: Array, shape: tuple, sums: Array) -> None:
    """Turns the actor's out[2A,N] into the gradient there, and adds its four figures to `sums`.

    `shape` is the lowest log deviation, their span and the prior's deviation.
    """
    (count, rows), (low, span, prior), one = noise.shape, shape, np.float32(1)
    size, precision, stride = len(table) - 3 - count, one / (prior * prior), out.shape[1]
    pairs, values, gradients = _outputs(1, size + count, rows), _outputs(2, 1, rows), _outputs(2, size + count, rows)
    gates, stds = np.empty((count, stride), np.float32), np.empty((count, stride), np.float32)
    for at in range(0, count * stride, TILE):
        gate = gated(splat(1.0), load(out, count * stride + at))
        store(gates, at, gate)
        store(stds, at, exp(fma(gate, splat(span), splat(low)), 1.0, 0.0))
    for i in range(size):
        for row in range(rows):
            pairs[0, i, row] = table[i, row]
    for i in range(count):
        for row in range(rows):
            pairs[0, size + i, row] = min(max(out[i, row] + stds[i, row] * noise[i, row], -one), one)
    tape = forward(critics[0], critics[1], critics[2], pairs[:, :, :rows], values, True)
    sums[0] -= values[:, :, :rows].mean()
    values[:] = 0.5
    backward(critics[0], critics[1], critics[2], tape, values[:, :, :rows], np.empty(0, np.float32), gradients)
    gradient = gradients[0, size:, :rows] + gradients[1, size:, :rows]
    usual, squares, spreads = np.float32(np.abs(gradient).mean()), 0.0, 0.0
    for i in range(count):
        for row in range(rows):
            mean, std, gate = out[i, row], stds[i, row], gates[i, row]
            inside = gradient[i, row] * (abs(mean + std * noise[i, row]) <= one)
            squares, spreads = squares + weights[1] * mean * mean + std * std, spreads + gate * span + low
            cloning = usual * table[-1, row] * (mean - table[size + i, row])
            out[i, row] = weights[0] * weights[1] * precision * mean + cloning - inside
            spread = weights[0] * (std * std * precision - one) - inside * std * noise[i, row]
            out[count + i, row] = spread * span * gate * (one - gate)
    sums[1] += (0.5 * precision * squares - spreads) / noise.size + np.log(prior) - 0.5
    sums[2] += spreads / noise.size
    sums[3] += usual


@njit(forceinline=True)
def _copy_best(critics: tuple, table: Array, chosen: Array, groups: Array) -> float:
    """As `_climb`, for choices, with one figure."""
    rows, start, figure = table.shape[1], 0, 0.0
    out = _outputs(2, 1 + len(chosen), rows)
    forward(critics[0], critics[1], critics[2], table[None, : critics[1][0]], out, False)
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
    f"f4[::1]({_NET}, {_ADAM}, {_NET}, {_ADAM}, f4[:, :, ::1], f4[:, :, ::1], f4[::1], f4[::1], i8[::1], i8, f4[::1])",
    **OPTIONS,
)
def fit_value(
    critics: tuple,
    critics_adam: tuple,
    actor: tuple,
    actor_adam: tuple,
    tables: Array,
    noise: Array,
    rates: Array,
    weights: Array,
    groups: Array,
    delay: int,
    constants: Array,
) -> Array:
    """tables[G,Z+A+3,M] and noise[K,A,N], as `ActorCriticLearner` lays them out -> the mean figures, critics' first.

    The constants are `_climb`'s shape, and the temperature of the conservative term.
    """
    figures, rows = np.zeros(5, np.float32), noise.shape[2]
    out, shape = _outputs(1, actor[1][-1], rows), (constants[0], constants[1], constants[2])
    for s in range(len(tables)):
        figures[0] += _fit_critics(critics, critics_adam, tables[s], rates[s], groups, constants[3])
        if s % delay:
            continue
        table = tables[s, :, -rows:]
        tape = forward(actor[0], actor[1], actor[2], table[None, : actor[1][0]], out, True)
        if len(groups):
            figures[1] += _copy_best(critics, table, out[0], groups)
        else:
            _climb(critics, table, out[0], noise[s // delay], weights, shape, figures[1:])
        _descend(actor, actor_adam, tape, out[:, :, :rows], rates[s])
    figures[0] /= len(tables)
    figures[1:] /= len(noise)
    return figures
