/* Cuts acting, the gradient and the optimiser's step into tasks, and runs them on the pool. */
#include "network.h"

#include <math.h>
#include <string.h>

#define NARROW 128         /* up to this width, an LSTM's weights stay in a core's cache */
#define THREAD_WORK 500000 /* multiply-adds that are worth handing to another thread */
#define THREAD_FLOATS 4096 /* and parameters */
#define SHARD_WORK 96      /* multiply-adds a shard should do for each float that it sums */
#define SHARD_FLOATS ((Size)1 << 27) /* the most in all the shards' gradients */

/* Samples in a chunk. Weights that do not stay in cache must serve more on each visit. */
static Size chunk_samples(const Network *net) {
    return net->width <= NARROW ? 128 : 256;
}

/* Where part `index` begins when `total` is cut into `parts` that are as equal as can be. */
static Size cut(Size total, Size parts, Size index) {
    return total * index / parts;
}

static void run_on_slices(Network *net, void (*run)(void *, Size, int), void *context) {
    int threads = (int)min_size(net->threads, net->size.flat / THREAD_FLOATS);
    pool_run(net->pool,
             &(Job){.run = run, .context = context, .tasks = net->num_slices, .threads = threads});
}

static void load_slice(void *context, Size task, int thread) {
    const Network *net = context;
    (void)thread;
    copy_slice(net, &net->slices[task]);
}

void network_load(Network *net) {
    run_on_slices(net, load_slice, net);
}

/* ---- acting ---- */

typedef struct {
    Network *net;
    const Samples *samples;
    const Decisions *decisions;
    Size rows, tiles;
} Acting;

static void act_on_tile(void *context, Size task, int thread) {
    const Acting *job = context;
    Size first = cut(job->rows, job->tiles, task);
    Size rows = cut(job->rows, job->tiles, task + 1) - first;
    Tile tile = {job->net, job->samples, &job->net->workspaces[thread], rows, 0, rows, NULL};
    for (Size row = 0; row < rows; row++) tile.space->places[row] = first + row;
    lstm_load_state(&tile);
    encoder_forward(&tile);
    heads_forward(&tile, lstm_forward(&tile));
    heads_decide(&tile, job->decisions);
    lstm_save_state(&tile, job->decisions->next_state);
}

/* A row's result does not depend on the rest of its tile, so these tiles may follow the threads. */
Status network_act(Network *net, const Samples *samples, Size rows, const Decisions *decisions,
                   int threads) {
    const Size most = chunk_samples(net) / 2;
    if (!reserve_workspaces(net, (Capacity){most, most, most})) return NO_MEMORY;
    threads = (int)max_size(1, min_size(threads, rows * net->work / THREAD_WORK));
    Size tiles = min_size(rows, ceil_divide(rows, most * threads) * threads);
    Acting job = {net, samples, decisions, rows, tiles};
    pool_run(net->pool,
             &(Job){.run = act_on_tile, .context = &job, .tasks = tiles, .threads = threads});
    return DONE;
}

/* ---- the gradient ---- */

/* A minibatch as rows of `steps`. Without memory, each sample is a row of its own. */
typedef struct {
    Network *net;
    const Samples *samples;
    const Minibatch *minibatch;
    Size rows, steps, shards, tile_rows;
    double terms[MAX_SHARDS][NUM_TERMS];
} Learning;

/* A power of two, which most numbers of cores divide. It must not depend on the threads. */
static Size count_shards(const Network *net, Size rows, Size steps) {
    Size work = rows * steps * net->work, floats = net->size.shard;
    Size most = min_size(MAX_SHARDS, work / (SHARD_WORK * floats));
    /* An LSTM's step reads all its weights, however few the rows. */
    if (net->num_layers) most = min_size(most, rows / (net->width <= NARROW ? 4 : 12));
    if (work >= 2 * THREAD_WORK && work >= 16 * floats) most = max_size(most, 2);
    most = min_size(min_size(most, rows), max_size(2, SHARD_FLOATS / floats));
    Size shards = 1;
    while (2 * shards <= most) shards *= 2;
    return shards;
}

static void find_places(const Learning *job, Size first_row, const Tile *tile) {
    const Size length = job->samples->steps;
    const int64_t *segment = job->minibatch->segments + first_row * job->steps / length;
    Size t = first_row * job->steps % length;
    for (Size row = 0; row < tile->rows; row++) {
        for (Size step = 0; step < job->steps; step++) {
            tile->space->places[step * tile->rows + row] = *segment * length + t;
            if (++t == length) t = 0, segment++;
        }
    }
}

static void learn_from_tile(const Learning *job, Tile *tile, int thread, double *terms) {
    ThreadPool *pool = job->net->pool;
    const Size chunks =
        min_size(job->steps, ceil_divide(tile->rows * job->steps, chunk_samples(job->net)));
    lstm_load_state(tile);
    for (Size k = 0; k < 2 * chunks && !pool_cancelled(pool, thread); k++) {
        Size chunk = k < chunks ? k : 2 * chunks - 1 - k;
        tile->start = cut(job->steps, chunks, chunk) * tile->rows;
        tile->count = cut(job->steps, chunks, chunk + 1) * tile->rows - tile->start;
        if (k < chunks) {
            encoder_forward(tile);
            Matrix trunk = lstm_forward(tile);
            heads_forward(tile, trunk);
            heads_learn(tile, trunk, &job->minibatch->objective, terms);
        } else {
            lstm_backward(tile);
            encoder_backward(tile);
        }
    }
}

