/* The parent's end of channel.c, for exchange.c. Each returns -1 with an error set on failure. */
#ifndef VECENV_CHANNEL_H
#define VECENV_CHANNEL_H

#include "core.h"

typedef struct ParentChannel ParentChannel;

typedef struct {
    uint64_t sequence; /* its place among all the workers' replies */
    Py_ssize_t worker;
    int64_t message_bytes;
} Reply;

/* Send a request to each of a tuple of workers. One of 0 bytes asks for a step. */
int channel_post(ParentChannel *self, PyObject *workers, Py_ssize_t message_bytes);
/* Wait for `need` replies, or less on a signal or after the time. Returns how many there are, and
 * points at them, the earliest first. Each is reported again until it is accepted. */
Py_ssize_t channel_wait(ParentChannel *self, Py_ssize_t need, int milliseconds,
                        const Reply **replies);
/* Append the worker to the list `ready`. */
int channel_accept(ParentChannel *self, Py_ssize_t worker, PyObject *ready);

#endif
