/* Signalling between the parent and its workers, through shared counters.
 *
 * A worker has at most one request outstanding and answers each once: it is busy while its
 * `requests` differs from its `replies`. Either may carry a message, whose length is published here
 * and whose bytes lie in a file (vecenv/backends/process/files.py).
 *
 * A waiter spins for a bounded time, then says that it sleeps, checks once more, and blocks in poll
 * on a pipe. A waker publishes, then writes to the pipe only if the other sleeps. Each side thus
 * stores one word and loads the other's, all sequentially consistent, so at least one of them sees
 * the other's store and no wake-up is lost. A byte that comes too late only causes an extra check.
 */
#include "ipc/channel.h"

#include "cache_line.h"
#include "clock.h"

#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <unistd.h>

#define AWAKE UINT64_MAX
/* The longest that a waiter holds its core. Whatever else is running, the scheduler may have put
 * the other side on this same core. */
#define HOLD_NS 10000
#define SHORT_STEP_NS 100000 /* a parent with no core of its own spins only for shorter steps */

/* Each line has one writer, so that a spinning reader does not slow the other words down. */
typedef struct {
    alignas(CACHE_LINE) _Atomic uint64_t requests; /* written by the parent */
    int64_t request_bytes;
    alignas(CACHE_LINE) _Atomic uint64_t replies; /* written by the worker */
    int64_t reply_bytes;
    uint64_t sequence; /* this reply's place among all the workers' replies */
    bool urgent;       /* the parent should wake now, however many replies it wanted */
    alignas(CACHE_LINE) _Atomic uint32_t sleeping;
} Slot;

typedef struct {
    alignas(CACHE_LINE) _Atomic uint64_t next_sequence;
    _Atomic int64_t busy;       /* workers with a request; only a hint for the spinning */
    _Atomic uint64_t completed; /* replies so far, from all workers */
    _Atomic uint64_t wake_at;   /* the `completed` that the sleeping parent waits for, or AWAKE */
    alignas(CACHE_LINE) _Atomic uint32_t stop;
    Slot slots[];
} Control;

_Static_assert(ATOMIC_LLONG_LOCK_FREE == 2, "atomics shared between processes must be lock-free");

typedef struct {
    int64_t nanoseconds; /* the longest that a waiter spins */
    int cores;
    bool crowded; /* more processes than cores: give the core away rather than hold it */
} Spin;

