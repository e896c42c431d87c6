/* A step of collecting for one tile of rows, and the stages that the threads make of such steps. */
#include "collect.h"

#include "clock.h"
#include "step/episodes.h"
#include "train/random.h"

#define TIMED_EVERY 16 /* steps. Reading the clock costs as much as a step of a small env. */

/* ---- one tile. A function that returns false has set the tile's fault. ---- */

static bool fail(RowTile *tile, FaultKind kind, Size at) {
    tile->fault.kind = kind;
    tile->fault.place = tile->first + at;
    return false;
}

/* Take the rows' entries of the collector's arrays, whose segments must have room for `steps`. */
static bool load_rows(const Collector *c, RowTile *tile, Size steps) {
    const Storage *storage = &c->storage;
    const Size floats = state_floats(c->net);
    tile->fault = (Fault){.kind = NO_FAULT};
    tile->acted = tile->env_time = tile->time = 0;
    tile->any_done = tile->any_full = false;
    for (Size at = 0; at < tile->count; at++) {
        const int64_t id = tile->ids[at];
        if (id < 0 || id >= c->rows) return fail(tile, BAD_PLACE, at);
        const int64_t start = storage->starts[id], filled = storage->filled[id];
        if (start < 0 || start > (storage->segments - 1) * storage->length || filled < 0 ||
            filled > storage->length - steps) {
            return fail(tile, BAD_PLACE, at);
        }
        tile->starts[at] = start;
        tile->filled[at] = filled;
        tile->steps[at] = c->steps[id];
        memcpy(tile->turn.state + at * floats, c->states + id * floats, floats * sizeof(float));
    }
    return true;
}

static void save_rows(const Collector *c, const RowTile *tile) {
    const Size floats = state_floats(c->net);
    for (Size at = 0; at < tile->count; at++) {
        const int64_t id = tile->ids[at];
        c->storage.filled[id] = tile->filled[at];
        c->steps[id] = tile->steps[at];
        memcpy(c->states + id * floats, tile->turn.state + at * floats, floats * sizeof(float));
    }
}

static void act(const Collector *c, const Turn *turn, Size count, bool masked, int thread) {
    const Samples samples = {.steps = 1,
                             .inputs = (const void **)turn->inputs,
                             .state = turn->state,
                             .first = turn->first,
                             .action_mask = masked ? turn->action_mask : NULL};
    const unsigned mode = flush_subnormals(); /* for the network only: envs round as they must */
    for (Size first = 0; first < count; first += c->most_acting) {
        const Size rows = min_size(count - first, c->most_acting);
        act_on_rows(c->net, &samples, first, rows, &turn->decisions, thread);
    }
    restore_float_mode(mode);
}

static void decide(const Collector *c, const RowTile *tile, int thread) {
    const Size discrete = c->net->num_discrete, continuous = c->net->num_continuous;
    const Turn *turn = &tile->turn;
    for (Size at = 0; at < tile->count; at++) {
        draw_noise(c->seed, tile->ids[at], tile->steps[at], discrete, turn->uniform + at * discrete,
                   continuous, turn->normal + at * continuous);
    }
    act(c, turn, tile->count, c->has_masks, thread);
}

/* Read the observations into the tile's turn, and the final ones of truncated episodes into the
 * scratch's, with the recurrent state and the fed inputs of the episode that they ended. */
static bool observe(const Collector *c, RowTile *tile, const Rows *rows, const Scratch *scratch,
                    Size *num_truncated) {
    const Turn *turn = &tile->turn;
    const Size floats = state_floats(c->net);
    for (Size at = 0; at < tile->count; at++) {
        if (!(fabs(rows->rewards[at]) <= LARGEST_REWARD) ||
            !read_observation(c, obs_of(rows, at), rows->mask[at], tile->ids[at], turn, at,
                              scratch->numbers)) {
            return fail(tile, BAD_VALUE, at);
        }
        if (is_fed(c)) read_fed(c, tile->ids[at], rows->rewards[at], rows->first[at], turn, at);
        if (!rows->truncated[at] || rows->terminated[at]) continue;
        const Size k = (*num_truncated)++;
        if (!read_observation(c, rows->final_obs + at * rows->obs_bytes, true, -1, &scratch->ending,
                              k, scratch->numbers)) {
            return fail(tile, BAD_VALUE, at);
        }
        if (is_fed(c)) read_fed(c, tile->ids[at], rows->rewards[at], false, &scratch->ending, k);
        memcpy(scratch->ending.state + k * floats, turn->state + at * floats,
               floats * sizeof(float));
        scratch->truncated[k] = at;
    }
    memcpy(turn->first, rows->first, tile->count);
    memcpy(turn->live, rows->mask, tile->count);
    if (c->has_masks) memcpy(turn->action_mask, rows->action_mask, tile->count * rows->mask_size);
    return true;
}

