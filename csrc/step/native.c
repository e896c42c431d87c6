/* The step loop of C ports and JitEnvs: the port steps every env, then their episodes are updated.
 *
 * A game's rows end up as those of a PettingZoo env do: see adapters/pettingzoo.py and
 * turn_based.py. A function that returns a string returns what is wrong, or NULL.
 */
#include "step/native.h"

#include "step/episodes.h"

#define TRY(call)                                                                                  \
    do {                                                                                           \
        const char *problem = (call);                                                              \
        if (problem) return problem;                                                               \
    } while (0)

/* ---- one agent ---- */

static inline const char *observe(const NativeEnvs *envs, size_t env, size_t agent) {
    return envs->port->observe ? envs->port->observe(&envs->batch, env, agent) : NULL;
}

/* A choice is legal if its item in the observation's mask is not zero, whatever the dtype. */
static void copy_mask(const NativeEnvs *envs, size_t env, size_t agent, uint8_t *legal) {
    const vecenv_batch *batch = &envs->batch;
    const uint8_t *item = VECENV_OBS(uint8_t, batch, env, agent, envs->mask_leaf);
    const size_t choices = envs->choices[agent];
    const size_t item_bytes = batch->obs_bytes[envs->mask_leaf * batch->agents + agent] / choices;
    /* A float's sign is the top bit of its last byte. It is left out, so that -0.0 is zero too. */
    const size_t last = item_bytes - 1;
    for (size_t choice = 0; choice < choices; choice++, item += item_bytes) {
        uint8_t bits = item[last] & (envs->mask_is_float ? 0x7f : 0xff);
        for (size_t k = 0; k < last; k++) bits |= item[k];
        legal[choice] = bits != 0;
    }
}

static const char *write_mask(const NativeEnvs *envs, size_t env, size_t agent) {
    const size_t row = env * envs->batch.agents + agent, choices = envs->choices[agent];
    uint8_t *legal = envs->rows.action_mask + row * envs->rows.mask_size;
    memset(legal, true, choices);
    if (envs->port->mask) {
        TRY(envs->port->mask(&envs->batch, env, agent, legal));
        for (size_t choice = 0; choice < choices; choice++) legal[choice] = legal[choice] != 0;
    } else if (envs->mask_leaf >= 0) {
        copy_mask(envs, env, agent, legal);
    }
    return NULL;
}

/* For a row whose step has been counted, and that is done or `out_of_time`. */
static const char *end_agent(const NativeEnvs *envs, size_t env, size_t agent, bool out_of_time) {
    const Rows *rows = &envs->rows;
    const size_t row = env * envs->batch.agents + agent;
    /* NumPy's booleans must be 0 or 1, whatever the port wrote. */
    rows->terminated[row] = rows->terminated[row] != 0;
    rows->truncated[row] = rows->truncated[row] || out_of_time;
    TRY(observe(envs, env, agent));
    end_episode(rows, row);
    if (!envs->num_infos) return NULL;
    return envs->port->info(&envs->batch, env, agent, envs->infos + row * envs->num_infos);
}

/* ---- an env of one agent ---- */

static const char *reset_lone_agent(const NativeEnvs *envs, size_t env, const double *options) {
    begin_episode(&envs->rows, env);
    TRY(envs->port->reset(&envs->batch, env, options));
    TRY(observe(envs, env, 0));
    return envs->has_masks ? write_mask(envs, env, 0) : NULL;
}

static Problem finish_lone_steps(const NativeEnvs *envs) {
    /* Copies, which no write to the block can alias, so that they stay in registers. */
    const Rows rows = envs->rows;
    const uint64_t *limits = envs->time_limits;
    const bool has_work_between_ends = envs->port->observe || envs->has_masks;
    for (Py_ssize_t env = 0; env < rows.count; env++) {
        count_step(&rows, env, true);
        const bool out_of_time = rows.running_lengths[env] >= limits[env];
        const char *problem = NULL;
        if (out_of_time | is_done(&rows, env)) {
            problem = end_agent(envs, env, 0, out_of_time);
            if (!problem) problem = reset_lone_agent(envs, env, envs->default_options);
        } else if (has_work_between_ends) {
            problem = observe(envs, env, 0);
            if (!problem && envs->has_masks) problem = write_mask(envs, env, 0);
        }
        if (problem) return (Problem){problem, env};
    }
    return (Problem){NULL, UNKNOWN_ENV};
}

