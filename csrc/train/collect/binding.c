/* _C.Collector: checks every array that Python gives, then runs a stage without the GIL. */
#include "collect.h"

#include "train/network/object.h"

typedef struct {
    PyObject_HEAD
    Collector collector;
    NetworkObject *network;
    PyObject *stepper; /* of native envs in this process, or None */
    PyObject *held;    /* a list of memoryviews, which keep the arrays' memory where it is */
    char *actions;
    pthread_mutex_t port_lock;
} CollectorObject;

/* ---- stages ---- */

static PyObject *not_finite(Size place) {
    PyObject *argument = PyLong_FromSsize_t(place);
    if (argument) PyErr_SetObject(PyExc_FloatingPointError, argument);
    Py_XDECREF(argument);
    return NULL;
}

static PyObject *as_result(const Report *report) {
    const Fault *fault = &report->fault;
    switch (fault->kind) {
    case NO_FAULT: break;
    case BAD_VALUE: return not_finite(fault->place);
    case BAD_ACTION: return not_finite(-1);
    case PORT_PROBLEM: return raise_problem(fault->problem);
    case BAD_PLACE: return PyErr_Format(PyExc_IndexError, "a row has no place in the storage");
    }
    return Py_BuildValue("nOOd", report->acted, report->any_done ? Py_True : Py_False,
                         report->any_full ? Py_True : Py_False, report->env_share);
}

static char *bytes_of(PyObject *object, Size count, const char *name) {
    PyArrayObject *array = (PyArrayObject *)object;
    bool fits =
        PyArray_Check(object) && PyArray_IS_C_CONTIGUOUS(array) && PyArray_NBYTES(array) == count;
    return require(fits, name) ? PyArray_DATA(array) : NULL;
}

static PyObject *receive(CollectorObject *self, PyObject *const *args, Py_ssize_t nargs) {
    Collector *c = &self->collector;
    PoolObject *threads = self->network->threads;
    if (!is_idle(threads) || check_nargs(nargs, 13) < 0) return NULL;
    const Size count = c->batch_rows;
    Received batch = {.rows = {.count = count,
                               .obs_bytes = c->obs_bytes,
                               .action_bytes = c->action_bytes,
                               .mask_size = c->net->num_logits}};
    Rows *rows = &batch.rows;
    batch.ids = data_of(*args++, NPY_INT64, count, 1, "row");
    rows->obs = bytes_of(*args++, count * c->obs_bytes, "observation");
    rows->mask = data_of(*args++, NPY_BOOL, count, 1, "mask");
    rows->first = data_of(*args++, NPY_BOOL, count, 1, "first");
    rows->action_mask = optional_data(*args++, NPY_BOOL, count, rows->mask_size, "action mask");
    rows->rewards = data_of(*args++, NPY_DOUBLE, count, 1, "reward");
    rows->terminated = data_of(*args++, NPY_BOOL, count, 1, "termination");
    rows->truncated = data_of(*args++, NPY_BOOL, count, 1, "truncation");
    rows->final_obs = bytes_of(*args++, count * c->obs_bytes, "final observation");
    rows->episode_returns = data_of(*args++, NPY_DOUBLE, count, 1, "return");
    rows->episode_lengths = data_of(*args++, NPY_INT64, count, 1, "length");
    batch.restarted = data_of(*args++, NPY_BOOL, count, 1, "restart");
    batch.count_episodes = *args == Py_True;
    if (PyErr_Occurred()) return NULL;
    Report report;
    begin_pass(threads);
    collector_receive(c, &batch, &report);
    end_pass(threads, DONE);
    return as_result(&report);
}

static PyObject *decide(CollectorObject *self, PyObject *Py_UNUSED(ignored)) {
    PoolObject *threads = self->network->threads;
    if (!is_idle(threads)) return NULL;
    begin_pass(threads);
    collector_decide(&self->collector);
    end_pass(threads, DONE);
    Py_RETURN_NONE;
}

static PyObject *move(CollectorObject *self, PyObject *given) {
    PoolObject *threads = self->network->threads;
    const long long version = PyLong_AsLongLong(given);
    if (PyErr_Occurred() || !is_idle(threads)) return NULL;
    Report report;
    begin_pass(threads);
    collector_move(&self->collector, version, self->actions, &report);
    end_pass(threads, DONE);
    return as_result(&report);
}

