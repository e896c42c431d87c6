/* The step loop for envs written in C: the port steps them all, then their episodes are updated. */
#include "step/episodes.h"

#include <numpy/random/bitgen.h>

_Static_assert(sizeof(vecenv_rng) == sizeof(bitgen_t) &&
                   offsetof(vecenv_rng, next_uint32) == offsetof(bitgen_t, next_uint32) &&
                   offsetof(vecenv_rng, next_double) == offsetof(bitgen_t, next_double),
               "vecenv_rng must be NumPy's bitgen_t");

typedef struct {
    PyObject_HEAD
    const vecenv_port *port;
    vecenv_batch batch;
    Rows rows;
    RowPins pins;
    Py_buffer states, time_limits, default_options;
    Py_ssize_t num_leaves;
    Py_buffer *leaf_pins; /* the observation's leaves, then the action's */
    vecenv_array *leaves;
    PyObject *generators; /* a list that keeps each of `rngs` alive */
    vecenv_rng **rngs;
    size_t unseeded;
    bool busy; /* a thread is in `step`, without the GIL */
} NativeStepper;

static PyObject *finish(const char *problem) {
    return problem ? PyErr_Format(PyExc_ValueError, "%s", problem) : Py_NewRef(Py_None);
}

static const char *step_all(NativeStepper *self) {
    /* Copies, which no write to the block can alias, so that their pointers stay in registers. */
    const Rows rows = self->rows;
    const vecenv_batch batch = self->batch;
    const uint64_t *limits = self->time_limits.buf;

    clear_outcomes(&rows);
    const char *problem = self->port->step(&batch);
    for (Py_ssize_t env = 0; !problem && env < rows.count; env++) {
        count_step(&rows, env, true);
        bool out_of_time = rows.running_lengths[env] >= limits[env];
        if (!(out_of_time | is_done(&rows, env))) continue;
        /* NumPy's booleans must be 0 or 1, whatever the port wrote. */
        rows.terminated[env] = rows.terminated[env] != 0;
        rows.truncated[env] = rows.truncated[env] || out_of_time;
        end_episode(&rows, env);
        begin_episode(&rows, env);
        problem = self->port->reset(&batch, env, self->default_options.buf);
    }
    return problem;
}

static PyObject *native_step(NativeStepper *self, PyObject *Py_UNUSED(ignored)) {
    if (self->busy) return finish("another thread is stepping these envs");
    if (self->unseeded) return finish("some envs have not been reset");
    const char *problem;
    self->busy = true;
    Py_BEGIN_ALLOW_THREADS
    problem = step_all(self);
    Py_END_ALLOW_THREADS
    self->busy = false;
    return finish(problem);
}

static int pin_settings(PyObject *values, const vecenv_setting *settings, Py_buffer *view) {
    Py_ssize_t count = 0;
    while (settings && settings[count].name) count++;
    return pin(values, count * sizeof(double), view);
}

static PyObject *native_init(NativeStepper *self, PyObject *args) {
    Py_ssize_t env;
    PyObject *values;
    Py_buffer parameters;
    if (!PyArg_ParseTuple(args, "nO", &env, &values) || check_index(env, self->batch.count) < 0 ||
        pin_settings(values, self->port->parameters, &parameters) < 0) {
        return NULL;
    }
    const char *problem = self->rngs[env] ? "the env has already been reset" : NULL;
    if (!problem && self->port->init) {
        problem = self->port->init(VECENV_AT(void, self->batch.states, env), parameters.buf);
    }
    PyBuffer_Release(&parameters);
    return finish(problem);
}

static PyObject *native_reset(NativeStepper *self, PyObject *args) {
    Py_ssize_t env;
    PyObject *generator, *values;
    Py_buffer options;
    if (!PyArg_ParseTuple(args, "nOO", &env, &generator, &values) ||
        check_index(env, self->batch.count) < 0) {
        return NULL;
    }
    PyObject *capsule = PyObject_GetAttrString(generator, "capsule");
    vecenv_rng *rng = capsule ? PyCapsule_GetPointer(capsule, "BitGenerator") : NULL;
    Py_XDECREF(capsule);
    if (!rng || pin_settings(values, self->port->options, &options) < 0) return NULL;
    const char *problem = "another thread is stepping these envs";
    if (!self->busy) {
        self->unseeded -= !self->rngs[env];
        self->rngs[env] = rng;
        begin_episode(&self->rows, env);
        problem = self->port->reset(&self->batch, env, options.buf);
        PyList_SetItem(self->generators, env, Py_NewRef(generator));
    }
    PyBuffer_Release(&options);
    return finish(problem);
}

