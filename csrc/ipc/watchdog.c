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
#define GRACE_MS 1500

static void *watch(void *parent) {
    while (getppid() == (pid_t)(intptr_t)parent) poll(NULL, 0, POLL_MS);
    kill(getpid(), SIGTERM); /* lets the worker close its envs, if it can */
    poll(NULL, 0, GRACE_MS);
    kill(-getpid(), SIGKILL); /* the worker leads a process group, which its envs' children share */
    return NULL;
}

PyObject *start_watchdog(PyObject *Py_UNUSED(module), PyObject *args) {
    int parent;
    if (!PyArg_ParseTuple(args, "i", &parent)) return NULL;
    /* The thread inherits a full signal mask, so signals go to a thread that can act on them. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int error = pthread_create(&thread, NULL, watch, (void *)(intptr_t)parent);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) {
        errno = error;
        return PyErr_SetFromErrno(PyExc_OSError);
    }
    pthread_detach(thread);
    Py_RETURN_NONE;
}
