/* An env in C, outside the package: a slippery corridor. corridor.py builds, checks and runs it. */
#include <vecenv.h>

typedef struct {
    int64_t place, length;
} Corridor;

static const char *init(void *state, const double *parameters) {
    if (parameters[0] < 1 || parameters[0] > 1000) return "length must be from 1 to 1000";
    ((Corridor *)state)->length = (int64_t)parameters[0];
    return NULL;
}

static const char *reset(const vecenv_batch *batch, size_t env, const double *options) {
    (void)options;
    Corridor *corridor = VECENV_AT(Corridor, batch->states, env);
    corridor->place = vecenv_integers(batch->rngs[env], 0, (int32_t)corridor->length);
    *VECENV_AT(int64_t, batch->obs[0], env) = corridor->place;
    return NULL;
}

static const char *step(const vecenv_batch *batch) {
    for (size_t env = 0; env < batch->count; env++) {
        Corridor *corridor = VECENV_AT(Corridor, batch->states, env);
        int64_t move = 2 * *VECENV_AT(int64_t, batch->actions[0], env) - 1;
        if (vecenv_uniform(batch->rngs[env], 0, 1) < 0.1) move = -move;
        if (corridor->place + move >= 0) corridor->place += move;
        batch->rewards[env] = batch->terminated[env] = corridor->place == corridor->length;
        *VECENV_AT(int64_t, batch->obs[0], env) = corridor->place;
    }
    return NULL;
}

VECENV_EXPORT const vecenv_port corridor = {
    .abi = VECENV_ABI,
    .state_bytes = sizeof(Corridor),
    .observations = (const vecenv_leaf[]){{"", "int64", sizeof(int64_t)}, {0}},
    .actions = (const vecenv_leaf[]){{"", "int64", sizeof(int64_t)}, {0}},
    .parameters = (const vecenv_setting[]){{"length", 9}, {0}},
    .init = init,
    .reset = reset,
    .step = step,
};
