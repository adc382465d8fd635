/* ---- Linear MPC by ADMM, and a beam search over levels: rlloop/agent/linear_mpc.py gives the reasons. ---- */

#define WATCHED (SOLVER * (TRACKED + LIMITS)) /* rows of one step */
#define MOVES (BLOCKS * INPUTS)
#define OUTPUT_ROWS (HORIZON * WATCHED)
#define ROWS (OUTPUT_ROWS + 3 * MOVES)

typedef struct {
    float low[ATLEAST1(ROWS)], high[ATLEAST1(ROWS)], gradient[ATLEAST1(MOVES)];
    int first_is_free; /* the last action is not known */
} Program;

/* The whole model's rows of outputs[count][OUTPUT_ROWS] under moves[count][MOVES] from u, and the price of each move. */
static void forecast(const Situation *now, const float *u, const float *moves, int count, float *rows, float *gradient) {
    float z[MEMBERS][SIZE * LANES], tile[INPUTS * LANES], applied[INPUTS * LANES], heads[3 * LANES], action[ACTIONS];
    float before[OBSERVED * LANES], after[OBSERVED * LANES], wrapped[ATLEAST1(TRACKED) * LANES];
    for (int first = 0; first < count; first += LANES) {
        EACH(member, MEMBERS) fill(z[member], now->z, SIZE);
        fill(tile, u, INPUTS), fill(after, now->z, OBSERVED);
        EACH(h, SOLVER * HORIZON) {
            EACH(j, MOVES) if (BLOCK_STARTS[j / INPUTS] == h)
                LANE AT(tile, j % INPUTS) += first + l < count ? moves[(first + l) * MOVES + j] : 0;
            EACH(i, INPUTS * LANES) applied[i] = clamp(tile[i], -1, 1);
            if (COARSE) LANE decode(applied + l, LANES, action), encode(action, applied + l, LANES);
            EACH(i, OBSERVED * LANES) before[i] = after[i], after[i] = 0;
            EACH(member, MEMBERS) {
                step(member, z[member], applied, NULL, heads);
                take_preview(now, h, z[member]);
                EACH(i, OBSERVED * LANES) after[i] += z[member][i] / MEMBERS;
            }
            EACH(k, gradient ? BLOCKS : 0) EACH(v, PRICED)
                gradient[k * INPUTS + v] += BLOCK_STARTS[k] <= h ? before[PRICES[v] * LANES] * HALF[v] : 0;
            EACH(r, WATCHED) LANE if (first + l < count) {
                float row = AT(after, r < TRACKED ? OUTPUTS[r] : LIMITED[r - TRACKED]);
                if (r < TRACKED) {
                    row -= ramped(now, h, r, AT(before, SETPOINTS[r]));
                    if (h == 0) AT(wrapped, r) = turns(OUTPUTS[r], row);
                    row -= AT(wrapped, r);
                }
                rows[(first + l) * OUTPUT_ROWS + h * WATCHED + r] = row;
            }
        }
    }
}

/* Its bounds are on the rows' changes from the free response to holding u, which it puts in `free_rows`. */
static void pose(const Situation *now, const float *u, Program *program, float *free_rows) {
    float still[ATLEAST1(MOVES)] = {0};
    memset(program, 0, sizeof *program);
    forecast(now, u, still, 1, free_rows, program->gradient);
    program->first_is_free = isnan(now->previous[0]);
    EACH(i, ROWS) {
        int h = i / ATLEAST1(WATCHED), r = i % ATLEAST1(WATCHED), move = i - OUTPUT_ROWS;
        float offset = move < 0 ? free_rows[i] : move >= 2 * MOVES ? u[move % INPUTS] : 0;
        float room = move < 0 && r >= TRACKED ? margin(now, h, LIMITED[r - TRACKED]) : 0;
        float low = ROW_LOW[i] - offset, high = ROW_HIGH[i] - offset, middle = (low + high) / 2;
        program->low[i] = fminf(low + room, middle), program->high[i] = fmaxf(high - room, middle);
    }
}

static int charged(const Program *program, int row) {
    int move = row - OUTPUT_ROWS;
    return !(program->first_is_free && move >= 0 && move < 2 * MOVES && move % ATLEAST1(MOVES) < INPUTS);
}

static void admm(const Program *program, const float *matrix, const float *solution, const float *inverse, float *moves) {
    float split[ATLEAST1(ROWS)] = {0}, dual[ATLEAST1(ROWS)], reach[ATLEAST1(ROWS)], start[ATLEAST1(MOVES)] = {0};
    EACH(i, ROWS) reach[i] = charged(program, i) ? ROW_REACH[i] : 0;
    EACH(j, MOVES) EACH(k, PRICED ? MOVES : 0) start[j] -= program->gradient[k] * inverse[k * MOVES + j];
    EACH(iteration, SOLVER_ITERATIONS) {
        EACH(j, MOVES) moves[j] = start[j];
        EACH(i, ROWS) {
            dual[i] = clamp(split[i] - clamp(split[i], program->low[i], program->high[i]), -reach[i], reach[i]);
            EACH(j, MOVES) moves[j] = FMA(split[i] - 2 * dual[i], solution[i * MOVES + j], moves[j]);
        }
        EACH(j, MOVES) EACH(i, ROWS) dual[i] = FMA(moves[j], matrix[j * ROWS + i], dual[i]);
        EACH(i, ROWS) split[i] += RELAXATION * (dual[i] - split[i]);
    }
    EACH(j, MOVES) moves[j] = isfinite(moves[j]) ? moves[j] : 0;
}

