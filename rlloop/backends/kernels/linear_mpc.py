"""The plan of `agent/linear_mpc.py` and `beam_search.py` in one call."""

from typing import NamedTuple

import numpy as np

from rlloop.backends.kernels.arx import unroll_arx
from rlloop.backends.kernels.backprop import OPTIONS, Array
from rlloop.backends.kernels.caching import kernel
from rlloop.backends.kernels.observer import whole_periods
from rlloop.backends.kernels.simd import ONE, TILE, ZERO
from rlloop.backends.kernels.tables import Plant
from rlloop.backends.kernels.terms import Known, Terms, box_of, clamped, decoded, encoded, nearest, reach_of


class Solver(NamedTuple):
    """A `LinearMPC`'s tables, for n moves and m rows."""

    matrix: Array  # [n,m]
    solution: Array  # [n,m], transposed
    inverse: Array  # [n,n]
    rows: Array  # [4,m] lows, highs, reaches and penalties
    times: Array  # [K]
    columns: Array  # [R]
    iterations: int
    relaxation: float


class Beam(NamedTuple):
    """A `BeamSearch`'s tables. Without one, no action is stepped."""

    stepped: Array
    counts: Array  # [A]
    table: Array  # [A,L]
    each: Array  # [3,A] dwell times, reaches and move costs
    responses: Array  # [A,H*R]
    follow: Array  # [R]
    delay: int
    width: int
    largest: float


@kernel(fastmath={"reassoc", "contract"}, **OPTIONS)
def admm(
    matrix: Array, solution: Array, start: Array, low: Array, high: Array, reach: Array, iterations: int, rate: float
) -> Array:
    """-> moves[n]. Both matrices are [n,m]."""
    moves, rows, relaxation = start.copy(), len(low), np.float32(rate)
    split, dual, pull = np.zeros(rows, np.float32), np.empty(rows, np.float32), np.empty(rows, np.float32)
    for _ in range(iterations):
        for i in range(rows):
            dual[i] = clamped(split[i] - clamped(split[i], low[i], high[i]), -reach[i], reach[i])
            pull[i] = split[i] - dual[i] - dual[i]
        for j in range(len(moves)):
            move, back, forward = ZERO, solution[j], matrix[j]
            for i in range(rows):
                move += pull[i] * back[i]
            moves[j] = move = move + start[j]
            for i in range(rows):
                dual[i] += move * forward[i]
        for i in range(rows):
            split[i] += relaxation * (dual[i] - split[i])
    for j in range(len(moves)):
        moves[j] = moves[j] if np.isfinite(moves[j]) else 0
    return moves


