"""A whole CEM search in one call: the rollouts, their returns, and the refits."""

import numpy as np
from numba import njit

from rlloop.backends.kernels.backprop import OPTIONS, Array, forward
from rlloop.backends.kernels.caching import kernel
from rlloop.backends.kernels.rollout import unroll
from rlloop.backends.kernels.simd import ONE, TILE, ZERO
from rlloop.backends.kernels.tables import Learned


@njit(forceinline=True)
def _normalised(states: Array, inputs: Array, features: int) -> Array:
    """states[E,Z+,M] -> [1,features,E*M], of which the first Z rows are filled."""
    members, _, stride = states.shape
    x = np.empty((1, features, members * stride), np.float32)
    for member in range(members):
        for i in range(inputs.shape[1]):
            source, target = states[member, i], x[0, i, member * stride :]
            for row in range(stride):
                target[row] = (source[row] - inputs[0, i]) * inputs[2, i]
    return x


@njit(forceinline=True)
def _values(value: tuple, actor: tuple, model: Learned, states: Array, capped: bool) -> Array:
    """states[E,Z+A+3,M] -> [E*M]"""
    params, sizes, norm, units, pessimism, for_search = value
    inputs, groups = model.inputs, model.groups
    x, size = _normalised(states, inputs, sizes[0]), inputs.shape[1]
    rows, (centre, scale, low, high) = x.shape[2], (units[0], units[1], units[2], units[3])
    if not len(groups):
        chosen = np.empty((1, actor[1][-1], rows), np.float32)
        forward(actor[0], actor[1], False, x[:, :size], chosen, False)
        for i in range(sizes[0] - size):
            for row in range(rows):
                x[0, size + i, row] = min(max(chosen[0, i, row], -ONE), ONE)
    out, start = np.empty((2, sizes[-1], rows), np.float32), 1
    forward(params, sizes, norm, x, out, False)
    for count in groups:
        for row in range(rows):
            best = start
            for i in range(start + 1, start + count):
                best = i if out[0, i, row] + out[1, i, row] > out[0, best, row] + out[1, best, row] else best
            out[0, 0, row] += out[0, best, row]
            out[1, 0, row] += out[1, best, row]
        start += count
    values, doubt = out[0, 0], max(for_search[2], pessimism)
    ceiling = min(for_search[0], high) if capped else high
    for row in range(rows):
        a, b = out[0, 0, row], out[1, 0, row]
        number = centre + scale * np.float32(0.5) * (a + b - doubt * abs(a - b))
        values[row] = ZERO if low > high else low if number < low else ceiling if number > ceiling else number
    return values


@njit(forceinline=True)
def _add_gaps(out: Array, h: int, inverse: Array, size: int, gaps: Array, mean: Array) -> None:
    """Sets gaps[E,M] to the sum over columns of each member's distance from the mean step."""
    members, stride = gaps.shape
    gaps[:] = 0
    for i in range(size):
        mean[:] = 0
        for member in range(members):
            before, after = out[member, h, i], out[member, h + 1, i]
            for row in range(stride):
                mean[row] += (after[row] - before[row]) * (ONE / np.float32(members))
        for member in range(members):
            before, after, gap = out[member, h, i], out[member, h + 1, i], gaps[member]
            for row in range(stride):
                gap[row] += abs(after[row] - before[row] - mean[row]) * inverse[i]


@njit(forceinline=True)
def returns(out: Array, model: Learned, goal: tuple, optimism: float) -> tuple[Array, Array]:
    """out[E,H+1,Z+A+3,M] -> each particle's discounted rewards, and the discount of its value, both [E,M]."""
    discount, terminal_reward, forfeit, reward_scale = goal
    members, steps, features, stride = out.shape
    targets, size = model.targets, model.targets.shape[1] - 2
    usual, spread = targets[0, size], targets[1, size]
    penalty, lost = usual - np.float32(3) * spread - np.float32(0.1) * abs(usual), forfeit * min(usual, ZERO)
    totals, weights = np.zeros((members, stride), np.float32), np.ones((members, stride), np.float32)
    gaps, mean = np.zeros((members, stride), np.float32), np.empty(stride, np.float32)
    bonus = np.float32(optimism) * reward_scale[0] if members > 1 else ZERO
    for h in range(steps - 1):
        if bonus:
            _add_gaps(out, h, targets[2], size, gaps, mean)
        for member in range(members):
            paid, at_end, ended = (
                out[member, h, features - 3],
                out[member, h, features - 2],
                out[member, h, features - 1],
            )
            total, weight, gap = totals[member], weights[member], gaps[member]
            for row in range(stride):
                last = at_end[row] + terminal_reward + (lost if at_end[row] < penalty else ZERO)
                share = gap[row] / np.float32(size)
                reward = (last if ended[row] > 0 else paid[row]) + bonus * (share if share < ONE else ONE)
                total[row] += weight[row] * reward if weight[row] > 0 else ZERO
                weight[row] = ZERO if ended[row] > 0 else weight[row] * discount
    return totals, weights