/* ---- a game ---- */

/* Make ready the agents that act next. In a new game, the others are observed too. */
static const char *begin_turn(const NativeEnvs *envs, size_t env, bool is_new_game) {
    const Rows *rows = &envs->rows;
    const size_t agents = envs->batch.agents, turn = envs->batch.turns[env];
    const bool takes_turns = envs->port->takes_turns;
    if (takes_turns && (turn >= agents || !rows->mask[env * agents + turn])) {
        return "the turn must go to an agent that is alive";
    }
    for (size_t agent = 0, row = env * agents; agent < agents; agent++, row++) {
        const bool acts = rows->mask[row] && (!takes_turns || agent == turn);
        if (acts || (is_new_game && rows->mask[row])) TRY(observe(envs, env, agent));
        if (acts) {
            TRY(write_mask(envs, env, agent));
        } else if (rows->acting[row]) {
            memset(rows->action_mask + row * rows->mask_size, false, rows->mask_size);
        }
        rows->acting[row] = acts;
    }
    return NULL;
}

static const char *reset_game(const NativeEnvs *envs, size_t env, const double *options) {
    const Rows *rows = &envs->rows;
    const size_t agents = envs->batch.agents, first = env * agents;
    envs->game_steps[env] = envs->batch.turns[env] = 0;
    for (size_t row = first; row < first + agents; row++) {
        vacate(rows, row);
        begin_episode(rows, row);
    }
    TRY(envs->port->reset(&envs->batch, env, options));
    bool any_alive = false;
    for (size_t row = first; row < first + agents; row++) {
        rows->first[row] = rows->mask[row] = rows->mask[row] != 0;
        any_alive |= rows->mask[row];
    }
    return any_alive ? begin_turn(envs, env, true) : "no agent is alive after reset";
}

static const char *finish_game_step(const NativeEnvs *envs, size_t env) {
    const Rows *rows = &envs->rows;
    const size_t agents = envs->batch.agents, first = env * agents;
    const bool out_of_time = ++envs->game_steps[env] >= envs->time_limits[env];
    bool any_left = false;
    for (size_t row = first; row < first + agents; row++) {
        if (!rows->mask[row]) {
            rows->rewards[row] = rows->terminated[row] = rows->truncated[row] = 0;
            continue;
        }
        count_step(rows, row, rows->acting[row]);
        if (out_of_time | is_done(rows, row)) {
            TRY(end_agent(envs, env, row - first, out_of_time));
        } else {
            any_left = true;
        }
    }
    if (!any_left) {
        memset(rows->game_over + first, true, agents);
        return reset_game(envs, env, envs->default_options);
    }
    for (size_t row = first; row < first + agents; row++) {
        if (is_done(rows, row)) vacate(rows, row);
    }
    return begin_turn(envs, env, false);
}

static Problem finish_game_steps(const NativeEnvs *envs) {
    for (size_t env = 0; env < envs->batch.count; env++) {
        const char *problem = finish_game_step(envs, env);
        if (problem) return (Problem){problem, env};
    }
    return (Problem){NULL, UNKNOWN_ENV};
}

static void clear_games(const Rows *rows) {
    /* clear_outcomes finds endings by their lengths, and an agent may end before its first move. */
    for (Py_ssize_t row = 0; row < rows->count; row++) {
        if (is_done(rows, row)) rows->episode_lengths[row] = 1;
    }
    memset(rows->game_over, false, rows->count);
}

/* ---- both kinds of env ---- */

const char *reset_env(const NativeEnvs *envs, size_t env, const double *options) {
    if (envs->port->agents) return reset_game(envs, env, options);
    return reset_lone_agent(envs, env, options);
}

Problem step_envs(const NativeEnvs *shared) {
    Problem problem = {NULL, UNKNOWN_ENV};
    NativeEnvs envs = *shared;
    envs.batch.failed_env = &problem.env;
    if (envs.port->agents) clear_games(&envs.rows);
    clear_outcomes(&envs.rows);
    if ((problem.text = envs.port->step(&envs.batch))) {
        if (problem.env >= envs.batch.count) problem.env = UNKNOWN_ENV;
        return problem;
    }
    return envs.port->agents ? finish_game_steps(&envs) : finish_lone_steps(&envs);
}