static PyObject *play(CollectorObject *self, PyObject *args) {
    PoolObject *threads = self->network->threads;
    Size steps;
    long long version;
    const NativeEnvs *envs;
    if (!PyArg_ParseTuple(args, "nL", &steps, &version) || !is_idle(threads) ||
        !require(steps > 0, "number of steps") || !(envs = borrow_envs(self->stepper))) {
        return NULL;
    }
    Report report;
    begin_pass(threads);
    const bool done =
        end_pass(threads, collector_play(&self->collector, envs, steps, version, &report));
    return_envs(self->stepper);
    return done ? as_result(&report) : NULL;
}

static PyObject *take_episodes(CollectorObject *self, PyObject *Py_UNUSED(ignored)) {
    if (!is_idle(self->network->threads)) return NULL;
    npy_intp width = self->collector.sums_width;
    PyObject *sums = PyArray_ZEROS(1, &width, NPY_DOUBLE, 0);
    if (sums) collector_take_episodes(&self->collector, PyArray_DATA((PyArrayObject *)sums));
    return sums;
}

/* ---- construction. _C.pyi describes the arguments. ---- */

/* `writable_data`, for as long as the collector lives. */
static void *hold(CollectorObject *self, PyObject *array, int type, Size count, Size each,
                  const char *name) {
    void *data = writable_data(array, type, count, each, name);
    PyObject *view = data ? PyMemoryView_FromObject(array) : NULL;
    if (view) PyList_Append(self->held, view);
    Py_XDECREF(view);
    return data;
}

static void *hold_attribute(CollectorObject *self, PyObject *owner, const char *name, int type,
                            Size count, Size each) {
    PyObject *array = PyErr_Occurred() ? NULL : PyObject_GetAttrString(owner, name);
    void *data = hold(self, array, type, count, each, name);
    Py_XDECREF(array);
    return data;
}

/* The bytes of a number of this type. It must be one that convert_numbers takes. */
static Size item_bytes(int64_t type) {
    const char zero[sizeof(double)] = {0};
    double converted;
    bool known = type >= 0 && type <= NPY_DOUBLE &&
                 convert_numbers(zero, (int)type, (char *)&converted, NPY_DOUBLE, 1);
    PyArray_Descr *dtype = require(known, "dtype") ? PyArray_DescrFromType((int)type) : NULL;
    const Size bytes = dtype ? PyDataType_ELSIZE(dtype) : 0;
    Py_XDECREF(dtype);
    return bytes;
}

static bool lies_within(Size offset, Size bytes, Size row_bytes) {
    return offset >= 0 && bytes >= 0 && offset <= row_bytes && bytes <= row_bytes - offset;
}

static void read_normaliser(CollectorObject *self, PyObject *details, Size size, Reader *reader) {
    PyObject *moments, *sums;
    if (!PyArg_ParseTuple(details, "OdO", &moments, &reader->constant_below, &sums)) return;
    reader->scales.size = size;
    reader->moments = hold(self, moments, NPY_DOUBLE, 3, size, "moment");
    reader->sums = hold(self, sums, NPY_DOUBLE, self->collector.rows, sums_width(size), "sum");
}

static void read_id_ranges(CollectorObject *self, PyObject *details, const Part *part,
                           Reader *reader) {
    const Size size = part->entries;
    PyObject *sources, *lows, *counts;
    if (!PyArg_ParseTuple(details, "OOO", &sources, &lows, &counts)) return;
    reader->sources = hold(self, sources, NPY_INT64, size, 1, "source");
    reader->lows = hold(self, lows, NPY_INT64, size, 1, "lowest id");
    reader->counts = hold(self, counts, NPY_INT64, size, 1, "count of ids");
    require(part->item_bytes != sizeof(int16_t), "id");
    for (Size k = 0; k < size && !PyErr_Occurred(); k++) {
        require(reader->sources[k] >= 0 && reader->sources[k] < size, "source");
    }
}

static void read_reader(CollectorObject *self, PyObject *given, const Part *part, Reader *reader) {
    PyObject *details;
    if (!require(PyTuple_Check(given), "reader") ||
        !PyArg_ParseTuple(given, "nniO!", &reader->offset, &reader->bytes, &reader->type,
                          &PyTuple_Type, &details) ||
        !require(lies_within(reader->offset, reader->bytes, self->collector.obs_bytes), "leaf")) {
        return;
    }
    if (part->kind == INPUT_TEXT) {
        reader->kind = READ_WORDS;
        require(part->item_bytes == sizeof(int16_t) && part->table_rows > 1, "text");
        return;
    }
    if (!require(reader->bytes == part->entries * item_bytes(reader->type), "leaf")) return;
    if (part->kind == INPUT_VECTOR) {
        reader->kind = READ_VECTOR;
        read_normaliser(self, details, part->entries, reader);
    } else if (PyTuple_GET_SIZE(details)) {
        reader->kind = READ_IDS;
        read_id_ranges(self, details, part, reader);
    } else {
        reader->kind = reads_floats(part) ? READ_FLOATS : READ_BYTES;
        require(reader->bytes == input_bytes(part), "leaf");
    }
}

