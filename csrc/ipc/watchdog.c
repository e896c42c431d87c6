/* Ends a worker whose parent has gone, even while an env holds the GIL.
 *
 * PR_SET_PDEATHSIG would not do: it fires when the *thread* that started the worker ends.
 */
#include "core.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <unistd.h>

#define POLL_MS 250
#define GRACE_MS 1500 /* for the worker to begin closing its envs, and then to exit */

static struct {
    pid_t parent;
    Py_buffer closing; /* see `closing_env` in vecenv/backends/process/child.py */
    double close_timeout;
} watched;

/* `closing` is 0 until the worker closes its first env, and INT64_MAX once it has closed all. */
static double patience_ms(int64_t closing) {
    return closing > 0 && closing < INT64_MAX ? 1000 * watched.close_timeout : GRACE_MS;
}

static void *watch(void *Py_UNUSED(ignored)) {
    while (getppid() == watched.parent) poll(NULL, 0, POLL_MS);
    kill(getpid(), SIGTERM); /* lets the worker close its envs, if it can */
    int64_t closing = 0;
    double waited_ms = 0; /* since the worker last made progress */
    while (waited_ms < patience_ms(closing)) {
        poll(NULL, 0, POLL_MS);
        const int64_t latest = __atomic_load_n((int64_t *)watched.closing.buf, __ATOMIC_RELAXED);
        waited_ms = latest == closing ? waited_ms + POLL_MS : 0;
        closing = latest;
    }
    kill(-getpid(), SIGKILL); /* the worker leads a process group, which its envs' children share */
    return NULL;
}

PyObject *start_watchdog(PyObject *Py_UNUSED(module), PyObject *args) {
    int parent;
    PyObject *closing;
    if (!PyArg_ParseTuple(args, "iOd", &parent, &closing, &watched.close_timeout) ||
        pin(closing, sizeof(int64_t), &watched.closing) < 0) {
        return NULL;
    }
    watched.parent = parent;
    /* The thread inherits a full signal mask, so signals go to a thread that can act on them. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int error = pthread_create(&thread, NULL, watch, NULL);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) {
        errno = error;
        return PyErr_SetFromErrno(PyExc_OSError);
    }
    pthread_detach(thread);
    Py_RETURN_NONE;
}
