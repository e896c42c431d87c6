/* _C.Network, for the collector, which acts with it. */
#ifndef VECENV_NETWORK_OBJECT_H
#define VECENV_NETWORK_OBJECT_H

#include "train/binding.h"

#include "network.h"

typedef struct {
    PyObject_HEAD
    Network net;
    PoolObject *threads;
    Py_buffer weights, gradient, mean, square;
    const void **inputs;
} NetworkObject;

/* NumPy's number for the type of a part's entries. */
static inline int input_type(const Part *part) {
    if (part->kind == INPUT_VECTOR) return NPY_FLOAT;
    return part->item_bytes == 1 ? NPY_UINT8 : part->item_bytes == 2 ? NPY_INT16 : NPY_INT32;
}

#endif