@njit(forceinline=True)
def refit(candidates: Array, scores: Array, planner: tuple, mean: Array, std: Array, champion: Array) -> float:
    """normalised[N,D] -> the best score. Moves mean[D] and std[D], and sets champion[D]."""
    weights, momentum, min_std = planner[0], planner[2], planner[3]
    order, left, count = np.empty(len(weights), np.int64), scores.copy(), 0
    for k in range(len(weights)):
        order[k] = left.argmax()
        count += k == 0 or left[order[k]] > -np.inf
        left[order[k]] = -np.inf
    share = ONE / weights[:count].sum()
    for d in range(len(mean)):
        centre, squares = ZERO, ZERO
        for k in range(count):
            centre += candidates[order[k], d] * weights[k] * share
        for k in range(count):
            squares += (candidates[order[k], d] - centre) ** 2
        spread = np.sqrt(squares / np.float32(count))
        mean[d], champion[d] = centre + momentum * (mean[d] - centre), candidates[order[0], d]
        std[d] = max(spread + momentum * (std[d] - spread), min_std)
    return scores[order[0]]


@njit(forceinline=True)
def draw_candidates(
    iteration: int, draws: Array, scales: Array, mean: Array, std: Array, champion: Array, known: Array, into: Array
) -> None:
    """Fills into[B,N,D] with the mean, the champion and known[B,K,D], and then with random ones."""
    (batch, count, length), own = into.shape, 2 if iteration else 1
    kept = min(own + known.shape[1], (count + 1) // 2)
    for b in range(batch):
        for n in range(count):
            candidate, drawn = into[b, n], draws[b, iteration * count + n]
            given = mean[b] if n == 0 or n >= kept else champion[b] if n < own else known[b, n - own]
            for d in range(length):
                step = ZERO if n < kept else drawn[d] * (std[b, d] if iteration else scales[n])
                candidate[d] = min(max(given[d] + step, -ONE), ONE)


@kernel(**OPTIONS)
def cem(
    model: Learned,
    actor: tuple,
    value: tuple,
    goal: tuple,
    planner: tuple,
    start: tuple,
    randomness: tuple,
    optimism: float,
) -> tuple[Array, Array, Array, Array]:
    """-> the last mean[B,D], the best candidate[B,D], its score[B] and the mean deviation[B], where D is H*A.

    `start` is z[B,Z], plan[B,D] and known[B,K,D]. `randomness` is the candidates' draws[B,I*N,D], what breaks their
    ties[I,B,N,D], and the model's noise[I,H,E,B,P,Z]; the last two may be empty. With no value, `value` has no params.
    """
    (z, plan, known), (draws, ties, noise) = start, randomness
    scales, members, horizon, offsets, tie = planner[1], planner[4], planner[5], planner[6], planner[7]
    (batch, length), count, particles, valued = plan.shape, len(scales), noise.shape[4], len(value[0]) > 0
    stride, n_action = -(-batch * particles * count // TILE) * TILE, length // horizon
    out = np.empty((members, horizon + 1, z.shape[1] + n_action + 3, stride), np.float32)
    mean, std, champion, top = plan.copy(), np.full_like(plan, scales.mean()), plan.copy(), np.empty(batch, np.float32)
    candidates, scores = np.empty((batch, count, length), np.float32), np.empty(count, np.float32)
    followed = actor if offsets else (actor[0][:0], actor[1])
    offset_cost = value[3][1] * (value[5][1] + tie / np.float32(length))

    for iteration in range(draws.shape[1] // count):
        draw_candidates(iteration, draws, scales, mean, std, champion, known, candidates)
        tried = (candidates + ties[iteration] if len(ties) else candidates).reshape(batch, count, horizon, n_action)
        unroll(model, followed, z, tried, noise[iteration], out, 0, 1)
        totals, weights = returns(out, model, goal, optimism)
        if valued:
            values = _values(value, actor, model, out[:, horizon], not offsets)
            for i in range(members * stride):
                totals.ravel()[i] += weights.ravel()[i] * values[i] if weights.ravel()[i] > 0 else ZERO

        for b in range(batch):
            for n in range(count):
                total, apart = ZERO, ZERO
                for member in range(members):
                    for particle in range(particles):
                        total += totals[member, (b * particles + particle) * count + n]
                for d in range(length * (valued and known.shape[1] > 0)):
                    apart += (candidates[b, n, d] - known[b, 0, d]) ** 2
                total = total / np.float32(members * particles) - offset_cost * apart
                scores[n] = total if np.isfinite(total) else -np.inf
            top[b] = refit(candidates[b], scores, planner, mean[b], std[b], champion[b])
    return mean, champion, top, std.sum(1) / np.float32(length)