/* Whether part `*index` exists and has these entries of four bytes. It then counts the part. */
static bool require_fed_part(const Network *net, Size *index, InputKind kind, Size entries) {
    const Part *part = *index < net->num_parts ? &net->parts[(*index)++] : NULL;
    return require(part && part->kind == kind && part->entries == entries && part->item_bytes == 4,
                   "fed input");
}

static void read_feed(CollectorObject *self, PyObject *given) {
    Collector *c = &self->collector;
    const Size choices = c->net->num_discrete, numbers = c->net->num_continuous;
    PyObject *discrete, *continuous, *unit, *bounds;
    Size part = c->num_leaves;
    if (PyErr_Occurred() ||
        !PyArg_ParseTuple(given, "OOOO", &discrete, &continuous, &unit, &bounds))
        return;
    if (discrete != Py_None && require_fed_part(c->net, &part, INPUT_CATEGORY, choices)) {
        c->feed.discrete = hold(self, discrete, NPY_INT64, c->rows, choices, "action");
    }
    if (continuous != Py_None && require_fed_part(c->net, &part, INPUT_VECTOR, numbers)) {
        c->feed.continuous = hold(self, continuous, NPY_FLOAT, c->rows, numbers, "action");
        c->feed.bounds = hold(self, bounds, NPY_FLOAT, 2, numbers, "bound");
    }
    if (unit != Py_None && require_fed_part(c->net, &part, INPUT_VECTOR, 1)) {
        c->feed.reward_unit = hold(self, unit, NPY_DOUBLE, 2, 1, "unit of rewards");
    }
    require(part == c->net->num_parts, "number of inputs");
}

static void read_decoder(CollectorObject *self, PyObject *actions, PyObject *columns,
                         PyObject *bounds) {
    Collector *c = &self->collector;
    const Size count = c->net->num_discrete + c->net->num_continuous;
    self->actions = hold(self, actions, NPY_UINT8, c->batch_rows, c->action_bytes, "action");
    c->columns = hold(self, columns, NPY_INT64, count, 3, "column");
    c->bounds = hold(self, bounds, NPY_DOUBLE, c->slots, 4 * c->net->num_continuous, "bound");
    for (Size k = 0; k < count && !PyErr_Occurred(); k++) {
        const Column column = c->columns[k];
        require(lies_within(column.offset, item_bytes(column.type), c->action_bytes), "column");
    }
}

static void read_storage(CollectorObject *self, PyObject *data, PyObject *inputs) {
    const Network *net = self->collector.net;
    Storage *s = &self->collector.storage;
    Size count = 0;
    if (!require(s->segments > 0 && s->length > 0 &&
                     !__builtin_mul_overflow(s->segments, s->length, &count) &&
                     PyTuple_GET_SIZE(inputs) == net->num_parts,
                 "storage")) {
        return;
    }
    for (Size k = 0; k < net->num_parts; k++) {
        const Part *part = &net->parts[k];
        s->inputs[k] = hold(self, PyTuple_GET_ITEM(inputs, k), input_type(part), count,
                            part->entries, "input");
    }
    s->state = hold_attribute(self, data, "state", NPY_FLOAT, s->segments, state_floats(net));
#define FIELD(name, type, each) s->name = hold_attribute(self, data, #name, type, count, each)
    FIELD(first, NPY_BOOL, 1);
    FIELD(live, NPY_BOOL, 1);
    FIELD(action_mask, NPY_BOOL, net->num_logits);
    FIELD(discrete, NPY_INT64, net->num_discrete);
    FIELD(continuous, NPY_FLOAT, net->num_continuous);
    FIELD(log_probs, NPY_FLOAT, 1);
    FIELD(values, NPY_FLOAT, 1);
    FIELD(version, NPY_INT64, 1);
    FIELD(rewards, NPY_FLOAT, 1);
    FIELD(dones, NPY_BOOL, 1);
    FIELD(next_values, NPY_FLOAT, 1);
}

