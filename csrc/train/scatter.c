/* `stored[places] = values` for several arrays in one call: a step of vecenv/train/storage.py. */
#include "core.h"

static inline void copy_rows(char *to, const char *from, const int64_t *places, npy_intp count,
                             size_t bytes) {
    for (npy_intp k = 0; k < count; k++) memcpy(to + places[k] * bytes, from + k * bytes, bytes);
}

static int scatter_one(PyObject *target, PyObject *source, const int64_t *places, npy_intp count,
                       uint64_t last) {
    PyArrayObject *stored = (PyArrayObject *)target;
    if (!PyArray_Check(target) || !PyArray_ISCARRAY(stored) || !PyArray_ISNUMBER(stored) ||
        PyArray_NDIM(stored) < 2 ||
        last >= (uint64_t)(PyArray_DIM(stored, 0) * PyArray_DIM(stored, 1))) {
        PyErr_SetString(PyExc_ValueError, "scatter's places are not in a (segments, steps) array");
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
    if (!fits) PyErr_SetString(PyExc_ValueError, "scatter needs a value for each place");
    return fits ? 0 : -1;
}

PyObject *scatter(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t nargs) {
    if (check_nargs(nargs, 3) < 0) return NULL;
    PyArrayObject *array = (PyArrayObject *)args[0];
    if (!PyArray_Check(array) || !PyArray_ISCARRAY_RO(array) ||
        !PyArray_EquivTypenums(PyArray_TYPE(array), NPY_INT64) || !PyTuple_Check(args[1]) ||
        !PyTuple_Check(args[2]) || PyTuple_GET_SIZE(args[1]) != PyTuple_GET_SIZE(args[2])) {
        return PyErr_Format(PyExc_TypeError, "scatter needs int64 places and two equal tuples");
    }
    const int64_t *places = PyArray_DATA(array);
    const npy_intp count = PyArray_SIZE(array);
    uint64_t last = 0;
    for (npy_intp k = 0; k < count; k++) last = Py_MAX(last, (uint64_t)places[k]);
    for (Py_ssize_t k = 0; k < PyTuple_GET_SIZE(args[1]); k++) {
        PyObject *target = PyTuple_GET_ITEM(args[1], k), *source = PyTuple_GET_ITEM(args[2], k);
        if (scatter_one(target, source, places, count, last) < 0) return NULL;
    }
    Py_RETURN_NONE;
}