/* Pin a (count, stride) array in each of whose rows `bytes` lie at `offset`. */
static int pin_array(PyObject *rows, size_t count, size_t offset, size_t bytes, Py_buffer *view,
                     vecenv_array *array) {
    if (pin(rows, -1, view) < 0) return -1;
    size_t stride = view->len / count;
    if (offset > stride || bytes > stride - offset) {
        PyErr_SetString(PyExc_ValueError, "an array is too small for the port");
        return -1;
    }
    *array = (vecenv_array){(char *)view->buf + offset, stride};
    return 0;
}

static int pin_leaves(NativeStepper *self, PyObject *places) {
    Py_ssize_t num_obs = 0, num_actions = 0;
    while (self->port->observations[num_obs].key) num_obs++;
    while (self->port->actions[num_actions].key) num_actions++;
    self->leaf_pins = PyMem_Calloc(num_obs + num_actions, sizeof(Py_buffer));
    self->leaves = PyMem_Calloc(num_obs + num_actions, sizeof(vecenv_array));
    if (!self->leaf_pins || !self->leaves) return PyErr_NoMemory(), -1;
    self->num_leaves = num_obs + num_actions;
    for (Py_ssize_t k = 0; k < self->num_leaves; k++) {
        const vecenv_leaf *leaf =
            k < num_obs ? &self->port->observations[k] : &self->port->actions[k - num_obs];
        PyObject *place = PyTuple_GetItem(places, k), *rows;
        Py_ssize_t offset;
        if (!place || !PyArg_ParseTuple(place, "On", &rows, &offset) ||
            pin_array(rows, self->batch.count, offset, leaf->bytes, &self->leaf_pins[k],
                      &self->leaves[k]) < 0) {
            return -1;
        }
    }
    self->batch.obs = self->leaves;
    self->batch.actions = self->leaves + num_obs;
    return 0;
}

static int prepare(NativeStepper *self, PyObject *args) {
    PyObject *port, *rows, *states, *places, *limits, *options;
    if (!PyArg_ParseTuple(args, "OOOO!OO", &port, &rows, &states, &PyTuple_Type, &places, &limits,
                          &options) ||
        !(self->port = as_port(port)) || pin_rows(rows, &self->rows, &self->pins) < 0) {
        return -1;
    }
    Py_ssize_t count = self->rows.count;
    if (!(self->generators = PyList_New(count))) return -1;
    if (!(self->rngs = PyMem_Calloc(count, sizeof *self->rngs))) return PyErr_NoMemory(), -1;
    self->batch.rngs = self->rngs;
    self->batch.count = self->unseeded = count;
    self->batch.rewards = self->rows.rewards;
    self->batch.terminated = self->rows.terminated;
    self->batch.truncated = self->rows.truncated;
    if (pin_leaves(self, places) < 0 || pin(limits, 8 * count, &self->time_limits) < 0 ||
        pin_settings(options, self->port->options, &self->default_options) < 0) {
        return -1;
    }
    return pin_array(states, count, 0, self->port->state_bytes, &self->states, &self->batch.states);
}

static PyObject *native_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    NativeStepper *self = (NativeStepper *)type->tp_alloc(type, 0);
    if (self && prepare(self, args) < 0) Py_CLEAR(self);
    return (PyObject *)self;
}

static void native_dealloc(NativeStepper *self) {
    unpin_rows(&self->pins);
    PyBuffer_Release(&self->states);
    PyBuffer_Release(&self->time_limits);
    PyBuffer_Release(&self->default_options);
    for (Py_ssize_t k = 0; k < self->num_leaves; k++) PyBuffer_Release(&self->leaf_pins[k]);
    Py_XDECREF(self->generators);
    PyMem_Free(self->leaf_pins);
    PyMem_Free(self->leaves);
    PyMem_Free(self->rngs);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef native_methods[] = {
    {"init", METHOD(native_init), METH_VARARGS, NULL},
    {"reset", METHOD(native_reset), METH_VARARGS, NULL},
    {"step", METHOD(native_step), METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject NativeStepperType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "vecenv._C.NativeStepper",
    .tp_basicsize = sizeof(NativeStepper),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = native_new,
    .tp_dealloc = (destructor)native_dealloc,
    .tp_methods = native_methods,
};
