/* MPE's simple_spread: as many agents as landmarks must cover them all, without bumping. */
#include "particles.h"

#define COVERED_WITHIN 0.1

static const Body AGENT = {
    .size = 0.15, .acceleration = 5, .max_speed = INFINITY, .collides = true};
static const Body LANDMARK = {.collides = false};

enum { COUNT, LOCAL_RATIO, MAX_CYCLES, TERMINATE_ON_SUCCESS };

static const char *set(void *state, const double *parameters) {
    Particles *world = state;
    if (parameters[COUNT] != world->agents) return "N cannot change";
    if (!is_count(parameters[MAX_CYCLES], 0, INT32_MAX)) return "max_cycles must be a whole number";
    if (parameters[LOCAL_RATIO] < 0 || parameters[LOCAL_RATIO] > 1) {
        return "local_ratio must be from 0 to 1";
    }
    world->local_ratio = parameters[LOCAL_RATIO];
    world->max_steps = (int32_t)parameters[MAX_CYCLES];
    world->ends_on_success = parameters[TERMINATE_ON_SUCCESS];
    return NULL;
}

static const char *init(void *state, const double *parameters) {
    Particles *world = state;
    if (!is_count(parameters[COUNT], 1, MAX_DISCS / 2)) return "N must be from 1 to 16";
    world->agents = world->landmarks = (int32_t)parameters[COUNT];
    return set(state, parameters);
}

static const char *reset(const vecenv_batch *batch, size_t env, const double *options) {
    (void)options;
    Particles *world = VECENV_AT(Particles, batch->states, env);
    if (batch->agents != (size_t)world->agents) return "there must be N agents";
    for (size_t agent = 0; agent < batch->agents; agent++) {
        if (batch->obs_bytes[agent] != 6 * batch->agents * sizeof(float)) {
            return "an observation must have 6 N numbers";
        }
    }
    scatter(world, 1, batch->rngs[env]);
    return NULL;
}

static void step_game(const vecenv_batch *batch, size_t env) {
    const Particles *world = VECENV_AT(Particles, batch->states, env);
    const int agents = world->agents;
    const Body *bodies[MAX_DISCS];
    for (int k = 0; k < agents; k++) {
        bodies[k] = &AGENT;
        bodies[agents + k] = &LANDMARK;
    }
    move_discs(batch, env, bodies);

    double shared = 0;
    bool all_covered = true;
    for (int landmark = agents; landmark < 2 * agents; landmark++) {
        double nearest = INFINITY;
        for (int agent = 0; agent < agents; agent++) {
            const double distance = distance_between(world, agent, landmark);
            if (distance < nearest) nearest = distance;
        }
        shared -= nearest;
        all_covered &= nearest < COVERED_WITHIN;
    }
    for (int agent = 0; agent < agents; agent++) {
        double own = 0;
        for (int other = 0; other < agents; other++) {
            own -= other != agent && distance_between(world, agent, other) < 2 * AGENT.size;
        }
        batch->rewards[env * agents + agent] =
            shared * (1 - world->local_ratio) + own * world->local_ratio;
    }
    finish_step(batch, env, all_covered);
}

static const char *step(const vecenv_batch *batch) {
    for (size_t env = 0; env < batch->count; env++) step_game(batch, env);
    return NULL;
}

static const char *observe(const vecenv_batch *batch, size_t env, size_t agent) {
    const Particles *world = VECENV_AT(Particles, batch->states, env);
    float *obs = observe_discs(world, (int)agent, VECENV_OBS(float, batch, env, agent, 0));
    /* What the others say, which is nothing. */
    for (int other = 1; other < world->agents; other++) obs = put_vector(obs, (Vector){0, 0});
    return NULL;
}

VECENV_EXPORT const vecenv_port vecenv_spread = {
    .abi = VECENV_ABI,
    .state_bytes = sizeof(Particles),
    .observations = (const vecenv_leaf[]){{"", "float32", VECENV_ANY}, {0}},
    .actions = (const vecenv_leaf[]){{"", "int64", 8}, {0}},
    .parameters =
        (const vecenv_setting[]){
            {"N", 3}, {"local_ratio", 0.5}, {"max_cycles", 25}, {"terminate_on_success", 0}, {0}},
    .agents = VECENV_ANY,
    .init = init,
    .set = set,
    .reset = reset,
    .step = step,
    .observe = observe,
};
