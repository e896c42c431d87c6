/* _C.Episodes: the functions of episodes.h, for adapters written in Python. */
#include "step/episodes.h"

typedef struct {
    PyObject_HEAD
    Rows rows;
    RowPins pins;
} Episodes;

static bool record(const Rows *rows, Py_ssize_t row, bool acted) {
    count_step(rows, row, acted);
    if (is_done(rows, row)) end_episode(rows, row);
    return is_done(rows, row);
}

static PyObject *episodes_clear_outcomes(Episodes *self, PyObject *Py_UNUSED(ignored)) {
    clear_outcomes(&self->rows);
    Py_RETURN_NONE;
}

static PyObject *episodes_record(Episodes *self, PyObject *const *args, Py_ssize_t nargs) {
    Py_ssize_t row;
    if (check_nargs(nargs, 2) < 0 || (row = as_index(args[0], self->rows.count)) < 0) return NULL;
    return PyBool_FromLong(record(&self->rows, row, args[1] == Py_True));
}

static PyObject *episodes_record_all(Episodes *self, PyObject *Py_UNUSED(ignored)) {
    const Rows rows = self->rows; /* a copy, which no write to the block can alias */
    bool any_done = false;
    for (Py_ssize_t row = 0; row < rows.count; row++)
        any_done |= record(&rows, row, rows.mask[row]);
    return PyBool_FromLong(any_done);
}

static PyObject *episodes_begin(Episodes *self, PyObject *index) {
    Py_ssize_t row = as_index(index, self->rows.count);
    if (row < 0) return NULL;
    begin_episode(&self->rows, row);
    Py_RETURN_NONE;
}

static PyObject *episodes_begin_where(Episodes *self, PyObject *flags) {
    Py_buffer chosen;
    if (pin(flags, self->rows.count, &chosen) < 0) return NULL;
    for (Py_ssize_t row = 0; row < chosen.len; row++) {
        if (((npy_bool *)chosen.buf)[row]) begin_episode(&self->rows, row);
    }
    PyBuffer_Release(&chosen);
    Py_RETURN_NONE;
}

static PyObject *episodes_vacate(Episodes *self, PyObject *index) {
    Py_ssize_t row = as_index(index, self->rows.count);
    if (row < 0) return NULL;
    vacate(&self->rows, row);
    Py_RETURN_NONE;
}

static PyObject *episodes_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *rows;
    if (!PyArg_ParseTuple(args, "O", &rows)) return NULL;
    Episodes *self = (Episodes *)type->tp_alloc(type, 0);
    if (self && pin_rows(rows, &self->rows, &self->pins) < 0) Py_CLEAR(self);
    return (PyObject *)self;
}

static void episodes_dealloc(Episodes *self) {
    unpin_rows(&self->pins);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef episodes_methods[] = {
    {"clear_outcomes", METHOD(episodes_clear_outcomes), METH_NOARGS, NULL},
    {"record", METHOD(episodes_record), METH_FASTCALL, NULL},
    {"record_all", METHOD(episodes_record_all), METH_NOARGS, NULL},
    {"begin", METHOD(episodes_begin), METH_O, NULL},
    {"begin_where", METHOD(episodes_begin_where), METH_O, NULL},
    {"vacate", METHOD(episodes_vacate), METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject EpisodesType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "vecenv._C.Episodes",
    .tp_basicsize = sizeof(Episodes),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = episodes_new,
    .tp_dealloc = (destructor)episodes_dealloc,
    .tp_methods = episodes_methods,
};
