/* _C.NativeStepper: checks and holds the arrays that native.c works on. _C.pyi describes them. */
#include "step/native.h"

#include <numpy/random/bitgen.h>

_Static_assert(sizeof(vecenv_rng) == sizeof(bitgen_t) &&
                   offsetof(vecenv_rng, next_uint32) == offsetof(bitgen_t, next_uint32) &&
                   offsetof(vecenv_rng, next_double) == offsetof(bitgen_t, next_double),
               "vecenv_rng must be NumPy's bitgen_t");

#define BUSY "another thread is stepping these envs"

typedef struct {
    PyObject_HEAD
    NativeEnvs envs;
    PyObject *port;
    RowPins pins;
    Py_buffer states, game_steps, turns, infos, time_limits, default_options, choices;
    Py_buffer *leaf_pins; /* the observation's leaves, then the action's */
    vecenv_array *leaves;
    size_t *leaf_bytes;
    PyObject *generators; /* a list that keeps each of `rngs` alive */
    vecenv_rng **rngs;
    size_t unseeded;        /* how many envs have no generator yet */
    size_t ignored_failure; /* where `failed_env` points outside a step */
    bool busy;              /* a thread has borrowed the envs, and steps them without the GIL */
} NativeStepper;

PyObject *raise_problem(Problem problem) {
    PyObject *text = PyUnicode_FromFormat("%s", problem.text);
    PyObject *env =
        problem.env == UNKNOWN_ENV ? Py_NewRef(Py_None) : PyLong_FromSize_t(problem.env);
    PyObject *arguments = Py_BuildValue("NN", text, env);
    if (arguments) PyErr_SetObject(PyExc_ValueError, arguments);
    Py_XDECREF(arguments);
    return NULL;
}

static PyObject *none_or_raise(const char *problem, size_t env) {
    return problem ? raise_problem((Problem){problem, env}) : Py_NewRef(Py_None);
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
        none_or_raise(self->busy ? BUSY : "some envs have not been reset", UNKNOWN_ENV);
        return NULL;
    }
    self->busy = true;
    return &self->envs;
}

void return_envs(PyObject *stepper) {
    ((NativeStepper *)stepper)->busy = false;
}

/* ---- methods ---- */

static PyObject *native_step(PyObject *self, PyObject *Py_UNUSED(ignored)) {
    const NativeEnvs *envs = borrow_envs(self);
    if (!envs) return NULL;
    Problem problem;
    Py_BEGIN_ALLOW_THREADS
    problem = step_envs(envs);
    Py_END_ALLOW_THREADS
    return_envs(self);
    return none_or_raise(problem.text, problem.env);
}

static int pin_settings(PyObject *values, const vecenv_setting *settings, Py_buffer *view) {
    Py_ssize_t count = 0;
    while (settings && settings[count].name) count++;
    return pin(values, count * sizeof(double), view);
}

static PyObject *give_parameters(NativeStepper *self, PyObject *args,
                                 const char *(*function)(void *, const double *)) {
    Py_ssize_t env;
    PyObject *values;
    Py_buffer parameters;
    if (!PyArg_ParseTuple(args, "nO", &env, &values) ||
        check_index(env, self->envs.batch.count) < 0 ||
        pin_settings(values, self->envs.port->parameters, &parameters) < 0) {
        return NULL;
    }
    const char *problem = self->busy ? BUSY : NULL;
    if (!problem && function) {
        problem = function(VECENV_AT(void, self->envs.batch.states, env), parameters.buf);
    }
    PyBuffer_Release(&parameters);
    return none_or_raise(problem, env);
}

static PyObject *native_init(NativeStepper *self, PyObject *args) {
    return give_parameters(self, args, self->envs.port->init);
}

static PyObject *native_set(NativeStepper *self, PyObject *args) {
    return give_parameters(self, args, self->envs.port->set);
}

static PyObject *native_use_generator(NativeStepper *self, PyObject *args) {
    Py_ssize_t env;
    PyObject *generator;
    if (!PyArg_ParseTuple(args, "nO", &env, &generator) ||
        check_index(env, self->envs.batch.count) < 0) {
        return NULL;
    }
    PyObject *capsule = PyObject_GetAttrString(generator, "capsule");
    vecenv_rng *rng = capsule ? PyCapsule_GetPointer(capsule, "BitGenerator") : NULL;
    Py_XDECREF(capsule);
    if (!rng) return NULL;
    if (self->busy) return none_or_raise(BUSY, env);
    if (!self->rngs[env]) self->unseeded--;
    self->rngs[env] = rng;
    PyList_SetItem(self->generators, env, Py_NewRef(generator));
    if (self->envs.has_masks) *self->envs.rows.has_action_mask = true;
    Py_RETURN_NONE;
}