static void read_stepper(CollectorObject *self) {
    Collector *c = &self->collector;
    const NativeEnvs *envs = envs_of(self->stepper);
    if (!envs) return;
    const Rows *rows = &envs->rows;
    require(rows->count == c->rows && c->rows == c->batch_rows && rows->obs_bytes == c->obs_bytes &&
                rows->action_bytes == c->action_bytes && rows->mask_size == c->net->num_logits &&
                (Size)envs->batch.agents == c->slots && !envs->port->takes_turns,
            "stepper");
    c->native_arrays = envs->num_arrays;
    c->sums_width += 2 * envs->num_infos;
}

static bool prepare(CollectorObject *self, PyObject *args) {
    Collector *c = &self->collector;
    PyObject *network, *stepper, *readers, *feed, *actions, *columns, *bounds, *data, *inputs,
        *starts, *filled, *states, *steps, *waiting;
    unsigned long long seed;
    Size threads;
    int is_thread_safe;
    if (!PyArg_ParseTuple(args, "O!OpKn(nnnnn)O!O!(OOO)(nnOO!OO)(OOO)", &NetworkType, &network,
                          &stepper, &is_thread_safe, &seed, &threads, &c->rows, &c->batch_rows,
                          &c->slots, &c->obs_bytes, &c->action_bytes, &PyTuple_Type, &readers,
                          &PyTuple_Type, &feed, &actions, &columns, &bounds, &c->storage.segments,
                          &c->storage.length, &data, &PyTuple_Type, &inputs, &starts, &filled,
                          &states, &steps, &waiting) ||
        !(self->held = PyList_New(0))) {
        return false;
    }
    self->network = (NetworkObject *)Py_NewRef(network);
    self->stepper = Py_NewRef(stepper);
    c->net = &self->network->net;
    c->seed = seed;
    self->port_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    c->port_lock = is_thread_safe ? NULL : &self->port_lock;
    const Size parts = c->net->num_parts;
    c->num_leaves = PyTuple_GET_SIZE(readers);
    if (!is_idle(self->network->threads) ||
        !require(c->batch_rows > 0 && c->slots > 0 && c->num_leaves <= parts, "size")) {
        return false;
    }
    c->readers = calloc(parts, sizeof(Reader));
    c->storage.inputs = calloc(parts, sizeof(char *));
    if (!c->readers || !c->storage.inputs) return no_memory();

    c->states = hold(self, states, NPY_FLOAT, c->rows, state_floats(c->net), "state");
    c->steps = hold(self, steps, NPY_INT64, c->rows, 1, "count of steps");
    c->storage.starts = hold(self, starts, NPY_INT64, c->rows, 1, "start");
    c->storage.filled = hold(self, filled, NPY_INT64, c->rows, 1, "count of steps");
    read_storage(self, data, inputs);
    read_decoder(self, actions, columns, bounds);
    read_feed(self, feed);
    for (Size k = 0; k < c->num_leaves; k++) {
        read_reader(self, PyTuple_GET_ITEM(readers, k), &c->net->parts[k], &c->readers[k]);
    }
    c->sums_width = FIRST_INFO;
    if (stepper != Py_None && !PyErr_Occurred()) read_stepper(self);
    c->waiting_episodes = hold(self, waiting, NPY_DOUBLE, c->rows, c->sums_width, "sum");
    if (PyErr_Occurred()) return false;
    if (!collector_build(c, threads)) return no_memory();
    return true;
}

static PyObject *collector_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    CollectorObject *self = (CollectorObject *)type->tp_alloc(type, 0);
    if (self && !prepare(self, args)) Py_CLEAR(self);
    return (PyObject *)self;
}

static void collector_dealloc(CollectorObject *self) {
    free(self->collector.memory);
    free(self->collector.readers);
    free(self->collector.storage.inputs);
    Py_XDECREF(self->held);
    Py_XDECREF(self->stepper);
    Py_XDECREF(self->network);
    Py_TYPE(self)->tp_free(self);
}

static PyMethodDef methods[] = {
    {"receive", METHOD(receive), METH_FASTCALL, NULL},
    {"decide", METHOD(decide), METH_NOARGS, NULL},
    {"move", METHOD(move), METH_O, NULL},
    {"play", METHOD(play), METH_VARARGS, NULL},
    {"take_episodes", METHOD(take_episodes), METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject CollectorType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "vecenv._C.Collector",
    .tp_basicsize = sizeof(CollectorObject),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = collector_new,
    .tp_dealloc = (destructor)collector_dealloc,
    .tp_methods = methods,
};
