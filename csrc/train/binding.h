/* What the trainer's functions share where they meet Python. */
#ifndef VECENV_TRAIN_BINDING_H
#define VECENV_TRAIN_BINDING_H

#include "core.h"

#include "train/threads.h"

/* ---- arguments. Once an error is set, each check fails and keeps that error. ---- */

static inline bool require(bool condition, const char *what) {
    if (!condition && !PyErr_Occurred()) {
        PyErr_Format(PyExc_ValueError, "the compiled trainer cannot use this %s", what);
    }
    return !PyErr_Occurred();
}

/* Raise MemoryError, and return false. */
static inline bool no_memory(void) {
    PyErr_NoMemory();
    return false;
}

/* The data of a contiguous array of `count` times `each` items. */
static inline void *data_of(PyObject *object, int type, Size count, Size each, const char *name) {
    PyArrayObject *array = (PyArrayObject *)object;
    Size items;
    bool fits = object && PyArray_Check(object) && PyArray_ISCARRAY_RO(array) &&
                (PyArray_TYPE(array) == type || PyArray_EquivTypenums(PyArray_TYPE(array), type)) &&
                !__builtin_mul_overflow(count, each, &items) && PyArray_SIZE(array) == items;
    return require(fits, name) ? PyArray_DATA(array) : NULL;
}

static inline void *optional_data(PyObject *object, int type, Size count, Size each,
                                  const char *name) {
    return object == Py_None ? NULL : data_of(object, type, count, each, name);
}

/* `data_of`, for an array that is written to. */
static inline void *writable_data(PyObject *object, int type, Size count, Size each,
                                  const char *name) {
    void *data = data_of(object, type, count, each, name);
    return data && require(PyArray_ISWRITEABLE((PyArrayObject *)object), name) ? data : NULL;
}

/* Put a new array in the tuple `results`, and return its data. */
static inline void *add_result(PyObject *results, int index, int type, int ndim,
                               const npy_intp *shape) {
    PyObject *array = PyErr_Occurred() ? NULL : PyArray_SimpleNew(ndim, shape, type);
    if (!array) return NULL;
    PyTuple_SET_ITEM(results, index, array);
    return PyArray_DATA((PyArrayObject *)array);
}

/* ---- pool_object.c: _C.ThreadPool ---- */

typedef struct {
    PyObject_HEAD
    ThreadPool *pool;
    bool busy; /* in a pass, which another thread or a signal handler must not enter */
    PyThreadState *thread;
} PoolObject;

/* A "pass" is work that uses the pool, without the GIL. This raises if one is under way. Check it
 * before touching anything that a pass uses. */
bool is_idle(const PoolObject *self);
/* `end_pass` is false, with an error set, unless the status is DONE. */
void begin_pass(PoolObject *self);
bool end_pass(PoolObject *self, Status status);
/* A pass of one short job, each of whose tasks is worth a thread. */
void run_in_parallel(PoolObject *self, void (*run)(void *, Size, int), void *context, Size tasks);

#endif
