/* Lays out the collector's memory, so that no two threads write to one cache line. */
#include "collect.h"

/* The fewest rows that are worth a thread. Fewer take just as long, as each matrix product then
 * waits for its own sums. */
#define THREAD_ROWS 4

static Turn take_turn(const Collector *c, Arena *arena, Size rows) {
    const Network *net = c->net;
    Turn turn = {.inputs = arena_take(arena, net->num_parts, sizeof(char *))};
    for (Size k = 0; k < net->num_parts; k++) {
        char *inputs = arena_take(arena, rows, input_bytes(&net->parts[k]));
        if (turn.inputs) turn.inputs[k] = inputs;
    }
    turn.state = arena_take(arena, rows * state_floats(net), sizeof(float));
    turn.first = arena_take(arena, rows, 1);
    turn.live = arena_take(arena, rows, 1);
    turn.action_mask = arena_take(arena, rows, net->num_logits);
    turn.decisions.uniform = turn.uniform =
        arena_take(arena, rows * net->num_discrete, sizeof(float));
    turn.decisions.normal = turn.normal =
        arena_take(arena, rows * net->num_continuous, sizeof(float));
    turn.decisions.discrete = arena_take(arena, rows * net->num_discrete, sizeof(int64_t));
    turn.decisions.continuous = arena_take(arena, rows * net->num_continuous, sizeof(float));
    turn.decisions.log_probs = arena_take(arena, rows, sizeof(float));
    turn.decisions.values = arena_take(arena, rows, sizeof(float));
    turn.decisions.next_state = arena_take(arena, rows * state_floats(net), sizeof(float));
    return turn;
}

/* A tile steps its own native envs, so it holds all the rows of each. */
static Size rows_kept_together(const Collector *c) {
    return c->native_arrays ? c->slots : 1;
}

static Size tile_start(const Collector *c, Size index) {
    const Size together = rows_kept_together(c);
    return cut(c->batch_rows / together, c->num_tiles, index) * together;
}

static void lay_out_tile(Collector *c, Arena *arena, Size index) {
    RowTile *place = arena_take(arena, 1, sizeof(RowTile));
    RowTile tile = {.first = tile_start(c, index)};
    tile.count = tile_start(c, index + 1) - tile.first;
    tile.ids = arena_take(arena, tile.count, sizeof(int64_t));
    tile.starts = arena_take(arena, tile.count, sizeof(int64_t));
    tile.filled = arena_take(arena, tile.count, sizeof(int64_t));
    tile.steps = arena_take(arena, tile.count, sizeof(int64_t));
    tile.turn = take_turn(c, arena, tile.count);
    if (!place) return; /* the arena is only counting */
    *place = tile;
    c->tiles[index] = place;
}

static void lay_out_scratch(Collector *c, Arena *arena, int thread) {
    const Size together = rows_kept_together(c);
    const Size count = ceil_divide(c->batch_rows / together, c->num_tiles) * together;
    Size entries = 0;
    for (Size k = 0; k < c->net->num_parts; k++) {
        entries = max_size(entries, c->net->parts[k].entries);
    }
    Scratch *place = arena_take(arena, 1, sizeof(Scratch));
    Scratch scratch;
    scratch.numbers = arena_take(arena, entries, sizeof(double));
    scratch.ending = take_turn(c, arena, count);
    scratch.truncated = arena_take(arena, count, sizeof(Size));
    scratch.leaves = arena_take(arena, c->native_arrays, sizeof(vecenv_array));
    scratch.rows = (Rows){.count = c->native_arrays ? count : 0,
                          .obs_bytes = c->obs_bytes,
                          .action_bytes = c->action_bytes,
                          .mask_size = c->net->num_logits};
    Rows *rows = &scratch.rows;
#define TAKE(type, name, length) rows->name = arena_take(arena, length, sizeof(type));
    ROW_FIELDS(TAKE)
    if (!place) return; /* the arena is only counting */
    *place = scratch;
    c->scratch[thread] = place;
}

static void lay_out(Collector *c, Arena *arena) {
    const int threads = pool_size(c->net->pool);
    for (Size k = 0; k < c->num_leaves; k++) {
        Scales *scales = &c->readers[k].scales;
        scales->scale = arena_take(arena, scales->size, sizeof(double));
        scales->reach = arena_take(arena, scales->size, sizeof(double));
    }
    c->episodes = arena_take(arena, c->rows * c->sums_width, sizeof(double));
    c->tiles = arena_take(arena, c->num_tiles, sizeof(RowTile *));
    c->scratch = arena_take(arena, threads, sizeof(Scratch *));
    for (Size index = 0; index < c->num_tiles; index++) lay_out_tile(c, arena, index);
    for (int thread = 0; thread < threads; thread++) lay_out_scratch(c, arena, thread);
}

bool collector_build(Collector *c, Size threads) {
    /* With native envs a thread gets a whole segment at once. */
    const Size steps = c->native_arrays ? c->storage.length : 1;
    const double worth = (double)c->batch_rows * steps * c->net->work / THREAD_WORK;
    c->threads = (Size)fmin(worth, ceil_divide(c->batch_rows, THREAD_ROWS));
    if (!c->native_arrays) c->threads = min_size(c->threads, threads);
    if (!(c->num_tiles = plan_acting(c->net, c->batch_rows, c->threads))) return false;
    c->most_acting = ceil_divide(c->batch_rows, c->num_tiles);
    c->num_tiles = min_size(c->num_tiles, c->batch_rows / rows_kept_together(c));
    Arena arena = {0};
    lay_out(c, &arena);
    if (!(c->memory = arena_allocate(&arena))) return false;
    lay_out(c, &arena);
    return true;
}
