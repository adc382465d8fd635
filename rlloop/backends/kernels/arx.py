"""The fused CPU rollout with an ARX or NARX model: `rollout.py`'s layout, with the regressors and the two views."""

import numpy as np

from rlloop.backends.kernels.caching import kernel
from rlloop.backends.kernels.rollout import Array, draw, forward, place, snap, take_actions
from rlloop.backends.kernels.simd import (
    BLOCK,
    TILE,
    clamp,
    exp,
    fma,
    gated,
    if_greater,
    load,
    product_block,
    scratch,
    splat,
    store,
)
from rlloop.backends.kernels.tables import Nonlinear, Plant


@kernel(nogil=True, error_model="numpy")
def _compacted(coefficients: Array, narx: Nonlinear, moving: Array) -> tuple[Array, Array, Array]:
    """The regressors in use, the outputs that move, and their weights[used,outputs+units]. A dead time leaves few."""
    outputs, units = np.flatnonzero(moving), np.count_nonzero(narx.units[1])
    used, count = np.empty(len(coefficients), np.int64), 0
    weights = np.empty((len(coefficients), len(outputs) + units), np.float32)
    for i in range(len(coefficients)):
        for k in range(len(outputs) + units):
            weights[count, k] = coefficients[i, outputs[k]] if k < len(outputs) else narx.hidden[i, k - len(outputs)]
        used[count] = i
        count += weights[count].any()
    return used[:count], outputs, weights


@kernel(nogil=True, error_model="numpy")
def _nominal(
    state: Array, centre: Array, compact: tuple, narx: Nonlinear, history: int, change: Array, work: Array
) -> None:
    """Adds to `change`. An ARX model has no hidden units."""
    (used, outputs, weights), (_, readout, units), observed = compact, narx, len(change) // TILE
    width, lagged = weights.shape[1], observed * history * (len(readout) > 0)
    for k, i in enumerate(used):
        anchor = load(state, i % observed * TILE) if observed <= i < lagged else splat(centre[i])
        store(work, (width + BLOCK + k) * TILE, load(state, i * TILE) - anchor)
    for k in range(0, width, BLOCK):
        block = product_block(weights, k, (1, width), width - 1 - k, work, (width + BLOCK) * TILE, len(used))
        for j in range(BLOCK):
            store(work, (k + j) * TILE, block[j])
    for k, o in enumerate(outputs):
        store(change, o * TILE, load(change, o * TILE) + load(work, k * TILE))
    for u in range(width - len(outputs)):
        at = (len(outputs) + u) * TILE
        for lane in range(at, at + TILE):  # the exact tanh, since a polynomial is found as the small rest of it
            x = min(max(work[lane] + units[0, u], units[2, u]), units[3, u])
            work[lane] = np.tanh(x) - units[1, u] * x
        for o in outputs:
            store(change, o * TILE, fma(load(work, at), splat(readout[u, o]), load(change, o * TILE)))


@kernel(nogil=True, error_model="numpy")
def unroll_arx(
    plant: Plant, preview: Array, actor: tuple, z: Array, actions: Array, noise: Array, out: Array, snaps: bool
) -> None:
    """As `unroll`. `out` has the distinct members alone, and preview[B,H,O] may be empty."""
    model, arx, narx, learned, members, _ = plant
    params, sizes, inputs, targets, can_end, _, groups, grid, log_std_low, log_std_span = model
    centre, coefficients, drift, trust, moving, kept, spans, views, edge, history = arx
    _, _, horizon, n_action = actions.shape
    distinct, _, features, stride = out.shape
    n_state, observed, noisy, summed = z.shape[1], len(drift), len(noise) > 0, sizes[0] - n_action
    measured, width = n_state - len(kept), max(sizes.max(), actor[1].max()) + BLOCK
    state, x, seen, change = scratch(n_state + n_action), scratch(n_state), scratch(sizes[0]), scratch(observed)
    y, work, draws = scratch(width), scratch(2 * width), scratch(1)
    written = features - n_action - 3  # columns of each state
    lanes, compact = np.empty((3, TILE), np.uint64), _compacted(coefficients, narx, moving)
    inner = scratch(len(compact[0]) + compact[2].shape[1] + BLOCK)

    for job in range(distinct * (stride // TILE)):
        member, first = job // (stride // TILE), job % (stride // TILE) * TILE
        place(lanes, first, z, actions, noise, state)
        at = member * (horizon + 1) * features * stride + first
        for h in range(horizon):
            for i in range(written):
                store(out, at + i * stride, load(state, i * TILE))
            for i in range(n_state * (learned or len(actor[0]) > 0)):
                normalised = clamp((load(state, i * TILE) - splat(inputs[0, i])) * splat(inputs[2, i]), edge)
                store(x, i * TILE, normalised if i < measured else splat(0.0))
            take_actions(state, n_state, lanes, actions, h, actor, x, work, y)
            if snaps:
                snap(state, n_state, n_action, groups, grid)
            for i in range(n_action):
                store(out, at + (written + i) * stride, load(state, (n_state + i) * TILE))

            for o in range(observed):
                store(change, o * TILE, load(state, (n_state - observed + o) * TILE) + splat(drift[o]))
            _nominal(state, centre, compact, narx, history, change, inner)
            for view in range(len(views) * learned):
                seen[: summed * TILE] = 0
                seen[summed * TILE :] = state[n_state * TILE :]
                for i in range(measured):
                    into = spans[i] * TILE
                    store(seen, into, fma(load(x, i * TILE), splat(views[view, i]), load(seen, into)))
                forward(params, sizes, members, member, observed + 3 + noisy * observed, seen, work, y)
                for o in range(observed * (view == 0)):
                    std = splat(targets[1, o])
                    total = fma(
                        fma(load(y, o * TILE), std, splat(targets[0, o])), splat(trust[0]), load(change, o * TILE)
                    )
                    if noisy:
                        log_std = gated(splat(log_std_span), load(y, (observed + 3 + o) * TILE)) + splat(log_std_low)
                        total = fma(exp(log_std, 1.0, 0.0) * std, draw(draws, lanes, noise[h, member], o), total)
                    store(change, o * TILE, total)
            for i in range(2):
                paid = fma(
                    load(y, (observed + i) * TILE), splat(targets[1, observed + i]), splat(targets[0, observed + i])
                )
                store(out, at + (written + n_action + i) * stride, paid if learned else splat(0.0))
            ended = if_greater(load(y, (observed + 2) * TILE), splat(0.0), splat(can_end[0]), splat(0.0))
            store(out, at + (features - 1) * stride, ended if learned else splat(0.0))

            for i in range(measured - 1, observed * history - 1, -1):  # the actions grow older
                younger = i - n_action if i - n_action >= observed * history else n_state + i - observed * history
                store(state, i * TILE, load(state, younger * TILE))
            for i in range(observed * history - 1, observed - 1, -1):  # and the readings
                store(state, i * TILE, load(state, (i - observed) * TILE))
            for o in range(observed):
                store(state, o * TILE, fma(load(change, o * TILE), splat(moving[o]), load(state, o * TILE)))
            for i in range(len(kept)):
                store(state, (measured + i) * TILE, load(state, (measured + i) * TILE) * splat(kept[i]))
            for o in range(observed * (h < preview.shape[1] and len(preview) > 0)):
                for lane in range(TILE):
                    known = preview[lanes[0, lane], h, o]
                    if not np.isnan(known):
                        state[o * TILE + lane] = known
            at += features * stride

        for i in range(written):
            store(out, at + i * stride, load(state, i * TILE))
