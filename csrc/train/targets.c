/* Advantages, returns and their statistics. vecenv/train/learn/targets.py defines them.
 *
 * The batch is cut into blocks by its shape alone, and their sums are joined in order. So the
 * results do not depend on the number of threads.
 */
#include "binding.h"

#include <math.h>
#include <stdalign.h>

enum {
    BLOCK_SAMPLES = 512, /* that are worth handing to another thread */
    MEDIAN_SAMPLES = 64, /* as in model/reward_scale.py */
};

typedef struct {
    double mean, squares; /* the sum of the squared deviations from that mean */
} Moments;

/* The statistics of some live samples. */
typedef struct {
    alignas(CACHE_LINE) Size count;
    Size episodes;
    Moments returns, advantages;
    Size rewards; /* that are not zero */
    double reward_squares, largest_reward;
} Summary;

typedef struct {
    Size segments, steps, block_segments;
    const float *rewards, *values, *next_values;
    const npy_bool *dones, *live;
    double gamma, lambda;
    float *advantages, *returns;
    float *reward_sizes; /* each block lists those that are not zero, from its first place on */
    Summary *blocks;
} Targets;

static void estimate_segment(const Targets *job, Size first) {
    double advantage = 0;
    for (Size t = first + job->steps - 1; t >= first; t--) {
        double delta = job->rewards[t] + job->gamma * job->next_values[t] - job->values[t];
        double later = job->dones[t] ? 0 : job->gamma * job->lambda * advantage;
        advantage = job->live[t] ? delta + later : 0;
        job->advantages[t] = (float)advantage;
        job->returns[t] = (float)advantage + job->values[t];
    }
}

static Summary summarise(const Targets *job, Size first, Size end) {
    Summary s = {0};
    for (Size t = first; t < end; t++) {
        if (!job->live[t]) continue;
        const float size = fabsf(job->rewards[t]);
        s.count++;
        s.episodes += job->dones[t];
        s.returns.mean += job->returns[t];
        s.advantages.mean += job->advantages[t];
        job->reward_sizes[first + s.rewards] = size;
        s.rewards += size != 0;
        s.reward_squares += (double)size * size;
        s.largest_reward = size > s.largest_reward ? size : s.largest_reward;
    }
    s.returns.mean /= max_size(s.count, 1);
    s.advantages.mean /= max_size(s.count, 1);
    for (Size t = first; t < end; t++) {
        if (!job->live[t]) continue;
        const double of_return = job->returns[t] - s.returns.mean;
        const double of_advantage = job->advantages[t] - s.advantages.mean;
        s.returns.squares += of_return * of_return;
        s.advantages.squares += of_advantage * of_advantage;
    }
    return s;
}

static void fill_block(void *context, Size block, int thread) {
    const Targets job = *(const Targets *)context; /* a copy, which no write can alias */
    const Size first = block * job.block_segments * job.steps;
    const Size end = min_size((block + 1) * job.block_segments, job.segments) * job.steps;
    (void)thread;
    for (Size at = first; at < end; at += job.steps) estimate_segment(&job, at);
    job.blocks[block] = summarise(&job, first, end);
}

static void join_moments(Moments *total, Size count, Moments part, Size added) {
    const double shift = part.mean - total->mean, share = (double)added / (count + added);
    total->mean += shift * share;
    total->squares += part.squares + shift * shift * count * share;
}

static Summary join_blocks(const Summary *blocks, Size count) {
    Summary total = {0};
    for (const Summary *block = blocks; block < blocks + count; block++) {
        if (!block->count) continue;
        join_moments(&total.returns, total.count, block->returns, block->count);
        join_moments(&total.advantages, total.count, block->advantages, block->count);
        total.count += block->count;
        total.episodes += block->episodes;
        total.rewards += block->rewards;
        total.reward_squares += block->reward_squares;
        total.largest_reward = fmax(total.largest_reward, block->largest_reward);
    }
    return total;
}

/* The median size of the `count` rewards that are not zero. As in RewardSizes.of, it is taken from
 * an evenly spaced sample of them. */
