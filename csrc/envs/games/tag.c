/* MPE's simple_tag: predators, which it calls adversaries, chase faster prey among obstacles. */
#include "particles.h"

#define CATCH_REWARD 10

static const Body PREDATOR = {.size = 0.075, .acceleration = 3, .max_speed = 1, .collides = true};
static const Body PREY = {.size = 0.05, .acceleration = 4, .max_speed = 1.3, .collides = true};
static const Body OBSTACLE = {.size = 0.2, .collides = true};

enum { NUM_PREY, NUM_PREDATORS, NUM_OBSTACLES, MAX_CYCLES, TERMINATE_ON_SUCCESS };

static const char *set(void *state, const double *parameters) {
    Particles *world = state;
    if (parameters[NUM_PREDATORS] != world->predators ||
        parameters[NUM_PREY] != world->agents - world->predators ||
        parameters[NUM_OBSTACLES] != world->landmarks) {
        return "the numbers of agents and obstacles cannot change";
    }
    if (!is_count(parameters[MAX_CYCLES], 0, INT32_MAX)) return "max_cycles must be a whole number";
    world->max_steps = (int32_t)parameters[MAX_CYCLES];
    world->ends_on_success = parameters[TERMINATE_ON_SUCCESS];
    return NULL;
}

static const char *init(void *state, const double *parameters) {
    Particles *world = state;
    int left = MAX_DISCS;
    for (int k = NUM_PREY; k <= NUM_OBSTACLES; k++) {
        if (!is_count(parameters[k], 0, left)) return "there may be 32 agents and obstacles in all";
        left -= (int)parameters[k];
    }
    world->predators = (int32_t)parameters[NUM_PREDATORS];
    world->agents = world->predators + (int32_t)parameters[NUM_PREY];
    world->landmarks = (int32_t)parameters[NUM_OBSTACLES];
    return set(state, parameters);
}

static const char *reset(const vecenv_batch *batch, size_t env, const double *options) {
    (void)options;
    Particles *world = VECENV_AT(Particles, batch->states, env);
    if (batch->agents != (size_t)world->agents)
        return "the agents must be the adversaries and the good";
    for (int agent = 0; agent < world->agents; agent++) {
        const int other_prey = world->agents - world->predators - (agent >= world->predators);
        const size_t vectors = 1 + world->agents + world->landmarks + other_prey;
        if (batch->obs_bytes[agent] != 2 * vectors * sizeof(float)) {
            return "an agent's observation has the wrong size";
        }
    }
    scatter(world, 0.9, batch->rngs[env]);
    return NULL;
}

/* It keeps the prey from running away for ever. */
static double cost_of_straying(double coordinate) {
    const double far = fabs(coordinate);
    if (far < 0.9) return 0;
    return far < 1 ? (far - 0.9) * 10 : fmin(exp(2 * far - 2), 10);
}

static void step_game(const vecenv_batch *batch, size_t env) {
    const Particles *world = VECENV_AT(Particles, batch->states, env);
    const Body *bodies[MAX_DISCS];
    for (int disc = 0; disc < world->agents + world->landmarks; disc++) {
        bodies[disc] = disc < world->predators ? &PREDATOR
                       : disc < world->agents  ? &PREY
                                               : &OBSTACLE;
    }
    move_discs(batch, env, bodies);

    double *rewards = batch->rewards + env * world->agents;
    int all_catches = 0;
    bool all_caught = true;
    for (int prey = world->predators; prey < world->agents; prey++) {
        int catches = 0;
        for (int predator = 0; predator < world->predators; predator++) {
            catches += distance_between(world, prey, predator) < PREDATOR.size + PREY.size;
        }
        const Vector place = world->places[prey];
        rewards[prey] =
            -CATCH_REWARD * catches - cost_of_straying(place.x) - cost_of_straying(place.y);
        all_catches += catches;
        all_caught &= catches > 0;
    }
    for (int predator = 0; predator < world->predators; predator++) {
        rewards[predator] = CATCH_REWARD * all_catches;
    }
    finish_step(batch, env, all_caught);
}

static const char *step(const vecenv_batch *batch) {
    for (size_t env = 0; env < batch->count; env++) step_game(batch, env);
    return NULL;
}

static const char *observe(const vecenv_batch *batch, size_t env, size_t agent) {
    const Particles *world = VECENV_AT(Particles, batch->states, env);
    float *obs = observe_discs(world, (int)agent, VECENV_OBS(float, batch, env, agent, 0));
    for (int prey = world->predators; prey < world->agents; prey++) {
        if (prey != (int)agent) obs = put_vector(obs, world->velocities[prey]);
    }
    return NULL;
}

VECENV_EXPORT const vecenv_port vecenv_tag = {
    .abi = VECENV_ABI,
    .state_bytes = sizeof(Particles),
    .observations = (const vecenv_leaf[]){{"", "float32", VECENV_ANY}, {0}},
    .actions = (const vecenv_leaf[]){{"", "int64", 8}, {0}},
    .parameters = (const vecenv_setting[]){{"num_good", 1},
                                           {"num_adversaries", 3},
                                           {"num_obstacles", 2},
                                           {"max_cycles", 25},
                                           {"terminate_on_success", 0},
                                           {0}},
    .agents = VECENV_ANY,
    .init = init,
    .set = set,
    .reset = reset,
    .step = step,
    .observe = observe,
};
