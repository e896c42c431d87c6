/* The trainer's random draws: the noise of actions, and each minibatch's members. */
#include "binding.h"

#include "random.h"

#define TASK_MEMBERS 1024 /* of minibatches, that are worth handing to another thread */

PyObject *action_noise(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long seed;
    PyArrayObject *ids_array, *steps_array;
    Size discrete, continuous;
    if (!PyArg_ParseTuple(args, "KO!O!nn", &seed, &PyArray_Type, &ids_array, &PyArray_Type,
                          &steps_array, &discrete, &continuous)) {
        return NULL;
    }
    const Size count = PyArray_SIZE(ids_array), rows = PyArray_SIZE(steps_array);
    const int64_t *ids = data_of((PyObject *)ids_array, NPY_INT64, count, 1, "row");
    const int64_t *steps = data_of((PyObject *)steps_array, NPY_INT64, rows, 1, "count of steps");
    PyObject *results = PyErr_Occurred() ? NULL : PyTuple_New(2);
    if (!results) return NULL;
    float *uniform = add_result(results, 0, NPY_FLOAT, 2, (npy_intp[]){count, discrete});
    float *normal = add_result(results, 1, NPY_FLOAT, 2, (npy_intp[]){count, continuous});
    for (Size k = 0; k < count && require(ids[k] >= 0 && ids[k] < rows, "row"); k++) {
        draw_noise(seed, ids[k], steps[ids[k]], discrete, uniform + k * discrete, continuous,
                   normal + k * continuous);
    }
    if (PyErr_Occurred()) Py_CLEAR(results);
    return results;
}

/* A number below `count`. The high bits of a product are as good as a remainder, and quicker. */
static Size random_below(uint64_t bits, Size count) {
    return (Size)((unsigned __int128)bits * (uint64_t)count >> 64);
}

/* `Learner._minibatches` in vecenv/train/learn/ppo.py says how they are dealt, and why. */
typedef struct {
    uint64_t key;
    Size epochs, count, size, tasks; /* an epoch has `count` minibatches of `size` members */
    int64_t *members;
} Dealing;

/* Round k gives each minibatch its member k. This is Fisher and Yates's shuffle, inside out. */
static void deal_rounds(void *context, Size task, int thread) {
    const Dealing job = *(const Dealing *)context;
    const Size first = cut(job.size, job.tasks, task), end = cut(job.size, job.tasks, task + 1);
    (void)thread;
    for (Size epoch = 0; epoch < job.epochs; epoch++) {
        int64_t *members = job.members + epoch * job.count * job.size;
        for (Size minibatch = 0; minibatch < job.count; minibatch++) {
            const uint64_t key = random_bits(job.key, epoch * job.count + minibatch);
            for (Size k = first; k < end; k++) {
                const Size other = random_below(random_bits(key, k), minibatch + 1);
                members[minibatch * job.size + k] = members[other * job.size + k];
                members[other * job.size + k] = k * job.count + minibatch;
            }
        }
    }
}

PyObject *deal_minibatches(PyObject *Py_UNUSED(module), PyObject *args) {
    PoolObject *threads;
    unsigned long long seed, update;
    Dealing job;
    Size steps = 0;
    if (!PyArg_ParseTuple(args, "O!KKnnn", &ThreadPoolType, &threads, &seed, &update, &job.epochs,
                          &job.count, &job.size) ||
        !is_idle(threads) ||
        !require(job.epochs >= 0 && !__builtin_mul_overflow(job.epochs, job.count, &steps),
                 "number of minibatches")) {
        return NULL;
    }
    PyObject *members = PyArray_SimpleNew(2, ((npy_intp[]){steps, job.size}), NPY_INT64);
    if (!members) return NULL;
    job.key = random_bits(random_bits(seed, 0), update);
    job.members = PyArray_DATA((PyArrayObject *)members);
    const Size members_a_line = CACHE_LINE / sizeof(int64_t); /* each task writes at least a line */
    job.tasks =
        min_size(min_size(steps * job.size / TASK_MEMBERS, job.size / members_a_line), MAX_THREADS);
    job.tasks = max_size(1, job.tasks);
    run_in_parallel(threads, deal_rounds, &job, job.tasks);
    return members;
}