static PyObject *native_reset(NativeStepper *self, PyObject *args) {
    Py_ssize_t env;
    PyObject *values;
    Py_buffer options;
    if (!PyArg_ParseTuple(args, "nO", &env, &values) ||
        check_index(env, self->envs.batch.count) < 0 ||
        pin_settings(values, self->envs.port->options, &options) < 0) {
        return NULL;
    }
    const char *problem;
    if (self->busy) {
        problem = BUSY;
    } else if (!self->rngs[env]) {
        problem = "the env has no generator";
    } else {
        self->busy = true;
        Py_BEGIN_ALLOW_THREADS
        problem = reset_env(&self->envs, env, options.buf);
        Py_END_ALLOW_THREADS
        self->busy = false;
    }
    PyBuffer_Release(&options);
    return none_or_raise(problem, env);
}

/* ---- construction ---- */

static int refuse(const char *why) {
    PyErr_SetString(PyExc_ValueError, why);
    return -1;
}

/* Pin a (count, stride) array in each of whose rows `bytes` lie at `offset`. */
static int pin_array(PyObject *rows, size_t count, size_t offset, size_t bytes, Py_buffer *view,
                     vecenv_array *array) {
    if (pin(rows, -1, view) < 0) return -1;
    size_t stride = view->len / count;
    if (offset > stride || bytes > stride - offset)
        return refuse("an array is too small for the port");
    *array = (vecenv_array){(char *)view->buf + offset, stride};
    return 0;
}

static int pin_leaves(NativeStepper *self, PyObject *places) {
    NativeEnvs *envs = &self->envs;
    const Py_ssize_t agents = envs->batch.agents;
    Py_ssize_t num_obs = 0, num_actions = 0;
    while (envs->port->observations[num_obs].key) num_obs++;
    while (envs->port->actions[num_actions].key) num_actions++;
    const Py_ssize_t count = (num_obs + num_actions) * agents;
    self->leaf_pins = PyMem_Calloc(count, sizeof(Py_buffer));
    self->leaves = PyMem_Calloc(count, sizeof(vecenv_array));
    self->leaf_bytes = PyMem_Calloc(count, sizeof(size_t));
    if (!self->leaf_pins || !self->leaves || !self->leaf_bytes) {
        PyErr_NoMemory();
        return -1;
    }
    envs->num_obs = num_obs * agents;
    envs->num_arrays = count;
    for (Py_ssize_t k = 0; k < count; k++) {
        const Py_ssize_t leaf = k / agents;
        const size_t declared = leaf < num_obs ? envs->port->observations[leaf].bytes
                                               : envs->port->actions[leaf - num_obs].bytes;
        PyObject *place = PyTuple_GetItem(places, k), *rows;
        Py_ssize_t offset, bytes;
        if (!place || !PyArg_ParseTuple(place, "Onn", &rows, &offset, &bytes)) return -1;
        self->leaf_bytes[k] = declared == VECENV_ANY ? (size_t)bytes : declared;
        if (pin_array(rows, envs->batch.count, offset, self->leaf_bytes[k], &self->leaf_pins[k],
                      &self->leaves[k]) < 0) {
            return -1;
        }
    }
    envs->batch.obs = self->leaves;
    envs->batch.obs_bytes = self->leaf_bytes;
    envs->batch.actions = self->leaves + envs->num_obs;
    return 0;
}

static int prepare_masks(NativeEnvs *envs) {
    const Py_ssize_t agents = envs->batch.agents;
    envs->has_masks = envs->port->mask || envs->mask_leaf >= 0;
    if (envs->mask_leaf >= 0 && check_index(envs->mask_leaf, envs->num_obs / agents) < 0) return -1;
    for (Py_ssize_t agent = 0; agent < agents; agent++) {
        const int64_t choices = envs->choices[agent];
        if (check_index(choices, envs->rows.mask_size + 1) < 0) return -1;
        envs->has_masks |= choices < envs->rows.mask_size;
        if (envs->mask_leaf < 0) continue;
        if (!choices || envs->batch.obs_bytes[envs->mask_leaf * agents + agent] < (size_t)choices) {
            return refuse("the action mask is too small");
        }
    }
    return 0;
}

