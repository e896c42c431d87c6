/* The parent's send and recv with worker processes, each in one call, while nothing is unusual.
 *
 * The parent often wakes on a core whose caches a worker has just filled, where each Python call
 * costs several times its usual. `Pool` in vecenv/engine/pool.py handles what this declines.
 */
#include "ipc/channel.h"

#include <unistd.h>

#define INFOS 'i' /* the first byte of a step's message; see vecenv/backends/remote.py */

typedef struct {
    PyObject_HEAD
    PyObject *channel, *gatherer;
    PyObject *message_fds;
    PyObject *ready, *infos; /* the Pool's */
    Py_ssize_t per_batch;
    int copy;
} Exchange;

static PyObject *exchange_send(Exchange *self, PyObject *const *args, Py_ssize_t nargs) {
    if (check_nargs(nargs, 3) < 0) return NULL;
    if (!Py_IS_TYPE(args[0], &ActionWriterType)) Py_RETURN_FALSE;
    int written = write_actions(args[0], args[1], args[2]);
    if (written > 0 && channel_post((ParentChannel *)self->channel, args[2], 0) < 0) return NULL;
    return written < 0 ? NULL : PyBool_FromLong(written);
}

/* Add a reply's message to the worker's infos. 0 if it is of another kind, or hard to read. */
static int keep_infos(Exchange *self, const Reply *reply) {
    PyObject *descriptor = PyTuple_GetItem(self->message_fds, reply->worker);
    Py_ssize_t fd = descriptor ? as_index(descriptor, INT32_MAX) : -1;
    PyObject *message = fd < 0 ? NULL : PyBytes_FromStringAndSize(NULL, reply->message_bytes);
    if (!message) return -1;
    char *bytes = PyBytes_AS_STRING(message);
    int kept = 0;
    if (pread((int)fd, bytes, reply->message_bytes, 0) == reply->message_bytes && *bytes == INFOS) {
        PyObject *worker = PyLong_FromSsize_t(reply->worker), *empty = PyList_New(0);
        PyObject *infos = PyBytes_FromStringAndSize(bytes + 1, reply->message_bytes - 1);
        PyObject *list =
            worker && empty && infos ? PyDict_SetDefault(self->infos, worker, empty) : NULL;
        kept = list && PyList_Append(list, infos) == 0 ? 1 : -1;
        Py_XDECREF(worker);
        Py_XDECREF(empty);
        Py_XDECREF(infos);
    }
    Py_DECREF(message);
    return kept;
}

/* Whether a batch's worth of workers is now ready, and none has anything but infos to say. */
static int fill_ready(Exchange *self, int milliseconds) {
    ParentChannel *channel = (ParentChannel *)self->channel;
    const Reply *replies;
    Py_ssize_t need = Py_MAX(0, self->per_batch - PyList_GET_SIZE(self->ready));
    Py_ssize_t count = channel_wait(channel, need, milliseconds, &replies);
    for (Py_ssize_t k = 0; k < count; k++) {
        int kept = replies[k].message_bytes ? keep_infos(self, &replies[k]) : 1;
        if (kept <= 0) return kept;
        if (channel_accept(channel, replies[k].worker, self->ready) < 0) return -1;
    }
    return count < 0 ? -1 : PyList_GET_SIZE(self->ready) >= self->per_batch;
}

static PyObject *exchange_recv(Exchange *self, PyObject *limit) {
    double seconds = PyFloat_AsDouble(limit);
    if (seconds == -1 && PyErr_Occurred()) return NULL;
    /* It waits for at most a second. The milliseconds are rounded up, so that they are never 0. */
    int filled = seconds > 0 ? fill_ready(self, (int)(1000 * Py_MIN(seconds, 1)) + 1) : 0;
    if (filled <= 0) return filled < 0 ? NULL : Py_NewRef(Py_None);

    PyObject *oldest = PyList_GetSlice(self->ready, 0, self->per_batch);
    PyObject *workers = oldest && PyList_Sort(oldest) == 0 ? PyList_AsTuple(oldest) : NULL;
    PyObject *batch = workers ? make_batch(self->gatherer, workers, self->copy) : NULL;
    bool taken = batch && PyList_SetSlice(self->ready, 0, self->per_batch, NULL) == 0;
    PyObject *result = taken ? PyTuple_Pack(2, batch, workers) : NULL;
    Py_XDECREF(oldest);
    Py_XDECREF(workers);
    Py_XDECREF(batch);
    return result;
}

static PyObject *exchange_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *channel, *message_fds, *gatherer, *ready, *infos;
    Py_ssize_t per_batch;
    int copy;
    if (!PyArg_ParseTuple(args, "O!O!O!O!O!np", &ParentChannelType, &channel, &PyTuple_Type,
                          &message_fds, &GathererType, &gatherer, &PyList_Type, &ready,
                          &PyDict_Type, &infos, &per_batch, &copy) ||
        check_index(per_batch - 1, PyTuple_GET_SIZE(message_fds)) < 0) {
        return NULL;
    }
    Exchange *self = (Exchange *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->channel = Py_NewRef(channel);
    self->message_fds = Py_NewRef(message_fds);
    self->gatherer = Py_NewRef(gatherer);
    self->ready = Py_NewRef(ready);
    self->infos = Py_NewRef(infos);
    self->per_batch = per_batch;
    self->copy = copy;
    return (PyObject *)self;
}

static void exchange_dealloc(Exchange *self) {
    Py_DECREF(self->channel);
    Py_DECREF(self->message_fds);
    Py_DECREF(self->gatherer);
    Py_DECREF(self->ready);
    Py_DECREF(self->infos);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef exchange_methods[] = {
    {"send", METHOD(exchange_send), METH_FASTCALL, NULL},
    {"recv", METHOD(exchange_recv), METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject ExchangeType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "vecenv._C.Exchange",
    .tp_basicsize = sizeof(Exchange),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = exchange_new,
    .tp_dealloc = (destructor)exchange_dealloc,
    .tp_methods = exchange_methods,
};
