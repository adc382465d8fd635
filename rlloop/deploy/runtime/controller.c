/* rlloop's decision in C99: remember, search with CEM on the learned model, act. weights.h has all sizes and numbers.
 *
 * A "tile" holds LANES candidates side by side, as x[row * LANES + lane], so that a compiler can vectorise the lanes.
 * u is an action normalised to [-1, 1]; a choice among n takes n columns, and the largest wins.
 */
#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#include "controller.h"
#include "weights.h"

#if defined(__FAST_MATH__) || defined(_M_FP_FAST) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "-ffast-math and -ffinite-math-only remove the checks for NaN"
#endif
#if INT_MAX < 2147483647
#error "int must have at least 32 bits"
#endif
#if FLT_MANT_DIG != 24 || FLT_MAX_EXP != 128
#error "float must be IEEE 754 single precision"
#endif
#if defined(__AVX512F__) && defined(__GNUC__) && !defined(__clang__)
#pragma GCC target("prefer-vector-width=512")
#endif
#ifdef FP_FAST_FMAF
#define FMA(a, b, c) fmaf(a, b, c)
#else
#define FMA(a, b, c) ((a) * (b) + (c))
#endif

/* A part that a controller lacks has a count or a flag of 0, so its loops run no times and compile to nothing. */
#define EACH(i, n) for (int i = 0; i < (n); i++)
#define LANE for (int l = 0; l < LANES; l++)
#define AT(x, row) (x)[(row) * LANES + l]
#define ATLEAST1(n) ((n) > 0 ? (n) : 1)
#define LENGTH (STEPS * COLUMNS) /* of a candidate */

static float square(float x) { return x * x; }
static float cube(float x) { return x * x * x; }

static float clamp(float x, float low, float high) {
    x = x < low ? low : x;
    return x > high ? high : x;
}

/* ---- Random numbers: each decision walks through one table, from its own start and with its own stride. ---- */

typedef struct { uint32_t start, stride, used; } Draws;

static uint32_t reserve(Draws *random, uint32_t count) {
    uint32_t first = random->used;
    random->used = (first + count) % DRAWS;
    return first;
}

static float normal(const Draws *random, uint32_t place) {
    return TABLE[(random->start + place % DRAWS * random->stride) % DRAWS];
}

static float uniform(const Draws *random, uint32_t place) {
    float x = 64 * normal(random, place);
    return x - floorf(x);
}

/* ---- Networks ---- */

/* e to the x, within 5e-6: a whole power of two times a polynomial. Unlike expf, it vectorises. */
static inline float exponential(float x) {
    uint32_t bits, size;
    memcpy(&bits, &x, sizeof bits); /* to [-40, 40] by its bits, since comparing floats would stop the vectoriser */
    size = bits & 0x7FFFFFFFu;
    bits = (bits & 0x80000000u) | (size < 0x42200000u ? size : 0x42200000u);
    memcpy(&x, &bits, sizeof x);
    float scaled = x * 1.44269504f, shifted = scaled + 12583039.0f, power;
    memcpy(&bits, &shifted, sizeof bits); /* the sum keeps no fraction, and its low byte is the exponent */
    float f = scaled - (float)((int32_t)(bits & 0xFF) - 127);
    bits <<= 23;
    memcpy(&power, &bits, sizeof power);
    return FMA(FMA(FMA(FMA(0.0095828f, f, 0.0559064f), f, 0.240241f), f, 0.6931242f), f, 1.0f) * power;
}

/* Four neurons at a time share each load of the inputs; y has room for a whole last four. */
static void dense(const float *w, const float *b, int n_in, int n_out, const float *restrict x, float *restrict y) {
    for (int o = 0; o < n_out; o += 4) {
        int p = o + (o + 1 < n_out), q = o + 2 * (o + 2 < n_out), r = o + 3 * (o + 3 < n_out);
        float s0[LANES], s1[LANES], s2[LANES], s3[LANES];
        LANE s0[l] = b[o], s1[l] = b[p], s2[l] = b[q], s3[l] = b[r];
        EACH(i, n_in) {
            float w0 = w[o * n_in + i], w1 = w[p * n_in + i], w2 = w[q * n_in + i], w3 = w[r * n_in + i];
            LANE {
                s0[l] = FMA(w0, AT(x, i), s0[l]);
                s1[l] = FMA(w1, AT(x, i), s1[l]);
                s2[l] = FMA(w2, AT(x, i), s2[l]);
                s3[l] = FMA(w3, AT(x, i), s3[l]);
            }
        }
        LANE AT(y, o) = s0[l], AT(y, o + 1) = s1[l], AT(y, o + 2) = s2[l], AT(y, o + 3) = s3[l];
    }
}

typedef struct { const float *params; const int *sizes; int layers, members, norm; } Net;

/* One member's first `needed` outputs. */
static void network(const Net *net, int member, int needed, const float *x, float *out) {
    float work[2][(WIDEST + 3) * LANES];
    const float *params = net->params;
    EACH(layer, net->layers) {
        int n_in = net->sizes[layer], n_out = net->sizes[layer + 1], last = layer == net->layers - 1;
        const float *w = params + member * n_out * n_in, *b = params + (net->members * n_in + member) * n_out;
        float *y = work[layer % 2];
        dense(w, b, n_in, last ? needed : n_out, x, y);
        if (last) {
            memcpy(out, y, sizeof(float) * LANES * (size_t)needed);
            return;
        }
        if (net->norm) {
            float factor[LANES] = {0};
            EACH(o, n_out) LANE factor[l] += AT(y, o) * AT(y, o);
            LANE factor[l] = 1 / sqrtf(factor[l] / (float)n_out + 1e-5f);
            EACH(o, n_out) LANE AT(y, o) *= factor[l];
        }
        EACH(o, n_out) LANE AT(y, o) /= 1 + exponential(-AT(y, o));
        params += net->members * n_out * (n_in + 1), x = y;
    }
}

