/* What the extension's files share. Python sees only vecenv._C, described in _C.pyi. */
#ifndef VECENV_CORE_H
#define VECENV_CORE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define NPY_TARGET_VERSION NPY_1_22_API_VERSION /* the first with custom allocators */
#define PY_ARRAY_UNIQUE_SYMBOL vecenv_ARRAY_API
#ifndef VECENV_MODULE_FILE
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>
#include <numpy/arrayscalars.h>

#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <vecenv.h>

/* Deeper than any space or info that gets this far; it bounds the C stack. */
#define MAX_DEPTH 64

/* For a method whose C signature is not PyCFunction's. */
#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* ---- rows/memory.c. A function that returns an int gives 0, or -1 with an error set. ---- */

/* Hold `array`'s memory until PyBuffer_Release. It must be contiguous, writable and exactly
 * `nbytes` long (any length if negative). Every pointer that outlives a call comes from here, so
 * nothing done to the array in Python can move or shrink it. */
int pin(PyObject *array, Py_ssize_t nbytes, Py_buffer *view);
int pin_attr(PyObject *owner, const char *name, Py_buffer *view);

/* Raise unless 0 <= index < count. */
int check_index(Py_ssize_t index, Py_ssize_t count);
/* Raise unless a METH_FASTCALL method got `expected` arguments. */
int check_nargs(Py_ssize_t nargs, Py_ssize_t expected);
/* `index` as a C integer below `count`, or -1 with an error set. */
Py_ssize_t as_index(PyObject *index, Py_ssize_t count);

/* The rows of each worker: worker w owns [w * per_worker, min((w + 1) * per_worker, rows)). */
typedef struct {
    Py_ssize_t rows, per_worker;
} Split;

typedef struct {
    Py_ssize_t start, count;
} Span;

static inline Py_ssize_t split_workers(Split split) {
    return (split.rows - 1) / split.per_worker + 1;
}
/* Raise unless a worker has at least one row, and at most all of them. */
int split_check(Split split);
/* The rows of workers[i], or start = -1 with an error set. `workers` must be a tuple. */
Span split_span(Split split, PyObject *workers, Py_ssize_t i);
/* How many rows a tuple of workers has, or -1 with an error set. */
Py_ssize_t split_total(Split split, PyObject *workers);

PyObject *map_file(PyObject *module, PyObject *args);

/* ---- rows/convert.c ---- */

/* Copy `count` numbers between NumPy types by value. False if one would change (beyond a float's
 * rounding) or the pair of types has no loop here; `dst` may then be partly written. */
bool convert_numbers(const char *src, int src_type, char *dst, int dst_type, Py_ssize_t count);

/* ---- rows/large_copy.c ---- */

#define LARGE_COPY_BYTES 8192
/* memmove, for at least LARGE_COPY_BYTES that another process will read. It needs the GIL. */
void copy_large(char *dst, const char *src, size_t nbytes);

/* ---- rows/codec.c ---- */

/* A NODE_VARIABLE is an array of bytes that only its `conform` can make from a value. */
typedef enum {
    NODE_ARRAY,
    NODE_DISCRETE,
    NODE_TEXT,
    NODE_VARIABLE,
    NODE_DICT,
    NODE_TUPLE
} NodeKind;

typedef struct Node {
    NodeKind kind;
    PyObject *conform; /* Python's slow path: returns a value the fast path takes, or raises */
    /* Leaves */
    Py_ssize_t offset, nbytes, count;
    PyArray_Descr *dtype;
    int ndim;
    npy_intp *shape;
    PyObject *scalars; /* a Discrete's ready-made values, from `first_scalar` up; or NULL */
    int64_t first_scalar;
    /* Branches */
    PyObject *keys;
    Py_ssize_t declared; /* how many keys the env returns, dropped ones included */
    Py_ssize_t num_children;
    struct Node *children;
} Node;

typedef struct {
    PyObject_HEAD
    Node root;
    Py_ssize_t nbytes;
} Codec;

extern PyTypeObject CodecType;

/* Check `value` against `node` and write it into `row`. */
int node_pack(const Node *node, PyObject *value, char *row);
/* A new object that shares no memory with `row`. */
PyObject *node_build(const Node *node, const char *row);

/* ---- rows/infos.c ---- */

typedef struct InfoWriter InfoWriter;
extern PyTypeObject InfoWriterType;

/* `final` marks the last info of an episode. */
int info_add(InfoWriter *writer, Py_ssize_t row, PyObject *info, bool final);
PyObject *read_infos(PyObject *module, PyObject *args);

/* ---- step/port.c ---- */

PyObject *load_port(PyObject *module, PyObject *args);
PyObject *port_at(PyObject *module, PyObject *address);
PyObject *holds_addresses(PyObject *module, PyObject *words);
PyObject *state_fields(PyObject *module, PyObject *args);
PyObject *minigrid_tiles(PyObject *module, PyObject *args);
PyObject *minigrid_levels(PyObject *module, PyObject *ignored);
PyObject *babyai_levels(PyObject *module, PyObject *ignored);
/* The port behind a handle from load_port or port_at, or NULL with an error set. */
const vecenv_port *as_port(PyObject *handle);

/* ---- batch/actions.c and batch/gather.c ---- */

/* ActionWriter.write: 1 if the actions were written, 0 if they are declined, -1 on error. */
int write_actions(PyObject *writer, PyObject *values, PyObject *workers);
/* Gatherer.make */
PyObject *make_batch(PyObject *gatherer, PyObject *workers, bool copy);

/* ---- batch/recycle.c ---- */

/* Smaller arrays are left to NumPy's own allocator, which reuses their memory well. */
#define RECYCLED_BYTES (32 << 10)

/* Arrays made between these two calls get recycled memory. The first returns NULL on failure. The
 * second takes what the first returned, and passes on `result`, which may be NULL. */
PyObject *begin_recycling(void);
PyObject *end_recycling(PyObject *previous, PyObject *result);

PyObject *call_recycling(PyObject *module, PyObject *const *args, Py_ssize_t nargs);
PyObject *allow_spare_bytes(PyObject *module, PyObject *change);

/* ---- ipc/ ---- */

PyObject *control_bytes(PyObject *module, PyObject *num_workers);
PyObject *start_watchdog(PyObject *module, PyObject *args);
PyObject *reach_barrier(PyObject *module, PyObject *args);

/* ---- train/ ---- */

#define LARGEST_REWARD 1e30 /* returns are sums of these in float32 */
#define NORMALIZE_CLIP 10.0f
#define NORMALIZE_EPSILON 1e-8

PyObject *compute_targets(PyObject *module, PyObject *args);
PyObject *standardise_advantages(PyObject *module, PyObject *args);
PyObject *action_noise(PyObject *module, PyObject *args);
PyObject *deal_minibatches(PyObject *module, PyObject *args);
PyObject *add_to_hashes(PyObject *module, PyObject *args);
PyObject *count_visits(PyObject *module, PyObject *args);
PyObject *normalize(PyObject *module, PyObject *args);
PyObject *update_moments(PyObject *module, PyObject *args);
PyObject *append_step(PyObject *module, PyObject *const *args, Py_ssize_t nargs);
PyObject *amend_step(PyObject *module, PyObject *const *args, Py_ssize_t nargs);
PyObject *instruction_sets(PyObject *module, PyObject *ignored);

/* ---- the other types that module.c exports ---- */

extern PyTypeObject EpisodesType, StepperType, NativeStepperType, ActionWriterType, GathererType,
    ParentChannelType, WorkerChannelType, ExchangeType, ThreadPoolType, NetworkType, CollectorType;

#endif