/* The place in the storage of a row's last action. If its segment has none yet, it is the first
 * place, and what is written there is later overwritten. */
static Size last_place(const RowTile *tile, Size at) {
    return tile->starts[at] + max_size(tile->filled[at] - 1, 0);
}

static bool receive(const Collector *c, RowTile *tile, const Rows *rows, int thread) {
    const Storage *storage = &c->storage;
    const Scratch *scratch = c->scratch[thread];
    Size num_truncated = 0;
    if (!observe(c, tile, rows, scratch, &num_truncated)) return false;
    decide(c, tile, thread);
    for (Size at = 0; at < tile->count; at++) {
        const Size place = last_place(tile, at);
        const bool done = rows->terminated[at] | rows->truncated[at];
        storage->rewards[place] = (float)rows->rewards[at];
        storage->dones[place] = done;
        storage->next_values[place] = done ? 0 : tile->turn.decisions.values[at];
        tile->any_done |= done;
        tile->any_full |= tile->filled[at] == storage->length;
    }
    if (num_truncated) act(c, &scratch->ending, num_truncated, false, thread);
    for (Size k = 0; k < num_truncated; k++) {
        const Size place = last_place(tile, scratch->truncated[k]);
        storage->next_values[place] = scratch->ending.decisions.values[k];
    }
    return true;
}

static void add_episode(double *sums, const Rows *rows, Size at) {
    sums[EPISODE_COUNT]++;
    sums[TOTAL_RETURN] += rows->episode_returns[at];
    sums[TOTAL_LENGTH] += rows->episode_lengths[at];
}

static void move_sums(double *to, double *from, Size count) {
    for (Size k = 0; k < count; k++) to[k] += from[k];
    memset(from, 0, count * sizeof(double));
}

/* `restarted` marks the episodes that the engine cut short, which do not count. */
static void count_episodes(const Collector *c, const RowTile *tile, const Rows *rows,
                           const uint8_t *restarted) {
    for (Size at = 0; at < tile->count; at++) {
        if (is_done(rows, at) && !restarted[at]) {
            add_episode(c->episodes + tile->ids[at] * c->sums_width, rows, at);
        }
    }
}

/* The agents of a game count together, once it is over. See metrics/episodes.py. */
static void count_native_episodes(const Collector *c, const RowTile *tile, const NativeEnvs *envs) {
    const Rows *rows = &envs->rows;
    const Size width = c->sums_width;
    double *counted = c->episodes + tile->first * width;
    double *ended = envs->port->agents ? c->waiting_episodes + tile->first * width : counted;
    for (Size at = 0; at < tile->count; at++) {
        if (is_done(rows, at)) {
            double *sums = ended + at * width;
            add_episode(sums, rows, at);
            for (Size k = 0; k < envs->num_infos; k++) {
                const double value = envs->infos[at * envs->num_infos + k];
                if (!isfinite(value)) continue;
                sums[FIRST_INFO + 2 * k]++;
                sums[FIRST_INFO + 2 * k + 1] += value;
            }
        }
        if (rows->game_over[at]) move_sums(counted + at * width, ended + at * width, width);
    }
}

static inline void copy_entries(char *to, const char *from, const RowTile *tile, size_t bytes) {
    for (Size at = 0; at < tile->count; at++) {
        memcpy(to + (tile->starts[at] + tile->filled[at]) * bytes, from + at * bytes, bytes);
    }
}

/* Write each row's entry of a field to its next place. A constant size is one move, not a call. */
static void store(void *field, const void *entries, const RowTile *tile, size_t bytes) {
    switch (bytes) {
    case 0: break;
    case 1: copy_entries(field, entries, tile, 1); break;
    case 4: copy_entries(field, entries, tile, 4); break;
    case 8: copy_entries(field, entries, tile, 8); break;
    case 16: copy_entries(field, entries, tile, 16); break;
    default: copy_entries(field, entries, tile, bytes);
    }
}

