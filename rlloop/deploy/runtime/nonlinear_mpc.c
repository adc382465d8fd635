/* ---- Successive linearisation: rlloop/agent/nonlinear_mpc.py gives the reasons. ---- */

#define VARIED (LINEARISATIONS ? MOVES : 0)

/* Takes `moves` to the best point on the way to moves + change, and gives its rows, less the free response. */
static void line_search(const Situation *now, const float *u, const Program *program, const float *free_rows,
                        const float *change, float *moves, float *rows) {
    float options[ATLEAST1(TRIALS * VARIED)], outputs[ATLEAST1(TRIALS * OUTPUT_ROWS)], own[ATLEAST1(ROWS)];
    float least = INFINITY;
    EACH(n, TRIALS) EACH(a, INPUTS) {
        float wanted = u[a], value = u[a];
        EACH(k, BLOCKS) {
            int j = k * INPUTS + a;
            wanted += moves[j] + SHARES[n] * change[j];
            options[n * VARIED + j] = clamp(wanted, -1, 1) - value, value = clamp(wanted, -1, 1);
        }
    }
    forecast(now, u, options, TRIALS, outputs, NULL);
    EACH(n, TRIALS) {
        float cost = 0;
        EACH(j, VARIED) cost += options[n * VARIED + j] * program->gradient[j];
        EACH(i, ROWS) {
            own[i] = i < OUTPUT_ROWS ? outputs[n * OUTPUT_ROWS + i] - free_rows[i] : 0;
            EACH(j, i < OUTPUT_ROWS ? 0 : VARIED) own[i] += options[n * VARIED + j] * MATRIX[j * ROWS + i];
            if (ROW_PENALTY[i] < LARGEST && charged(program, i))
                cost += ROW_PENALTY[i] * fabsf(own[i] - clamp(own[i], program->low[i], program->high[i]));
        }
        if (n > 0 && !(cost < least)) continue;
        least = isfinite(cost) ? cost : LARGEST;
        EACH(j, VARIED) moves[j] = options[n * VARIED + j];
        EACH(i, ROWS) rows[i] = own[i];
    }
}

/* matrix[MOVES][ROWS]: what each move adds to the rows, around the plan that has them. */
static void linearise(const Situation *now, const float *u, const float *moves, const float *rows,
                      const float *free_rows, float *matrix) {
    float options[ATLEAST1(VARIED * VARIED)], outputs[ATLEAST1(VARIED * OUTPUT_ROWS)], sizes[ATLEAST1(VARIED)];
    EACH(j, VARIED) {
        float value = u[j % INPUTS];
        for (int k = j; k >= 0; k -= INPUTS) value += moves[k];
        sizes[j] = value > 0 ? -PERTURBATION : PERTURBATION;
        EACH(k, VARIED) options[j * VARIED + k] = moves[k] + sizes[j] * (float)((k == j) - (k == j + INPUTS));
    }
    forecast(now, u, options, VARIED, outputs, NULL);
    for (int j = VARIED - 1; j >= 0; j--) EACH(i, ROWS) {
        float pulse = i < OUTPUT_ROWS ? (outputs[j * OUTPUT_ROWS + i] - free_rows[i] - rows[i]) / sizes[j] : 0;
        float later = j + INPUTS < VARIED ? matrix[(j + INPUTS) * ROWS + i] : 0;
        matrix[j * ROWS + i] = i < OUTPUT_ROWS ? later + (isfinite(pulse) ? pulse : 0) : MATRIX[j * ROWS + i];
    }
}

/* ADMM's tables for a matrix. The Hessian is inverted in place, by Gauss-Jordan elimination. */
static void factorise(const float *matrix, float *solution, float *inverse) {
    double table[ATLEAST1(VARIED)][ATLEAST1(VARIED)] = {{0}};
    EACH(j, VARIED) EACH(k, VARIED) EACH(i, ROWS)
        table[j][k] += (double)(matrix[j * ROWS + i] * ROW_RHO[i]) * matrix[k * ROWS + i];
    EACH(p, VARIED) {
        double pivot = table[p][p];
        table[p][p] = 1;
        EACH(k, VARIED) table[p][k] /= pivot;
        EACH(j, VARIED) if (j != p) {
            double factor = table[j][p];
            table[j][p] = 0;
            EACH(k, VARIED) table[j][k] -= factor * table[p][k];
        }
    }
    EACH(j, VARIED) EACH(k, VARIED) inverse[j * VARIED + k] = (float)table[j][k];
    EACH(i, ROWS) EACH(k, VARIED) {
        double sum = 0;
        EACH(j, VARIED) sum += (double)(matrix[j * ROWS + i] * ROW_RHO[i]) * table[j][k];
        solution[i * VARIED + k] = (float)sum;
    }
}

/* Improves the linear model's `moves`. */
static void relinearise(const Situation *now, const float *u, const Program *program, const float *free_rows,
                        float *moves) {
    float change[ATLEAST1(MOVES)], rows[ATLEAST1(ROWS)] = {0}, inverse[ATLEAST1(VARIED * VARIED)] = {0};
    float matrix[ATLEAST1(VARIED * ROWS)] = {0}, solution[ATLEAST1(VARIED * ROWS)] = {0};
    Program shifted = *program;
    EACH(j, VARIED) change[j] = moves[j], moves[j] = 0;
    line_search(now, u, program, free_rows, change, moves, rows);
    EACH(round, LINEARISATIONS) {
        linearise(now, u, moves, rows, free_rows, matrix);
        factorise(matrix, solution, inverse);
        EACH(i, ROWS) shifted.low[i] = program->low[i] - rows[i], shifted.high[i] = program->high[i] - rows[i];
        admm(&shifted, matrix, solution, inverse, change);
        line_search(now, u, program, free_rows, change, moves, rows);
    }
}
