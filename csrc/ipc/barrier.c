/* A barrier between the ranks on one machine, for vecenv/train/ranks/shared.py. */
#include "core.h"

#include "clock.h"

#include <sched.h>
#include <stdatomic.h>

/* A rank spins for SPIN_NS, which outlasts the usual difference between two ranks' shares of a
 * step. Then it sleeps for NAP_NS between checks. After RETURN_NS it returns, so that Python can
 * look for signals, and for a rank that has died. */
#define SPIN_NS 5000000
#define NAP_NS 200000
#define RETURN_NS 50000000

static bool all_reached(_Atomic int64_t *turns, npy_intp ranks, npy_intp stride, int64_t turn) {
    for (npy_intp rank = 0; rank < ranks; rank++) {
        if (turns[rank * stride] < turn) return false;
    }
    return true;
}

PyObject *reach_barrier(PyObject *Py_UNUSED(module), PyObject *args) {
    PyArrayObject *array;
    Py_ssize_t rank;
    long long turn;
    if (!PyArg_ParseTuple(args, "O!nL", &PyArray_Type, &array, &rank, &turn)) return NULL;
    if (!PyArray_ISCARRAY(array) || !PyArray_EquivTypenums(PyArray_TYPE(array), NPY_INT64) ||
        PyArray_NDIM(array) != 2 || !PyArray_SIZE(array)) {
        return PyErr_Format(PyExc_ValueError, "a barrier needs a row of int64 for each rank");
    }
    const npy_intp ranks = PyArray_DIM(array, 0), stride = PyArray_DIM(array, 1);
    if (check_index(rank, ranks) < 0) return NULL;
    _Atomic int64_t *turns = PyArray_DATA(array);
    turns[rank * stride] = turn;

    PyThreadState *thread = PyEval_SaveThread();
    const int64_t start = now();
    bool passed;
    for (int64_t waited = 0; !(passed = all_reached(turns, ranks, stride, turn));) {
        if (waited > RETURN_NS) break;
        if (waited < SPIN_NS) {
            sched_yield();
        } else {
            nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL);
        }
        waited = now() - start;
    }
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(passed);
}
