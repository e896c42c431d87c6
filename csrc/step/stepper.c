/* The step loop: one call steps a worker's Gymnasium envs and fills their rows of the block. */
#include "step/episodes.h"

enum {
    OBS_CODEC,
    ACTION_CODEC,
    REWARD_CODEC,
    TERMINATED_CODEC,
    TRUNCATED_CODEC,
    MASK_CODEC,
    NUM_CODECS
};

enum { SAME_STEP, NEXT_STEP, DISABLED }; /* Gymnasium's autoreset modes */

typedef struct {
    bool reset_due;   /* it has ended, and NEXT_STEP has yet to reset it */
    bool gave_a_mask; /* its row of action_mask may hold a False */
} EnvState;

typedef struct {
    PyObject_HEAD
    Py_ssize_t num_envs;
    PyObject *steps, *resets; /* tuples of bound methods */
    PyObject *mask_methods;   /* for each env its action_masks method, or None */
    PyObject *mask_key;
    bool mask_in_obs;
    bool drop_in; /* vecenv/adapters/base.py says what this and `autoreset` change */
    int autoreset;
    PyObject *conform_result; /* (method name, size, result) -> tuple, or raises */
    Codec *codecs[NUM_CODECS];
    InfoWriter *infos;
    Rows rows;
    RowPins pins;
    Py_buffer current_env; /* one int64: the env being stepped, which an error then names */
    EnvState *states;
} Stepper;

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
    Py_ssize_t size = self->codecs[MASK_CODEC]->nbytes;
    if (!size || self->drop_in) return 0;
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
        status = pack(self, MASK_CODEC, mask, self->rows.action_mask + i * size);
        if (!*self->rows.has_action_mask) *self->rows.has_action_mask = true;
    } else if (self->states[i].gave_a_mask) {
        memset(self->rows.action_mask + i * size, true, size);
    }
    self->states[i].gave_a_mask = given;
    Py_XDECREF(mask);
    return status;
}

/* Write what env i acts on next. */
static int observe(Stepper *self, Py_ssize_t i, PyObject *obs, PyObject *info) {
    if (pack(self, OBS_CODEC, obs, obs_of(&self->rows, i)) < 0) return -1;
    if (info_add(self->infos, i, info, false) < 0) return -1;
    return fill_action_mask(self, i, obs, info);
}

static int reset_env(Stepper *self, Py_ssize_t i, PyObject *kwargs) {
    PyObject *reset = PyTuple_GET_ITEM(self->resets, i);
    PyObject *result = as_result(self, PyObject_VectorcallDict(reset, NULL, 0, kwargs), "reset", 2);
    if (!result) return -1;
    self->states[i].reset_due = false;
    begin_episode(&self->rows, i);
    int status = observe(self, i, PyTuple_GET_ITEM(result, 0), PyTuple_GET_ITEM(result, 1));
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
static int handle_done(Stepper *self, Py_ssize_t i, PyObject *obs, PyObject *info) {
    if (self->autoreset != SAME_STEP) {
        self->states[i].reset_due = self->autoreset == NEXT_STEP;
        self->rows.mask[i] = !self->states[i].reset_due; /* its next action is ignored */
        return observe(self, i, obs, info);
    }
    if (pack(self, OBS_CODEC, obs, obs_of(&self->rows, i)) < 0) return -1;
    end_episode(&self->rows, i);
    if (add_final_info(self, i, obs, info) < 0) return -1;
    return reset_env(self, i, NULL);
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
    const Rows *rows = &self->rows;
    clear_outcome(rows, i);
    rows->rewards[i] = reward;
    rows->terminated[i] = terminated;
    rows->truncated[i] = truncated;
    count_step(rows, i, true);
    return terminated || truncated ? handle_done(self, i, obs, info) : observe(self, i, obs, info);
}

static PyObject *stepper_step(Stepper *self, PyObject *Py_UNUSED(ignored)) {
    const Rows *rows = &self->rows;
    for (Py_ssize_t i = 0; i < self->num_envs; i++) {
        *(volatile int64_t *)self->current_env.buf = i;
        if (self->states[i].reset_due) {
            clear_outcome(rows, i);
            if (reset_env(self, i, NULL) < 0) return NULL;
            continue;
        }
        PyObject *action =
            node_build(&self->codecs[ACTION_CODEC]->root, rows->actions + i * rows->action_bytes);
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
    return reset_env(self, i, kwargs) < 0 ? NULL : Py_NewRef(Py_None);
}

static int check_row_sizes(Stepper *self) {
    const Rows *rows = &self->rows;
    if (rows->count == self->num_envs && rows->obs_bytes == self->codecs[OBS_CODEC]->nbytes &&
        rows->action_bytes == self->codecs[ACTION_CODEC]->nbytes &&
        rows->mask_size == self->codecs[MASK_CODEC]->nbytes) {
        return 0;
    }
    PyErr_SetString(PyExc_ValueError, "the stepper's rows and codecs do not agree in size");
    return -1;
}

static PyObject *stepper_new(PyTypeObject *type, PyObject *args, PyObject *kwargs) {
    static char *names[] = {"steps",       "resets",     "mask_methods",   "mask_in_obs", "rows",
                            "current_env", "infos",      "conform_result", "obs",         "action",
                            "reward",      "terminated", "truncated",      "action_mask", "drop_in",
                            "autoreset",   NULL};
    PyObject *steps, *resets, *methods, *rows, *current_env, *infos, *conform, *codecs[NUM_CODECS];
    int mask_in_obs, drop_in, autoreset;
    if (!PyArg_ParseTupleAndKeywords(
            args, kwargs, "O!O!O!pOOO!OO!O!O!O!O!O!pi", names, &PyTuple_Type, &steps, &PyTuple_Type,
            &resets, &PyTuple_Type, &methods, &mask_in_obs, &rows, &current_env, &InfoWriterType,
            &infos, &conform, &CodecType, &codecs[OBS_CODEC], &CodecType, &codecs[ACTION_CODEC],
            &CodecType, &codecs[REWARD_CODEC], &CodecType, &codecs[TERMINATED_CODEC], &CodecType,
            &codecs[TRUNCATED_CODEC], &CodecType, &codecs[MASK_CODEC], &drop_in, &autoreset)) {
        return NULL;
    }
    Py_ssize_t count = PyTuple_GET_SIZE(steps);
    if (PyTuple_GET_SIZE(resets) != count || PyTuple_GET_SIZE(methods) != count ||
        ((Codec *)codecs[REWARD_CODEC])->nbytes != sizeof(double) ||
        ((Codec *)codecs[TERMINATED_CODEC])->nbytes != 1 ||
        ((Codec *)codecs[TRUNCATED_CODEC])->nbytes != 1) {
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
    for (int k = 0; k < NUM_CODECS; k++) self->codecs[k] = (Codec *)Py_NewRef(codecs[k]);
    if (!(self->states = PyMem_Calloc(count + 1, sizeof *self->states))) PyErr_NoMemory();
    if (!self->states || !(self->mask_key = PyUnicode_InternFromString("action_mask")) ||
        pin_rows(rows, &self->rows, &self->pins) < 0 || check_row_sizes(self) < 0 ||
        pin(current_env, sizeof(int64_t), &self->current_env) < 0) {
        Py_CLEAR(self);
    }
    return (PyObject *)self;
}

static void stepper_dealloc(Stepper *self) {
    unpin_rows(&self->pins);
    PyBuffer_Release(&self->current_env);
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
