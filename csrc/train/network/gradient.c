/* A minibatch's gradient, shared out among the threads.
 *
 * The shards' gradients are added as a binary tree: shard 0 to 1 and 2 to 3, then those two sums,
 * and so on. A thread that has both halves of a sum adds them at once, while they are in its cache.
 * All the threads then do the remaining sums, a slice each. The result has the same bits
 * whichever thread does a sum.
 */
#include "network.h"

#include <math.h>
#include <stdalign.h>
#include <string.h>

#define SHARD_WORK 48       /* multiply-adds a shard should do for each float it sums */
#define SECOND_SHARD_WORK 8 /* the same, where there are only two shards */
#define IMAGES_PER_SHARD 32
#define SHARD_FLOATS ((Size)1 << 27) /* the most in all the shards' gradients */
#define NORM_FLOATS 16384            /* whose squares are summed in float32 */

typedef struct {
    alignas(CACHE_LINE) double terms[NUM_TERMS];
    float *sum; /* of `span` shards from this one on. NULL once it is part of an earlier one's. */
    int span;
    bool is_out_of_range;
} Shard;

/* A minibatch as rows of `steps`. Without memory, each sample is a row of its own. */
typedef struct {
    Network *net;
    const Samples *samples;
    const Minibatch *minibatch;
    Size rows, steps, num_shards, tile_rows;
    Shard *shards;
} Learning;

/* A power of two, which most numbers of cores divide. It must not depend on the threads. */
static Size count_shards(const Network *net, Size rows, Size steps) {
    Size work = rows * steps * net->work, floats = net->size.shard;
    Size most = min_size(MAX_SHARDS, work / (SHARD_WORK * floats));
    /* An image's dense layer does not stay in cache, and each shard reads it three times. */
    if (net->has_convolutions) most = min_size(most, rows * steps / IMAGES_PER_SHARD);
    /* A recurrent product reads all its weights at each step, however few the rows. */
    const Size fewest_rows = net->width <= CACHED_WIDTH ? 4 : 12;
    if (net->num_layers && !net->core->is_linear) most = min_size(most, rows / fewest_rows);
    /* A second shard halves the time, so it is worth having for less work than later ones. */
    if (work >= 2 * THREAD_WORK && work >= 2 * SECOND_SHARD_WORK * floats) most = max_size(most, 2);
    most = min_size(min_size(most, rows), max_size(2, SHARD_FLOATS / floats));
    Size shards = 1;
    while (2 * shards <= most) shards *= 2;
    return shards;
}

static bool exists(const Samples *samples, int64_t segment) {
    return segment >= 0 && segment < samples->segments;
}

static bool find_places(const Learning *job, Size first_row, const Tile *tile) {
    const Size length = job->samples->steps;
    const int64_t *segment = job->minibatch->segments + first_row * job->steps / length;
    Size t = first_row * job->steps % length;
    for (Size row = 0; row < tile->rows; row++) {
        if (!exists(job->samples, *segment)) return false;
        for (Size step = 0; step < job->steps; step++) {
            tile->space->places[step * tile->rows + row] = *segment * length + t;
            if (++t == length) {
                t = 0;
                segment++;
            }
        }
    }
    return true;
}

static void select_chunk(Tile *tile, Size steps, Size chunks, Size chunk) {
    tile->start = cut(steps, chunks, chunk) * tile->rows;
    tile->count = cut(steps, chunks, chunk + 1) * tile->rows - tile->start;
}

/* Forward through the tile's chunks, and then back. False if an action is none of the choices. */
static bool learn_from_tile(const Learning *job, Tile *tile, int thread, double *terms) {
    ThreadPool *pool = job->net->pool;
    const Size chunks =
        min_size(job->steps, ceil_divide(tile->rows * job->steps, chunk_samples(job->net)));
    core_load_state(tile);
    for (Size chunk = 0; chunk < chunks && !pool_cancelled(pool, thread); chunk++) {
        select_chunk(tile, job->steps, chunks, chunk);
        inputs_forward(tile);
        Matrix trunk = core_forward(tile);
        heads_forward(tile, trunk);
        if (!heads_learn(tile, trunk, &job->minibatch->objective, terms)) return false;
    }
    for (Size chunk = chunks - 1; chunk >= 0 && !pool_cancelled(pool, thread); chunk--) {
        select_chunk(tile, job->steps, chunks, chunk);
        core_backward(tile);
        inputs_backward(tile);
    }
    return true;
}

/* Go up the tree from a finished shard, for as long as this thread holds the other half too. */
static void add_own_halves(const Learning *job, Size index, Adder *adder) {
    const Network *net = job->net;
    adder->holds[index] = true;
    for (Size span = 1; span < job->num_shards; span *= 2) {
        const Size other = index ^ span;
        if (!adder->holds[other] || job->shards[other].span != span) return;
        Shard *left = &job->shards[index & other], *right = &job->shards[index | other];
        net->kernels->add(net->size.shard, left->sum, right->sum, left->sum);
        if (adder->num_spares < MAX_SPARES) adder->spares[adder->num_spares++] = right->sum;
        right->sum = NULL;
        left->span *= 2;
        index &= other;
    }
}