static const Net MODEL = {MODEL_PARAMS, MODEL_SIZES, MODEL_LAYERS, MEMBERS, 0};
static const Net ACTOR = {ACTOR_PARAMS, ACTOR_SIZES, VALUE_LAYERS, 1, 0};
static const Net CRITICS = {CRITIC_PARAMS, CRITIC_SIZES, VALUE_LAYERS, 2, CRITIC_NORM};

/* ---- Actions. `apart` is the distance between two columns: LANES in a tile, or 1. ---- */

static int largest(const float *u, int apart, int start, int count) {
    int best = start;
    for (int i = start + 1; i < start + count; i++) best = u[i * apart] > u[best * apart] ? i : best;
    return best;
}

static void decode(const float *u, int apart, float *action) {
    int start = 0;
    EACH(v, ACTIONS) {
        if (DISCRETE) {
            action[v] = LOW[v] + (float)(largest(u, apart, start, GROUPS[v]) - start);
            start += GROUPS[v];
        } else {
            action[v] = clamp(CENTRE[v] + u[v * apart] * HALF[v], LOW[v], HIGH[v]);
            if (WHOLE) action[v] = rintf(action[v]);
        }
    }
}

static void encode(const float *action, float *u, int apart) {
    int start = 0;
    EACH(v, ACTIONS) {
        if (DISCRETE) {
            EACH(k, GROUPS[v]) u[(start + k) * apart] = action[v] == LOW[v] + (float)k ? 1.0f : -1.0f;
            start += GROUPS[v];
        } else {
            u[v * apart] = (action[v] - CENTRE[v]) / (HALF[v] > 0 ? HALF[v] : 1);
        }
    }
}

/* The level of action v that is nearest x, among those within `reach` of `held`. */
static float level(int v, float x, float held, float reach) {
    float best = x, least = INFINITY;
    EACH(k, LEVELS && STEPPED[v] ? LEVELS : 0) {
        float own = LEVEL_TABLE[v * LEVELS + k];
        if (!(fabsf(own - held) > reach) && fabsf(own - x) < least) best = own, least = fabsf(own - x);
    }
    return best;
}

static float nearest_level(int v, float x) { return level(v, x, x, INFINITY); }

/* The constraints on actions, after `previous` has stood for `ages`. */
static void project(float *action, const float *previous, const float *ages) {
    EACH(v, ACTIONS * LIMITS_MOVE) {
        if (!isnan(previous[v])) action[v] = clamp(action[v], previous[v] - MOST[v], previous[v] + MOST[v]);
        action[v] = clamp(action[v], LOW[v], HIGH[v]);
    }
    EACH(v, LEVELS ? ACTIONS : 0)
        action[v] = level(v, action[v], nearest_level(v, previous[v]), ages[v] >= DWELL[v] ? LEVEL_REACH[v] : 0);
}

/* `dwelling` is each action's last level, and then its age. */
static void remember(const float *previous, float *dwelling) {
    EACH(v, LEVELS ? ACTIONS : 0) {
        float held = isnan(previous[v]) ? LARGEST : nearest_level(v, previous[v]), *age = dwelling + ACTIONS + v;
        *age = *age <= 0 || held >= LARGEST ? LONG_AGO : held == dwelling[v] ? fminf(*age + 1, LONG_AGO) : 1;
        dwelling[v] = held;
    }
}

/* ---- Checks on readings ---- */

/* `last` is NaN where there was none. */
static int plausible(int v, float read, float last) {
    float off = fabsf(read - CENTRE[v]), slack = 2 * OVERTRAVEL * HALF[v];
    if (DISCRETE) return read == rintf(read) && read >= LOW[v] && read < LOW[v] + (float)GROUPS[v];
    return off <= HALF[v] + slack || fabsf(read - last) <= slack || (isnan(last) && off <= 5 * HALF[v]);
}

static int in_range(int o, float x, float last) {
    return (x >= RANGES[o] && x <= RANGES[OBSERVED + o]) || fabsf(x - last) <= RANGES[2 * OBSERVED + o];
}

/* The whole periods in a change of column o. */
static float turns(int o, float change) {
    return WRAPS && PERIODS[o] > 0 ? rintf(change / PERIODS[o]) * PERIODS[o] : 0;
}

/* The validation gate: rlloop/models/gate.py gives the reasons. Its memory has these rows, and its bounds these. */
enum { RAW, MISSED, AGREED, INNOVATION, SCALE, REPEATS, LIVENESS, DRIFTED };
enum { OF_DATA, FAMILIAR, ALIVE };
#define KEPT(row) memory[(row) * OBSERVED + o]
#define BOUND(kind, side) GATE_BOUNDS[GATED * (2 * (kind) + (side)) * OBSERVED + o]

static int inside(int o, float x, int kind) { return x > BOUND(kind, 0) && x < BOUND(kind, 1); }

static void open_gate(int o, float raw, float *memory) {
    EACH(row, DRIFTED + 1) KEPT(row) = 0;
    KEPT(RAW) = raw;
    KEPT(SCALE) = fabsf(raw - (BOUND(OF_DATA, 0) + BOUND(OF_DATA, 1)) / 2) / 4;
    if (inside(o, raw, FAMILIAR)) KEPT(SCALE) = FLOOR * GATE_SPANS[o];
}