static bool move(const Collector *c, RowTile *tile, int64_t version, char *actions) {
    if (!decode_actions(c, tile, actions)) return fail(tile, BAD_ACTION, 0);
    const Network *net = c->net;
    const Storage *storage = &c->storage;
    Turn *turn = &tile->turn;
    Decisions *made = &turn->decisions;
    for (Size k = 0; k < net->num_parts; k++) {
        store(storage->inputs[k], turn->inputs[k], tile, input_bytes(&net->parts[k]));
    }
    store(storage->first, turn->first, tile, 1);
    store(storage->live, turn->live, tile, 1);
    store(storage->action_mask, turn->action_mask, tile, c->has_masks ? net->num_logits : 0);
    store(storage->discrete, made->discrete, tile, net->num_discrete * sizeof(int64_t));
    store(storage->continuous, made->continuous, tile, net->num_continuous * sizeof(float));
    store(storage->log_probs, made->log_probs, tile, sizeof(float));
    store(storage->values, made->values, tile, sizeof(float));
    const Size floats = state_floats(net);
    for (Size at = 0; at < tile->count; at++) {
        if (floats && !tile->filled[at]) {
            memcpy(storage->state + tile->starts[at] / storage->length * floats,
                   turn->state + at * floats, floats * sizeof(float));
        }
        storage->version[tile->starts[at] + tile->filled[at]++] = version;
        tile->steps[at]++;
        tile->acted += turn->live[at];
    }
    note_moves(c, tile);
    float *next_state = made->next_state;
    made->next_state = turn->state;
    turn->state = next_state;
    return true;
}

/* ---- a tile's native envs ---- */

static void copy_rows(const Rows *to, const Rows *rows) {
#define COPY(type, name, length) memcpy(to->name, rows->name, (length) * sizeof(type));
    EACH_ROWS_FIELDS(COPY)
}

/* The same leaf, for the envs from `first` on. One that lies in a field of the rows moves to that
 * field's copy. A dropped one lies elsewhere, and stays there. */
static vecenv_array moved_leaf(vecenv_array leaf, Size first, const char *field, size_t env_bytes,
                               char *copy) {
    const uintptr_t offset = (uintptr_t)leaf.data - (uintptr_t)field;
    leaf.data = offset < env_bytes ? copy + offset : leaf.data + first * leaf.stride;
    return leaf;
}

/* The tile's envs, with their rows in the scratch. Their states stay where they are. */
static NativeEnvs own_envs(const NativeEnvs *all, const RowTile *tile, const Scratch *scratch) {
    const Rows *rows = &all->rows;
    const Size agents = all->batch.agents, first = tile->first / agents;
    NativeEnvs envs = *all;
    envs.rows = scratch->rows;
    envs.rows.count = tile->count;
    envs.batch.count = tile->count / agents;
    for (Size k = 0; k < all->num_arrays; k++) {
        const vecenv_array leaf = all->batch.obs[k];
        scratch->leaves[k] =
            k < all->num_obs
                ? moved_leaf(leaf, first, rows->obs, agents * rows->obs_bytes, envs.rows.obs)
                : moved_leaf(leaf, first, rows->actions, agents * rows->action_bytes,
                             envs.rows.actions);
    }
    envs.batch.obs = scratch->leaves;
    envs.batch.actions = scratch->leaves + all->num_obs;
    envs.batch.rewards = envs.rows.rewards;
    envs.batch.terminated = envs.rows.terminated;
    envs.batch.truncated = envs.rows.truncated;
    envs.batch.alive = envs.rows.mask;
    envs.batch.states.data = VECENV_AT(char, all->batch.states, first);
    envs.batch.rngs += first;
    envs.batch.turns += first;
    envs.time_limits += first;
    envs.game_steps += first;
    envs.infos += tile->first * all->num_infos;
    return envs;
}

/* ---- the stages ---- */

typedef struct {
    const Collector *collector;
    const Received *batch;
    const NativeEnvs *envs;
    Size steps;
    int64_t version;
    char *actions;
} Stage;

static void receive_tile(void *context, Size index, int thread) {
    const Stage *stage = context;
    const Collector *c = stage->collector;
    const Received *batch = stage->batch;
    RowTile *tile = c->tiles[index];
    const Rows rows = rows_from(&batch->rows, tile->first, tile->count);
    memcpy(tile->ids, batch->ids + tile->first, tile->count * sizeof(int64_t));
    if (load_rows(c, tile, 0) && receive(c, tile, &rows, thread) && batch->count_episodes) {
        count_episodes(c, tile, &rows, batch->restarted + tile->first);
    }
}

