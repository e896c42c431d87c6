/* The interface for environments written in C. It needs neither Python's headers nor NumPy's.
 *
 * A shared library defines a vecenv_port, and vecenv.NativeEnv loads it. The engine hands the port
 * a batch of envs: all of one worker's, or in training one thread's share of them. The port steps
 * them and writes the results into their rows. The engine applies the time limit, keeps the episode
 * totals and the final observations, and calls `reset` for each env that ended.
 *
 * The engine owns every pointer that it passes, and none may be kept after the call. Whatever
 * changes must be kept in the envs' states. A port must not call Python, as the GIL may not be
 * held. The trainer calls a port from several threads. Those calls overlap only if its NativeEnv is
 * `thread_safe`.
 *
 * A function returns NULL, or else a static string, which becomes the error that the user sees.
 *
 * A snapshot copies a state's bytes. One that holds a pointer cannot be restored in another engine,
 * so store an index instead.
 *
 * An env has one row for each of its agents: row = env * agents + agent. With one agent, as in
 * every port of version 1, a row is an env.
 */
#ifndef VECENV_H
#define VECENV_H

#include <stddef.h>
#include <stdint.h>

/* The last byte is the interface's version. A later vecenv will still load this one's ports. */
#define VECENV_ABI 0x766563656e760002ull

/* A number of agents, or a leaf's bytes, that the port reads from the batch. Its `reset` should
 * refuse a value that it cannot work with. */
#define VECENV_ANY SIZE_MAX

/* Put this before a port's definition, so that the engine can find it by name. */
#ifdef __cplusplus
#define VECENV_EXPORT extern "C" __attribute__((visibility("default")))
#else
#define VECENV_EXPORT __attribute__((visibility("default")))
#endif

/* NumPy's bitgen_t: the generator behind a Gymnasium env's np_random, seeded in the same way. */
typedef struct {
    void *state;
    uint64_t (*next_uint64)(void *state);
    uint32_t (*next_uint32)(void *state);
    double (*next_double)(void *state);
    uint64_t (*next_raw)(void *state);
} vecenv_rng;

/* One item for each env of a batch, aligned for its type. */
typedef struct {
    char *data;
    size_t stride;
} vecenv_array;

#define VECENV_AT(type, array, env) ((type *)((array).data + (env) * (array).stride))

typedef struct {
    size_t count;        /* envs */
    vecenv_array states; /* aligned to 64 bytes */
    /* For each of the port's leaves, in its order, one array for each agent. */
    const vecenv_array *obs;
    const vecenv_array *actions; /* a choice is within its space; a Box action may not be */
    /* By row. These three are zero when `step` begins. */
    double *rewards;
    uint8_t *terminated;
    uint8_t *truncated;
    vecenv_rng *const *rngs; /* by env */

    /* From version 2 on: */
    size_t agents;           /* in each env */
    const size_t *obs_bytes; /* the size of an item of each array in `obs` */
    /* By row. An agent is alive until its episode ends, and its action means nothing after that.
     * Only `reset` may write here, to leave an agent out of the new game. */
    uint8_t *alive;
    /* By env, if the port `takes_turns`: the one agent that acts. `reset` and `step` set it. */
    size_t *turns;
    size_t *failed_env; /* `step` may write here which env its error is about */
} vecenv_batch;

#define VECENV_OBS(type, batch, env, agent, leaf)                                                  \
    VECENV_AT(type, (batch)->obs[(leaf) * (batch)->agents + (agent)], env)
#define VECENV_ACTION(type, batch, env, agent, leaf)                                               \
    VECENV_AT(const type, (batch)->actions[(leaf) * (batch)->agents + (agent)], env)

/* A leaf of a space. The engine refuses a space that does not agree with these. */
typedef struct {
    const char *key;   /* "" for a lone array; nested keys are joined by dots */
    const char *dtype; /* NumPy's name, such as "float32". A Discrete is "int64" */
    size_t bytes;      /* or VECENV_ANY, for an observation */
} vecenv_leaf;

/* A number that Python may set by name, and its default. */
typedef struct {
    const char *name;
    double value;
} vecenv_setting;

/* Each list ends with a zeroed entry. A list of settings may be NULL. */
typedef struct {
    uint64_t abi; /* VECENV_ABI */
    size_t state_bytes;
    const vecenv_leaf *observations;
    const vecenv_leaf *actions;
    const vecenv_setting *parameters;
    const vecenv_setting *options;
    /* Once for each env, on a zeroed state, with the values of `parameters`. It may be NULL. */
    const char *(*init)(void *state, const double *parameters);
    /* Begin an episode in one env and write its observation. `options` has a value for each of the
     * port's options. An automatic reset gets their defaults. */
    const char *(*reset)(const vecenv_batch *batch, size_t env, const double *options);
    /* Advance every env, and write its observation, its reward and any flag that it raises. */
    const char *(*step)(const vecenv_batch *batch);

    /* From version 2 on. Each of these may be left zero. */

    /* The agents of a game, or VECENV_ANY. A flag in an agent's row ends its episode, and the env
     * is reset when no agent is left. 0 is an env of one agent, which has no name. */
    size_t agents;
    size_t takes_turns; /* 1 if a step of the game is one agent's move */
    /* Write one agent's observation, in place of `reset` and `step`. A game must have this. It is
     * called when the agent's episode begins, before each of its actions, and when it ends. */
    const char *(*observe)(const vecenv_batch *batch, size_t env, size_t agent);
    /* Before each of an agent's actions, clear the illegal choices. `legal` starts as all ones. */
    const char *(*mask)(const vecenv_batch *batch, size_t env, size_t agent, uint8_t *legal);
    /* The keys of an episode's last info, up to a NULL, and what writes a value for each. */
    const char *const *infos;
    const char *(*info)(const vecenv_batch *batch, size_t env, size_t agent, double *values);
    /* For `set_attr`, between steps. It gets the values of all the parameters, and must change
     * nothing if it fails. */
    const char *(*set)(void *state, const double *parameters);
} vecenv_port;

/* These draw the same numbers, and as many, as the methods of numpy.random.Generator. */

/* uniform(low, high) */
static inline double vecenv_uniform(vecenv_rng *rng, double low, double high) {
    return low + (high - low) * rng->next_double(rng->state);
}

/* integers(low, high), for low < high; choice(n) is integers(0, n). This is Lemire's method. */
static inline int32_t vecenv_integers(vecenv_rng *rng, int32_t low, int32_t high) {
    uint32_t span = (uint32_t)high - (uint32_t)low;
    if (span <= 1) return low;
    uint64_t scaled;
    do {
        scaled = (uint64_t)rng->next_uint32(rng->state) * span;
    } while ((uint32_t)scaled < span && (uint32_t)scaled < (0u - span) % span);
    return (int32_t)(low + (int64_t)(scaled >> 32));
}

/* shuffle(items) */
static inline void vecenv_shuffle(vecenv_rng *rng, int *items, uint32_t count) {
    for (uint32_t last = count ? count - 1 : 0; last > 0; last--) {
        uint32_t mask = UINT32_MAX >> __builtin_clz(last), pick;
        do {
            pick = rng->next_uint32(rng->state) & mask;
        } while (pick > last);
        int picked = items[pick];
        items[pick] = items[last];
        items[last] = picked;
    }
}

#endif