/* Gives the estimate of column o, and in `jump`, any upset that it takes in. */
static float gate(int o, float raw, float reading, float expected, float last, float *memory, float *jump) {
    int waiting = isnan(raw) && INTERVALS[GATED * o] > 1; /* for a sample that is not taken at every step */
    float guess = clamp(expected, fminf(last, BOUND(FAMILIAR, 0)), fmaxf(last, BOUND(FAMILIAR, 1)));
    KEPT(MISSED) = waiting ? fminf(KEPT(MISSED) + 1.00001f / INTERVALS[GATED * o], MAX_MISSING + AHEAD) : floorf(KEPT(MISSED));
    if (waiting) return guess;
    int valid = in_range(o, raw, last), repeated = valid && raw == KEPT(RAW), missed = (int)KEPT(MISSED);
    float innovation = valid ? reading - expected : 0, size = fabsf(innovation), before = fabsf(KEPT(INNOVATION));
    float drift = repeated ? KEPT(DRIFTED) + innovation : 0;
    float width = GATE_WIDTHS[GATED * (missed < AHEAD ? missed : AHEAD - 1) * OBSERVED + o];
    int close = size <= fmaxf(width, SIGMAS * KEPT(SCALE)) + fabsf(expected - last);
    int familiar = inside(o, reading, FAMILIAR), lively = KEPT(LIVENESS) > LIVE;
    int frozen = repeated && lively && (missed || (fabsf(drift) > FROZEN * width && inside(o, reading, OF_DATA)));
    int alike = innovation * KEPT(INNOVATION) > 0 && size > before / 3 && size < 3 * before;
    float agreed = alike && inside(o, reading, ALIVE) ? KEPT(AGREED) + (float)(!repeated || (familiar && !lively)) : 0;
    int believed = valid && !frozen && (close || agreed >= CONFIRMED || (familiar && missed >= MAX_MISSING));
    int jumped = believed && size > GATE_WIDTHS[o] && (!close || !alike || missed);

    if (believed) KEPT(SCALE) = fmaxf(KEPT(SCALE) + RATE * (size - KEPT(SCALE)), jumped ? size / 4 : 0);
    if (!repeated) KEPT(LIVENESS) = KEPT(LIVENESS) * powf(1 - RATE, KEPT(REPEATS) + 1) + RATE;
    KEPT(REPEATS) = repeated ? KEPT(REPEATS) + 1 : 0;
    KEPT(MISSED) = believed ? 0 : fminf(KEPT(MISSED) + 1, MAX_MISSING + AHEAD);
    KEPT(RAW) = valid ? raw : LARGEST, KEPT(AGREED) = believed ? 0 : agreed;
    KEPT(INNOVATION) = innovation, KEPT(DRIFTED) = drift;
    *jump = jumped ? innovation : 0;
    return believed ? reading : guess;
}

/* ---- The model. A state z is the observation, then any earlier readings, actions and disturbance estimates. ---- */

static void normalise(const float *z, float *x) {
    EACH(i, SIZE) LANE {
        float number = (AT(z, i) - MEAN[i]) * INVERSE[i];
        AT(x, i) = !NOMINAL ? number : i < SIZE - ESTIMATES ? clamp(number, -EDGE, EDGE) : 0;
    }
}

/* Adds the ARX or NARX model's change, less its drift. The latter sees earlier readings as differences. */
static void nominal(const float *z, const float *u, float *change) {
    float inner[ATLEAST1(HIDDEN_UNITS) * LANES], seen[LANES];
    EACH(k, HIDDEN_UNITS) LANE AT(inner, k) = UNIT_TABLE[k];
    EACH(r, REGRESSORS) {
        int i = REGRESSOR_PLACES[r], earlier = COLOURED && i >= OBSERVED && i < HISTORY * OBSERVED;
        const float *input = i < SIZE ? z + i * LANES : u + (i - SIZE) * LANES;
        LANE seen[l] = input[l] - (earlier ? AT(z, i % OBSERVED) : LINEAR_CENTRE[i]);
        EACH(o, OBSERVED) LANE AT(change, o) = FMA(seen[l], COEFFICIENTS[r * OBSERVED + o], AT(change, o));
        EACH(k, HIDDEN_UNITS) LANE AT(inner, k) = FMA(seen[l], HIDDEN[r * HIDDEN_UNITS + k], AT(inner, k));
    }
    EACH(k, HIDDEN_UNITS) LANE {
        float x = clamp(AT(inner, k), UNIT_TABLE[2 * HIDDEN_UNITS + k], UNIT_TABLE[3 * HIDDEN_UNITS + k]);
        float rest = tanhf(x) - UNIT_TABLE[HIDDEN_UNITS + k] * x;
        EACH(o, OBSERVED) AT(change, o) += rest * READOUT[k * OBSERVED + o];
    }
}

