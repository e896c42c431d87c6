/* A game in C: two runners take turns to move 0, 1 or 2 cells, and each leaves when it arrives. */
#include <vecenv.h>

enum { RUNNERS = 2 };

typedef struct {
    int64_t length, arrived;
    int64_t left[RUNNERS], rank[RUNNERS];
} Race;

static const char *set(void *state, const double *parameters) {
    if (parameters[0] < 1 || parameters[0] > 99) return "length must be from 1 to 99";
    ((Race *)state)->length = (int64_t)parameters[0];
    return NULL;
}

static const char *reset(const vecenv_batch *batch, size_t env, const double *options) {
    (void)options;
    Race *race = VECENV_AT(Race, batch->states, env);
    *race = (Race){.length = race->length, .left = {race->length, race->length}};
    batch->turns[env] = 0;
    return NULL;
}

static const char *step(const vecenv_batch *batch) {
    for (size_t env = 0; env < batch->count; env++) {
        Race *race = VECENV_AT(Race, batch->states, env);
        const size_t runner = batch->turns[env], other = 1 - runner, row = env * RUNNERS + runner;
        const int64_t cells = *VECENV_ACTION(int64_t, batch, env, runner, 0);
        if (cells > race->left[runner]) {
            *batch->failed_env = env;
            return "a runner ran past the finish";
        }
        race->left[runner] -= cells;
        if (!race->left[runner]) {
            race->rank[runner] = ++race->arrived;
            batch->rewards[row] = race->arrived == 1;
            batch->terminated[row] = 1;
        }
        if (batch->alive[env * RUNNERS + other]) batch->turns[env] = other;
    }
    return NULL;
}

static const char *observe(const vecenv_batch *batch, size_t env, size_t runner) {
    const Race *race = VECENV_AT(Race, batch->states, env);
    int64_t *obs = VECENV_OBS(int64_t, batch, env, runner, 0);
    obs[0] = race->left[runner];
    obs[1] = race->left[1 - runner];
    return NULL;
}

static const char *mask(const vecenv_batch *batch, size_t env, size_t runner, uint8_t *legal) {
    legal[2] = VECENV_AT(Race, batch->states, env)->left[runner] >= 2;
    return NULL;
}

static const char *info(const vecenv_batch *batch, size_t env, size_t runner, double *values) {
    values[0] = (double)VECENV_AT(Race, batch->states, env)->rank[runner];
    return NULL;
}

VECENV_EXPORT const vecenv_port race = {
    .abi = VECENV_ABI,
    .state_bytes = sizeof(Race),
    .observations = (const vecenv_leaf[]){{"", "int64", 2 * sizeof(int64_t)}, {0}},
    .actions = (const vecenv_leaf[]){{"", "int64", sizeof(int64_t)}, {0}},
    .parameters = (const vecenv_setting[]){{"length", 9}, {0}},
    .infos = (const char *const[]){"rank", NULL},
    .agents = RUNNERS,
    .takes_turns = 1,
    .init = set,
    .set = set,
    .reset = reset,
    .step = step,
    .observe = observe,
    .mask = mask,
    .info = info,
};
