/* The step loop for envs written in C: the port steps them all, then their episodes are updated. */
#include "step/native.h"

#include "step/episodes.h"

#include <numpy/random/bitgen.h>

_Static_assert(sizeof(vecenv_rng) == sizeof(bitgen_t) &&
                   offsetof(vecenv_rng, next_uint32) == offsetof(bitgen_t, next_uint32) &&
                   offsetof(vecenv_rng, next_double) == offsetof(bitgen_t, next_double),
               "vecenv_rng must be NumPy's bitgen_t");

typedef struct {
    PyObject_HEAD
    NativeEnvs envs;
    RowPins pins;
    Py_buffer states, time_limits, default_options;
    Py_buffer *leaf_pins; /* the observation's leaves, then the action's */
    vecenv_array *leaves;
    PyObject *generators; /* a list that keeps each of `rngs` alive */
    vecenv_rng **rngs;
    size_t unseeded;
    bool busy; /* a thread has borrowed the envs, and steps them without the GIL */
} NativeStepper;

static PyObject *finish(const char *problem) {
    return problem ? PyErr_Format(PyExc_ValueError, "%s", problem) : Py_NewRef(Py_None);
}

/* From the observation's leaf, whatever its dtype. */
static void copy_action_mask(const NativeEnvs *envs, Py_ssize_t env) {
    const Rows *rows = &envs->rows;
    const uint8_t *item = VECENV_AT(uint8_t, envs->batch.obs[envs->mask_leaf], env);
    const Py_ssize_t last = envs->mask_item_bytes - 1;
    for (Py_ssize_t choice = 0; choice < rows->mask_size; choice++, item += last + 1) {
        uint8_t bits = item[last] & (envs->mask_is_float ? 0x7f : 0xff); /* -0.0 is zero too */
        for (Py_ssize_t k = 0; k < last; k++) bits |= item[k];
        rows->action_mask[env * rows->mask_size + choice] = bits != 0;
    }
}

const char *step_envs(const NativeEnvs *envs) {
    /* Copies, which no write to the block can alias, so that their pointers stay in registers. */
    const Rows rows = envs->rows;
    const vecenv_batch batch = envs->batch;
    const uint64_t *limits = envs->time_limits;

    clear_outcomes(&rows);
    const char *problem = envs->port->step(&batch);
    for (Py_ssize_t env = 0; !problem && env < rows.count; env++) {
        count_step(&rows, env, true);
        bool out_of_time = rows.running_lengths[env] >= limits[env];
        if (!(out_of_time | is_done(&rows, env))) continue;
        /* NumPy's booleans must be 0 or 1, whatever the port wrote. */
        rows.terminated[env] = rows.terminated[env] != 0;
        rows.truncated[env] = rows.truncated[env] || out_of_time;
        end_episode(&rows, env);
        begin_episode(&rows, env);
        problem = envs->port->reset(&batch, env, envs->default_options);
    }
    for (Py_ssize_t env = 0; envs->mask_leaf >= 0 && env < rows.count; env++) {
        copy_action_mask(envs, env);
    }
    return problem;
}

const NativeEnvs *envs_of(PyObject *stepper) {
    if (Py_IS_TYPE(stepper, &NativeStepperType)) return &((NativeStepper *)stepper)->envs;
    PyErr_SetString(PyExc_TypeError, "these are no native envs");
    return NULL;
}

const NativeEnvs *borrow_envs(PyObject *stepper) {
    NativeStepper *self = (NativeStepper *)stepper;
    if (!envs_of(stepper)) return NULL;
    if (self->busy || self->unseeded) {
        finish(self->busy ? "another thread is stepping these envs"
                          : "some envs have not been reset");
        return NULL;
    }
    self->busy = true;
    return &self->envs;
}

void return_envs(PyObject *stepper) {
    ((NativeStepper *)stepper)->busy = false;
}

static PyObject *native_step(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    const NativeEnvs *envs = borrow_envs(self);
    if (!envs) return NULL;
    const char *problem;
    Py_BEGIN_ALLOW_THREADS
    problem = step_envs(envs);
    Py_END_ALLOW_THREADS
    return_envs(self);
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
    if (!PyArg_ParseTuple(args, "nO", &env, &values) ||
        check_index(env, self->envs.batch.count) < 0 ||
        pin_settings(values, self->envs.port->parameters, &parameters) < 0) {
        return NULL;
    }
    const char *problem = self->rngs[env] ? "the env has already been reset" : NULL;
    if (!problem && self->envs.port->init) {
        problem =
            self->envs.port->init(VECENV_AT(void, self->envs.batch.states, env), parameters.buf);
    }
    PyBuffer_Release(&parameters);
    return finish(problem);
}

