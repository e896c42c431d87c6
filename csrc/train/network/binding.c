/* _C.Network: checks every array that Python gives, then runs a pass without the GIL. */
#include "object.h"

#include <math.h>

/* The fastest first. */
static const Kernels *const ALL_KERNELS[] = {
#if defined(__x86_64__)
    &avx512_kernels, &avx2_kernels,
#elif defined(__aarch64__)
    &neon_kernels,
#endif
    &plain_kernels, NULL};

static const Core *const ALL_CORES[] = {&lstm_core, &gru_core, &lru_core, NULL};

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

/* ---- arguments ---- */

static void read_inputs(NetworkObject *self, PyObject *inputs, Size samples) {
    if (!require(PyTuple_GET_SIZE(inputs) == self->net.num_parts, "number of inputs")) return;
    for (Size k = 0; k < self->net.num_parts; k++) {
        const Part *part = &self->net.parts[k];
        self->inputs[k] =
            data_of(PyTuple_GET_ITEM(inputs, k), input_type(part), samples, part->entries, "input");
    }
}

/* A pass is quicker without flags that rule nothing out. */
static const uint8_t *unless_all_true(const uint8_t *flags, Size count) {
    return flags && memchr(flags, false, count) ? flags : NULL;
}

/* From a tuple of arrays, whose samples are taken as segments of `steps`. */
static bool read_samples(NetworkObject *self, PyObject *arrays, Samples *samples) {
    const Network *net = &self->net;
    PyObject *inputs, *state, *first, *mask, *discrete, *continuous, *log_probs, *advantages,
        *returns;
    PyArrayObject *live;
    Size steps;
    if (!PyArg_ParseTuple(arrays, "nO!OOO!OOOOOO", &steps, &PyTuple_Type, &inputs, &state, &first,
                          &PyArray_Type, &live, &mask, &discrete, &continuous, &log_probs,
                          &advantages, &returns) ||
        !require(steps > 0 && PyArray_SIZE(live) % steps == 0, "batch")) {
        return false;
    }
    const Size count = PyArray_SIZE(live), segments = count / steps;
    read_inputs(self, inputs, count);
    *samples = (Samples){.segments = segments, .steps = steps, .inputs = self->inputs};
    samples->state = data_of(state, NPY_FLOAT, segments, state_floats(net), "state");
    samples->first = data_of(first, NPY_BOOL, count, 1, "first");
    samples->live = data_of((PyObject *)live, NPY_BOOL, count, 1, "live");
    samples->action_mask = optional_data(mask, NPY_BOOL, count, net->num_logits, "action mask");
    samples->discrete = data_of(discrete, NPY_INT64, count, net->num_discrete, "discrete action");
    samples->continuous = data_of(continuous, NPY_FLOAT, count, net->num_continuous, "action");
    samples->log_probs = data_of(log_probs, NPY_FLOAT, count, 1, "log-probability");
    samples->advantages = data_of(advantages, NPY_FLOAT, count, 1, "advantage");
    samples->returns = data_of(returns, NPY_FLOAT, count, 1, "return");
    samples->live = unless_all_true(samples->live, count);
    samples->action_mask = unless_all_true(samples->action_mask, count * net->num_logits);
    return !PyErr_Occurred();
}

static const int64_t *read_members(PyArrayObject *array, int ndim) {
    if (!require(PyArray_SIZE(array) && PyArray_NDIM(array) == ndim, "minibatch")) return NULL;
    return data_of((PyObject *)array, NPY_INT64, PyArray_SIZE(array), 1, "minibatch");
}

static bool read_objective(PyObject *given, Objective *objective) {
    return PyArg_ParseTuple(given, "fffp", &objective->clip_coef, &objective->vf_coef,
                            &objective->ent_coef, &objective->clones);
}

static bool read_adam(PyObject *given, Adam *adam) {
    return PyArg_ParseTuple(given, "dd(dd)dL", &adam->learning_rate, &adam->max_norm, &adam->beta1,
                            &adam->beta2, &adam->epsilon, &adam->steps);
}

/* ---- passes ---- */

static PyObject *load(NetworkObject *self, PyObject *args) {
    Network *net = &self->net;
    int only_critic;
    if (!is_idle(self->threads) ||
        !PyArg_ParseTuple(args, "ffp", &net->value_mean, &net->value_std, &only_critic)) {
        return NULL;
    }
    begin_pass(self->threads);
    if (only_critic) {
        network_load_critic(net);
    } else {
        network_load(net);
    }
    end_pass(self->threads, DONE);
    Py_RETURN_NONE;
}

