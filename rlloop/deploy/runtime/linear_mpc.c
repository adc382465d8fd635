/* ---- Linear MPC by ADMM, and a beam search over levels: rlloop/agent/linear_mpc.py gives the reasons. ---- */

#define WATCHED (SOLVER * (TRACKED + LIMITS)) /* rows of one step */
#define MOVES (BLOCKS * INPUTS)
#define OUTPUT_ROWS (HORIZON * WATCHED)
#define ROWS (OUTPUT_ROWS + 3 * MOVES)

typedef struct { float low[ATLEAST1(ROWS)], high[ATLEAST1(ROWS)], reach[ATLEAST1(ROWS)], start[ATLEAST1(MOVES)]; } Program;

/* From the free response to holding u. */
static void pose(const Situation *now, const float *u, Program *program) {
    float z[SIZE * LANES], tile[INPUTS * LANES], heads[3 * LANES], gradient[ATLEAST1(MOVES)] = {0};
    float obs[ATLEAST1(SOLVER * HORIZON) + 1][OBSERVED] = {{0}};
    fill(tile, u, INPUTS);
    EACH(member, MEMBERS) {
        fill(z, now->z, SIZE);
        EACH(h, SOLVER * HORIZON) {
            step(member, z, tile, NULL, heads);
            take_preview(now, h, z);
            EACH(o, OBSERVED) obs[h + 1][o] += z[o * LANES] / MEMBERS;
        }
    }
    memcpy(obs[0], now->z, sizeof obs[0]);
    EACH(i, ROWS) {
        int h = i / ATLEAST1(WATCHED), r = i % ATLEAST1(WATCHED), move = i - OUTPUT_ROWS;
        float offset = move >= 2 * MOVES ? u[move % INPUTS] : 0, room = 0;
        if (move < 0 && r < TRACKED) {
            int o = OUTPUTS[r];
            offset = obs[h + 1][o] - obs[h][SETPOINTS[r]] - turns(o, obs[1][o] - obs[0][SETPOINTS[r]]);
        } else if (move < 0) {
            offset = obs[h + 1][LIMITED[r - TRACKED]], room = margin(now, h, LIMITED[r - TRACKED]);
        }
        float low = ROW_LOW[i] - offset, high = ROW_HIGH[i] - offset, middle = (low + high) / 2;
        program->low[i] = fminf(low + room, middle), program->high[i] = fmaxf(high - room, middle);
        int opening = move >= 0 && move < 2 * MOVES && move % ATLEAST1(MOVES) < INPUTS;
        program->reach[i] = opening && isnan(now->previous[0]) ? 0 : ROW_REACH[i];
    }
    EACH(k, BLOCKS) EACH(v, PRICED) for (int h = BLOCK_STARTS[k]; h < HORIZON; h++)
        gradient[k * INPUTS + v] += obs[h][PRICES[v]] * HALF[v];
    EACH(j, MOVES) {
        program->start[j] = 0;
        EACH(k, PRICED ? MOVES : 0) program->start[j] -= gradient[k] * INVERSE_HESSIAN[k * MOVES + j];
    }
}

static void solve(const Program *program, float *moves) {
    float split[ATLEAST1(ROWS)] = {0}, dual[ATLEAST1(ROWS)];
    EACH(iteration, SOLVER_ITERATIONS) {
        EACH(j, MOVES) moves[j] = program->start[j];
        EACH(i, ROWS) {
            float beyond = split[i] - clamp(split[i], program->low[i], program->high[i]);
            dual[i] = clamp(beyond, -program->reach[i], program->reach[i]);
            EACH(j, MOVES) moves[j] = FMA(split[i] - 2 * dual[i], SOLUTION[i * MOVES + j], moves[j]);
        }
        EACH(j, MOVES) EACH(i, ROWS) dual[i] = FMA(moves[j], MATRIX[j * ROWS + i], dual[i]);
        EACH(i, ROWS) split[i] += RELAXATION * (dual[i] - split[i]);
    }
    EACH(j, MOVES) moves[j] = isfinite(moves[j]) ? moves[j] : 0;
}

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
    Program program;
    if (LEVELS) {
        decode(held, 1, action);
        EACH(v, ACTIONS) action[v] = nearest_level(v, action[v]);
        encode(action, held, 1);
    }
    EACH(i, SOLVER * HORIZON * INPUTS) moved[i] = held[i] = held[i % INPUTS];
    pose(now, held, &program);
    solve(&program, moves);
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