static void solve(const Program *program, float *moves) { admm(program, MATRIX, SOLUTION, INVERSE_HESSIAN, moves); }

#include "nonlinear_mpc.c"

/* Adds the moves of the actions that have no levels to a plan. */
static void add_moves(const float *moves, float *plan) {
    EACH(j, MOVES) for (int h = BLOCK_STARTS[j / INPUTS]; h < HORIZON; h++)
        plan[h * INPUTS + j % INPUTS] += LEVELS && STEPPED[j % INPUTS] ? 0 : moves[j];
}

#define BEAM (SOLVER && LEVELS)
typedef struct {
    float outputs[ATLEAST1(BEAM * OUTPUT_ROWS)], plan[ATLEAST1(BEAM * HORIZON) * INPUTS], ages[INPUTS], cost;
} Node;

/* Takes `root`, which holds still, to the best plan for the actions with levels. */
static void beam_search(const Program *program, const float *relaxed, Node *root) {
    Node beams[2][ATLEAST1(BEAM * BEAM_WIDTH)], *old = beams[0], *next = beams[1];
    float scores[ATLEAST1(BEAM * BEAM_WIDTH * LEVELS)], totals[ATLEAST1(BEAM * BEAM_WIDTH * LEVELS)];
    EACH(w, BEAM * BEAM_WIDTH) old[w] = *root, old[w].cost = w ? LARGEST : 0;
    EACH(h, BEAM * (HORIZON - DELAY)) EACH(a, INPUTS) if (STEPPED[a]) {
        int count = LEVEL_COUNTS[a];
        EACH(w, BEAM_WIDTH) EACH(k, count) {
            float move = BEAM_LEVELS[a * LEVELS + k] - old[w].plan[h * INPUTS + a], size = fabsf(move);
            int allowed = size < 1e-5f || (old[w].ages[a] >= DWELL[a] && size <= BEAM_REACH[a]);
            float total = totals[w * count + k] = allowed ? old[w].cost + BEAM_MOVE_COST[a] * size : LARGEST;
            EACH(r, WATCHED) {
                int i = (h + DELAY) * WATCHED + r;
                float y = old[w].outputs[i] + move * RESPONSES[(DELAY * WATCHED + r) * INPUTS + a];
                total += ROW_PENALTY[r] * fabsf(y - clamp(y, program->low[i], program->high[i]));
                total += FOLLOW[r] * fabsf(y - relaxed[i]);
            }
            scores[w * count + k] = -total;
        }
        EACH(w, BEAM_WIDTH) {
            int best = largest(scores, 1, 0, BEAM_WIDTH * count);
            Node *node = next + w;
            *node = old[best / count];
            node->cost = a == LAST_STEPPED ? -scores[best] : totals[best];
            scores[best] = -INFINITY;
            float move = BEAM_LEVELS[a * LEVELS + best % count] - node->plan[h * INPUTS + a];
            node->ages[a] = fabsf(move) < 1e-5f ? node->ages[a] + 1 : 1;
            EACH(i, (HORIZON - h) * WATCHED) node->outputs[h * WATCHED + i] += move * RESPONSES[i * INPUTS + a];
            EACH(t, HORIZON - h) node->plan[(h + t) * INPUTS + a] += move;
        }
        Node *spare = old;
        old = next, next = spare;
    }
    *root = old[0];
}

/* The first reference plan holds the action now. It gets the two plans that the search lies between. */
static void linear_mpc(Situation *now) {
    float *held = now->reference[0], *moved = now->reference[1], moves[ATLEAST1(MOVES)], action[ACTIONS];
    float free_rows[ATLEAST1(OUTPUT_ROWS)];
    Program program;
    if (LEVELS) {
        decode(held, 1, action);
        EACH(v, ACTIONS) action[v] = nearest_level(v, action[v]);
        encode(action, held, 1);
    }
    EACH(i, SOLVER * HORIZON * INPUTS) moved[i] = held[i] = held[i % INPUTS];
    pose(now, held, &program, free_rows);
    solve(&program, moves);
    if (LINEARISATIONS) relinearise(now, held, &program, free_rows, moves);
    if (BEAM) {
        float relaxed[ATLEAST1(BEAM * OUTPUT_ROWS)] = {0}, continuous[ATLEAST1(BEAM * OUTPUT_ROWS)] = {0};
        Node node;
        EACH(j, MOVES) EACH(i, BEAM * OUTPUT_ROWS) {
            relaxed[i] += moves[j] * MATRIX[j * ROWS + i];
            continuous[i] += STEPPED[j % INPUTS] ? 0 : moves[j] * MATRIX[j * ROWS + i];
        }
        memcpy(node.outputs, continuous, sizeof node.outputs);
        memcpy(node.plan, held, sizeof node.plan);
        EACH(a, INPUTS) node.ages[a] = now->ages[a];
        beam_search(&program, relaxed, &node);
        memcpy(moved, node.plan, sizeof node.plan);
        if (MIXED) {
            EACH(j, MOVES) if (STEPPED[j % INPUTS]) program.low[ROWS - MOVES + j] = program.high[ROWS - MOVES + j] = 0;
            solve(&program, moves);
            add_moves(moves, held);
            EACH(i, BEAM * OUTPUT_ROWS) {
                float effect = node.outputs[i] - continuous[i];
                program.low[i] -= effect, program.high[i] -= effect;
            }
            solve(&program, moves);
        }
    }
    add_moves(moves, moved);
    EACH(i, SOLVER * HORIZON * INPUTS) moved[i] -= held[i];
}
