/* Makes a Batch, with each field set by name: from copies of some workers' rows, or from views. */
#include "core.h"

typedef struct {
    PyObject *name;
    Py_buffer source;
    PyArray_Descr *dtype;
    int ndim;
    npy_intp shape[NPY_MAXDIMS];
    Py_ssize_t row_bytes;
    bool sparse; /* zero outside the few rows that are done: fresh zeros cost less than a copy */
} Field;

typedef struct {
    PyObject_HEAD
    PyTypeObject *batch_type;
    Split split;
    Py_ssize_t num_fields;
    Field *fields;
    Py_buffer terminated, truncated;
} Gatherer;

static void copy_done_rows(Gatherer *self, const Field *field, Span span, char *dst) {
    const npy_bool *terminated = self->terminated.buf, *truncated = self->truncated.buf;
    for (Py_ssize_t row = span.start; row < span.start + span.count;
         row++, dst += field->row_bytes) {
        if (terminated[row] | truncated[row]) {
            memcpy(dst, (char *)field->source.buf + row * field->row_bytes, field->row_bytes);
        }
    }
}

static PyObject *gather_field(Gatherer *self, Field *field, PyObject *workers, Py_ssize_t rows) {
    field->shape[0] = rows;
    Py_INCREF(field->dtype);
    PyObject *array = field->sparse
                          ? PyArray_Zeros(field->ndim, field->shape, field->dtype, 0)
                          : PyArray_SimpleNewFromDescr(field->ndim, field->shape, field->dtype);
    if (!array) return NULL;
    char *dst = PyArray_DATA((PyArrayObject *)array);
    for (Py_ssize_t w = 0; w < PyTuple_GET_SIZE(workers); w++) {
        Span span = split_span(self->split, workers, w);
        if (field->sparse) {
            copy_done_rows(self, field, span, dst);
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
    PyObject *batch = rows < 0 ? NULL : self->batch_type->tp_alloc(self->batch_type, 0);
    for (Py_ssize_t f = 0; batch && f < self->num_fields; f++) {
        PyObject *array = gather_field(self, &self->fields[f], workers, rows);
        if (!array || PyObject_SetAttr(batch, self->fields[f].name, array) < 0) Py_CLEAR(batch);
        Py_XDECREF(array);
    }
    return batch;
}

static PyObject *gatherer_wrap(Gatherer *self, PyObject *views) {
    if (!PyDict_Check(views)) return PyErr_Format(PyExc_TypeError, "views must be a dict");
    PyObject *batch = self->batch_type->tp_alloc(self->batch_type, 0), *name, *view;
    for (Py_ssize_t at = 0; batch && PyDict_Next(views, &at, &name, &view);) {
        if (PyObject_SetAttr(batch, name, view) < 0) Py_CLEAR(batch);
    }
    return batch;
}

static int add_field(Gatherer *self, PyObject *name, PyObject *source, PyObject *sparse_names) {
    PyArrayObject *array = (PyArrayObject *)source;
    if (!PyArray_Check(source) || !PyArray_ISNUMBER(array) || PyArray_NDIM(array) < 1 ||
        PyArray_DIM(array, 0) != self->split.rows) {
        PyErr_Format(PyExc_ValueError, "%R is not an array with one entry a row", name);
        return -1;
    }
    int sparse = PySequence_Contains(sparse_names, name);
    Field *field = &self->fields[self->num_fields++];
    field->name = Py_NewRef(name);
    field->sparse = sparse;
    field->dtype = (PyArray_Descr *)Py_NewRef(PyArray_DESCR(array));
    field->ndim = PyArray_NDIM(array);
    memcpy(field->shape, PyArray_DIMS(array), field->ndim * sizeof(npy_intp));
    field->row_bytes = PyArray_NBYTES(array) / self->split.rows;
    return sparse < 0 ? -1 : pin(source, PyArray_NBYTES(array), &field->source);
}

static int pin_flags(Gatherer *self, PyObject *sources, const char *name, Py_buffer *view) {
    PyObject *array = PyMapping_GetItemString(sources, name);
    int status = array ? pin(array, self->split.rows, view) : -1;
    Py_XDECREF(array);
    return status;
}

static int prepare(Gatherer *self, PyObject *args) {
    PyObject *batch_type, *sources, *sparse_names, *name, *source;
    if (!PyArg_ParseTuple(args, "O!O!O!nn", &PyType_Type, &batch_type, &PyDict_Type, &sources,
                          &PyTuple_Type, &sparse_names, &self->split.rows,
                          &self->split.per_worker) ||
        split_check(self->split) < 0 ||
        pin_flags(self, sources, "terminated", &self->terminated) < 0 ||
        pin_flags(self, sources, "truncated", &self->truncated) < 0) {
        return -1;
    }
    self->batch_type = (PyTypeObject *)Py_NewRef(batch_type);
    if (!(self->fields = PyMem_Calloc(PyDict_GET_SIZE(sources), sizeof(Field)))) {
        PyErr_NoMemory();
        return -1;
    }
    for (Py_ssize_t at = 0; PyDict_Next(sources, &at, &name, &source);) {
        if (add_field(self, name, source, sparse_names) < 0) return -1;
    }
    return 0;
}

static PyObject *gatherer_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    Gatherer *self = (Gatherer *)type->tp_alloc(type, 0);
    if (self && prepare(self, args) < 0) Py_CLEAR(self);
    return (PyObject *)self;
}

static void gatherer_dealloc(Gatherer *self) {
    for (Py_ssize_t f = 0; f < self->num_fields; f++) {
        PyBuffer_Release(&self->fields[f].source);
        Py_DECREF(self->fields[f].name);
        Py_DECREF(self->fields[f].dtype);
    }
    PyBuffer_Release(&self->terminated);
    PyBuffer_Release(&self->truncated);
    Py_XDECREF(self->batch_type);
    PyMem_Free(self->fields);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef gatherer_methods[] = {
    {"gather", METHOD(gatherer_gather), METH_O, NULL},
    {"wrap", METHOD(gatherer_wrap), METH_O, NULL},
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
