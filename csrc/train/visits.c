/* Hashing and counting observations, for the bonuses of vecenv/train/collect/exploration.py. */
#include "binding.h"

#include "random.h"

#include <stdatomic.h>

#define TASK_SAMPLES 256 /* that are worth handing to another thread */

static Size count_tasks(Size samples) {
    return max_size(1, min_size(samples / TASK_SAMPLES, MAX_THREADS));
}

/* ---- hashes ---- */

typedef struct {
    Size samples, tasks, bytes;
    const char *data;
    uint64_t *hashes;
} Hashing;

static void hash_samples(void *context, Size task, int thread) {
    const Hashing job = *(const Hashing *)context;
    const Size end = cut(job.samples, job.tasks, task + 1);
    (void)thread;
    for (Size s = cut(job.samples, job.tasks, task); s < end; s++) {
        job.hashes[s] = hash_bytes(job.hashes[s], job.data + s * job.bytes, job.bytes);
    }
}

PyObject *add_to_hashes(PyObject *Py_UNUSED(module), PyObject *args) {
    PoolObject *threads;
    PyArrayObject *hashes, *part;
    if (!PyArg_ParseTuple(args, "O!O!O!", &ThreadPoolType, &threads, &PyArray_Type, &hashes,
                          &PyArray_Type, &part) ||
        !is_idle(threads)) {
        return NULL;
    }
    const Size samples = PyArray_SIZE(hashes);
    Hashing job = {samples, count_tasks(samples), PyArray_NBYTES(part) / max_size(samples, 1),
                   PyArray_DATA(part), NULL};
    job.hashes = writable_data((PyObject *)hashes, NPY_UINT64, samples, 1, "hash");
    if (!require(PyArray_IS_C_CONTIGUOUS(part), "input")) return NULL;
    run_in_parallel(threads, hash_samples, &job, job.tasks);
    Py_RETURN_NONE;
}

/* ---- visits. `Visits` describes the tables. ---- */

typedef struct {
    Size segments, steps, rows, slots, num_counts, tasks;
    const int64_t *row_of; /* each segment */
    const uint64_t *hashes;
    const npy_bool *first, *live;
    uint32_t *tables;
    uint64_t *episodes;
    _Atomic int64_t *counts;
    float *rarity;
} Visiting;

static _Atomic int64_t *count_of(const Visiting *job, Size sample) {
    return job->counts + (job->hashes[sample] & (job->num_counts - 1));
}

/* Sets `rarity` to 1 where an observation is new in its episode, and else to 0. */
static void visit_segment(const Visiting *job, Size segment) {
    const Size row = job->row_of[segment], first = segment * job->steps;
    uint32_t *table = job->tables + row * job->slots;
    uint64_t episode = job->episodes[row];
    for (Size s = first; s < first + job->steps; s++) {
        episode += job->first[s];
        const uint64_t key = random_bits(job->hashes[s], episode);
        uint32_t *slot = table + (key & (job->slots - 1));
        const uint32_t mark = (uint32_t)(key >> 32) | 1;
        job->rarity[s] = (*slot != mark) & job->live[s];
        *slot = mark;
        __builtin_prefetch((const void *)count_of(job, s), 1);
    }
    job->episodes[row] = episode;
    for (Size s = first; s < first + job->steps; s++) {
        if (job->rarity[s]) atomic_fetch_add_explicit(count_of(job, s), 1, memory_order_relaxed);
    }
}

/* A task has some of the rows, and so sees each row's segments in order. */
static void visit_rows(void *context, Size task, int thread) {
    const Visiting job = *(const Visiting *)context;
    const Size low = cut(job.rows, job.tasks, task), high = cut(job.rows, job.tasks, task + 1);
    (void)thread;
    for (Size segment = 0; segment < job.segments; segment++) {
        if (job.row_of[segment] >= low && job.row_of[segment] < high) visit_segment(&job, segment);
    }
}

static void weigh_samples(void *context, Size task, int thread) {
    const Visiting job = *(const Visiting *)context;
    const Size samples = job.segments * job.steps, end = cut(samples, job.tasks, task + 1);
    (void)thread;
    for (Size s = cut(samples, job.tasks, task); s < end; s++) {
        if (job.rarity[s]) job.rarity[s] = 1 / sqrtf((float)*count_of(&job, s));
    }
}

static bool is_power_of_two(Size number) {
    return number > 0 && !(number & (number - 1));
}

PyObject *count_visits(PyObject *Py_UNUSED(module), PyObject *args) {
    PoolObject *threads;
    PyArrayObject *tables, *counts, *hashes;
    PyObject *episodes, *rows, *first, *live;
    if (!PyArg_ParseTuple(args, "O!O!OO!OO!OO", &ThreadPoolType, &threads, &PyArray_Type, &tables,
                          &episodes, &PyArray_Type, &counts, &rows, &PyArray_Type, &hashes, &first,
                          &live) ||
        !is_idle(threads) ||
        !require(PyArray_NDIM(tables) == 2 && PyArray_NDIM(hashes) == 2, "table or batch")) {
        return NULL;
    }
    const Size samples = PyArray_SIZE(hashes);
    Visiting job = {.segments = PyArray_DIM(hashes, 0),
                    .steps = PyArray_DIM(hashes, 1),
                    .rows = PyArray_DIM(tables, 0),
                    .slots = PyArray_DIM(tables, 1),
                    .num_counts = PyArray_SIZE(counts),
                    .tasks = min_size(count_tasks(samples), PyArray_DIM(tables, 0))};
    require(is_power_of_two(job.slots) && is_power_of_two(job.num_counts), "table");
    job.tables = writable_data((PyObject *)tables, NPY_UINT32, job.rows, job.slots, "table");
    job.episodes = writable_data(episodes, NPY_UINT64, job.rows, 1, "count of episodes");
    job.counts = writable_data((PyObject *)counts, NPY_INT64, job.num_counts, 1, "count");
    job.row_of = data_of(rows, NPY_INT64, job.segments, 1, "row");
    job.hashes = data_of((PyObject *)hashes, NPY_UINT64, samples, 1, "hash");
    job.first = data_of(first, NPY_BOOL, samples, 1, "first");
    job.live = data_of(live, NPY_BOOL, samples, 1, "live");
    for (Size k = 0; k < job.segments && !PyErr_Occurred(); k++) {
        require(job.row_of[k] >= 0 && job.row_of[k] < job.rows, "row");
    }
    PyObject *rarity =
        PyErr_Occurred() ? NULL : PyArray_SimpleNew(2, PyArray_DIMS(hashes), NPY_FLOAT);
    if (!rarity) return NULL;
    job.rarity = PyArray_DATA((PyArrayObject *)rarity);
    run_in_parallel(threads, visit_rows, &job, job.tasks);
    run_in_parallel(threads, weigh_samples, &job, job.tasks);
    return rarity;
}