static void learn_from_shard(void *context, Size shard, int thread) {
    Learning *job = context;
    Network *net = job->net;
    const Size first = cut(job->rows, job->shards, shard);
    const Size rows = cut(job->rows, job->shards, shard + 1) - first;
    const Size tiles = ceil_divide(rows, job->tile_rows);
    double terms[NUM_TERMS] = {0};
    Tile tile = {net, job->samples, &net->workspaces[thread], .gradient = net->shards[shard]};
    memset(tile.gradient, 0, net->size.shard * sizeof(float));
    for (Size k = 0; k < tiles && !pool_cancelled(net->pool, thread); k++) {
        tile.rows = cut(rows, tiles, k + 1) - cut(rows, tiles, k);
        find_places(job, first + cut(rows, tiles, k), &tile);
        learn_from_tile(job, &tile, thread, terms);
    }
    memcpy(job->terms[shard], terms, sizeof terms);
}

static void sum_slice(void *context, Size task, int thread) {
    const Learning *job = context;
    Network *net = job->net;
    Slice *slice = &net->slices[task];
    const Size stride = padded(slice->columns), count = slice->rows * stride;
    float *sum = net->shards[0] + slice->place.shard;
    (void)thread;
    for (Size k = 1; k < job->shards; k++) {
        net->kernels->add(count, sum, net->shards[k] + slice->place.shard, sum);
    }
    slice->sum_squares = net->kernels->sum_squares(count, sum);
    for (Size row = 0; row < slice->rows; row++) {
        memcpy(net->gradient + slice->place.flat + row * slice->columns, sum + row * stride,
               slice->columns * sizeof(float));
    }
}

static Size count_live(const Samples *samples, const Minibatch *minibatch) {
    Size count = 0;
    for (Size k = 0; k < minibatch->count; k++) {
        const uint8_t *live = samples->live + minibatch->segments[k] * samples->steps;
        for (Size t = 0; t < samples->steps; t++) count += live[t] != 0;
    }
    return count;
}

Status network_gradient(Network *net, const Samples *samples, Minibatch *minibatch) {
    const Size steps = net->num_layers ? samples->steps : 1, chunk = chunk_samples(net);
    const Size rows = minibatch->count * samples->steps / steps;
    const Size shards = count_shards(net, rows, steps);
    const Size most_rows = max_size(net->width <= NARROW ? 12 : 48, chunk / steps);
    const Size tile_rows = min_size(most_rows, ceil_divide(rows, shards));
    if (!reserve_workspaces(net, (Capacity){tile_rows, tile_rows * steps, chunk + tile_rows}) ||
        !reserve_shards(net, shards)) {
        return NO_MEMORY;
    }
    const double live = (double)max_size(1, count_live(samples, minibatch));
    minibatch->objective.sample_weight = (float)(1 / live);
    Learning job = {net, samples, minibatch, rows, steps, shards, tile_rows, {{0}}};
    if (!pool_run(net->pool, &(Job){learn_from_shard, &job, shards, net->threads,
                                    minibatch->interrupted, minibatch->argument})) {
        return INTERRUPTED;
    }
    run_on_slices(net, sum_slice, &job);

    double squares = 0;
    for (Size k = 0; k < net->num_slices; k++) squares += net->slices[k].sum_squares;
    minibatch->norm = sqrt(squares);
    for (int term = 0; term < NUM_TERMS; term++) {
        double sum = 0;
        for (Size k = 0; k < shards; k++) sum += job.terms[k][term];
        minibatch->terms[term] = sum / live;
    }
    return DONE;
}

double network_gradient_norm(const Network *net) {
    const Size whole = net->size.flat - net->size.flat % LINE;
    double squares = 0;
    for (Size at = 0; at < whole; at += THREAD_FLOATS) {
        squares +=
            net->kernels->sum_squares(min_size(THREAD_FLOATS, whole - at), net->gradient + at);
    }
    for (Size at = whole; at < net->size.flat; at++) {
        squares += (double)net->gradient[at] * net->gradient[at];
    }
    return sqrt(squares);
}

/* ---- the optimiser's step ---- */

typedef struct {
    const Network *net;
    const AdamStep *step;
    float *mean, *square;
} Stepping;

static void step_slice(void *context, Size task, int thread) {
    const Stepping *job = context;
    const Network *net = job->net;
    const Slice *slice = &net->slices[task];
    const Size at = slice->place.flat;
    (void)thread;
    net->kernels->adam(job->step, slice->rows * slice->columns, net->gradient + at, job->mean + at,
                       job->square + at, net->weights + at);
    copy_slice(net, slice);
}

void network_step(Network *net, const AdamStep *step, float *mean, float *square) {
    run_on_slices(net, step_slice, &(Stepping){net, step, mean, square});
}
