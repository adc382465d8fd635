"""The fused CPU rollout with an ARX or NARX model: `rollout.py`'s layout, with the regressors and the two views."""

import numpy as np

from rlloop.backends.kernels.caching import kernel
from rlloop.backends.kernels.rollout import Array, draw, forward, place, snap, take_actions
from rlloop.backends.kernels.simd import BLOCK, TILE, clamp, exp, fma, gated, if_greater, load, scratch, splat, store


@kernel(nogil=True, error_model="numpy")
def _nominal(
    state: Array,
    centre: Array,
    coefficients: Array,
    narx: tuple,
    used: Array,
    history: int,
    change: Array,
    inner: Array,
) -> None:
    """Adds to `change`. An ARX model has no hidden units."""
    (hidden, readout, units), observed = narx, coefficients.shape[1]
    count = np.count_nonzero(units[1])
    for u in range(count):
        store(inner, u * TILE, splat(units[0, u]))
    for i in used:
        earlier = len(readout) > 0 and observed <= i < observed * history
        seen = load(state, i * TILE) - (load(state, i % observed * TILE) if earlier else splat(centre[i]))
        for o in range(observed):
            store(change, o * TILE, fma(seen, splat(coefficients[i, o]), load(change, o * TILE)))
        for u in range(count):
            store(inner, u * TILE, fma(seen, splat(hidden[i, u]), load(inner, u * TILE)))
    for u in range(count):
        for lane in range(TILE):  # the exact tanh, since a polynomial is found as the small rest of it
            x = min(max(inner[u * TILE + lane], units[2, u]), units[3, u])
            inner[u * TILE + lane] = np.tanh(x) - units[1, u] * x
        for o in range(observed):
            store(change, o * TILE, fma(load(inner, u * TILE), splat(readout[u, o]), load(change, o * TILE)))


@kernel(nogil=True, error_model="numpy")
def unroll_arx(
    model: tuple,
    arx: tuple,
    narx: tuple,
    preview: Array,
    actor: tuple,
    z: Array,
    actions: Array,
    noise: Array,
    out: Array,
    learned: bool,
    members: int,
) -> None:
    """As `unroll`. Unless `learned`, the network is left out and `out` has one member. preview[B,H,O] may be empty.

    views[V,Z] weighs each column of a state into its span, spans[Z], for the dynamics and then for the rewards.
    """
    params, sizes, inputs, targets, can_end, groups, grid, log_std_low, log_std_span = model
    centre, coefficients, drift, trust, moving, kept, spans, views, edge, history = arx
    _, _, horizon, n_action = actions.shape
    distinct, _, features, stride = out.shape
    n_state, observed, noisy, summed = z.shape[1], len(drift), len(noise) > 0, sizes[0] - n_action
    measured, width = n_state - len(kept), max(sizes.max(), actor[1].max()) + BLOCK
    state, x, seen, change = scratch(n_state + n_action), scratch(n_state), scratch(sizes[0]), scratch(observed)
    y, work, draws = scratch(width), scratch(2 * width), scratch(1)
    written = features - n_action - 3  # columns of each state
    lanes, inner = np.empty((3, TILE), np.uint64), scratch(len(narx[1]) + 1)
    used = np.flatnonzero(np.abs(coefficients).sum(1) + np.abs(narx[0]).sum(1))  # a dead time leaves most unused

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
            snap(state, n_state, n_action, groups, grid)
            for i in range(n_action):
                store(out, at + (written + i) * stride, load(state, (n_state + i) * TILE))

            for o in range(observed):
                store(change, o * TILE, load(state, (n_state - observed + o) * TILE) + splat(drift[o]))
            _nominal(state, centre, coefficients, narx, used, history, change, inner)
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
