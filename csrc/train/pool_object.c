/* _C.ThreadPool: the threads that one policy's collecting and learning share. */
#include "binding.h"

bool is_idle(const PoolObject *self) {
    if (self->busy) PyErr_SetString(PyExc_RuntimeError, "the compiled network is already running");
    return !self->busy;
}

void begin_pass(PoolObject *self) {
    self->busy = true;
    self->thread = PyEval_SaveThread();
}

bool end_pass(PoolObject *self, Status status) {
    PyEval_RestoreThread(self->thread);
    self->busy = false;
    if (status == NO_MEMORY) PyErr_NoMemory();
    return status == DONE;
}

void run_in_parallel(PoolObject *self, void (*run)(void *, Size, int), void *context, Size tasks) {
    begin_pass(self);
    pool_run(self->pool, &(Job){run, context, tasks, .threads = tasks, .keeps_subnormals = true});
    end_pass(self, DONE);
}

static bool signal_handler_raised(void *argument) {
    PoolObject *self = argument;
    PyEval_RestoreThread(self->thread);
    bool raised = PyErr_CheckSignals() < 0;
    self->thread = PyEval_SaveThread();
    return raised;
}

static PyObject *times(PoolObject *self, PyObject *Py_UNUSED(ignored)) {
    if (!is_idle(self)) return NULL;
    const npy_intp shape[] = {pool_size(self->pool), MAX_THREADS + 1};
    PyObject *busy = PyArray_SimpleNew(2, shape, NPY_DOUBLE);
    if (!busy) return NULL;
    double *seconds = PyArray_DATA((PyArrayObject *)busy);
    for (int thread = 0; thread < shape[0]; thread++) {
        for (int worth = 0; worth <= MAX_THREADS; worth++) {
            *seconds++ = pool_busy_time(self->pool, thread, worth) * 1e-9;
        }
    }
    return Py_BuildValue("dN", pool_shared_time(self->pool) * 1e-9, busy);
}

static PyObject *pool_object_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    Size threads;
    if (!PyArg_ParseTuple(args, "n", &threads)) return NULL;
    PoolObject *self = (PoolObject *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    threads = max_size(1, min_size(threads, MAX_THREADS));
    if (!(self->pool = pool_new((int)threads, signal_handler_raised, self))) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    return (PyObject *)self;
}

static void pool_object_dealloc(PoolObject *self) {
    pool_free(self->pool);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"times", METHOD(times), METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject ThreadPoolType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "vecenv._C.ThreadPool",
    .tp_basicsize = sizeof(PoolObject),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = pool_object_new,
    .tp_dealloc = (destructor)pool_object_dealloc,
    .tp_methods = methods,
};