static void relax(Spin spin, int64_t spun) {
    if (spin.crowded || spun > HOLD_NS) {
        sched_yield();
        return;
    }
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

/* The pipes do not block. A full one already holds a wake-up, so a failed write loses nothing. */
static void wake(int fd) {
    while (write(fd, "", 1) < 0 && errno == EINTR) {
    }
}

/* False if a signal ended the sleep. */
static bool sleep_on(int fd, int milliseconds) {
    struct pollfd pipe_end = {.fd = fd, .events = POLLIN};
    char bytes[64];
    int ready = poll(&pipe_end, 1, milliseconds);
    return ready == 0 || (ready > 0 && (read(fd, bytes, sizeof bytes) > 0 || errno == EAGAIN));
}

/* Pin `memory` and return how many workers' slots it holds, or -1. */
static Py_ssize_t pin_control(PyObject *memory, Py_buffer *view) {
    if (pin(memory, -1, view) < 0) return -1;
    if ((uintptr_t)view->buf % CACHE_LINE || view->len < (Py_ssize_t)sizeof(Control)) {
        PyErr_SetString(PyExc_ValueError, "the control block is too small or not aligned");
        return -1;
    }
    return (view->len - sizeof(Control)) / sizeof(Slot);
}

PyObject *control_bytes(PyObject *Py_UNUSED(module), PyObject *num_workers) {
    Py_ssize_t count = as_index(num_workers, INT32_MAX);
    return count < 0 ? NULL : PyLong_FromSize_t(sizeof(Control) + count * sizeof(Slot));
}

/* ---- the parent's end ---- */

typedef struct {
    int wake_fd;
    bool pending;  /* its reply has not been collected */
    int64_t since; /* when the parent first waited for this reply; 0 before that */
} Peer;

struct ParentChannel {
    PyObject_HEAD
    Py_buffer memory;
    Control *control;
    Py_ssize_t num_workers;
    int wake_fd;
    Spin spin;
    int64_t last_wait; /* how long it took, in nanoseconds */
    Peer *peers;
    Reply *replies; /* room for what channel_wait returns */
};

static bool has_replied(ParentChannel *self, Py_ssize_t w) {
    Slot *slot = &self->control->slots[w];
    return self->peers[w].pending && slot->replies == slot->requests;
}

/* How many more replies are needed; none once one of them is urgent. */
static Py_ssize_t missing(ParentChannel *self, Py_ssize_t need) {
    for (Py_ssize_t w = 0; w < self->num_workers; w++) {
        if (!has_replied(self, w)) continue;
        if (self->control->slots[w].urgent || --need <= 0) return 0;
    }
    return need;
}

static void await_replies(ParentChannel *self, Py_ssize_t need, int64_t start, int milliseconds) {
    Control *control = self->control;
    /* With no core of its own, a parent that yields waits out a worker's whole step, while one that
     * sleeps is woken at once. So it then spins only while steps have been short. */
    int64_t limit = self->spin.nanoseconds;
    if (self->spin.crowded)
        limit = self->last_wait < SHORT_STEP_NS ? Py_MIN(limit, SHORT_STEP_NS) : 0;
    for (int64_t spun = 0; spun < limit; spun = now() - start) {
        relax(self->spin, spun);
        if (!missing(self, need)) return;
    }
    int64_t left;
    bool undisturbed = true;
    while (undisturbed && (left = milliseconds - (now() - start) / 1000000) > 0) {
        /* Read before the count: a worker that the count misses adds to `completed` later. */
        uint64_t completed = control->completed;
        Py_ssize_t count = missing(self, need);
        if (!count) break;
        control->wake_at = completed + count;
        if (!missing(self, need)) break;
        if (control->completed < completed + count)
            undisturbed = sleep_on(self->wake_fd, (int)left);
    }
    control->wake_at = AWAKE;
}

static int by_sequence(const void *a, const void *b) {
    uint64_t x = ((const Reply *)a)->sequence, y = ((const Reply *)b)->sequence;
    return (x > y) - (x < y);
}

Py_ssize_t channel_wait(ParentChannel *self, Py_ssize_t need, int milliseconds,
                        const Reply **replies) {
    int64_t start = now();
    for (Py_ssize_t w = 0; w < self->num_workers; w++) {
        if (!self->peers[w].since) self->peers[w].since = start;
    }
    if (missing(self, need)) {
        Py_BEGIN_ALLOW_THREADS
        await_replies(self, need, start, milliseconds);
        self->last_wait = now() - start;
        Py_END_ALLOW_THREADS
    }
    if (PyErr_CheckSignals() < 0) return -1;
    Py_ssize_t count = 0;
    for (Py_ssize_t w = 0; w < self->num_workers; w++) {
        const Slot *slot = &self->control->slots[w];
        if (has_replied(self, w))
            self->replies[count++] = (Reply){slot->sequence, w, slot->reply_bytes};
    }
    if (count > 1) qsort(self->replies, count, sizeof(Reply), by_sequence);
    *replies = self->replies;
    return count;
}

int channel_accept(ParentChannel *self, Py_ssize_t w, PyObject *ready) {
    self->peers[w].pending = false;
    PyObject *worker = PyLong_FromSsize_t(w);
    int status = worker ? PyList_Append(ready, worker) : -1;
    Py_XDECREF(worker);
    return status;
}

static PyObject *parent_wait(ParentChannel *self, PyObject *const *args, Py_ssize_t nargs) {
    Py_ssize_t need, milliseconds;
    if (check_nargs(nargs, 3) < 0 || (need = as_index(args[0], self->num_workers + 1)) < 0 ||
        (milliseconds = as_index(args[2], INT32_MAX)) < 0) {
        return NULL;
    }
    if (!PyList_Check(args[1])) return PyErr_Format(PyExc_TypeError, "ready must be a list");
    const Reply *replies;
    Py_ssize_t count = channel_wait(self, need, (int)milliseconds, &replies);
    PyObject *messages = count < 0 ? NULL : PyList_New(0);
    for (Py_ssize_t k = 0; messages && k < count; k++) {
        long long length = replies[k].message_bytes;
        PyObject *item = length ? Py_BuildValue("nL", replies[k].worker, length) : NULL;
        if (channel_accept(self, replies[k].worker, args[1]) < 0 ||
            (length && (!item || PyList_Append(messages, item) < 0))) {
            Py_CLEAR(messages);
        }
        Py_XDECREF(item);
    }
    return messages;
}

int channel_post(ParentChannel *self, PyObject *workers, Py_ssize_t message_bytes) {
    if (!PyTuple_Check(workers)) {
        PyErr_SetString(PyExc_TypeError, "workers must be a tuple");
        return -1;
    }
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(workers); i++) {
        Py_ssize_t w = as_index(PyTuple_GET_ITEM(workers, i), self->num_workers);
        if (w < 0) return -1;
        Slot *slot = &self->control->slots[w];
        self->peers[w].pending = true;
        self->peers[w].since = 0;
        self->control->busy++;
        slot->request_bytes = message_bytes;
        slot->requests++;
        if (slot->sleeping) wake(self->peers[w].wake_fd);
    }
    return 0;
}

