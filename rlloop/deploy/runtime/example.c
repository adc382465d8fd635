#include <math.h>
#include <stdio.h>
#include "../controller.h"

int main(void) {
    static float obs[RLLOOP_OBSERVATIONS], previous[RLLOOP_ACTIONS], state[RLLOOP_STATE], action[RLLOOP_ACTIONS];
    for (int i = 0; i < RLLOOP_ACTIONS; i++) previous[i] = NAN; /* or where the actuator stands */
    for (int step = 0; step < 3; step++) { /* fill `obs` with each new reading, and apply `action` */
        if (rlloop_act(obs, previous, state, action) != 0) puts("a bad reading: the action is held");
        printf("%g\n", (double)action[0]);
    }
    return 0;
}
