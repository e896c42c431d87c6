/* _C.Network: checks every array that Python gives, then runs a pass without the GIL. */
#include "core.h"

#include "network.h"

#include <math.h>

#define MAX_SIZE (1 << 30) /* of any one dimension */

/* The fastest first. */
static const Kernels *const ALL_KERNELS[] = {
#if defined(__x86_64__)
    &avx512_kernels, &avx2_kernels,
#elif defined(__aarch64__)
    &neon_kernels,
#endif
    &plain_kernels, NULL};

typedef struct {
    PyObject_HEAD
    Network net;
    Py_buffer weights, gradient, mean, square;
    const void **inputs;
    bool busy; /* in a pass, which another thread or a signal handler must not enter */
    PyThreadState *thread;
} NetworkObject;

PyObject *instruction_sets(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    PyObject *names = PyList_New(0);
    for (const Kernels *const *kernels = ALL_KERNELS; names && *kernels; kernels++) {
        if (!(*kernels)->supported()) continue;
        PyObject *name = PyUnicode_FromString((*kernels)->name);
        if (!name || PyList_Append(names, name) < 0) Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

/* ---- arguments. Each check does nothing once an error is set. ---- */

static bool require(bool condition, const char *what) {
    if (!condition && !PyErr_Occurred()) {
        PyErr_Format(PyExc_ValueError, "the compiled network cannot use this %s", what);
    }
    return !PyErr_Occurred();
}

/* The data of a contiguous array of `count` times `each` items. */
static void *data_of(PyObject *object, int type, Size count, Size each, const char *name) {
    PyArrayObject *array = (PyArrayObject *)object;
    Size items;
    bool fits = PyArray_Check(object) && PyArray_ISCARRAY_RO(array) &&
                PyArray_EquivTypenums(PyArray_TYPE(array), type) &&
                !__builtin_mul_overflow(count, each, &items) && PyArray_SIZE(array) == items;
    return require(fits, name) ? PyArray_DATA(array) : NULL;
}

static void *optional_data(PyObject *object, int type, Size count, Size each, const char *name) {
    return object == Py_None ? NULL : data_of(object, type, count, each, name);
}

static Size state_floats(const Network *net) {
    return net->num_layers * 2 * net->width;
}

static void read_inputs(NetworkObject *self, PyObject *inputs, Size samples) {
    if (!require(PyTuple_GET_SIZE(inputs) == self->net.num_parts, "number of inputs")) return;
    for (Size k = 0; k < self->net.num_parts; k++) {
        const Part *part = &self->net.parts[k];
        int type = part->kind == INPUT_VECTOR ? NPY_FLOAT
                   : part->item_bytes == 1    ? NPY_UINT8
                   : part->item_bytes == 2    ? NPY_INT16
                                              : NPY_INT32;
        self->inputs[k] =
            data_of(PyTuple_GET_ITEM(inputs, k), type, samples, part->entries, "input");
    }
}

/* ---- passes ---- */

static bool is_idle(const NetworkObject *self) {
    if (self->busy) PyErr_SetString(PyExc_RuntimeError, "the compiled network is already running");
    return !self->busy;
}

static void begin_pass(NetworkObject *self) {
    self->busy = true;
    self->thread = PyEval_SaveThread();
}

static bool end_pass(NetworkObject *self, Status status) {
    PyEval_RestoreThread(self->thread);
    self->busy = false;
    if (status == NO_MEMORY) PyErr_NoMemory();
    return status == DONE;
}

static bool signal_handler_raised(void *argument) {
    NetworkObject *self = argument;
    PyEval_RestoreThread(self->thread);
    bool raised = PyErr_CheckSignals() < 0;
    self->thread = PyEval_SaveThread();
    return raised;
}

static PyObject *load(NetworkObject *self, PyObject *args) {
    Network *net = &self->net;
    if (!is_idle(self) || !PyArg_ParseTuple(args, "ff", &net->value_mean, &net->value_std)) {
        return NULL;
    }
    begin_pass(self);
    network_load(net);
    end_pass(self, DONE);
    Py_RETURN_NONE;
}

/* Put a new array in `results`, and return its data. */
static void *add_result(PyObject *results, int index, int type, int ndim, const npy_intp *shape) {
    PyObject *array = PyErr_Occurred() ? NULL : PyArray_SimpleNew(ndim, shape, type);
    if (!array) return NULL;
    PyTuple_SET_ITEM(results, index, array);
    return PyArray_DATA((PyArrayObject *)array);
}

static PyObject *act(NetworkObject *self, PyObject *args) {
    Network *net = &self->net;
    PyObject *inputs, *first, *mask, *uniform, *normal;
    PyArrayObject *state;
    int threads;
    if (!is_idle(self) ||
        !PyArg_ParseTuple(args, "O!O!OOOOi", &PyTuple_Type, &inputs, &PyArray_Type, &state, &first,
                          &mask, &uniform, &normal, &threads) ||
        !require(PyArray_NDIM(state) == 4 && PyArray_DIM(state, 0) <= MAX_SIZE, "state")) {
        return NULL;
    }
    const Size rows = PyArray_DIM(state, 0), choices = net->num_discrete;
    read_inputs(self, inputs, rows);
    Samples samples = {.steps = 1, .inputs = self->inputs};
    samples.state = data_of((PyObject *)state, NPY_FLOAT, rows, state_floats(net), "state");
    samples.first = optional_data(first, NPY_BOOL, rows, 1, "first");
    samples.action_mask = optional_data(mask, NPY_BOOL, rows, net->num_logits, "action mask");
    Decisions out;
    out.uniform = optional_data(uniform, NPY_FLOAT, rows, choices, "uniform noise");
    out.normal = optional_data(normal, NPY_FLOAT, rows, net->num_continuous, "normal noise");

    PyObject *results = PyErr_Occurred() ? NULL : PyTuple_New(5);
    if (!results) return NULL;
    out.discrete = add_result(results, 0, NPY_INT64, 2, (npy_intp[]){rows, choices});
    out.continuous = add_result(results, 1, NPY_FLOAT, 2, (npy_intp[]){rows, net->num_continuous});
    out.log_probs = add_result(results, 2, NPY_FLOAT, 1, PyArray_DIMS(state));
    out.values = add_result(results, 3, NPY_FLOAT, 1, PyArray_DIMS(state));
    out.next_state = add_result(results, 4, NPY_FLOAT, 4, PyArray_DIMS(state));
    if (!PyErr_Occurred()) {
        begin_pass(self);
        if (end_pass(self, network_act(net, &samples, rows, &out, threads))) return results;
    }
    Py_DECREF(results);
    return NULL;
}

/* Whether each segment exists, and each of its live samples' discrete actions. */
static bool is_in_range(const Network *net, const Samples *samples, Size segments,
                        const Minibatch *minibatch) {
    bool valid = true;
    for (Size k = 0; k < minibatch->count; k++) {
        const int64_t segment = minibatch->segments[k];
        if (segment < 0 || segment >= segments) return false;
        for (Size s = segment * samples->steps; s < (segment + 1) * samples->steps; s++) {
            const int64_t *action = samples->discrete + s * net->num_discrete;
            for (Size j = 0; j < net->num_discrete; j++) {
                valid &= !samples->live[s] | ((uint64_t)action[j] < (uint64_t)net->choices[j]);
            }
        }
    }
    return valid;
}

static PyObject *gradient(NetworkObject *self, PyObject *args) {
    Network *net = &self->net;
    PyObject *inputs, *state, *first, *mask, *discrete, *continuous, *log_probs, *advantages,
        *returns;
    PyArrayObject *live, *chosen;
    Minibatch minibatch = {.interrupted = signal_handler_raised, .argument = self};
    Objective *objective = &minibatch.objective;
    if (!is_idle(self) ||
        !PyArg_ParseTuple(args, "O!OOO!OOOOOOO!fff", &PyTuple_Type, &inputs, &state, &first,
                          &PyArray_Type, &live, &mask, &discrete, &continuous, &log_probs,
                          &advantages, &returns, &PyArray_Type, &chosen, &objective->clip_coef,
                          &objective->vf_coef, &objective->ent_coef) ||
        !require(PyArray_NDIM(live) == 2 && PyArray_SIZE(live) && PyArray_SIZE(chosen), "batch")) {
        return NULL;
    }
    const Size segments = PyArray_DIM(live, 0), count = PyArray_SIZE(live);
    read_inputs(self, inputs, count);
    Samples samples = {.steps = PyArray_DIM(live, 1), .inputs = self->inputs};
    samples.state = data_of(state, NPY_FLOAT, segments, state_floats(net), "state");
    samples.first = data_of(first, NPY_BOOL, count, 1, "first");
    samples.live = data_of((PyObject *)live, NPY_BOOL, count, 1, "live");
    samples.action_mask = optional_data(mask, NPY_BOOL, count, net->num_logits, "action mask");
    samples.discrete = data_of(discrete, NPY_INT64, count, net->num_discrete, "discrete action");
    samples.continuous = data_of(continuous, NPY_FLOAT, count, net->num_continuous, "action");
    samples.log_probs = data_of(log_probs, NPY_FLOAT, count, 1, "log-probability");
    samples.advantages = data_of(advantages, NPY_FLOAT, count, 1, "advantage");
    samples.returns = data_of(returns, NPY_FLOAT, count, 1, "return");
    minibatch.count = PyArray_SIZE(chosen);
    minibatch.segments = data_of((PyObject *)chosen, NPY_INT64, minibatch.count, 1, "minibatch");
    if (PyErr_Occurred() ||
        !require(is_in_range(net, &samples, segments, &minibatch), "segment or action")) {
        return NULL;
    }
    begin_pass(self);
    if (!end_pass(self, network_gradient(net, &samples, &minibatch))) return NULL;
    const double *terms = minibatch.terms;
    return Py_BuildValue("(ddddd)d", terms[POLICY_LOSS], terms[VALUE_LOSS], terms[ENTROPY],
                         terms[APPROX_KL], terms[CLIP_FRACTION], minibatch.norm);
}

static PyObject *gradient_norm(NetworkObject *self, PyObject *Py_UNUSED(ignored)) {
    return is_idle(self) ? PyFloat_FromDouble(network_gradient_norm(&self->net)) : NULL;
}

static PyObject *step(NetworkObject *self, PyObject *args) {
    double scale, learning_rate, count, beta1, beta2, epsilon;
    if (!is_idle(self) || !PyArg_ParseTuple(args, "ddd(dd)d", &scale, &learning_rate, &count,
                                            &beta1, &beta2, &epsilon)) {
        return NULL;
    }
    AdamStep adam = {.gradient_scale = scale,
                     .beta1 = beta1,
                     .rate1 = 1 - beta1,
                     .beta2 = beta2,
                     .rate2 = 1 - beta2,
                     .step_size = learning_rate / (1 - pow(beta1, count)),
                     .deviation_scale = 1 / sqrt(1 - pow(beta2, count)),
                     .epsilon = epsilon};
    begin_pass(self);
    network_step(&self->net, &adam, self->mean.buf, self->square.buf);
    end_pass(self, DONE);
    Py_RETURN_NONE;
}

/* ---- construction ---- */

static bool is_size(Size value, Size least) {
    return value >= least && value <= MAX_SIZE;
}

/* A tuple of positive numbers as a new array. `total` gets their sum. */
static int32_t *read_counts(PyObject *counts, Size *total) {
    int32_t *values = calloc(PyTuple_GET_SIZE(counts) + 1, sizeof(int32_t));
    if (!values) PyErr_NoMemory();
    *total = 0;
    for (Size k = 0; !PyErr_Occurred() && k < PyTuple_GET_SIZE(counts); k++) {
        Size count = PyLong_AsSsize_t(PyTuple_GET_ITEM(counts, k));
        if (require(is_size(count, 1) && is_size(*total += count, 1), "count")) values[k] = count;
    }
    return values;
}

static void read_part(const Network *net, PyObject *given, Part *part) {
    static const char *const KINDS[] = {"vector", "category", "grid", "text"};
    const char *kind;
    PyObject *counts;
    if (!require(PyTuple_Check(given), "part") ||
        !PyArg_ParseTuple(given, "snnO!", &kind, &part->entries, &part->item_bytes, &PyTuple_Type,
                          &counts)) {
        return;
    }
    while (part->kind < INPUT_TEXT && strcmp(kind, KINDS[part->kind])) part->kind++;
    const Size channels = part->channels = PyTuple_GET_SIZE(counts), bytes = part->item_bytes;
    require(!strcmp(kind, KINDS[part->kind]) && is_size(part->entries, 0), "part");
    if (part->kind == INPUT_VECTOR) {
        require(bytes == sizeof(float), "vector");
        return;
    }
    part->table_width = part->kind == INPUT_CATEGORY ? net->width : CELL_WIDTH;
    bool fits = (bytes == 1 || bytes == 2 || bytes == 4) && channels && part->entries &&
                part->entries % channels == 0 &&
                (part->kind != INPUT_CATEGORY || channels == part->entries);
    if (!require(fits, "table")) return;
    part->first_rows = read_counts(counts, &part->table_rows);
    for (Size k = channels - 1, end = part->table_rows; !PyErr_Occurred() && k >= 0; k--) {
        part->first_rows[k] = (int32_t)(end -= part->first_rows[k]);
    }
}

static bool prepare(NetworkObject *self, PyObject *args) {
    Network *net = &self->net;
    PyObject *parts, *choices, *weights, *gradient, *mean, *square;
    const char *instruction_set;
    Size logits;
    if (!PyArg_ParseTuple(args, "O!nnO!nOOOOsi", &PyTuple_Type, &parts, &net->width,
                          &net->num_layers, &PyTuple_Type, &choices, &net->num_continuous, &weights,
                          &gradient, &mean, &square, &instruction_set, &net->threads)) {
        return false;
    }
    for (const Kernels *const *k = ALL_KERNELS; *k; k++) {
        if (!strcmp((*k)->name, instruction_set) && (*k)->supported()) net->kernels = *k;
    }
    net->threads = (int)max_size(1, min_size(net->threads, MAX_THREADS));
    net->num_discrete = PyTuple_GET_SIZE(choices);
    net->choices = read_counts(choices, &logits);
    require(net->kernels, "instruction set");
    require(net->width > 0 && net->width <= 1 << 16, "width");
    require(net->num_layers >= 0 && net->num_layers <= MAX_LAYERS, "depth");
    require(is_size(net->num_continuous, 0) && logits + net->num_continuous > 0, "action");
    if (!require(PyTuple_GET_SIZE(parts), "observation")) return false;

    net->parts = calloc(PyTuple_GET_SIZE(parts), sizeof(Part));
    self->inputs = calloc(PyTuple_GET_SIZE(parts), sizeof(void *));
    if (!net->parts || !self->inputs) return PyErr_NoMemory();
    while (!PyErr_Occurred() && net->num_parts < PyTuple_GET_SIZE(parts)) {
        read_part(net, PyTuple_GET_ITEM(parts, net->num_parts), &net->parts[net->num_parts]);
        net->num_parts++;
    }
    if (PyErr_Occurred()) return false;
    if (!network_build(net)) return PyErr_NoMemory();

    const Size bytes = net->size.flat * sizeof(float);
    if (pin(weights, bytes, &self->weights) < 0 || pin(gradient, bytes, &self->gradient) < 0 ||
        pin(mean, bytes, &self->mean) < 0 || pin(square, bytes, &self->square) < 0) {
        return false;
    }
    net->weights = self->weights.buf;
    net->gradient = self->gradient.buf;
    return true;
}

static PyObject *network_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    NetworkObject *self = (NetworkObject *)type->tp_alloc(type, 0);
    if (self && !prepare(self, args)) Py_CLEAR(self);
    return (PyObject *)self;
}

static void network_dealloc(NetworkObject *self) {
    network_free(&self->net);
    free(self->inputs);
    PyBuffer_Release(&self->weights);
    PyBuffer_Release(&self->gradient);
    PyBuffer_Release(&self->mean);
    PyBuffer_Release(&self->square);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"load", METHOD(load), METH_VARARGS, NULL},
    {"act", METHOD(act), METH_VARARGS, NULL},
    {"gradient", METHOD(gradient), METH_VARARGS, NULL},
    {"gradient_norm", METHOD(gradient_norm), METH_NOARGS, NULL},
    {"step", METHOD(step), METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject NetworkType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "vecenv._C.Network",
    .tp_basicsize = sizeof(NetworkObject),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = network_new,
    .tp_dealloc = (destructor)network_dealloc,
    .tp_methods = methods,
};