static float median_reward(const Targets *job, Size count) {
    float some[2 * MEDIAN_SAMPLES];
    const Size stride = count / MEDIAN_SAMPLES | 1;
    Size taken = 0;
    for (Size block = 0, at = 0; taken * stride < count; at -= job->blocks[block++].rewards) {
        const float *sizes = job->reward_sizes + block * job->block_segments * job->steps;
        for (; at < job->blocks[block].rewards; at += stride) some[taken++] = sizes[at];
    }
    /* The median is the smallest value that at least half of them do not exceed. For so few,
     * counting is quicker than a sort. */
    float median = count ? INFINITY : 0;
    for (Size k = 0; k < taken; k++) {
        if (some[k] >= median) continue;
        int within = 0;
        for (Size j = 0; j < taken; j++) within += some[j] <= some[k];
        if (2 * within >= taken) median = some[k];
    }
    return median;
}

PyObject *compute_targets(PyObject *Py_UNUSED(module), PyObject *args) {
    PoolObject *threads;
    PyObject *rewards, *values, *next_values, *dones;
    PyArrayObject *live;
    Targets job;
    if (!PyArg_ParseTuple(args, "O!OOOOO!dd", &ThreadPoolType, &threads, &rewards, &values,
                          &next_values, &dones, &PyArray_Type, &live, &job.gamma, &job.lambda) ||
        !is_idle(threads) || !require(PyArray_NDIM(live) == 2 && PyArray_DIM(live, 1), "batch")) {
        return NULL;
    }
    const Size samples = PyArray_SIZE(live);
    job.segments = PyArray_DIM(live, 0);
    job.steps = PyArray_DIM(live, 1);
    job.block_segments = ceil_divide(BLOCK_SAMPLES, job.steps);
    job.rewards = data_of(rewards, NPY_FLOAT, samples, 1, "reward");
    job.values = data_of(values, NPY_FLOAT, samples, 1, "value");
    job.next_values = data_of(next_values, NPY_FLOAT, samples, 1, "next value");
    job.dones = data_of(dones, NPY_BOOL, samples, 1, "done");
    job.live = data_of((PyObject *)live, NPY_BOOL, samples, 1, "live");
    PyObject *arrays = PyErr_Occurred() ? NULL : PyTuple_New(2);
    if (!arrays) return NULL;
    job.advantages = add_result(arrays, 0, NPY_FLOAT, 2, PyArray_DIMS(live));
    job.returns = add_result(arrays, 1, NPY_FLOAT, 2, PyArray_DIMS(live));
    const Size blocks = ceil_divide(job.segments, job.block_segments);
    job.blocks = aligned_alloc(alignof(Summary), (blocks + 1) * sizeof(Summary));
    job.reward_sizes = malloc((samples + 1) * sizeof(float));
    if (!job.blocks || !job.reward_sizes) PyErr_NoMemory();

    PyObject *result = NULL;
    if (!PyErr_Occurred()) {
        run_in_parallel(threads, fill_block, &job, blocks);
        const Summary s = join_blocks(job.blocks, blocks);
        const double count = (double)max_size(s.count, 1);
        result = Py_BuildValue(
            "O(ndd)(ndd)(nddd)n", arrays, s.count, s.returns.mean, s.returns.squares / count,
            s.count, s.advantages.mean, s.advantages.squares / count, s.rewards, s.reward_squares,
            s.largest_reward, (double)median_reward(&job, s.rewards), s.episodes);
    }
    free(job.blocks);
    free(job.reward_sizes);
    Py_DECREF(arrays);
    return result;
}

typedef struct {
    Size count, tasks;
    float *values, mean, deviation;
} Scaling;

static void scale_some(void *context, Size task, int thread) {
    const Scaling job = *(const Scaling *)context;
    const Size end = cut(job.count, job.tasks, task + 1);
    (void)thread;
    for (Size k = cut(job.count, job.tasks, task); k < end; k++) {
        job.values[k] = (job.values[k] - job.mean) / job.deviation;
    }
}

/* This is very little work. It is still shared among the threads, because that leaves the values in
 * the caches of the threads that use them. */
PyObject *standardise_advantages(PyObject *Py_UNUSED(module), PyObject *args) {
    PoolObject *threads;
    PyArrayObject *values;
    Scaling job;
    if (!PyArg_ParseTuple(args, "O!O!ff", &ThreadPoolType, &threads, &PyArray_Type, &values,
                          &job.mean, &job.deviation) ||
        !is_idle(threads)) {
        return NULL;
    }
    job.count = PyArray_SIZE(values);
    job.tasks = min_size(ceil_divide(job.count, BLOCK_SAMPLES), MAX_THREADS);
    if (!(job.values = writable_data((PyObject *)values, NPY_FLOAT, job.count, 1, "advantage"))) {
        return NULL;
    }
    run_in_parallel(threads, scale_some, &job, job.tasks);
    Py_RETURN_NONE;
}