/* Moves a tile of states one step. `noise` is NULL or [PREDICTED]. heads[3] gets the reward, the end's, and the end. */
static void step(int member, float *z, const float *u, const float *noise, float *heads) {
    float x[(SIZE + INPUTS) * LANES], seen[(SEEN + INPUTS) * LANES], y[(2 * PREDICTED + 3) * LANES];
    float change[PREDICTED * LANES], trust[LANES];
    normalise(z, x);
    EACH(o, PREDICTED) LANE AT(change, o) = NOMINAL ? DRIFT[o] + AT(z, SIZE - OBSERVED + o) : 0;
    EACH(l, LANES * PHYSICS) {
        float obs[OBSERVED], action[ACTIONS], next[OBSERVED];
        EACH(o, OBSERVED) obs[o] = next[o] = AT(z, o);
        decode(u + l, LANES, action);
        physics(obs, action, next);
        EACH(o, OBSERVED) AT(change, o) += (isfinite(next[o] - obs[o]) ? next[o] - obs[o] : 0) - DRIFT[o];
    }
    if (NOMINAL && !PHYSICS) nominal(z, u, change);
    EACH(view, VIEWS) { /* a plant's rewards may see the set-points, which its dynamics do not */
        float *inputs = NOMINAL ? seen : x;
        EACH(i, SEEN * NOMINAL) LANE AT(seen, i) = 0;
        EACH(i, SIZE * NOMINAL) LANE AT(seen, SPANS[i]) += AT(x, i) * SPAN_WEIGHTS[view * SIZE + i];
        memcpy(inputs + SEEN * LANES, u, sizeof(float) * INPUTS * LANES);
        network(&MODEL, member, PREDICTED + 3 + (noise ? PREDICTED : 0), inputs, y);
        LANE trust[l] = TRUST;
        EACH(i, SEEN * PHYSICS) LANE trust[l] = fminf(trust[l], TRUST * fmaxf(2 * (EDGE - fabsf(AT(seen, i))), 0));
        EACH(o, view ? 0 : PREDICTED) {
            LANE AT(change, o) += trust[l] * FMA(AT(y, o), TARGET_STD[o], TARGET_MEAN[o]);
            if (noise) LANE {
                float log_std = LOG_STD_LOW + LOG_STD_SPAN / (1 + exponential(-AT(y, PREDICTED + 3 + o)));
                AT(change, o) += exponential(log_std) * TARGET_STD[o] * noise[o];
            }
        }
    }
    for (int o = PREDICTED; o < PREDICTED + 2; o++)
        LANE AT(heads, o - PREDICTED) = VIEWS ? FMA(AT(y, o), TARGET_STD[o], TARGET_MEAN[o]) : 0;
    LANE AT(heads, 2) = CAN_END && AT(y, PREDICTED + 2) > 0;
    if (NOMINAL && HISTORY > 1) {
        float *earlier = z + HISTORY * OBSERVED * LANES;
        memmove(z + OBSERVED * LANES, z, sizeof(float) * (HISTORY - 1) * OBSERVED * LANES);
        for (int i = (HISTORY - 1) * INPUTS - 1; i >= 0; i--)
            LANE AT(earlier, i) = i < INPUTS ? AT(u, i) : AT(earlier, i - INPUTS);
    }
    EACH(o, PREDICTED) LANE AT(z, o) += NOMINAL ? MOVING[o] * AT(change, o) : AT(change, o);
    EACH(i, ENDING) LANE {
        float value = AT(z, ENDING_PLACES[i]);
        if (value < TERMINAL_BOUNDS[2 * i] || value > TERMINAL_BOUNDS[2 * i + 1]) AT(heads, 2) = CAN_END;
    }
    EACH(o, OBSERVED * COLOURED) LANE AT(z, SIZE - ESTIMATES + o) *= NOISE_KEPT[o];
}

static void fill(float *tile, const float *row, int count) { EACH(i, count) LANE AT(tile, i) = row[i]; }

/* A plant that has been at `obs` for ever: under `previous`, or else under the action that would hold it there. */
static void rest(const float *obs, const float *previous, float *z) {
    float u[INPUTS], tile[SIZE * LANES], inputs[INPUTS * LANES], change[OBSERVED * LANES];
    EACH(i, SIZE) z[i] = i < HISTORY * OBSERVED ? obs[i % OBSERVED] : 0;
    EACH(a, INPUTS * NOMINAL) u[a] = LINEAR_CENTRE[SIZE + a];
    EACH(i, (HISTORY - 1) * INPUTS * NOMINAL) z[HISTORY * OBSERVED + i] = u[i % INPUTS];
    fill(tile, z, SIZE), fill(inputs, u, INPUTS * NOMINAL), fill(change, DRIFT, OBSERVED * NOMINAL);
    if (NOMINAL) nominal(tile, inputs, change);
    EACH(a, INPUTS * NOMINAL) {
        EACH(o, OBSERVED) u[a] -= change[o * LANES] * TO_REST[o * INPUTS + a];
        u[a] = clamp(u[a], -1, 1);
    }
    if (!isnan(previous[0])) encode(previous, u, 1);
    EACH(i, (HISTORY - 1) * INPUTS * NOMINAL) z[HISTORY * OBSERVED + i] = u[i % INPUTS];
}

/* Takes a reading into z, which holds the last state. `memory` is the gate's. */
static void observe(const float *obs, const float *previous, int first, float *z, float *memory) {
    float u[INPUTS] = {0}, estimate[OBSERVED], innovations[OBSERVED] = {0};
    EACH(o, OBSERVED) estimate[o] = obs[o] - turns(o, obs[o] - MIDDLE[o]);
    if (!first) encode(previous, u, 1);
    if (NOMINAL && first) {
        EACH(o, OBSERVED * GATED) open_gate(o, obs[o], memory);
        rest(estimate, previous, z);
    } else if (NOMINAL) { /* a step of the Kalman filter */
        float tile[SIZE * LANES], inputs[INPUTS * LANES], heads[3 * LANES], expected[OBSERVED] = {0};
        fill(inputs, u, INPUTS);
        EACH(member, MEMBERS) {
            fill(tile, z, SIZE);
            step(member, tile, inputs, NULL, heads);
            EACH(o, OBSERVED) expected[o] += tile[o * LANES] / MEMBERS;
        }
        EACH(i, SIZE - OBSERVED) z[OBSERVED + i] = tile[(OBSERVED + i) * LANES];
        EACH(o, OBSERVED * NOMINAL) {
            float jump = 0, reading = obs[o] - turns(o, obs[o] - expected[o]);
            if (MOVING[o] == 0) expected[o] = z[o]; /* without the rounding of the members' mean */
            if (GATED) reading = gate(o, obs[o], reading, expected[o], z[o], memory, &jump);
            float whole = turns(o, reading - MIDDLE[o]);
            innovations[o] = MOVING[o] * (reading - expected[o] - jump);
            EACH(lag, HISTORY - 1) z[(lag + 1) * OBSERVED + o] += jump - whole;
            estimate[o] = reading - whole;
        }
    } else { /* the last changes of the observation, and the last actions */
        for (int i = SIZE - 1; i >= OBSERVED; i--) {
            int older = i - HISTORY * OBSERVED;
            if (first) z[i] = 0;
            else if (older >= 0) z[i] = older < INPUTS ? u[older] : z[i - INPUTS];
            else z[i] = i < 2 * OBSERVED ? obs[i - OBSERVED] - z[i - OBSERVED] : z[i - OBSERVED];
        }
    }
    memcpy(z, estimate, sizeof estimate);
    EACH(o, first ? 0 : OBSERVED * NOMINAL) { /* its gain rises where the innovations are unusually large */
        float share = 1, recent = GATED && GATE_WIDTHS[o] < LARGEST ? KEPT(SCALE) : 0;
        if (GATED && INTERVALS[GATED * o] == 1)
            share = square(fminf(UNUSUAL_ERRORS[o] / fmaxf(recent, 1e-30f), 1)) / fmaxf(OBSERVER_SPEED, 1);
        EACH(k, CORRECTED) {
            int i = CORRECTED_PLACES[k];
            float gain = KALMAN_GAIN[o * CORRECTED + k] * (i < SIZE - OBSERVED ? 1 : OBSERVER_SPEED);
            if (COLOURED && i == SIZE - OBSERVED + o)
                gain += (1 - share) * (INTEGRAL_GAIN * fmaxf(OBSERVER_SPEED, 1) - gain);
            z[i] += innovations[o] * (i < SIZE - ESTIMATES ? share : 1) * gain;
        }
    }
}

