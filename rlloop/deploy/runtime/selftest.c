/* Repeats decisions of the Python controller. A search ranks its candidates, so other rounding now and then picks
 * another of two that are equally good: most decisions must agree, and not all. */
#include <math.h>
#include <stdio.h>
#include <string.h>
#include "../controller.h"
#include "vectors.h"

int main(void) {
    static float state[RLLOOP_STATE], action[RLLOOP_ACTIONS], bad[RLLOOP_OBSERVATIONS];
    int agreed = 0;
    for (int t = 0; t < VECTORS; t++) {
        memcpy(state, STATE + t * RLLOOP_STATE, sizeof state);
        const float *obs = OBS + t * RLLOOP_OBSERVATIONS, *previous = PREVIOUS_ACTION + t * RLLOOP_ACTIONS;
        const float *preview = PREVIEW + t * RLLOOP_HORIZON * RLLOOP_PREVIEW_COLUMNS;
        int same = rlloop_act_preview(obs, preview, previous, state, action) == 0;
        for (int i = 0; i < RLLOOP_ACTIONS; i++)
            same &= fabsf(action[i] - ACTION[t * RLLOOP_ACTIONS + i]) <= TOLERANCE[i];
        for (int i = RLLOOP_STATE - MEMORY; i < RLLOOP_STATE; i++) {
            float expected = NEXT_STATE[t * RLLOOP_STATE + i];
            same &= fabsf(state[i] - expected) <= 1e-2f * (1 + fabsf(expected));
        }
        agreed += same;
    }
    bad[0] = NAN, state[0] = 0; /* at an episode's start, no controller can do without a reading */
    int holds = rlloop_act(bad, ACTION, state, action) != 0 && memcmp(action, ACTION, sizeof action) == 0;
    if (!holds) puts("NaN was taken for a reading: compile without -ffast-math");
    printf("%d of %d decisions agree with Python's, and %d must\n", agreed, VECTORS, NEEDED);
    return agreed < NEEDED || !holds;
}