static PyObject *act(NetworkObject *self, PyObject *args) {
    Network *net = &self->net;
    PyObject *inputs, *first, *mask, *uniform, *normal;
    PyArrayObject *state;
    Size threads;
    int with_probabilities;
    if (!is_idle(self->threads) ||
        !PyArg_ParseTuple(args, "O!O!OOOOnp", &PyTuple_Type, &inputs, &PyArray_Type, &state, &first,
                          &mask, &uniform, &normal, &threads, &with_probabilities) ||
        !require(PyArray_NDIM(state) >= 2 && PyArray_DIM(state, 0) <= MAX_SIZE, "state")) {
        return NULL;
    }
    const Size rows = PyArray_DIM(state, 0), choices = net->num_discrete;
    read_inputs(self, inputs, rows);
    Samples samples = {.steps = 1, .inputs = self->inputs};
    samples.state = data_of((PyObject *)state, NPY_FLOAT, rows, state_floats(net), "state");
    samples.first = optional_data(first, NPY_BOOL, rows, 1, "first");
    samples.action_mask = optional_data(mask, NPY_BOOL, rows, net->num_logits, "action mask");
    Decisions out = {0};
    out.uniform = optional_data(uniform, NPY_FLOAT, rows, choices, "uniform noise");
    out.normal = optional_data(normal, NPY_FLOAT, rows, net->num_continuous, "normal noise");

    PyObject *results = PyErr_Occurred() ? NULL : PyTuple_New(5 + with_probabilities);
    if (!results) return NULL;
    out.discrete = add_result(results, 0, NPY_INT64, 2, (npy_intp[]){rows, choices});
    out.continuous = add_result(results, 1, NPY_FLOAT, 2, (npy_intp[]){rows, net->num_continuous});
    out.log_probs = add_result(results, 2, NPY_FLOAT, 1, PyArray_DIMS(state));
    out.values = add_result(results, 3, NPY_FLOAT, 1, PyArray_DIMS(state));
    out.next_state = add_result(results, 4, NPY_FLOAT, PyArray_NDIM(state), PyArray_DIMS(state));
    if (with_probabilities) {
        out.probabilities =
            add_result(results, 5, NPY_FLOAT, 2, (npy_intp[]){rows, net->num_logits});
    }
    if (!PyErr_Occurred()) {
        begin_pass(self->threads);
        if (end_pass(self->threads, network_act(net, &samples, rows, &out, threads)))
            return results;
    }
    Py_DECREF(results);
    return NULL;
}

static PyObject *as_result(const double *terms, double norm) {
    return Py_BuildValue("(ddddd)d", terms[POLICY_LOSS], terms[VALUE_LOSS], terms[ENTROPY],
                         terms[APPROX_KL], terms[CLIP_FRACTION], norm);
}

static PyObject *gradient(NetworkObject *self, PyObject *args) {
    PyObject *arrays, *coefficients;
    PyArrayObject *chosen;
    Samples samples;
    Minibatch minibatch = {0};
    if (!is_idle(self->threads) ||
        !PyArg_ParseTuple(args, "O!O!O!", &PyTuple_Type, &arrays, &PyArray_Type, &chosen,
                          &PyTuple_Type, &coefficients) ||
        !read_objective(coefficients, &minibatch.objective) ||
        !read_samples(self, arrays, &samples) || !(minibatch.segments = read_members(chosen, 1))) {
        return NULL;
    }
    minibatch.count = PyArray_SIZE(chosen);
    begin_pass(self->threads);
    if (!end_pass(self->threads, network_gradient(&self->net, &samples, &minibatch)) ||
        !require(!minibatch.is_out_of_range, "segment or action")) {
        return NULL;
    }
    return as_result(minibatch.terms, minibatch.norm);
}

static PyObject *gradient_norm(NetworkObject *self, PyObject *Py_UNUSED(ignored)) {
    return is_idle(self->threads) ? PyFloat_FromDouble(network_gradient_norm(&self->net)) : NULL;
}

static PyObject *step(NetworkObject *self, PyObject *args) {
    PyObject *settings;
    Adam adam;
    double norm;
    if (!is_idle(self->threads) ||
        !PyArg_ParseTuple(args, "O!d", &PyTuple_Type, &settings, &norm) ||
        !read_adam(settings, &adam)) {
        return NULL;
    }
    begin_pass(self->threads);
    network_step(&self->net, &adam, norm);
    end_pass(self->threads, DONE);
    Py_RETURN_NONE;
}

