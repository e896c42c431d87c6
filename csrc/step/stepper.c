/* The step loop: one call steps a worker's Gymnasium envs and fills their rows of the block. */
#include "core.h"

enum {
    OBS,
    FINAL_OBS,
    ACTIONS,
    ACTION_MASK,
    REWARDS,
    EPISODE_RETURNS,
    EPISODE_LENGTHS,
    RUNNING_RETURNS,
    RUNNING_LENGTHS,
    TERMINATED,
    TRUNCATED,
    MASK,
    FIRST,
    HAS_ACTION_MASK,
    CURRENT_ENV,
    NUM_PINS
};

enum {
    OBS_CODEC,
    ACTION_CODEC,
    REWARD_CODEC,
    TERMINATED_CODEC,
    TRUNCATED_CODEC,
    MASK_CODEC,
    NUM_CODECS
};

enum { SAME_STEP, NEXT_STEP, DISABLED };

typedef struct {
    bool due;         /* it has ended, and NEXT_STEP has yet to reset it */
    bool ended;       /* its row holds an ending, which the next step must clear */
    bool gave_a_mask; /* its row of action_mask may hold a False */
} EnvState;

typedef struct {
    PyObject_HEAD
    Py_ssize_t num_envs;
    PyObject *steps, *resets; /* tuples of bound methods */
    PyObject *mask_methods;   /* for each env its action_masks method, or None */
    PyObject *mask_key;
    bool mask_in_obs;
    bool drop_in; /* adapters/base.py says what this and `autoreset` change */
    int autoreset;
    PyObject *conform_result; /* (method name, size, result) -> tuple, or raises */
    Codec *codecs[NUM_CODECS];
    InfoWriter *infos;
    Py_buffer pins[NUM_PINS];
    EnvState *states;
} Stepper;

#define FIELD(type, name) ((type *)self->pins[name].buf)
#define ROW(name, codec, i) (FIELD(char, name) + (i) * self->codecs[codec]->nbytes)

static int pack(Stepper *self, int codec, PyObject *value, void *row) {
    return node_pack(&self->codecs[codec]->root, value, row);
}

static int pack_flag(Stepper *self, int codec, PyObject *value, npy_bool *flag) {
    if (value != Py_False && value != Py_True) return pack(self, codec, value, flag);
    *flag = value == Py_True;
    return 0;
}

static int pack_reward(Stepper *self, PyObject *value, double *reward) {
    if (!PyFloat_CheckExact(value)) return pack(self, REWARD_CODEC, value, reward);
    *reward = PyFloat_AS_DOUBLE(value);
    return 0;
}

/* Steals `result`, which may be NULL, and returns it as a tuple of `size`. */
static PyObject *as_result(Stepper *self, PyObject *result, const char *method, Py_ssize_t size) {
    if (!result || (PyTuple_Check(result) && PyTuple_GET_SIZE(result) == size)) return result;
    Py_SETREF(result, PyObject_CallFunction(self->conform_result, "snO", method, size, result));
    if (result && !(PyTuple_Check(result) && PyTuple_GET_SIZE(result) == size)) {
        Py_CLEAR(result);
        PyErr_Format(PyExc_TypeError, "%s must return %zd values", method, size);
    }
    return result;
}

/* `info` is known to be a dict. The sources, and their order, are those of vecenv/rows/masks.py. */
static int fill_action_mask(Stepper *self, Py_ssize_t i, PyObject *obs, PyObject *info) {
    Py_ssize_t choices = self->codecs[MASK_CODEC]->nbytes;
    if (!choices || self->drop_in) return 0;
    PyObject *method = PyTuple_GET_ITEM(self->mask_methods, i), *mask = NULL;
    if (method != Py_None) {
        mask = PyObject_CallNoArgs(method);
    } else if (self->mask_in_obs) {
        mask = PyObject_GetItem(obs, self->mask_key);
    } else if (PyDict_GET_SIZE(info)) {
        mask = Py_XNewRef(PyDict_GetItemWithError(info, self->mask_key));
    } else if (!self->states[i].gave_a_mask) {
        return 0;
    }
    if (!mask && PyErr_Occurred()) return -1;
    int status = 0;
    bool given = mask && mask != Py_None;
    if (given) {
        status = pack(self, MASK_CODEC, mask, ROW(ACTION_MASK, MASK_CODEC, i));
        if (!*FIELD(npy_bool, HAS_ACTION_MASK)) *FIELD(npy_bool, HAS_ACTION_MASK) = true;
    } else if (self->states[i].gave_a_mask) {
        memset(ROW(ACTION_MASK, MASK_CODEC, i), true, choices);
    }
    self->states[i].gave_a_mask = given;
    Py_XDECREF(mask);
    return status;
}

/* Write what env i acts on next. */
static int observe(Stepper *self, Py_ssize_t i, PyObject *obs, PyObject *info, bool first) {
    FIELD(npy_bool, FIRST)[i] = first;
    if (pack(self, OBS_CODEC, obs, ROW(OBS, OBS_CODEC, i)) < 0) return -1;
    if (info_add(self->infos, i, info, false) < 0) return -1;
    return fill_action_mask(self, i, obs, info);
}

