/* Makes a Batch, with each field set by name: from copies of some workers' rows, or from views. */
#include "core.h"

typedef struct {
    PyObject *name;
    PyObject *array; /* or None, which every batch then gets */
    Py_buffer source;
    Py_buffer by_worker; /* for a one-byte field: what the workers write, a padded row each */
    bool is_action_mask;
    bool writable; /* as a view */
    PyArray_Descr *dtype;
    int ndim;
    npy_intp shape[NPY_MAXDIMS];
    Py_ssize_t row_bytes;
    bool repeats; /* it has the array of the field before it, and so gets the same value */
    bool sparse;  /* zero outside the few rows that are done, so only those are copied */
} Field;

typedef struct {
    PyObject_HEAD
    PyTypeObject *batch_type;
    Split split;
    Py_ssize_t num_fields;
    Field *fields;
    Py_buffer terminated, truncated, has_action_mask;
    PyObject *views; /* for a tuple of workers, a tuple with a view of each field */
    PyObject *infos_name, *final_infos_name;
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

static PyObject *new_array(Field *field, Py_ssize_t rows) {
    PyObject *allocator = NULL;
    if (rows * field->row_bytes >= RECYCLED_BYTES && !(allocator = begin_recycling())) return NULL;
    field->shape[0] = rows;
    Py_INCREF(field->dtype);
    PyObject *array = field->sparse
                          ? PyArray_Zeros(field->ndim, field->shape, field->dtype, 0)
                          : PyArray_SimpleNewFromDescr(field->ndim, field->shape, field->dtype);
    return allocator ? end_recycling(allocator, array) : array;
}

static PyObject *gather_field(Gatherer *self, Field *field, PyObject *workers, Py_ssize_t rows) {
    PyObject *array = new_array(field, rows);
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

/* Bring the workers' one-byte fields together in the arrays that span all the rows. */
static void collect_bytes(Gatherer *self, Py_ssize_t worker, Span span) {
    const Py_ssize_t workers = split_workers(self->split);
    for (const Field *field = self->fields; field < self->fields + self->num_fields; field++) {
        if (!field->by_worker.buf) continue;
        const char *own = (char *)field->by_worker.buf + worker * (field->by_worker.len / workers);
        memcpy((char *)field->source.buf + span.start, own, span.count);
    }
}

static PyObject *view_of(const Field *field, Span span) {
    if (field->array == Py_None) Py_RETURN_NONE;
    PyObject *view = PySequence_GetSlice(field->array, span.start, span.start + span.count);
    if (view && !field->writable) PyArray_CLEARFLAGS((PyArrayObject *)view, NPY_ARRAY_WRITEABLE);
    return view;
}

/* A borrowed tuple with a view of each field. It is made once for each set of workers. */
static PyObject *views_of(Gatherer *self, PyObject *workers, Span span) {
    PyObject *views = PyDict_GetItemWithError(self->views, workers);
    if (views || PyErr_Occurred()) return views;
    if (!(views = PyTuple_New(self->num_fields))) return NULL;
    int status = 0;
    for (Py_ssize_t f = 0; status == 0 && f < self->num_fields; f++) {
        PyObject *view = view_of(&self->fields[f], span);
        PyTuple_SET_ITEM(views, f, view);
        if (!view) status = -1;
    }
    if (status == 0) status = PyDict_SetItem(self->views, workers, views);
    Py_DECREF(views);
    return status < 0 ? NULL : views;
}

/* Steals `value`, which may be NULL. On failure `batch` is cleared. */
static void set_field(PyObject **batch, PyObject *name, PyObject *value) {
    if (!value || PyObject_SetAttr(*batch, name, value) < 0) Py_CLEAR(*batch);
    Py_XDECREF(value);
}

PyObject *make_batch(PyObject *gatherer, PyObject *workers, bool copy) {
    Gatherer *self = (Gatherer *)gatherer;
    Span all = {0, split_total(self->split, workers)};
    if (all.count < 0) return NULL;
    for (Py_ssize_t w = 0; w < PyTuple_GET_SIZE(workers); w++) {
        Span span = split_span(self->split, workers, w);
        collect_bytes(self, span.start / self->split.per_worker, span);
        if (w == 0) all.start = span.start;
        const bool is_consecutive = span.start == all.start + w * self->split.per_worker;
        if (!is_consecutive) copy = true;
    }
    PyObject *views = NULL;
    if (!copy && !(views = views_of(self, workers, all))) return NULL;
    PyObject *batch = self->batch_type->tp_alloc(self->batch_type, 0);
    const bool masked = *(npy_bool *)self->has_action_mask.buf;
    PyObject *value = NULL; /* the batch keeps it alive */
    for (Py_ssize_t f = 0; batch && f < self->num_fields; f++) {
        Field *field = &self->fields[f];
        if (field->repeats) {
            Py_INCREF(value);
        } else if (field->array == Py_None || (field->is_action_mask && !masked)) {
            value = Py_NewRef(Py_None);
        } else if (views) {
            value = Py_NewRef(PyTuple_GET_ITEM(views, f));
        } else {
            value = gather_field(self, field, workers, all.count);
        }
        set_field(&batch, field->name, value);
    }
    if (batch) set_field(&batch, self->infos_name, PyDict_New());
    if (batch) set_field(&batch, self->final_infos_name, PyDict_New());
    return batch;
}

static PyObject *gatherer_make(PyObject *self, PyObject *const *args, Py_ssize_t nargs) {
    int copy = check_nargs(nargs, 2) < 0 ? -1 : PyObject_IsTrue(args[1]);
    return copy < 0 ? NULL : make_batch(self, args[0], copy);
}

static int pin_by_worker(Gatherer *self, Field *field, PyObject *by_worker) {
    if (field->array == Py_None) return 0;
    PyObject *own = PyDict_GetItemWithError(by_worker, field->name);
    if (!own) return PyErr_Occurred() ? -1 : 0;
    if (pin(own, -1, &field->by_worker) < 0) return -1;
    const Py_ssize_t workers = split_workers(self->split);
    if (field->row_bytes == 1 && field->by_worker.len / workers >= self->split.per_worker) return 0;
    PyErr_Format(PyExc_ValueError, "%R does not have a byte for each worker's row", field->name);
    return -1;
}

static int add_field(Gatherer *self, PyObject *name, PyObject *source, PyObject *sparse_names,
                     PyObject *writable_names) {
    if (source == Py_None) {
        self->fields[self->num_fields++] =
            (Field){.name = Py_NewRef(name), .array = Py_NewRef(Py_None)};
        return 0;
    }
    PyArrayObject *array = (PyArrayObject *)source;
    if (!PyArray_CheckExact(source) || !PyArray_ISNUMBER(array) || PyArray_NDIM(array) < 1 ||
        PyArray_DIM(array, 0) != self->split.rows) {
        PyErr_Format(PyExc_ValueError, "%R is not an array with one entry a row", name);
        return -1;
    }
    int sparse = PySequence_Contains(sparse_names, name);
    int writable = sparse < 0 ? -1 : PySequence_Contains(writable_names, name);
    Field *field = &self->fields[self->num_fields++];
    field->name = Py_NewRef(name);
    field->array = Py_NewRef(source);
    field->is_action_mask =
        PyUnicode_Check(name) && !PyUnicode_CompareWithASCIIString(name, "action_mask");
    field->repeats = field > self->fields && field[-1].array == source;
    field->sparse = sparse;
    field->writable = writable;
    field->dtype = (PyArray_Descr *)Py_NewRef(PyArray_DESCR(array));
    field->ndim = PyArray_NDIM(array);
    memcpy(field->shape, PyArray_DIMS(array), field->ndim * sizeof(npy_intp));
    field->row_bytes = PyArray_NBYTES(array) / self->split.rows;
    return writable < 0 ? -1 : pin(source, PyArray_NBYTES(array), &field->source);
}

static int pin_flags(Gatherer *self, PyObject *sources, const char *name, Py_buffer *view) {
    PyObject *array = PyMapping_GetItemString(sources, name);
    int status = array ? pin(array, self->split.rows, view) : -1;
    Py_XDECREF(array);
    return status;
}

static int prepare(Gatherer *self, PyObject *args) {
    PyObject *batch_type, *sources, *sparse_names, *writable_names, *by_worker, *has_action_mask,
        *name, *source;
    if (!PyArg_ParseTuple(args, "O!O!O!O!O!Onn", &PyType_Type, &batch_type, &PyDict_Type, &sources,
                          &PyTuple_Type, &sparse_names, &PyTuple_Type, &writable_names,
                          &PyDict_Type, &by_worker, &has_action_mask, &self->split.rows,
                          &self->split.per_worker) ||
        split_check(self->split) < 0 || pin(has_action_mask, 1, &self->has_action_mask) < 0 ||
        !(self->views = PyDict_New()) ||
        !(self->infos_name = PyUnicode_InternFromString("infos")) ||
        !(self->final_infos_name = PyUnicode_InternFromString("final_infos")) ||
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
        if (add_field(self, name, source, sparse_names, writable_names) < 0 ||
            pin_by_worker(self, &self->fields[self->num_fields - 1], by_worker) < 0) {
            return -1;
        }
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
        PyBuffer_Release(&self->fields[f].by_worker);
        Py_DECREF(self->fields[f].array);
        Py_DECREF(self->fields[f].name);
        Py_XDECREF(self->fields[f].dtype);
    }
    PyBuffer_Release(&self->terminated);
    PyBuffer_Release(&self->truncated);
    PyBuffer_Release(&self->has_action_mask);
    Py_XDECREF(self->views);
    Py_XDECREF(self->infos_name);
    Py_XDECREF(self->final_infos_name);
    Py_XDECREF(self->batch_type);
    PyMem_Free(self->fields);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef gatherer_methods[] = {
    {"make", METHOD(gatherer_make), METH_FASTCALL, NULL},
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