/* ---- The value ---- */

static void actor(const float *z, float *u) {
    float x[SIZE * LANES];
    normalise(z, x);
    network(&ACTOR, 0, INPUTS, x, u);
}

/* Gives each critic's output, and for discrete actions, the sum of their advantages. */
static void judge(const float *z, float outputs[2][(1 + INPUTS) * LANES], float *advantages) {
    float x[(SIZE + INPUTS) * LANES];
    normalise(z, x);
    if (!DISCRETE) {
        network(&ACTOR, 0, INPUTS, x, x + SIZE * LANES);
        EACH(a, INPUTS) LANE AT(x, SIZE + a) = clamp(AT(x, SIZE + a), -1, 1);
    }
    EACH(critic, 2) network(&CRITICS, critic, 1 + DISCRETE * INPUTS, x, outputs[critic]);
    EACH(a, INPUTS * DISCRETE) LANE AT(advantages, a) = AT(outputs[0], 1 + a) + AT(outputs[1], 1 + a);
}

static void value(const float *z, float *values) {
    float outputs[2][(1 + INPUTS) * LANES], advantages[INPUTS * LANES];
    judge(z, outputs, advantages);
    LANE {
        float a = outputs[0][l], b = outputs[1][l];
        int start = 0;
        EACH(v, ACTIONS * DISCRETE) {
            int best = 1 + largest(advantages + l, LANES, start, GROUPS[v]);
            a += AT(outputs[0], best), b += AT(outputs[1], best), start += GROUPS[v];
        }
        values[l] = clamp(VALUE_CENTRE + VALUE_SCALE * 0.5f * (a + b - PESSIMISM * fabsf(a - b)), VALUE_LOW, VALUE_HIGH);
    }
}

/* ---- Rollouts ---- */

typedef struct {
    const float *z, *previous, *ages;
    const float *preview; /* NULL, or [HORIZON][EXOGENOUS] */
    float innovations[OBSERVED];
    float reference[2][ATLEAST1(SOLVER * HORIZON) * INPUTS]; /* for move blocking */
    Draws random;
    int hopeless; /* whether no candidate of the last batch had a finite score */
} Situation;

typedef struct {
    const float *candidates; /* [count][LENGTH] */
    int count, follows_actor;
    uint32_t ties, noise; /* the first of their random numbers */
} Batch;

typedef struct { float action[ACTIONS], ages[ACTIONS]; } Held;

static Held held_now(const Situation *now) {
    Held held = {{0}, {0}};
    EACH(v, ACTIONS) held.action[v] = nearest_level(v, now->previous[v]), held.ages[v] = LEVELS ? now->ages[v] : 0;
    return held;
}

/* The normalised action that candidate n asks for at step h. With `held`, the constraints on actions apply. */
static void ask(const Situation *now, const Batch *batch, int n, int h, Held *held, float *u) {
    const float *candidate = batch->candidates + n * LENGTH;
    float action[ACTIONS];
    EACH(a, INPUTS) {
        float x = SHAPES ? now->reference[0][SOLVER * h * INPUTS + a] : candidate[h * INPUTS + a];
        EACH(s, SHAPES) x += SHAPE_TABLE[h * SHAPES + s] * 2 * cube(candidate[s * INPUTS + a]);
        if (SOLVER) x += (1 + cube(candidate[COLUMNS - 1])) * now->reference[1][SOLVER * h * INPUTS + a];
        if (DISCRETE) x += 1e-3f * uniform(&now->random, batch->ties + (uint32_t)((n * HORIZON + h) * INPUTS + a));
        u[a * LANES] = SHAPES ? clamp(x, -1, 1) : x;
    }
    if ((LIMITS_MOVE || LEVELS) && held) {
        decode(u, LANES, action);
        project(action, held->action, held->ages);
        EACH(v, ACTIONS) held->ages[v] = action[v] == held->action[v] ? held->ages[v] + 1 : 1;
        memcpy(held->action, action, sizeof action);
        encode(action, u, LANES);
    }
}

/* Puts step h of the preview into a tile of states. A value that is out of range is missing, and the last is held. */
static void take_preview(const Situation *now, int h, float *z) {
    EACH(i, now->preview ? EXOGENOUS : 0) {
        int o = PREVIEWED[i];
        float x = now->preview[h * EXOGENOUS + i];
        if (in_range(o, x, now->z[o])) LANE AT(z, o) = x - turns(o, x - now->z[o]);
    }
}

/* The forecast's error in column o at step h, at the accepted risk. */
static float margin(const Situation *now, int h, int o) {
    return DEVIATIONS * fmaxf(ERRORS[h * OBSERVED + o], now->innovations[o]);
}