static int prepare(NativeStepper *self, PyObject *args) {
    PyObject *port, *rows, *places, *states, *game_steps, *turns, *infos, *limits, *options,
        *choices;
    Py_ssize_t agents;
    NativeEnvs *envs = &self->envs;
    if (!PyArg_ParseTuple(args, "OOnO!(OOOO)OO(Onp)", &port, &rows, &agents, &PyTuple_Type, &places,
                          &states, &game_steps, &turns, &infos, &limits, &options, &choices,
                          &envs->mask_leaf, &envs->mask_is_float) ||
        !(envs->port = as_port(port)) || pin_rows(rows, &envs->rows, &self->pins) < 0) {
        return -1;
    }
    self->port = Py_NewRef(port);
    const size_t declared = envs->port->agents ? envs->port->agents : 1;
    if (agents < 1 || envs->rows.count % agents ||
        (declared != VECENV_ANY && declared != (size_t)agents)) {
        return refuse("the port has another number of agents");
    }
    const Py_ssize_t count = envs->rows.count / agents;
    while (envs->port->infos && envs->port->infos[envs->num_infos]) envs->num_infos++;
    if (!(self->generators = PyList_New(count))) return -1;
    if (!(self->rngs = PyMem_Calloc(count, sizeof *self->rngs))) {
        PyErr_NoMemory();
        return -1;
    }
    if (pin(game_steps, sizeof(uint64_t) * count, &self->game_steps) < 0 ||
        pin(turns, sizeof(size_t) * count, &self->turns) < 0 ||
        pin(infos, sizeof(double) * envs->rows.count * envs->num_infos, &self->infos) < 0 ||
        pin(limits, sizeof(uint64_t) * count, &self->time_limits) < 0 ||
        pin(choices, sizeof(int64_t) * agents, &self->choices) < 0 ||
        pin_settings(options, envs->port->options, &self->default_options) < 0) {
        return -1;
    }
    self->unseeded = count;
    envs->batch = (vecenv_batch){.count = count,
                                 .rewards = envs->rows.rewards,
                                 .terminated = envs->rows.terminated,
                                 .truncated = envs->rows.truncated,
                                 .rngs = self->rngs,
                                 .agents = agents,
                                 .alive = envs->rows.mask,
                                 .turns = self->turns.buf,
                                 .failed_env = &self->ignored_failure};
    envs->game_steps = self->game_steps.buf;
    envs->infos = self->infos.buf;
    envs->time_limits = self->time_limits.buf;
    envs->choices = self->choices.buf;
    envs->default_options = self->default_options.buf;
    if (pin_leaves(self, places) < 0 || prepare_masks(envs) < 0) return -1;
    return pin_array(states, count, 0, envs->port->state_bytes, &self->states, &envs->batch.states);
}

static PyObject *native_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    NativeStepper *self = (NativeStepper *)type->tp_alloc(type, 0);
    if (self && prepare(self, args) < 0) Py_CLEAR(self);
    return (PyObject *)self;
}

static void native_dealloc(NativeStepper *self) {
    unpin_rows(&self->pins);
    Py_buffer *views[] = {&self->states,         &self->game_steps,  &self->turns,
                          &self->infos,          &self->time_limits, &self->choices,
                          &self->default_options};
    for (size_t k = 0; k < sizeof views / sizeof *views; k++) PyBuffer_Release(views[k]);
    for (Py_ssize_t k = 0; k < self->envs.num_arrays; k++) PyBuffer_Release(&self->leaf_pins[k]);
    Py_XDECREF(self->port);
    Py_XDECREF(self->generators);
    PyMem_Free(self->leaf_pins);
    PyMem_Free(self->leaves);
    PyMem_Free(self->leaf_bytes);
    PyMem_Free(self->rngs);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef native_methods[] = {
    {"init", METHOD(native_init), METH_VARARGS, NULL},
    {"set", METHOD(native_set), METH_VARARGS, NULL},
    {"use_generator", METHOD(native_use_generator), METH_VARARGS, NULL},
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