static PyObject *parent_post(ParentChannel *self, PyObject *const *args, Py_ssize_t nargs) {
    Py_ssize_t message_bytes;
    if (check_nargs(nargs, 2) < 0 || (message_bytes = as_index(args[1], PY_SSIZE_T_MAX)) < 0 ||
        channel_post(self, args[0], message_bytes) < 0) {
        return NULL;
    }
    Py_RETURN_NONE;
}

static PyObject *parent_pending(ParentChannel *self, PyObject *Py_UNUSED(ignored)) {
    PyObject *waits = PyDict_New();
    for (Py_ssize_t w = 0; waits && w < self->num_workers; w++) {
        Peer *peer = &self->peers[w];
        if (!peer->pending) continue;
        bool waiting = peer->since && !has_replied(self, w);
        PyObject *worker = PyLong_FromSsize_t(w);
        PyObject *seconds = PyFloat_FromDouble(waiting ? (now() - peer->since) / 1e9 : 0);
        if (!worker || !seconds || PyDict_SetItem(waits, worker, seconds) < 0) Py_CLEAR(waits);
        Py_XDECREF(worker);
        Py_XDECREF(seconds);
    }
    return waits;
}

static PyObject *parent_forget(ParentChannel *self, PyObject *worker) {
    Py_ssize_t w = as_index(worker, self->num_workers);
    if (w < 0) return NULL;
    self->control->busy -= self->peers[w].pending;
    self->peers[w].pending = false;
    memset(&self->control->slots[w], 0, sizeof(Slot));
    Py_RETURN_NONE;
}

static PyObject *parent_stop(ParentChannel *self, PyObject *Py_UNUSED(ignored)) {
    self->control->stop = true;
    for (Py_ssize_t w = 0; w < self->num_workers; w++) wake(self->peers[w].wake_fd);
    Py_RETURN_NONE;
}

static int parent_prepare(ParentChannel *self, PyObject *memory, PyObject *wake_fds) {
    Py_ssize_t slots = pin_control(memory, &self->memory), count = PyTuple_GET_SIZE(wake_fds);
    if (slots < 0 || check_index(count - 1, slots) < 0) return -1;
    self->control = self->memory.buf;
    self->control->wake_at = AWAKE;
    self->peers = PyMem_Calloc(count, sizeof(Peer));
    self->replies = PyMem_Calloc(count, sizeof(Reply));
    if (!self->peers || !self->replies) {
        PyErr_NoMemory();
        return -1;
    }
    self->num_workers = count;
    for (Py_ssize_t w = 0; w < count; w++) {
        if ((self->peers[w].wake_fd = (int)as_index(PyTuple_GET_ITEM(wake_fds, w), INT32_MAX)) < 0)
            return -1;
    }
    return 0;
}

static PyObject *parent_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *memory, *wake_fds;
    int wake_fd, cores, crowded;
    long long spin;
    if (!PyArg_ParseTuple(args, "OiO!Lip", &memory, &wake_fd, &PyTuple_Type, &wake_fds, &spin,
                          &cores, &crowded)) {
        return NULL;
    }
    ParentChannel *self = (ParentChannel *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->wake_fd = wake_fd;
    self->spin = (Spin){spin, cores, crowded};
    if (parent_prepare(self, memory, wake_fds) < 0) Py_CLEAR(self);
    return (PyObject *)self;
}