static int begin_episode(Stepper *self, Py_ssize_t i, PyObject *kwargs) {
    PyObject *reset = PyTuple_GET_ITEM(self->resets, i);
    PyObject *result = as_result(self, PyObject_VectorcallDict(reset, NULL, 0, kwargs), "reset", 2);
    if (!result) return -1;
    self->states[i].due = false;
    FIELD(double, RUNNING_RETURNS)[i] = 0;
    FIELD(int64_t, RUNNING_LENGTHS)[i] = 0;
    int status = observe(self, i, PyTuple_GET_ITEM(result, 0), PyTuple_GET_ITEM(result, 1), true);
    Py_DECREF(result);
    return status;
}

static int add_final_info(Stepper *self, Py_ssize_t i, PyObject *obs, PyObject *info) {
    if (!self->drop_in || !PyDict_Check(info)) return info_add(self->infos, i, info, true);
    PyObject *both = Py_BuildValue("{sOsO}", "final_obs", obs, "final_info", info);
    int status = both ? info_add(self->infos, i, both, true) : -1;
    Py_XDECREF(both);
    return status;
}

/* The last observation and info are copied out before the reset can reuse their objects. */
static int end_episode(Stepper *self, Py_ssize_t i, PyObject *obs, PyObject *info) {
    if (self->autoreset != SAME_STEP) {
        self->states[i].due = self->autoreset == NEXT_STEP;
        return observe(self, i, obs, info, false);
    }
    self->states[i].ended = true;
    FIELD(double, EPISODE_RETURNS)[i] = FIELD(double, RUNNING_RETURNS)[i];
    FIELD(int64_t, EPISODE_LENGTHS)[i] = FIELD(int64_t, RUNNING_LENGTHS)[i];
    if (pack(self, OBS_CODEC, obs, ROW(FINAL_OBS, OBS_CODEC, i)) < 0) return -1;
    if (add_final_info(self, i, obs, info) < 0) return -1;
    return begin_episode(self, i, NULL);
}

static void clear_ending(Stepper *self, Py_ssize_t i) {
    self->states[i].ended = false;
    FIELD(double, EPISODE_RETURNS)[i] = 0;
    FIELD(int64_t, EPISODE_LENGTHS)[i] = 0;
    memset(ROW(FINAL_OBS, OBS_CODEC, i), 0, self->codecs[OBS_CODEC]->nbytes);
}

static int record_step(Stepper *self, Py_ssize_t i, PyObject *result) {
    PyObject *obs = PyTuple_GET_ITEM(result, 0), *info = PyTuple_GET_ITEM(result, 4);
    double reward;
    npy_bool terminated, truncated;
    if (pack_reward(self, PyTuple_GET_ITEM(result, 1), &reward) < 0 ||
        pack_flag(self, TERMINATED_CODEC, PyTuple_GET_ITEM(result, 2), &terminated) < 0 ||
        pack_flag(self, TRUNCATED_CODEC, PyTuple_GET_ITEM(result, 3), &truncated) < 0) {
        return -1;
    }
    if (self->states[i].ended) clear_ending(self, i);
    FIELD(double, REWARDS)[i] = reward;
    FIELD(npy_bool, TERMINATED)[i] = terminated;
    FIELD(npy_bool, TRUNCATED)[i] = truncated;
    FIELD(double, RUNNING_RETURNS)[i] += reward;
    FIELD(uint64_t, RUNNING_LENGTHS)[i] += 1;
    return terminated || truncated ? end_episode(self, i, obs, info)
                                   : observe(self, i, obs, info, false);
}

static PyObject *stepper_step(Stepper *self, PyObject *Py_UNUSED(ignored)) {
    for (Py_ssize_t i = 0; i < self->num_envs; i++) {
        *FIELD(volatile int64_t, CURRENT_ENV) = i;
        if (self->states[i].due) {
            FIELD(double, REWARDS)
            [i] = FIELD(npy_bool, TERMINATED)[i] = FIELD(npy_bool, TRUNCATED)[i] = 0;
            if (begin_episode(self, i, NULL) < 0) return NULL;
            continue;
        }
        PyObject *action =
            node_build(&self->codecs[ACTION_CODEC]->root, ROW(ACTIONS, ACTION_CODEC, i));
        if (!action) return NULL;
        PyObject *result = PyObject_CallOneArg(PyTuple_GET_ITEM(self->steps, i), action);
        Py_DECREF(action);
        if (!(result = as_result(self, result, "step", 5))) return NULL;
        int status = record_step(self, i, result);
        Py_DECREF(result);
        if (status < 0) return NULL;
    }
    Py_RETURN_NONE;
}

static PyObject *stepper_reset(Stepper *self, PyObject *args) {
    Py_ssize_t i;
    PyObject *kwargs;
    if (!PyArg_ParseTuple(args, "nO!", &i, &PyDict_Type, &kwargs)) return NULL;
    if (check_index(i, self->num_envs) < 0) return NULL;
    FIELD(npy_bool, MASK)[i] = true;
    return begin_episode(self, i, kwargs) < 0 ? NULL : Py_NewRef(Py_None);
}