/* Set-point i, as far as its output could have gone by the end of step h. */
static float ramped(const Situation *now, int h, int i, float setpoint) {
    float start = now->z[OUTPUTS[i]], steps = (float)(h + 1);
    if (!RAMPS) return setpoint;
    return clamp(setpoint, start - SETPOINT_RATES[2 * i] * steps, start + SETPOINT_RATES[2 * i + 1] * steps);
}

typedef struct { /* one member's future, for each lane */
    float z[SIZE * LANES], last[LANES][ACTIONS], weight[LANES], alive[LANES];
} Particle;

typedef struct { float returns[POPULATION + LANES], violations[ATLEAST1(RANKS)][POPULATION + LANES]; } Totals;

/* One step of a particle, whose lanes are the candidates from `first` on. It leaves in `u` what was applied. */
static void advance(const Situation *now, Particle *own, int member, int h, float *u, const float *noise,
                    int first, Totals *totals) {
    float heads[3 * LANES], cost[LANES] = {0}, action[ACTIONS], targets[ATLEAST1(TRACKED) * LANES];
    float *returns = totals->returns + first;
    EACH(a, INPUTS * !DISCRETE) LANE AT(u, a) = clamp(AT(u, a), -1, 1);
    if (DISCRETE || COARSE || CHARGES_MOVES || PRICED) LANE {
        decode(u + l, LANES, action);
        if (DISCRETE || COARSE) encode(action, u + l, LANES);
        EACH(v, PRICED) cost[l] += AT(own->z, PRICES[v]) * action[v];
        EACH(v, ACTIONS * CHARGES_MOVES)
            cost[l] += isnan(own->last[l][v]) ? 0 : MOVE_COST[v] * fabsf(action[v] - own->last[l][v]);
        memcpy(own->last[l], action, sizeof action);
    }
    EACH(i, TRACKED) LANE AT(targets, i) = ramped(now, h, i, AT(own->z, SETPOINTS[i]));
    step(member, own->z, u, noise, heads);
    take_preview(now, h, own->z);
    EACH(i, TRACKED) LANE {
        float error = AT(own->z, OUTPUTS[i]) - AT(targets, i), beyond = fabsf(error - turns(OUTPUTS[i], error)) - BANDS[i];
        cost[l] += WEIGHTS[i] * (beyond < 0 ? 0 : beyond);
    }
    EACH(i, LIMITS) {
        int o = LIMITED[i];
        float room = margin(now, h, o), *violations = totals->violations[LIMIT_RANKS[i]] + first;
        LANE {
            float x = AT(own->z, o), above = x + room - LIMIT_HIGH[i], below = LIMIT_LOW[i] - x + room;
            violations[l] += own->alive[l] > 0 ? ((above > 0 ? above : 0) + (below > 0 ? below : 0)) * UNITS[o] : 0;
        }
    }
    LANE {
        int ended = CAN_END && AT(heads, 2) > 0;
        float reward = (!LEARNED_REWARD ? 0 : ended ? AT(heads, 1) : AT(heads, 0)) - cost[l];
        if (ended) reward += TERMINAL_REWARD + (reward < PENALTY ? FORFEIT : 0);
        returns[l] += own->alive[l] > 0 ? own->weight[l] * reward : 0;
        own->alive[l] = ended ? 0 : own->alive[l];
    }
}

/* Where the members disagree, an agent that has learned only from logs expects less. */
static void penalise(const Particle *members, float change[MEMBERS][PREDICTED * LANES], float worth[MEMBERS][LANES],
                  float *returns) {
    float mean[PREDICTED * LANES] = {0};
    EACH(e, MEMBERS) EACH(o, PREDICTED) LANE {
        AT(change[e], o) = (AT(members[e].z, o) - AT(change[e], o)) * TARGET_INVERSE[o];
        AT(mean, o) += AT(change[e], o) / MEMBERS;
    }
    EACH(e, MEMBERS) LANE {
        float gap = 0;
        EACH(o, PREDICTED) gap += fabsf(AT(change[e], o) - AT(mean, o)) / PREDICTED;
        returns[l] += worth[e][l] * BONUS * (gap < 1 ? gap : 1);
    }
}

/* Sums of the returns and the violations of the tile that starts at candidate `first`, over all particles.
 * With `applied`, it instead gives the actions of the first particle, [count][LENGTH]. */
static void unroll(const Situation *now, const Batch *batch, int first, Totals *totals, float *applied) {
    float *returns = totals->returns + (applied ? 0 : first);
    EACH(p, applied ? 1 : PARTICLES) {
        Particle members[MEMBERS];
        Held held[LANES];
        float asked[INPUTS * LANES], u[INPUTS * LANES], noise[PREDICTED], values[LANES];
        float before[MEMBERS][PREDICTED * LANES], worth[MEMBERS][LANES];
        LANE held[l] = held_now(now);
        EACH(e, MEMBERS) {
            fill(members[e].z, now->z, SIZE);
            LANE memcpy(members[e].last[l], now->previous, sizeof members[e].last[l]);
            LANE members[e].weight[l] = members[e].alive[l] = 1;
        }
        EACH(h, HORIZON) {
            LANE {
                int n = first + l < batch->count ? first + l : first;
                ask(now, batch, n, h, batch->follows_actor ? NULL : held + l, asked + l);
            }
            EACH(e, applied ? 1 : MEMBERS) {
                if (batch->follows_actor) actor(members[e].z, u);
                EACH(a, INPUTS) LANE AT(u, a) = AT(asked, a) + (batch->follows_actor ? AT(u, a) : 0);
                uint32_t draws = batch->noise + (uint32_t)((h * MEMBERS + e) * PARTICLES + p) * SIZE;
                EACH(o, PREDICTED * NOISY) noise[o] = normal(&now->random, draws + (uint32_t)o);
                if (PENALISES) memcpy(before[e], members[e].z, sizeof before[e]);
                if (PENALISES) LANE worth[e][l] = members[e].weight[l] * members[e].alive[l];
                advance(now, &members[e], e, h, u, NOISY ? noise : NULL, applied ? 0 : first, totals);
                LANE members[e].weight[l] *= DISCOUNT;
            }
            if (PENALISES && !applied) penalise(members, before, worth, returns);
            if (applied) LANE EACH(a, first + l < batch->count ? INPUTS : 0)
                applied[(first + l) * LENGTH + h * INPUTS + a] = isnan(AT(u, a)) ? 0 : AT(u, a);
        }
        EACH(e, applied ? 0 : MEMBERS * VALUED) {
            value(members[e].z, values);
            LANE returns[l] += members[e].alive[l] > 0 ? members[e].weight[l] * values[l] : 0;
        }
    }
}