static void decide_for_tile(void *context, Size index, int thread) {
    const Collector *c = ((const Stage *)context)->collector;
    decide(c, c->tiles[index], thread);
}

static void move_tile(void *context, Size index, int thread) {
    const Stage *stage = context;
    const Collector *c = stage->collector;
    RowTile *tile = c->tiles[index];
    char *actions = stage->actions + tile->first * c->action_bytes;
    (void)thread;
    if (load_rows(c, tile, 1) && move(c, tile, stage->version, actions)) save_rows(c, tile);
}

static bool play_step(const Stage *stage, RowTile *tile, const NativeEnvs *envs, bool timed,
                      int thread) {
    const Collector *c = stage->collector;
    const int64_t began = timed ? now() : 0;
    if (!move(c, tile, stage->version, envs->rows.actions)) return false;
    const int64_t envs_began = timed ? now() : 0;
    if (c->port_lock) pthread_mutex_lock(c->port_lock);
    Problem problem = step_envs(envs);
    if (c->port_lock) pthread_mutex_unlock(c->port_lock);
    if (problem.text) {
        if (problem.env != UNKNOWN_ENV) problem.env += tile->first / c->slots;
        tile->fault.problem = problem;
        return fail(tile, PORT_PROBLEM, 0);
    }
    if (timed) tile->env_time += now() - envs_began;
    if (!receive(c, tile, &envs->rows, thread)) return false;
    count_native_episodes(c, tile, envs);
    if (timed) tile->time += now() - began;
    return true;
}

static void play_tile(void *context, Size index, int thread) {
    const Stage *stage = context;
    const Collector *c = stage->collector;
    RowTile *tile = c->tiles[index];
    if (!load_rows(c, tile, stage->steps)) return;
    const NativeEnvs envs = own_envs(stage->envs, tile, c->scratch[thread]);
    const Rows in_block = rows_from(&stage->envs->rows, tile->first, tile->count);
    copy_rows(&envs.rows, &in_block);
    decide(c, tile, thread);
    for (Size step = 0; step < stage->steps && !pool_cancelled(c->net->pool, thread); step++) {
        tile->fault.step = step;
        if (!play_step(stage, tile, &envs, step % TIMED_EVERY == 0, thread)) break;
    }
    copy_rows(&in_block, &envs.rows);
    save_rows(c, tile);
}

static bool run_stage(const Collector *c, void (*run)(void *, Size, int), Stage stage) {
    stage.collector = c;
    return pool_run(c->net->pool, &(Job){.run = run,
                                         .context = &stage,
                                         .tasks = c->num_tiles,
                                         .threads = c->threads,
                                         .interruptible = stage.envs != NULL,
                                         .keeps_subnormals = true});
}

static void gather_report(const Collector *c, Report *report) {
    *report = (Report){0};
    int64_t env_time = 0, time = 0;
    for (Size index = 0; index < c->num_tiles; index++) {
        const RowTile *tile = c->tiles[index];
        env_time += tile->env_time;
        time += tile->time;
        report->acted += tile->acted;
        report->any_done |= tile->any_done;
        report->any_full |= tile->any_full;
        if (tile->fault.kind && (!report->fault.kind || tile->fault.step < report->fault.step)) {
            report->fault = tile->fault;
        }
    }
    report->env_share = time ? (double)env_time / time : 0;
}

void collector_receive(Collector *c, const Received *batch, Report *report) {
    c->has_masks = batch->rows.action_mask != NULL;
    prepare_readers(c);
    run_stage(c, receive_tile, (Stage){.batch = batch});
    gather_report(c, report);
}

void collector_decide(Collector *c) {
    run_stage(c, decide_for_tile, (Stage){0});
}

void collector_move(Collector *c, int64_t version, char *actions, Report *report) {
    run_stage(c, move_tile, (Stage){.version = version, .actions = actions});
    gather_report(c, report);
}

void collector_take_episodes(Collector *c, double *sums) {
    for (Size row = 0; row < c->rows; row++) {
        double *own = c->episodes + row * c->sums_width;
        if (own[EPISODE_COUNT]) move_sums(sums, own, c->sums_width);
    }
}

Status collector_play(Collector *c, const NativeEnvs *envs, Size steps, int64_t version,
                      Report *report) {
    prepare_readers(c);
    if (!run_stage(c, play_tile, (Stage){.envs = envs, .steps = steps, .version = version})) {
        return INTERRUPTED;
    }
    gather_report(c, report);
    return DONE;
}
