"""A whole CEM search for a plant in one call: blocked moves, their rollouts, the problem's terms and the refits."""

import numpy as np

from rlloop.backends.kernels.arx import unroll_arx
from rlloop.backends.kernels.backprop import OPTIONS, Array
from rlloop.backends.kernels.caching import kernel
from rlloop.backends.kernels.search import draw_candidates, refit, returns
from rlloop.backends.kernels.simd import ONE, TILE, ZERO
from rlloop.backends.kernels.tables import Plant
from rlloop.backends.kernels.terms import Known, Terms, clamped, pay, project, violations


@kernel(**OPTIONS)
def _expand(table: Array, reference: Array, candidates: Array, plans: Array) -> None:
    """As `MoveBlocking.expand`, with table[S,H] and candidates[B,N,C], into the first H steps of plans[B,N,*,A]."""
    (batch, count, horizon, size), shapes = plans.shape, len(table)
    sums, solved = np.empty(horizon, np.float32), reference.shape[1] > 1
    for b in range(batch):
        for n in range(count):
            own = candidates[b, n]
            share = ONE + own[-1] * own[-1] * own[-1]
            for a in range(size):
                sums[:] = 0
                for s in range(shapes):
                    move, shape = own[s * size + a], table[s]
                    for h in range(horizon):
                        sums[h] += shape[h] * (move * move * move)
                for h in range(horizon):
                    action = reference[b, 0, h * solved, a] + (sums[h] + sums[h])
                    plans[b, n, h, a] = clamped(action + share * reference[b, 1, h, a] if solved else action, -ONE, ONE)


@kernel(**OPTIONS)
def blocked_cem(
    plant: Plant,
    goal: tuple,
    planner: tuple,
    terms: Terms,
    known: Known,
    start: tuple,
    randomness: tuple,
    optimism: float,
) -> tuple[Array, Array, Array, Array, Array]:
    """-> as `cem`, and then the normalised action[B,A]. `start` is z[B,Z], the reference and the proposals[B,1,C]."""
    (z, reference, proposals), (draws, noise), scales, table = start, randomness, planner[1], planner[4]
    (batch, size), count, particles, horizon = known.previous.shape, len(scales), noise.shape[4], table.shape[1]
    distinct, rows, length = plant.distinct, particles * count, draws.shape[2]
    out = np.empty(
        (distinct, horizon + 1, len(plant.linear.drift) + size + 3, -(-batch * rows // TILE) * TILE), np.float32
    )
    mean, std = np.zeros((batch, length), np.float32), np.full((batch, length), scales.mean(), np.float32)
    champion, top, scores = mean.copy(), np.empty(batch, np.float32), np.empty(count, np.float32)
    candidates, plans = (
        np.empty((batch, count, length), np.float32),
        np.empty((batch, count, horizon, size), np.float32),
    )
    actor = (np.empty(0, np.float32), np.zeros(1, np.int64))

    for iteration in range(draws.shape[1] // count):
        draw_candidates(iteration, draws, scales, mean, std, champion, proposals, candidates)
        _expand(table, reference, candidates, plans)
        if terms.projects:
            project(terms, known, plans)
        unroll_arx(plant, known.preview, actor, z, plans, noise[iteration], out, np.bool_(True))
        pay(terms, known, out, rows)
        totals = returns(out, plant.learned, goal, optimism)[0]
        for b in range(batch):
            largest, violated = ZERO, violations(terms, known, plant.learned.inputs[2], out, b, particles, count)
            for n in range(count):
                total = ZERO
                for job in range(distinct * particles):
                    total += totals[job // particles, b * rows + job % particles * count + n]
                scores[n] = total / np.float32(distinct * particles)
                largest = max(largest, abs(scores[n])) if np.isfinite(scores[n]) else largest
            for n in range(count):
                score = scores[n] - violated[n] * (largest + largest + np.float32(1e-20))
                scores[n] = score if np.isfinite(score) else -np.inf
            top[b] = refit(candidates[b], scores, planner, mean[b], std[b], champion[b])

    chosen, spread = np.empty((batch, 1, 1, size), np.float32), np.empty(batch, np.float32)
    for b in range(batch):
        spread[b] = std[b].mean()
        for d in range(length):
            mean[b, d] = clamped(mean[b, d], -ONE, ONE)
    _expand(table, reference, mean.reshape(batch, 1, length), chosen)
    return mean, champion, top, spread, chosen.reshape(batch, size)