static PyObject *take_steps(NetworkObject *self, PyObject *args) {
    PyObject *arrays, *coefficients, *settings;
    PyArrayObject *chosen;
    Samples samples;
    Minibatch minibatch = {0};
    Adam adam;
    if (!is_idle(self->threads) ||
        !PyArg_ParseTuple(args, "O!O!O!O!", &PyTuple_Type, &arrays, &PyArray_Type, &chosen,
                          &PyTuple_Type, &coefficients, &PyTuple_Type, &settings) ||
        !read_objective(coefficients, &minibatch.objective) || !read_adam(settings, &adam) ||
        !read_samples(self, arrays, &samples) || !(minibatch.segments = read_members(chosen, 2))) {
        return NULL;
    }
    minibatch.count = PyArray_DIM(chosen, 1);
    double sums[NUM_TERMS] = {0};
    Status status = DONE;
    begin_pass(self->threads);
    for (Size k = 0; k < PyArray_DIM(chosen, 0); k++, minibatch.segments += minibatch.count) {
        status = network_gradient(&self->net, &samples, &minibatch);
        if (status != DONE || minibatch.is_out_of_range || !isfinite(minibatch.norm)) break;
        network_step(&self->net, &adam, minibatch.norm);
        for (int term = 0; term < NUM_TERMS; term++) sums[term] += minibatch.terms[term];
    }
    if (!end_pass(self->threads, status) ||
        !require(!minibatch.is_out_of_range, "segment or action")) {
        return NULL;
    }
    return as_result(sums, minibatch.norm);
}

/* ---- construction ---- */

static bool prepare(NetworkObject *self, PyObject *args) {
    Network *net = &self->net;
    PyObject *threads, *parts, *spectrum, *choices, *weights, *gradient, *mean, *square;
    const char *core, *instruction_set;
    Size logits;
    if (!PyArg_ParseTuple(args, "O!nsnOO!nOOOOsO!", &PyTuple_Type, &parts, &net->width, &core,
                          &net->num_layers, &spectrum, &PyTuple_Type, &choices,
                          &net->num_continuous, &weights, &gradient, &mean, &square,
                          &instruction_set, &ThreadPoolType, &threads)) {
        return false;
    }
    self->threads = (PoolObject *)Py_NewRef(threads);
    net->pool = self->threads->pool;
    for (const Kernels *const *k = ALL_KERNELS; *k; k++) {
        if (!strcmp((*k)->name, instruction_set) && (*k)->supported()) net->kernels = *k;
    }
    for (const Core *const *k = ALL_CORES; *k; k++) {
        if (!strcmp((*k)->name, core)) net->core = *k;
    }
    net->num_discrete = PyTuple_GET_SIZE(choices);
    net->choices = read_counts(choices, &logits);
    require(net->kernels, "instruction set");
    require(net->width > 0 && net->width <= 1 << 16, "width");
    require(net->num_layers >= 0 && net->num_layers <= MAX_LAYERS, "depth");
    require(is_size(net->num_continuous, 0) && logits + net->num_continuous > 0, "action");
    const bool is_linear = require(net->core, "core") && net->core->is_linear;
    const float *constants =
        is_linear ? data_of(spectrum, NPY_FLOAT, 3, net->width, "spectrum") : NULL;
    if (!require(PyTuple_GET_SIZE(parts), "observation")) return false;

    net->parts = calloc(PyTuple_GET_SIZE(parts), sizeof(Part));
    self->inputs = calloc(PyTuple_GET_SIZE(parts), sizeof(void *));
    if (!net->parts || !self->inputs) return no_memory();
    self->parts = Py_NewRef(parts);
    while (!PyErr_Occurred() && net->num_parts < PyTuple_GET_SIZE(parts)) {
        read_part(net, PyTuple_GET_ITEM(parts, net->num_parts), &net->parts[net->num_parts]);
        net->num_parts++;
    }
    if (PyErr_Occurred()) return false;
    if (!network_build(net, constants)) return no_memory();

    const Size bytes = net->size.flat * sizeof(float);
    if (pin(weights, bytes, &self->weights) < 0 || pin(gradient, bytes, &self->gradient) < 0 ||
        pin(mean, bytes, &self->mean) < 0 || pin(square, bytes, &self->square) < 0) {
        return false;
    }
    net->weights = self->weights.buf;
    net->gradient = self->gradient.buf;
    net->adam_mean = self->mean.buf;
    net->adam_square = self->square.buf;
    return true;
}

static PyObject *network_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    NetworkObject *self = (NetworkObject *)type->tp_alloc(type, 0);
    if (self && !prepare(self, args)) Py_CLEAR(self);
    return (PyObject *)self;
}

static void network_dealloc(NetworkObject *self) {
    network_free(&self->net);
    Py_XDECREF(self->threads);
    Py_XDECREF(self->parts);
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
    {"take_steps", METHOD(take_steps), METH_VARARGS, NULL},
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