static int pin_rows(Stepper *self, PyObject *rows) {
    Py_ssize_t obs = self->codecs[OBS_CODEC]->nbytes;
    const struct {
        const char *name;
        Py_ssize_t row_bytes;
    } fields[] = {
        [OBS] = {"obs", obs},
        [FINAL_OBS] = {"final_obs", obs},
        [ACTIONS] = {"actions", self->codecs[ACTION_CODEC]->nbytes},
        [ACTION_MASK] = {"action_mask", self->codecs[MASK_CODEC]->nbytes},
        [REWARDS] = {"rewards", 8},
        [EPISODE_RETURNS] = {"episode_returns", 8},
        [EPISODE_LENGTHS] = {"episode_lengths", 8},
        [RUNNING_RETURNS] = {"running_returns", 8},
        [RUNNING_LENGTHS] = {"running_lengths", 8},
        [TERMINATED] = {"terminated", 1},
        [TRUNCATED] = {"truncated", 1},
        [MASK] = {"mask", 1},
        [FIRST] = {"first", 1},
    };
    for (size_t f = 0; f < sizeof fields / sizeof *fields; f++) {
        Py_ssize_t nbytes;
        if (__builtin_mul_overflow(fields[f].row_bytes, self->num_envs, &nbytes)) {
            PyErr_NoMemory();
            return -1;
        }
        if (pin_attr(rows, fields[f].name, nbytes, &self->pins[f]) < 0) return -1;
    }
    return pin_attr(rows, "has_action_mask", 1, &self->pins[HAS_ACTION_MASK]);
}

static PyObject *stepper_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"steps",       "resets",     "mask_methods",   "mask_in_obs", "rows",
                            "current_env", "infos",      "conform_result", "obs",         "action",
                            "reward",      "terminated", "truncated",      "action_mask", "drop_in",
                            "autoreset",   NULL};
    PyObject *steps, *resets, *methods, *rows, *current_env, *infos, *conform, *c[NUM_CODECS];
    int mask_in_obs, drop_in, autoreset;
    if (!PyArg_ParseTupleAndKeywords(
            args, kwargs, "O!O!O!pOOO!OO!O!O!O!O!O!pi", names, &PyTuple_Type, &steps, &PyTuple_Type,
            &resets, &PyTuple_Type, &methods, &mask_in_obs, &rows, &current_env, &InfoWriterType,
            &infos, &conform, &CodecType, &c[0], &CodecType, &c[1], &CodecType, &c[2], &CodecType,
            &c[3], &CodecType, &c[4], &CodecType, &c[5], &drop_in, &autoreset)) {
        return NULL;
    }
    Py_ssize_t count = PyTuple_GET_SIZE(steps);
    if (PyTuple_GET_SIZE(resets) != count || PyTuple_GET_SIZE(methods) != count ||
        ((Codec *)c[REWARD_CODEC])->nbytes != 8 || ((Codec *)c[TERMINATED_CODEC])->nbytes != 1 ||
        ((Codec *)c[TRUNCATED_CODEC])->nbytes != 1) {
        return PyErr_Format(PyExc_ValueError, "the stepper's arguments do not agree in size");
    }
    Stepper *self = (Stepper *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->num_envs = count;
    self->steps = Py_NewRef(steps);
    self->resets = Py_NewRef(resets);
    self->mask_methods = Py_NewRef(methods);
    self->mask_in_obs = mask_in_obs;
    self->drop_in = drop_in;
    self->autoreset = autoreset;
    self->conform_result = Py_NewRef(conform);
    self->infos = (InfoWriter *)Py_NewRef(infos);
    for (int k = 0; k < NUM_CODECS; k++) self->codecs[k] = (Codec *)Py_NewRef(c[k]);
    if (!(self->states = PyMem_Calloc(count + 1, sizeof *self->states))) PyErr_NoMemory();
    if (!self->states || !(self->mask_key = PyUnicode_InternFromString("action_mask")) ||
        pin_rows(self, rows) < 0 || pin(current_env, 8, &self->pins[CURRENT_ENV]) < 0) {
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static void stepper_dealloc(Stepper *self) {
    for (int k = 0; k < NUM_PINS; k++) PyBuffer_Release(&self->pins[k]);
    for (int k = 0; k < NUM_CODECS; k++) Py_XDECREF(self->codecs[k]);
    Py_XDECREF(self->steps);
    Py_XDECREF(self->resets);
    Py_XDECREF(self->mask_methods);
    Py_XDECREF(self->mask_key);
    Py_XDECREF(self->conform_result);
    Py_XDECREF(self->infos);
    PyMem_Free(self->states);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef stepper_methods[] = {
    {"step", METHOD(stepper_step), METH_NOARGS, NULL},
    {"reset", METHOD(stepper_reset), METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject StepperType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "vecenv._C.Stepper",
    .tp_basicsize = sizeof(Stepper),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = stepper_new,
    .tp_dealloc = (destructor)stepper_dealloc,
    .tp_methods = stepper_methods,
};
