/* Writes a step of several arrays to each row's open segment. It is the C of
 * vecenv/train/collect/storage.py. */
#include "core.h"

static inline void copy_rows(char *to, const char *from, const int64_t *places, npy_intp count,
                             size_t bytes) {
    for (npy_intp k = 0; k < count; k++) memcpy(to + places[k] * bytes, from + k * bytes, bytes);
}

static int scatter(PyObject *target, PyObject *source, const int64_t *places, npy_intp count,
                   uint64_t last) {
    PyArrayObject *stored = (PyArrayObject *)target;
    if (!PyArray_Check(target) || !PyArray_ISCARRAY(stored) || !PyArray_ISNUMBER(stored) ||
        PyArray_NDIM(stored) < 2 ||
        last >= (uint64_t)(PyArray_DIM(stored, 0) * PyArray_DIM(stored, 1))) {
        PyErr_SetString(PyExc_ValueError, "the places are not in a (segments, steps) array");
        return -1;
    }
    const npy_intp bytes = PyArray_NBYTES(stored) / PyArray_DIM(stored, 0) / PyArray_DIM(stored, 1);
    PyArray_Descr *dtype = (PyArray_Descr *)Py_NewRef(PyArray_DESCR(stored));
    PyArrayObject *values = (PyArrayObject *)PyArray_FromAny(
        source, dtype, 0, 0, NPY_ARRAY_CARRAY_RO | NPY_ARRAY_FORCECAST, NULL);
    if (!values) return -1;
    char *to = PyArray_DATA(stored);
    const char *from = PyArray_DATA(values);
    bool fits = PyArray_NBYTES(values) == count * bytes;
    /* A constant size is one move, not a call. */
    switch (fits ? bytes : 0) {
    case 0: break;
    case 1: copy_rows(to, from, places, count, 1); break;
    case 4: copy_rows(to, from, places, count, 4); break;
    case 8: copy_rows(to, from, places, count, 8); break;
    case 16: copy_rows(to, from, places, count, 16); break;
    default: copy_rows(to, from, places, count, bytes);
    }
    Py_DECREF(values);
    if (!fits) PyErr_SetString(PyExc_ValueError, "there must be a value for each row");
    return fits ? 0 : -1;
}

static bool is_indices(PyObject *object) {
    PyArrayObject *array = (PyArrayObject *)object;
    return PyArray_Check(object) && PyArray_ISCARRAY_RO(array) &&
           PyArray_EquivTypenums(PyArray_TYPE(array), NPY_INT64);
}

enum { STARTS, FILLED, IDS, STORED, VALUES, NUM_ARGUMENTS };

/* Write to each row's next step and count it, or to its last. Returns the most that one has. */
static PyObject *write_step(PyObject *const *args, Py_ssize_t nargs, bool next) {
    if (check_nargs(nargs, NUM_ARGUMENTS) < 0) return NULL;
    PyArrayObject *const *arrays = (PyArrayObject *const *)args;
    if (!is_indices(args[STARTS]) || !is_indices(args[FILLED]) || !is_indices(args[IDS]) ||
        !PyArray_ISWRITEABLE(arrays[FILLED]) ||
        !PyArray_SAMESHAPE(arrays[STARTS], arrays[FILLED]) || !PyTuple_Check(args[STORED]) ||
        !PyTuple_Check(args[VALUES]) ||
        PyTuple_GET_SIZE(args[STORED]) != PyTuple_GET_SIZE(args[VALUES])) {
        return PyErr_Format(PyExc_TypeError, "a step needs int64 indices and two equal tuples");
    }
    const int64_t *starts = PyArray_DATA(arrays[STARTS]), *ids = PyArray_DATA(arrays[IDS]);
    int64_t *filled = PyArray_DATA(arrays[FILLED]), most = 0;
    const npy_intp rows = PyArray_SIZE(arrays[STARTS]), count = PyArray_SIZE(arrays[IDS]);
    for (npy_intp k = 0; k < count; k++) {
        if ((uint64_t)ids[k] >= (uint64_t)rows)
            return PyErr_Format(PyExc_ValueError, "no such row");
    }
    int64_t *places = PyMem_New(int64_t, count);
    if (!places) return PyErr_NoMemory();
    uint64_t last = 0;
    for (npy_intp k = 0; k < count; k++) {
        const int64_t steps = filled[ids[k]] + next;
        places[k] = starts[ids[k]] + Py_MAX(steps - 1, 0);
        last = Py_MAX(last, (uint64_t)places[k]);
        most = Py_MAX(most, steps);
    }
    int status = 0;
    for (Py_ssize_t k = 0; status == 0 && k < PyTuple_GET_SIZE(args[STORED]); k++) {
        PyObject *stored = PyTuple_GET_ITEM(args[STORED], k);
        status = scatter(stored, PyTuple_GET_ITEM(args[VALUES], k), places, count, last);
    }
    PyMem_Free(places);
    if (status < 0) return NULL;
    for (npy_intp k = 0; next && k < count; k++) filled[ids[k]]++;
    return PyLong_FromLongLong(most);
}

PyObject *append_step(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t nargs) {
    return write_step(args, nargs, true);
}

PyObject *amend_step(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t nargs) {
    return write_step(args, nargs, false);
}
