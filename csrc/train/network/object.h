/* _C.Network, for the collector, which acts with it. */
#ifndef VECENV_NETWORK_OBJECT_H
#define VECENV_NETWORK_OBJECT_H

#include "train/binding.h"

#include "network.h"

typedef struct {
    PyObject_HEAD
    Network net;
    PoolObject *threads;
    PyObject *parts; /* which holds each mean image */
    Py_buffer weights, gradient, mean, square;
    const void **inputs;
} NetworkObject;

/* NumPy's number for the type of a part's entries. */
static inline int input_type(const Part *part) {
    if (reads_floats(part)) return NPY_FLOAT;
    return part->item_bytes == 1 ? NPY_UINT8 : part->item_bytes == 2 ? NPY_INT16 : NPY_INT32;
}

/* ---- parts.c. Each of these sets an error if it fails. ---- */

#define MAX_SIZE (1 << 30) /* of any one dimension, and of a sample's floats in any layer */

static inline bool is_size(Size value, Size least) {
    return value >= least && value <= MAX_SIZE;
}

/* A tuple of positive numbers as a new array. `total` gets their sum. */
int32_t *read_counts(PyObject *counts, Size *total);
void read_part(const Network *net, PyObject *given, Part *part);

#endif