static PyObject *native_reset(NativeStepper *self, PyObject *args) {
    Py_ssize_t env;
    PyObject *generator, *values;
    Py_buffer options;
    if (!PyArg_ParseTuple(args, "nOO", &env, &generator, &values) ||
        check_index(env, self->envs.batch.count) < 0) {
        return NULL;
    }
    PyObject *capsule = PyObject_GetAttrString(generator, "capsule");
    vecenv_rng *rng = capsule ? PyCapsule_GetPointer(capsule, "BitGenerator") : NULL;
    Py_XDECREF(capsule);
    if (!rng || pin_settings(values, self->envs.port->options, &options) < 0) return NULL;
    const char *problem = "another thread is stepping these envs";
    if (!self->busy) {
        self->unseeded -= !self->rngs[env];
        self->rngs[env] = rng;
        begin_episode(&self->envs.rows, env);
        problem = self->envs.port->reset(&self->envs.batch, env, options.buf);
        if (self->envs.mask_leaf >= 0) {
            copy_action_mask(&self->envs, env);
            *self->envs.rows.has_action_mask = true;
        }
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
    while (self->envs.port->observations[num_obs].key) num_obs++;
    while (self->envs.port->actions[num_actions].key) num_actions++;
    self->leaf_pins = PyMem_Calloc(num_obs + num_actions, sizeof(Py_buffer));
    self->leaves = PyMem_Calloc(num_obs + num_actions, sizeof(vecenv_array));
    if (!self->leaf_pins || !self->leaves) return PyErr_NoMemory(), -1;
    self->envs.num_obs = num_obs;
    self->envs.num_leaves = num_obs + num_actions;
    for (Py_ssize_t k = 0; k < self->envs.num_leaves; k++) {
        const vecenv_leaf *leaf = k < num_obs ? &self->envs.port->observations[k]
                                              : &self->envs.port->actions[k - num_obs];
        PyObject *place = PyTuple_GetItem(places, k), *rows;
        Py_ssize_t offset;
        if (!place || !PyArg_ParseTuple(place, "On", &rows, &offset) ||
            pin_array(rows, self->envs.batch.count, offset, leaf->bytes, &self->leaf_pins[k],
                      &self->leaves[k]) < 0) {
            return -1;
        }
    }
    self->envs.batch.obs = self->leaves;
    self->envs.batch.actions = self->leaves + num_obs;
    return 0;
}

static int prepare(NativeStepper *self, PyObject *args) {
    PyObject *port, *rows, *states, *places, *limits, *options;
    NativeEnvs *envs = &self->envs;
    if (!PyArg_ParseTuple(args, "OOOO!OO(np)", &port, &rows, &states, &PyTuple_Type, &places,
                          &limits, &options, &envs->mask_leaf, &envs->mask_is_float) ||
        !(self->envs.port = as_port(port)) || pin_rows(rows, &self->envs.rows, &self->pins) < 0) {
        return -1;
    }
    Py_ssize_t count = self->envs.rows.count;
    if (!(self->generators = PyList_New(count))) return -1;
    if (!(self->rngs = PyMem_Calloc(count, sizeof *self->rngs))) return PyErr_NoMemory(), -1;
    self->envs.batch.rngs = self->rngs;
    self->envs.batch.count = self->unseeded = count;
    self->envs.batch.rewards = self->envs.rows.rewards;
    self->envs.batch.terminated = self->envs.rows.terminated;
    self->envs.batch.truncated = self->envs.rows.truncated;
    if (pin_leaves(self, places) < 0 || pin(limits, 8 * count, &self->time_limits) < 0 ||
        pin_settings(options, self->envs.port->options, &self->default_options) < 0) {
        return -1;
    }
    envs->time_limits = self->time_limits.buf;
    envs->default_options = self->default_options.buf;
    if (envs->mask_leaf >= 0) {
        if (check_index(envs->mask_leaf, envs->num_obs) < 0) return -1;
        const size_t bytes = envs->port->observations[envs->mask_leaf].bytes;
        envs->mask_item_bytes = bytes / Py_MAX(envs->rows.mask_size, 1);
        if (!envs->mask_item_bytes) return finish("the action mask is too small"), -1;
    }
    return pin_array(states, count, 0, self->envs.port->state_bytes, &self->states,
                     &self->envs.batch.states);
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
    for (Py_ssize_t k = 0; k < self->envs.num_leaves; k++) PyBuffer_Release(&self->leaf_pins[k]);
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