@kernel(**OPTIONS)
def _program(solver: Solver, terms: Terms, known: Known, b: int, obs: Array, held: Array) -> tuple:
    """From env b's free response obs[H+1,O] to held[A]: ADMM's start[n], and the rows' lows, highs and reaches."""
    low, high, reach = solver.rows[0].copy(), solver.rows[1].copy(), solver.rows[2].copy()
    moves, width, size, tracked = len(solver.inverse), len(solver.columns), len(held), terms.tracked.shape[1]
    start, count = np.zeros(moves, np.float32), (len(obs) - 1) * width
    for r in range(width):
        turns = ZERO
        for h in range(len(obs) - 1):
            i, free = h * width + r, obs[h + 1, solver.columns[r]]
            if r < tracked:
                lowest, highest = reach_of(known, h, b, terms.tracked[1, r])
                free -= clamped(obs[h, terms.tracked[1, r]], lowest, highest)
                turns = turns if h else whole_periods(free, terms.tracking[2, r])
            else:
                margin, middle = known.margins[h, b % known.margins.shape[1], solver.columns[r]], (low[i] + high[i]) / 2
                low[i], high[i] = min(low[i] + margin, middle), max(high[i] - margin, middle)
            low[i], high[i] = low[i] - (free - turns), high[i] - (free - turns)
    for j in range(moves):
        a, i = j % size, count + 2 * moves + j
        low[i], high[i] = low[i] - held[a], high[i] - held[a]
        if j < size and np.isnan(known.previous[b, 0]):
            reach[count + j] = reach[count + moves + j] = 0
        if a < len(terms.prices):
            price = obs[solver.times[j // size] : -1, terms.prices[a]].sum() * terms.box[3, a]
            for k in range(moves):
                start[k] -= price * solver.inverse[j, k]
    return start, low, high, reach


@kernel(**OPTIONS)
def _add_changes(times: Array, moves: Array, skipped: Array, plan: Array) -> None:
    """Adds moves[n] to plan[H,A], but for the actions where skipped[A] is above 0."""
    size = len(skipped)
    for j in range(len(moves)):
        for h in range(len(plan) if skipped[j % size] else times[j // size], len(plan)):
            plan[h, j % size] += moves[j]


@kernel(**OPTIONS)
def _beam(beam: Beam, outputs: Array, plan: Array, ages: Array, low: Array, high: Array, stage: tuple) -> None:
    """Turns the held plan[H,A] into the best, and adds its effect to outputs[H*R].

    `stage` is the relaxed plan's outputs[H*R] and the rows' penalties.
    """
    (relaxed, penalty), (horizon, size), columns, width = stage, plan.shape, len(beam.follow), beam.width
    count, length = len(outputs), len(outputs) + plan.size + size
    # Each of the beam's rows holds its outputs, its plan and its ages.
    rows, children = np.empty((width, length), np.float32), np.empty((width, length), np.float32)
    for i in range(length):
        rows[:, i] = (
            outputs[i] if i < count else ages[i - length + size] if i >= length - size else plan[0, (i - count) % size]
        )
    costs = np.full(width, beam.largest, np.float32)
    costs[0] = 0
    for h in range(horizon - beam.delay):
        for a in beam.stepped:
            levels, place, age, responses = beam.counts[a], count + h * size + a, length - size + a, beam.responses[a]
            totals, judged = np.empty(width * levels, np.float32), np.empty(width * levels, np.float32)
            for k in range(width * levels):
                row = rows[k // levels]
                move, cost = beam.table[a, k % levels] - row[place], ZERO
                allowed = abs(move) < 1e-5 or (row[age] >= beam.each[0, a] and abs(move) <= beam.each[1, a])
                totals[k] = costs[k // levels] + beam.each[2, a] * abs(move) if allowed else beam.largest
                for r in range(columns):
                    i = (h + beam.delay) * columns + r
                    shown = row[i] + move * responses[beam.delay * columns + r]
                    cost += abs(shown - clamped(shown, low[i], high[i])) * penalty[r]
                    cost += abs(shown - relaxed[i]) * beam.follow[r]
                judged[k] = totals[k] + cost
            for w in range(width):
                k = int(judged.argmin())
                costs[w], judged[k] = judged[k] if a == beam.stepped[-1] else totals[k], np.inf
                row, child = rows[k // levels], children[w]
                move, later = beam.table[a, k % levels] - row[place], child[h * columns : count]
                for i in range(length):
                    child[i] = row[i]
                for i in range(len(later)):
                    later[i] += move * responses[i]
                for i in range(place, count + plan.size, size):
                    child[i] += move
                child[age] = row[age] + ONE if abs(move) < 1e-5 else ONE
            rows, children = children, rows
    for i in range(count):
        outputs[i] = rows[0, i]
    for i in range(plan.size):
        plan[i // size, i % size] = rows[0, count + i]


@kernel(**OPTIONS)
def linear_plans(plant: Plant, solver: Solver, beam: Beam, terms: Terms, known: Known, z: Array, horizon: int) -> Array:
    """-> [B,2,H,A], as `MoveBlocking.reference`."""
    (batch, size), observed, stepped = known.previous.shape, len(plant.linear.drift), terms.levels[0]
    held, plans = np.empty((batch, 1, horizon, size), np.float32), np.empty((batch, 2, horizon, size), np.float32)
    for job in range(batch * size):
        b, a, box = job // size, job % size, box_of(terms, job % size)
        start = ZERO if np.isnan(known.previous[b, a]) else clamped(encoded(known.previous[b, a], box), -ONE, ONE)
        if len(beam.stepped):
            action = decoded(start, box, terms.whole)
            start = encoded(nearest(terms.table[a], action, ZERO, np.float32(np.inf)) if stepped[a] else action, box)
        held[b, 0, :, a], plans[b, :, :, a] = start, start
    distinct, none = plant.distinct, np.empty((0, 1, 1, 1, 1), np.float32)
    out = np.empty((distinct, horizon + 1, observed + size + 3, -(-batch // TILE) * TILE), np.float32)
    unroll_arx(
        plant, known.preview, (np.empty(0, np.float32), np.zeros(1, np.int64)), z, held, none, out, np.bool_(True)
    )
    obs, count = np.empty((horizon + 1, observed), np.float32), horizon * len(solver.columns)
    matrices, settings = (solver.matrix, solver.solution), (solver.iterations, solver.relaxation)
    for b in range(batch):
        for i in range(obs.size):
            obs[i // observed, i % observed] = out[:, i // observed, i % observed, b].sum() / distinct
        first, low, high, reach = _program(solver, terms, known, b, obs, held[b, 0, 0])
        moves = admm(*matrices, first, low, high, reach, *settings)
        if not len(beam.stepped):
            _add_changes(solver.times, moves, stepped, plans[b, 1])
        else:
            relaxed, continuous = np.zeros(count, np.float32), np.zeros(count, np.float32)
            for j in range(len(moves)):
                for i in range(count):
                    relaxed[i] += moves[j] * solver.matrix[j, i]
                    continuous[i] += ZERO if stepped[j % size] else moves[j] * solver.matrix[j, i]
                if stepped[j % size]:
                    low[count + 2 * len(moves) + j] = high[count + 2 * len(moves) + j] = 0
            outputs = continuous.copy()
            _beam(beam, outputs, plans[b, 1], known.ages[b], low, high, (relaxed, solver.rows[3]))
            for which in range(2 * (len(beam.stepped) < size)):  # the other actions, beside each of the two plans
                for i in range(count * which):
                    low[i], high[i] = low[i] - (outputs[i] - continuous[i]), high[i] - (outputs[i] - continuous[i])
                _add_changes(
                    solver.times, admm(*matrices, first, low, high, reach, *settings), stepped, plans[b, which]
                )
        for i in range(horizon * size):
            plans[b, 1, i // size, i % size] -= plans[b, 0, i // size, i % size]
    return plans
