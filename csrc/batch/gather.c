/* Copies some workers' rows out of the block into the new arrays of a batch. */
#include "core.h"

typedef struct {
    Py_buffer source;
    PyArray_Descr *dtype;
    int ndim;
    npy_intp shape[NPY_MAXDIMS];
    Py_ssize_t row_bytes;
} Field;

/* The order of Batch's first fields. */
enum { OBS, REWARDS, TERMINATED, TRUNCATED, FINAL_OBS };

typedef struct {
    PyObject_HEAD
    Split split;
    Py_ssize_t num_fields;
    Field *fields;
} Gatherer;

/* final_obs is zero outside the few rows that ended, and fresh zeros cost less than a copy. */
static void copy_endings(Gatherer *self, Span span, char *dst) {
    const Field *field = &self->fields[FINAL_OBS];
    const npy_bool *terminated = self->fields[TERMINATED].source.buf;
    const npy_bool *truncated = self->fields[TRUNCATED].source.buf;
    for (Py_ssize_t row = span.start; row < span.start + span.count;
         row++, dst += field->row_bytes) {
        if (terminated[row] | truncated[row]) {
            memcpy(dst, (char *)field->source.buf + row * field->row_bytes, field->row_bytes);
        }
    }
}

static PyObject *gather_field(Gatherer *self, Py_ssize_t f, PyObject *workers, Py_ssize_t rows) {
    Field *field = &self->fields[f];
    field->shape[0] = rows;
    Py_INCREF(field->dtype);
    PyObject *array = f == FINAL_OBS
                          ? PyArray_Zeros(field->ndim, field->shape, field->dtype, 0)
                          : PyArray_SimpleNewFromDescr(field->ndim, field->shape, field->dtype);
    if (!array) return NULL;
    char *dst = PyArray_DATA((PyArrayObject *)array);
    for (Py_ssize_t w = 0; w < PyTuple_GET_SIZE(workers); w++) {
        Span span = split_span(self->split, workers, w);
        if (f == FINAL_OBS) {
            copy_endings(self, span, dst);
        } else {
            memcpy(dst, (char *)field->source.buf + span.start * field->row_bytes,
                   span.count * field->row_bytes);
        }
        dst += span.count * field->row_bytes;
    }
    return array;
}

static PyObject *gatherer_gather(Gatherer *self, PyObject *workers) {
    Py_ssize_t rows = split_total(self->split, workers);
    PyObject *arrays = rows < 0 ? NULL : PyTuple_New(self->num_fields);
    for (Py_ssize_t f = 0; arrays && f < self->num_fields; f++) {
        PyObject *array = gather_field(self, f, workers, rows);
        if (array) {
            PyTuple_SET_ITEM(arrays, f, array);
        } else {
            Py_CLEAR(arrays);
        }
    }
    return arrays;
}

static int add_field(Gatherer *self, Py_ssize_t f, PyObject *source) {
    Field *field = &self->fields[f];
    PyArrayObject *array = (PyArrayObject *)source;
    if (!PyArray_Check(source) || !PyArray_ISNUMBER(array) || PyArray_NDIM(array) < 1 ||
        PyArray_DIM(array, 0) != self->split.rows ||
        ((f == TERMINATED || f == TRUNCATED) && PyArray_NBYTES(array) != self->split.rows)) {
        PyErr_Format(PyExc_ValueError, "field %zd is not an array with one entry a row", f);
        return -1;
    }
    field->dtype = (PyArray_Descr *)Py_NewRef(PyArray_DESCR(array));
    field->ndim = PyArray_NDIM(array);
    memcpy(field->shape, PyArray_DIMS(array), field->ndim * sizeof(npy_intp));
    field->row_bytes = PyArray_NBYTES(array) / self->split.rows;
    return pin(source, PyArray_NBYTES(array), &field->source);
}

static PyObject *gatherer_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *sources;
    Split split;
    if (!PyArg_ParseTuple(args, "O!nn", &PyTuple_Type, &sources, &split.rows, &split.per_worker) ||
        split_check(split) < 0) {
        return NULL;
    }
    Gatherer *self = (Gatherer *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->split = split;
    if (!(self->fields = PyMem_Calloc(PyTuple_GET_SIZE(sources) + 1, sizeof(Field)))) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    self->num_fields = PyTuple_GET_SIZE(sources);
    for (Py_ssize_t f = 0; self && f < PyTuple_GET_SIZE(sources); f++) {
        if (add_field(self, f, PyTuple_GET_ITEM(sources, f)) < 0) Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static void gatherer_dealloc(Gatherer *self) {
    for (Py_ssize_t f = 0; f < self->num_fields; f++) {
        PyBuffer_Release(&self->fields[f].source);
        Py_XDECREF(self->fields[f].dtype);
    }
    PyMem_Free(self->fields);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef gatherer_methods[] = {
    {"gather", METHOD(gatherer_gather), METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject GathererType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "vecenv._C.Gatherer",
    .tp_basicsize = sizeof(Gatherer),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = gatherer_new,
    .tp_dealloc = (destructor)gatherer_dealloc,
    .tp_methods = gatherer_methods,
};