static Batch batch_of(Situation *now, const float *candidates, int count, int follows_actor) {
    Batch batch = {candidates, count, follows_actor, 0, 0};
    batch.ties = reserve(&now->random, (uint32_t)(DISCRETE * count * HORIZON * INPUTS));
    batch.noise = reserve(&now->random, (uint32_t)NOISY * HORIZON * MEMBERS * PARTICLES * SIZE);
    return batch;
}

#include "linear_mpc.c"

/* ---- The search ---- */

/* The actor's own rollout, and then ones that it steers back after a random first perturbation. */
static void propose(Situation *now, float *known) {
    float offsets[ATLEAST1(PROPOSALS) * LENGTH] = {0};
    Totals unused = {{0}, {{0}}};
    uint32_t sizes = reserve(&now->random, ATLEAST1(PROPOSALS) - 1);
    uint32_t perturbations = reserve(&now->random, (ATLEAST1(PROPOSALS) - 1) * INPUTS);
    EACH(k, PROPOSALS - 1) EACH(a, INPUTS) {
        float size = 2 * expf(uniform(&now->random, sizes + (uint32_t)k) * logf(0.03f));
        offsets[(k + 1) * LENGTH + a] = size * normal(&now->random, perturbations + (uint32_t)(k * INPUTS + a));
    }
    Batch batch = batch_of(now, offsets, PROPOSALS, 1);
    for (int first = 0; first < PROPOSALS; first += LANES) unroll(now, &batch, first, &unused, known);
}

/* Any violation outweighs any difference of returns. Leaving the actor's plan, `known`, has a cost. */
static void score(Situation *now, const float *candidates, const float *known, float *scores) {
    Totals totals = {{0}, {{0}}};
    float *returns = totals.returns, size = 0;
    Batch batch = batch_of(now, candidates, POPULATION, OFFSETS);
    for (int first = 0; first < POPULATION; first += LANES) unroll(now, &batch, first, &totals, NULL);
    EACH(n, POPULATION) {
        returns[n] /= MEMBERS * PARTICLES;
        if (isfinite(returns[n])) size = fmaxf(size, fabsf(returns[n]));
    }
    EACH(n, POPULATION) {
        float apart = 0, violation = 0, weight = 1;
        EACH(rank, RANKS) {
            float own = totals.violations[rank][n] / (MEMBERS * PARTICLES);
            violation += weight * ((rank < RANKS - 1 ? log1pf(own) : own) + (own > 0)), weight *= PRIORITY;
        }
        EACH(d, LENGTH * (VALUED && KNOWN && !SHAPES)) apart += square(candidates[n * LENGTH + d] - known[d]);
        scores[n] = returns[n] - violation * (2 * size + VALUE_SCALE + 1e-20f);
        scores[n] -= VALUE_SCALE * (OFFSET_COST + TIE / LENGTH) * apart;
        if (!isfinite(scores[n])) scores[n] = -INFINITY;
    }
}

/* Moves the Gaussian to the elites, less those with no finite score, and gives the best candidate. */
static void refit(const float *candidates, float *scores, float *mean, float *std, float *best) {
    int order[ELITES], count = 0;
    float total = 0;
    EACH(k, ELITES) {
        order[k] = largest(scores, 1, 0, POPULATION);
        if (k == 0 || scores[order[k]] > -INFINITY) count++, total += RANK_WEIGHTS[k];
        scores[order[k]] = -INFINITY;
    }
    EACH(d, LENGTH) {
        float centre = 0, squares = 0;
        EACH(k, count) centre += candidates[order[k] * LENGTH + d] * RANK_WEIGHTS[k] / total;
        EACH(k, count) squares += square(candidates[order[k] * LENGTH + d] - centre);
        float spread = sqrtf(squares / (float)count);
        mean[d] = centre + MOMENTUM * (mean[d] - centre);
        std[d] = fmaxf(spread + MOMENTUM * (std[d] - spread), MIN_STD);
        best[d] = candidates[order[0] * LENGTH + d];
    }
}

