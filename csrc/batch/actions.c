/* Checks one leaf of a batch of actions and scatters it to its workers' rows of the block.
 *
 * It only accepts or declines them. If it declines, vecenv/engine/action_writer.py converts what it
 * can, or raises the error that users read.
 */
#include "core.h"

#include <math.h>

typedef struct {
    PyObject_HEAD
    Codec *leaf; /* one array, at its offset in a whole row of actions */
    Split split;
    Py_ssize_t slots; /* agents an env: each has bounds of its own */
    Py_buffer rows, mask;
    Py_buffer bounds; /* int64 (slots, count, 2): lowest and highest choice; empty for a Box */
    char *converted;  /* the batch in the leaf's dtype, when it came in another */
    int64_t *widened; /* one row as int64 */
} ActionWriter;

static bool has_nan(const char *data, int type, Py_ssize_t count) {
    bool found = false;
    for (Py_ssize_t k = 0; k < count; k++) {
        switch (type) {
        case NPY_FLOAT: found |= isnan(((const float *)data)[k]); break;
        case NPY_DOUBLE: found |= isnan(((const double *)data)[k]); break;
        /* Without its sign, a NaN is above infinity, which is 0x7c00. */
        case NPY_HALF: found |= (((const uint16_t *)data)[k] & 0x7fff) > 0x7c00; break;
        case NPY_LONGDOUBLE: found |= isnan(((const long double *)data)[k]); break;
        }
    }
    return found;
}

static bool is_valid(ActionWriter *self, const char *action, Py_ssize_t slot) {
    const Node *leaf = &self->leaf->root;
    int type = leaf->dtype->type_num;
    if (!self->bounds.len) return !has_nan(action, type, leaf->count);
    const int64_t *values = (const int64_t *)action;
    if (leaf->nbytes != leaf->count * (Py_ssize_t)sizeof *values) {
        if (!convert_numbers(action, type, (char *)self->widened, NPY_INT64, leaf->count))
            return false;
        values = self->widened;
    }
    const int64_t *bounds = (const int64_t *)self->bounds.buf + 2 * slot * leaf->count;
    for (Py_ssize_t k = 0; k < leaf->count; k++) {
        if (values[k] < bounds[2 * k] || values[k] > bounds[2 * k + 1]) return false;
    }
    return true;
}

/* The batch's data in the leaf's dtype, or NULL if it is not a plain array of the right shape. */
static const char *batch_data(ActionWriter *self, PyObject *values, Py_ssize_t rows) {
    const Node *leaf = &self->leaf->root;
    PyArrayObject *array = (PyArrayObject *)values;
    if (!PyArray_Check(values) || !PyArray_ISCARRAY_RO(array) || rows > self->split.rows ||
        PyArray_NDIM(array) != leaf->ndim + 1 || PyArray_DIM(array, 0) != rows ||
        !PyArray_CompareLists(PyArray_DIMS(array) + 1, leaf->shape, leaf->ndim)) {
        return NULL;
    }
    int type = leaf->dtype->type_num;
    if (PyArray_EquivTypenums(PyArray_TYPE(array), type)) return PyArray_DATA(array);
    return convert_numbers(PyArray_DATA(array), PyArray_TYPE(array), self->converted, type,
                           rows * leaf->count)
               ? self->converted
               : NULL;
}

int write_actions(PyObject *writer, PyObject *values, PyObject *workers) {
    ActionWriter *self = (ActionWriter *)writer;
    Py_ssize_t rows = split_total(self->split, workers);
    if (rows < 0) return -1;
    const char *action = batch_data(self, values, rows);
    if (!action) return false;
    const Node *leaf = &self->leaf->root;
    const npy_bool *live = self->mask.buf;
    for (Py_ssize_t w = 0; w < PyTuple_GET_SIZE(workers); w++) {
        Span span = split_span(self->split, workers, w);
        char *dst = (char *)self->rows.buf + span.start * self->leaf->nbytes + leaf->offset;
        for (Py_ssize_t row = 0, slot = 0; row < span.count; row++) {
            if (live[span.start + row]) {
                if (!is_valid(self, action, slot)) return false;
                if (leaf->nbytes == 8) {
                    memcpy(dst, action, 8); /* a constant size is one move, not a call */
                } else {
                    memmove(dst, action, leaf->nbytes);
                }
            }
            action += leaf->nbytes;
            dst += self->leaf->nbytes;
            if (++slot == self->slots) slot = 0;
        }
    }
    return true;
}

static PyObject *writer_write(PyObject *self, PyObject *const *args, Py_ssize_t nargs) {
    int written = check_nargs(nargs, 2) < 0 ? -1 : write_actions(self, args[0], args[1]);
    return written < 0 ? NULL : PyBool_FromLong(written);
}

static int writer_prepare(ActionWriter *self, PyObject *rows, PyObject *mask, PyObject *bounds) {
    const Node *leaf = &self->leaf->root;
    const Py_ssize_t pair_bytes = 2 * sizeof(int64_t); /* of one choice's bounds */
    Py_ssize_t nbytes;
    if (split_check(self->split) < 0 || check_index(self->slots - 1, self->split.rows) < 0 ||
        pin(mask, self->split.rows, &self->mask) < 0 || pin(bounds, -1, &self->bounds) < 0) {
        return -1;
    }
    if ((leaf->kind != NODE_ARRAY && leaf->kind != NODE_DISCRETE) ||
        __builtin_mul_overflow(self->split.rows, self->leaf->nbytes, &nbytes) ||
        (self->bounds.len && self->bounds.len / pair_bytes / self->slots != leaf->count)) {
        PyErr_SetString(PyExc_ValueError, "the action writer's arguments do not agree");
        return -1;
    }
    if (pin(rows, nbytes, &self->rows) < 0) return -1;
    self->converted = PyMem_Malloc(self->split.rows * leaf->nbytes);
    self->widened = PyMem_Calloc(self->bounds.len ? leaf->count : 0, sizeof(int64_t));
    if (self->converted && self->widened) return 0;
    PyErr_NoMemory();
    return -1;
}

static PyObject *writer_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *leaf, *rows, *mask, *bounds;
    Split split;
    Py_ssize_t slots;
    if (!PyArg_ParseTuple(args, "O!OOOnnn", &CodecType, &leaf, &rows, &mask, &bounds, &split.rows,
                          &split.per_worker, &slots)) {
        return NULL;
    }
    ActionWriter *self = (ActionWriter *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->leaf = (Codec *)Py_NewRef(leaf);
    self->split = split;
    self->slots = slots;
    if (writer_prepare(self, rows, mask, bounds) < 0) Py_CLEAR(self);
    return (PyObject *)self;
}

static void writer_dealloc(ActionWriter *self) {
    PyBuffer_Release(&self->rows);
    PyBuffer_Release(&self->mask);
    PyBuffer_Release(&self->bounds);
    PyMem_Free(self->converted);
    PyMem_Free(self->widened);
    Py_XDECREF(self->leaf);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef writer_methods[] = {
    {"write", METHOD(writer_write), METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject ActionWriterType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "vecenv._C.ActionWriter",
    .tp_basicsize = sizeof(ActionWriter),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = writer_new,
    .tp_dealloc = (destructor)writer_dealloc,
    .tp_methods = writer_methods,
};
