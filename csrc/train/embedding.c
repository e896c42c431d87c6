/* Sums of embedding rows over groups of byte ids, and their gradient.
 *
 * A grid has very many ids and very few table rows, for which torch's embedding_bag spends longer
 * sorting than the rest of the encoder takes. vecenv/train/model/encoders.py states the shapes.
 */
#include "core.h"

enum { IDS, OFFSETS, TABLE, SUMS, NUM_ARRAYS };

#define CHUNK 8

/* Through a copy of fixed size, which the compiler keeps in vector registers. */
static inline void add_row(float *to, const float *from, npy_intp size) {
    npy_intp k = 0;
    for (; k + CHUNK <= size; k += CHUNK) {
        float chunk[CHUNK];
        for (int j = 0; j < CHUNK; j++) chunk[j] = to[k + j] + from[k + j];
        for (int j = 0; j < CHUNK; j++) to[k + j] = chunk[j];
    }
    for (; k < size; k++) to[k] += from[k];
}

/* Inlined, so that each call with constant sizes becomes a loop of its own. */
static inline __attribute__((always_inline)) bool sum_rows(PyArrayObject **a, npy_intp columns,
                                                           npy_intp size, bool backward) {
    npy_intp groups = PyArray_DIM(a[IDS], 0), rows = PyArray_DIM(a[TABLE], 0);
    const uint8_t *id = PyArray_DATA(a[IDS]);
    const uint64_t *offsets = PyArray_DATA(a[OFFSETS]);
    float *table = PyArray_DATA(a[TABLE]), *sum = PyArray_DATA(a[SUMS]);
    for (npy_intp group = 0; group < groups; group++, sum += size) {
        for (npy_intp column = 0; column < columns; column++) {
            uint64_t row = offsets[column] + *id++;
            if (row >= (uint64_t)rows) return false;
            if (backward) {
                add_row(table + row * size, sum, size);
            } else {
                add_row(sum, table + row * size, size);
            }
        }
    }
    return true;
}

static PyObject *run(PyObject *args, bool backward) {
    static const int types[] = {NPY_UINT8, NPY_INT64, NPY_FLOAT, NPY_FLOAT}, ranks[] = {2, 1, 2, 2};
    PyArrayObject *a[NUM_ARRAYS];
    if (!PyArg_ParseTuple(args, "O!O!O!O!", &PyArray_Type, &a[IDS], &PyArray_Type, &a[OFFSETS],
                          &PyArray_Type, &a[TABLE], &PyArray_Type, &a[SUMS])) {
        return NULL;
    }
    bool ok = true;
    for (int k = 0; k < NUM_ARRAYS; k++) {
        ok &= PyArray_TYPE(a[k]) == types[k] && PyArray_NDIM(a[k]) == ranks[k] &&
              PyArray_ISCARRAY(a[k]);
    }
    if (!ok || PyArray_DIM(a[IDS], 0) != PyArray_DIM(a[SUMS], 0) ||
        PyArray_DIM(a[IDS], 1) != PyArray_DIM(a[OFFSETS], 0) ||
        PyArray_DIM(a[TABLE], 1) != PyArray_DIM(a[SUMS], 1)) {
        return PyErr_Format(PyExc_ValueError, "embed's arrays do not agree in type or shape");
    }
    npy_intp columns = PyArray_DIM(a[IDS], 1), size = PyArray_DIM(a[TABLE], 1);
    if (size == CHUNK) { /* a grid's cells */
        ok = backward ? sum_rows(a, columns, CHUNK, true) : sum_rows(a, columns, CHUNK, false);
    } else {
        ok = sum_rows(a, columns, size, backward);
    }
    return ok ? Py_NewRef(Py_None) : PyErr_Format(PyExc_IndexError, "an id is outside its table");
}

PyObject *embed(PyObject *Py_UNUSED(module), PyObject *args) {
    return run(args, false);
}

PyObject *embed_backward(PyObject *Py_UNUSED(module), PyObject *args) {
    return run(args, true);
}