/* CEM. `mean` comes in as the warm start. The first iteration's deviations run from small to large. */
static void search(Situation *now, float *mean) {
    float known[ATLEAST1(KNOWN) * LENGTH] = {0}, candidates[POPULATION * LENGTH], scores[POPULATION];
    float std[LENGTH], best[LENGTH] = {0};
    if (PROPOSALS) propose(now, known);
    if (SHAPES && !isnan(now->previous[0])) encode(now->previous, now->reference[0], 1);
    EACH(a, SHAPES ? INPUTS : 0) now->reference[0][a] = clamp(now->reference[0][a], -1, 1);
    if (SOLVER) linear_mpc(now), known[COLUMNS - 1] = -1;
    uint32_t draws = reserve(&now->random, (uint32_t)ITERATIONS * POPULATION * LENGTH);
    EACH(d, LENGTH) std[d] = SCALES_MEAN;
    EACH(iteration, ITERATIONS) {
        int own = iteration ? 2 : 1, kept = own + KNOWN < (POPULATION + 1) / 2 ? own + KNOWN : (POPULATION + 1) / 2;
        EACH(n, POPULATION) EACH(c, COLUMNS) {
            const float *given = n == 0 || n >= kept ? mean : n < own ? best : known + (n - own) * LENGTH;
            float smooth[STEPS] = {0};
            uint32_t first = draws + (uint32_t)((iteration * POPULATION + n) * COLUMNS + c) * STEPS;
            EACH(k, n < kept ? 0 : STEPS) {
                float white = normal(&now->random, first + (uint32_t)k);
                EACH(h, STEPS) smooth[h] = FMA(white, COLOUR[k * STEPS + h], smooth[h]);
            }
            EACH(h, STEPS) {
                int d = h * COLUMNS + c;
                candidates[n * LENGTH + d] = clamp(given[d] + smooth[h] * (iteration ? std[d] : SCALES[n]), -1, 1);
            }
        }
        score(now, candidates, known, scores);
        now->hopeless = scores[largest(scores, 1, 0, POPULATION)] == -INFINITY;
        refit(candidates, scores, mean, std, best);
    }
}

/* Gives the normalised action, in a tile's first lane, and shifts the plan by a step. */
static void choose(Situation *now, float *plan, float *u) {
    float z[SIZE * LANES], outputs[2][(1 + INPUTS) * LANES], action[ACTIONS];
    fill(z, now->z, SIZE);
    EACH(a, INPUTS) u[a * LANES] = 0;
    if (OFFSETS || (!HORIZON && !DISCRETE)) actor(z, u);
    if (!HORIZON && DISCRETE) {
        judge(z, outputs, u);
        decode(u, LANES, action);
        encode(action, u, LANES);
    }
    if (!HORIZON) return;
    search(now, plan);
    if (SHAPES) {
        Batch batch = {plan, 1, 1, 0, 0};
        ask(now, &batch, 0, 0, NULL, u);
        return;
    }
    EACH(a, INPUTS) u[a * LANES] += clamp(plan[a], -1, 1);
    memmove(plan, plan + COLUMNS, sizeof(float) * (LENGTH - COLUMNS));
}

/* ---- The interface. A state is the count of decisions, the last action and reading, the plan and the carry. ---- */

int STATE_SIZE_FUNCTION(void) { return 1 + ACTIONS + OBSERVED + LENGTH + MEMORY; }

static int hold(const float *previous, float *action) {
    EACH(v, ACTIONS)
        action[v] = isnan(previous[v]) ? NEUTRAL[v]
                  : DISCRETE ? previous[v] : nearest_level(v, clamp(previous[v], LOW[v], HIGH[v]));
    return 1;
}

int ACT_FUNCTION(const float *obs, const float *previous_action, float *state, float *action) {
    return ACT_PREVIEW_FUNCTION(obs, NULL, previous_action, state, action);
}

int ACT_PREVIEW_FUNCTION(const float *obs, const float *preview, const float *previous_action,
                         float *state, float *action) {
    float *last = state + 1, *reading = last + ACTIONS, *plan = reading + OBSERVED, *dwelling = plan + LENGTH;
    float *carry = dwelling + DWELLING, *ages = dwelling + DWELLING / 2;
    float previous[ACTIONS], z[SIZE] = {0}, u[INPUTS * LANES], next_plan[LENGTH], *memory = carry + GATED * SIZE;
    int first = !(state[0] >= 1 && state[0] < DRAWS), known = 1, sound = 1, failed = 0;
    EACH(v, ACTIONS) {
        float read = previous_action ? previous_action[v] : NAN, before = first ? NAN : last[v];
        previous[v] = plausible(v, read, before) ? read : before;
        if (isnan(previous[v])) known = 0, sound = sound && !isfinite(read);
    }
    EACH(v, known ? 0 : ACTIONS) previous[v] = NAN;
    EACH(o, first || !MAX_MISSING ? OBSERVED : 0) sound = sound && in_range(o, obs[o], first ? NAN : reading[o]);
    if (!sound) return hold(previous, action);

    uint32_t count = first ? 0 : (uint32_t)state[0];
    Situation now = {z, previous, ages, preview, {0}, {{0}}, {count * 577 % DRAWS, count * 389 % (DRAWS - 1) + 1, 0}, 0};
    state[0] = (float)(count < DRAWS - 1 ? count + 1 : 1);
    EACH(o, OBSERVED) if (in_range(o, obs[o], reading[o])) reading[o] = obs[o];
    remember(previous, dwelling);
    EACH(i, MEMORY > DWELLING ? SIZE : 0) z[i] = carry[i];
    observe(obs, previous, first, z, memory);
    EACH(i, MEMORY > DWELLING ? SIZE : 0) carry[i] = z[i];
    EACH(o, OBSERVED * GATED) failed = failed || KEPT(MISSED) >= MAX_MISSING + 1;
    EACH(o, OBSERVED * GATED) now.innovations[o] = GATE_WIDTHS[o] < LARGEST ? INNOVATION_RATIO * KEPT(SCALE) : 0;
    EACH(d, LENGTH) next_plan[d] = first || SHAPES ? 0 : plan[d];
    choose(&now, next_plan, u);
    if (failed || now.hopeless) {
        hold(previous, last);
        return hold(previous, action);
    }

    uint32_t ties = reserve(&now.random, INPUTS);
    EACH(a, INPUTS) {
        u[a * LANES] = isnan(u[a * LANES]) ? 0 : clamp(u[a * LANES], -1, 1);
        if (DISCRETE) u[a * LANES] += 1e-3f * uniform(&now.random, ties + (uint32_t)a);
    }
    decode(u, LANES, last);
    project(last, previous, ages);
    memcpy(plan, next_plan, sizeof next_plan);
    memcpy(action, last, sizeof(float) * ACTIONS);
    return 0;
}