static void learn_from_shard(void *context, Size index, int thread) {
    const Learning *job = context;
    Network *net = job->net;
    Adder *adder = &net->workspaces[thread].adder;
    if (adder->gradients_begun != net->gradients_begun) {
        *adder = (Adder){.gradients_begun = net->gradients_begun};
    }
    Shard *shard = &job->shards[index];
    float *gradient = adder->num_spares ? adder->spares[--adder->num_spares] : net->shards[index];
    *shard = (Shard){.sum = memset(gradient, 0, net->size.shard * sizeof(float)), .span = 1};

    const Size first = cut(job->rows, job->num_shards, index);
    const Size rows = cut(job->rows, job->num_shards, index + 1) - first;
    const Size tiles = ceil_divide(rows, job->tile_rows);
    Tile tile = {net, job->samples, &net->workspaces[thread], .gradient = gradient};
    for (Size k = 0; k < tiles && !pool_cancelled(net->pool, thread); k++) {
        tile.rows = cut(rows, tiles, k + 1) - cut(rows, tiles, k);
        shard->is_out_of_range |= !find_places(job, first + cut(rows, tiles, k), &tile) ||
                                  !learn_from_tile(job, &tile, thread, shard->terms);
    }
    add_own_halves(job, index, adder);
}

/* The sums that no thread had both halves of, in the order in which they must be done. */
typedef struct {
    Network *net;
    float *total;
    Size count;
    struct {
        float *to;
        const float *from;
    } pairs[MAX_SHARDS];
} Sums;

static void list_remaining_sums(const Learning *job, Sums *sums) {
    sums->net = job->net;
    sums->total = job->shards[0].sum;
    sums->count = 0;
    for (Size span = 1; span < job->num_shards; span *= 2) {
        for (const Shard *left = job->shards; left < job->shards + job->num_shards;
             left += 2 * span) {
            if (!left[span].sum) continue;
            sums->pairs[sums->count].to = left->sum;
            sums->pairs[sums->count++].from = left[span].sum;
        }
    }
}

/* `count` is padded. The kernel sums in float32, which over many numbers loses the small ones. */
static double sum_squares_in_pieces(const Network *net, Size count, const float *x) {
    double sum = 0;
    for (Size at = 0; at < count; at += NORM_FLOATS) {
        sum += net->kernels->sum_squares(min_size(NORM_FLOATS, count - at), x + at);
    }
    return sum;
}

static void sum_slice(void *context, Size task, int thread) {
    const Sums *sums = context;
    Network *net = sums->net;
    const Slice *slice = &net->slices[task];
    const Size at = slice->place.shard, stride = padded(slice->columns);
    (void)thread;
    for (Size k = 0; k < sums->count; k++) {
        float *to = sums->pairs[k].to + at;
        net->kernels->add(slice->rows * stride, to, sums->pairs[k].from + at, to);
    }
    net->slice_squares[task] = sum_squares_in_pieces(net, slice->rows * stride, sums->total + at);
    for (Size row = 0; row < slice->rows; row++) {
        memcpy(net->gradient + slice->place.flat + row * slice->columns,
               sums->total + at + row * stride, slice->columns * sizeof(float));
    }
}

static Size count_live(const Samples *samples, const Minibatch *minibatch) {
    if (!samples->live) return minibatch->count * samples->steps;
    Size count = 0;
    for (Size k = 0; k < minibatch->count && exists(samples, minibatch->segments[k]); k++) {
        const uint8_t *live = samples->live + minibatch->segments[k] * samples->steps;
        for (Size t = 0; t < samples->steps; t++) count += live[t] != 0;
    }
    return count;
}

Status network_gradient(Network *net, const Samples *samples, Minibatch *minibatch) {
    const Size steps = net->num_layers ? samples->steps : 1, chunk = chunk_samples(net);
    const Size rows = minibatch->count * samples->steps / steps;
    const Size count = count_shards(net, rows, steps);
    /* Long segments still need several rows a tile, as each step reads all the recurrent weights.
     */
    const Size most_rows = max_size(net->width <= CACHED_WIDTH ? 12 : 48, chunk / steps);
    const Size tile_rows = min_size(most_rows, ceil_divide(rows, count));
    if (!reserve_workspaces(net, (Capacity){tile_rows, tile_rows * steps, chunk + tile_rows}) ||
        !reserve_shards(net, count)) {
        return NO_MEMORY;
    }
    const double live = (double)max_size(1, count_live(samples, minibatch));
    minibatch->objective.sample_weight = (float)(1 / live);
    net->gradients_begun++;
    Shard shards[MAX_SHARDS];
    Learning job = {net, samples, minibatch, rows, steps, count, tile_rows, shards};
    if (!pool_run(net->pool, &(Job){.run = learn_from_shard,
                                    .context = &job,
                                    .tasks = count,
                                    .threads = count,
                                    .interruptible = true})) {
        return INTERRUPTED;
    }
    Sums sums;
    list_remaining_sums(&job, &sums);
    run_on_slices(net, sum_slice, &sums);

    double squares = 0;
    for (Size k = 0; k < net->num_slices; k++) squares += net->slice_squares[k];
    minibatch->norm = sqrt(squares);
    for (int term = 0; term < NUM_TERMS; term++) {
        double sum = 0;
        for (Size k = 0; k < count; k++) sum += shards[k].terms[term];
        minibatch->terms[term] = sum / live;
    }
    for (Size k = 0; k < count; k++) minibatch->is_out_of_range |= shards[k].is_out_of_range;
    return DONE;
}

double network_gradient_norm(const Network *net) {
    const Size whole = net->size.flat - net->size.flat % LINE;
    double squares = sum_squares_in_pieces(net, whole, net->gradient);
    for (Size at = whole; at < net->size.flat; at++) {
        squares += (double)net->gradient[at] * net->gradient[at];
    }
    return sqrt(squares);
}