static void parent_dealloc(ParentChannel *self) {
    PyBuffer_Release(&self->memory);
    PyMem_Free(self->peers);
    PyMem_Free(self->replies);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef parent_methods[] = {
    {"post", METHOD(parent_post), METH_FASTCALL, NULL},
    {"wait", METHOD(parent_wait), METH_FASTCALL, NULL},
    {"pending", METHOD(parent_pending), METH_NOARGS, NULL},
    {"forget", METHOD(parent_forget), METH_O, NULL},
    {"stop", METHOD(parent_stop), METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject ParentChannelType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "vecenv._C.ParentChannel",
    .tp_basicsize = sizeof(ParentChannel),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = parent_new,
    .tp_dealloc = (destructor)parent_dealloc,
    .tp_methods = parent_methods,
};

/* ---- a worker's end ---- */

typedef struct {
    PyObject_HEAD
    Py_buffer memory;
    Control *control;
    Slot *slot;
    int wake_fd, parent_wake_fd;
    Spin spin;
} WorkerChannel;

static bool has_request_or_stop(WorkerChannel *self) {
    return self->slot->requests != self->slot->replies || self->control->stop;
}

static void await_request(WorkerChannel *self) {
    /* Spinning keeps a core awake, which is of no use if other workers are queuing for it. */
    const int64_t start = now();
    const int64_t limit = self->control->busy < self->spin.cores ? self->spin.nanoseconds : 0;
    for (int64_t spun = 0; spun < limit; spun = now() - start) {
        relax(self->spin, spun);
        if (has_request_or_stop(self)) return;
    }
    self->slot->sleeping = true;
    while (!has_request_or_stop(self) && sleep_on(self->wake_fd, -1)) {
    }
    self->slot->sleeping = false;
}

static PyObject *worker_wait(WorkerChannel *self, PyObject *Py_UNUSED(ignored)) {
    while (!has_request_or_stop(self)) {
        Py_BEGIN_ALLOW_THREADS
        await_request(self);
        Py_END_ALLOW_THREADS
        if (PyErr_CheckSignals() < 0) return NULL;
    }
    return PyLong_FromLongLong(self->control->stop ? -1 : self->slot->request_bytes);
}

static PyObject *worker_reply(WorkerChannel *self, PyObject *const *args, Py_ssize_t nargs) {
    Py_ssize_t message_bytes;
    if (check_nargs(nargs, 2) < 0 || (message_bytes = as_index(args[0], PY_SSIZE_T_MAX)) < 0)
        return NULL;
    Control *control = self->control;
    bool urgent = args[1] == Py_True;
    self->slot->reply_bytes = message_bytes;
    self->slot->urgent = urgent;
    self->slot->sequence = control->next_sequence++;
    self->slot->replies++;
    control->busy--;
    uint64_t completed = ++control->completed, wake_at = control->wake_at;
    if (wake_at != AWAKE && (urgent || completed >= wake_at)) wake(self->parent_wake_fd);
    Py_RETURN_NONE;
}

static PyObject *worker_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *memory;
    Py_ssize_t index, slots;
    int wake_fd, parent_wake_fd, cores, crowded;
    long long spin;
    if (!PyArg_ParseTuple(args, "OniiLip", &memory, &index, &wake_fd, &parent_wake_fd, &spin,
                          &cores, &crowded)) {
        return NULL;
    }
    WorkerChannel *self = (WorkerChannel *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    if ((slots = pin_control(memory, &self->memory)) < 0 || check_index(index, slots) < 0) {
        Py_DECREF(self);
        return NULL;
    }
    self->control = self->memory.buf;
    self->slot = &self->control->slots[index];
    self->wake_fd = wake_fd;
    self->parent_wake_fd = parent_wake_fd;
    self->spin = (Spin){spin, cores, crowded};
    return (PyObject *)self;
}

static void worker_dealloc(WorkerChannel *self) {
    PyBuffer_Release(&self->memory);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef worker_methods[] = {
    {"wait", METHOD(worker_wait), METH_NOARGS, NULL},
    {"reply", METHOD(worker_reply), METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject WorkerChannelType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "vecenv._C.WorkerChannel",
    .tp_basicsize = sizeof(WorkerChannel),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = worker_new,
    .tp_dealloc = (destructor)worker_dealloc,
    .tp_methods = worker_methods,
};
