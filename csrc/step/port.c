/* Loads a port (vecenv/include/vecenv.h) from a shared library, and describes it to Python. */
#include "core.h"
#include "envs/shipped.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#define CAPSULE "vecenv_port"

const vecenv_port *as_port(PyObject *capsule) {
    return PyCapsule_GetPointer(capsule, CAPSULE);
}

/* Steals `item`, which may be NULL. On failure `list` is cleared. */
static void append(PyObject **list, PyObject *item) {
    if (!item || PyList_Append(*list, item) < 0) Py_CLEAR(*list);
    Py_XDECREF(item);
}

static PyObject *leaves(const vecenv_leaf *leaf) {
    PyObject *list = PyList_New(0);
    for (; list && leaf->key; leaf++) {
        append(&list,
               Py_BuildValue("ssK", leaf->key, leaf->dtype, (unsigned long long)leaf->bytes));
    }
    return list;
}

static PyObject *settings(const vecenv_setting *setting) {
    PyObject *list = PyList_New(0);
    for (; list && setting && setting->name; setting++) {
        append(&list, Py_BuildValue("sd", setting->name, setting->value));
    }
    return list;
}

static PyObject *names(const char *const *name) {
    PyObject *list = PyList_New(0);
    for (; list && name && *name; name++) append(&list, PyUnicode_FromString(*name));
    return list;
}

/* `args` are a library's path and a name in it. */
static const void *find_symbol(PyObject *args) {
    PyObject *path;
    const char *symbol;
    if (!PyArg_ParseTuple(args, "O&s", PyUnicode_FSConverter, &path, &symbol)) return NULL;
    /* Never closed: steppers hold pointers into it. */
    void *library = dlopen(PyBytes_AS_STRING(path), RTLD_NOW | RTLD_LOCAL);
    const void *found = library ? dlsym(library, symbol) : NULL;
    if (!found) PyErr_Format(PyExc_OSError, "%s", dlerror());
    Py_DECREF(path);
    return found;
}

static const char *why_unusable(const vecenv_port *port) {
    if (!port->observations || !port->actions || !port->reset || !port->step) {
        return "its observations, actions, reset and step must all be set";
    }
    if (port->agents && !port->observe) return "it has agents, so its observe must be set";
    if (port->takes_turns && !port->agents) return "it takes turns, so its agents must be set";
    if (!port->infos != !port->info) return "its infos and its info must both be set, or neither";
    return NULL;
}

/* An older port is shorter. The fields that it lacks stay zero in `port`. */
static bool copy_port(const void *symbol, vecenv_port *port) {
    uint64_t abi;
    memcpy(&abi, symbol, sizeof abi); /* the symbol may be anything, aligned or not */
    const int version = abi & 255, newest = VECENV_ABI & 255;
    if (abi >> 8 != VECENV_ABI >> 8) {
        PyErr_Format(PyExc_ValueError, "it is not a vecenv_port that begins with VECENV_ABI");
    } else if (version < 1 || version > newest) {
        PyErr_Format(PyExc_ValueError, "it was built for version %d of vecenv.h, and this is %d",
                     version, newest);
    } else {
        memcpy(port, symbol, version == 1 ? offsetof(vecenv_port, agents) : sizeof *port);
        if (!why_unusable(port)) return true;
        PyErr_SetString(PyExc_ValueError, why_unusable(port));
    }
    return false;
}

static void free_port(PyObject *capsule) {
    PyMem_Free(PyCapsule_GetPointer(capsule, CAPSULE));
}

static PyObject *describe_port(const void *symbol) {
    vecenv_port *port = PyMem_Calloc(1, sizeof *port);
    if (!port) return PyErr_NoMemory();
    PyObject *handle = copy_port(symbol, port) ? PyCapsule_New(port, CAPSULE, free_port) : NULL;
    if (!handle) {
        PyMem_Free(port);
        return NULL;
    }
    return Py_BuildValue("NKNNNNNKNN", handle, (unsigned long long)port->state_bytes,
                         leaves(port->observations), leaves(port->actions),
                         settings(port->parameters), settings(port->options), names(port->infos),
                         (unsigned long long)port->agents, PyBool_FromLong(port->takes_turns != 0),
                         PyBool_FromLong(port->set != NULL));
}

PyObject *load_port(PyObject *Py_UNUSED(module), PyObject *args) {
    const void *symbol = find_symbol(args);
    return symbol ? describe_port(symbol) : NULL;
}

PyObject *port_at(PyObject *Py_UNUSED(module), PyObject *address) {
    const void *symbol = PyLong_AsVoidPtr(address);
    return PyErr_Occurred() ? NULL : describe_port(symbol);
}

PyObject *holds_addresses(PyObject *Py_UNUSED(module), PyObject *array) {
    Py_buffer view;
    if (pin(array, -1, &view) < 0) return NULL;
    const uintptr_t *words = view.buf, page = sysconf(_SC_PAGESIZE);
    bool found = false;
    for (size_t k = 0; !found && k < view.len / sizeof *words; k++) {
        const bool may_be_address = words[k] >= 1ull << 16 && words[k] < 1ull << 48;
        /* msync fails where nothing is mapped. */
        found = may_be_address && msync((void *)(words[k] / page * page), page, MS_ASYNC) == 0;
    }
    PyBuffer_Release(&view);
    return PyBool_FromLong(found);
}

/* ---- what only the shipped ports have: see envs/shipped.h ---- */

PyObject *state_fields(PyObject *Py_UNUSED(module), PyObject *args) {
    const StateField *field = find_symbol(args);
    PyObject *list = field ? PyList_New(0) : NULL;
    for (; list && field->name; field++) {
        append(&list, Py_BuildValue("ssnn", field->name, field->dtype, (Py_ssize_t)field->offset,
                                    (Py_ssize_t)field->bytes));
    }
    return list;
}

PyObject *minigrid_tiles(PyObject *Py_UNUSED(module), PyObject *args) {
    long size;
    PyObject *tiles;
    if (!PyArg_ParseTuple(args, "lS", &size, &tiles)) return NULL;
    const size_t bytes = minigrid_tiles_bytes(size);
    if (!bytes || bytes != (size_t)PyBytes_GET_SIZE(tiles)) {
        return PyErr_Format(PyExc_ValueError, "these are not the tiles of size %ld", size);
    }
    if (!keep_minigrid_tiles(size, (uint8_t *)PyBytes_AS_STRING(tiles))) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

static PyObject *level_names(const char *(*name_of)(size_t)) {
    PyObject *list = PyList_New(0);
    for (size_t level = 0; list && name_of(level); level++) {
        append(&list, PyUnicode_FromString(name_of(level)));
    }
    return list;
}

PyObject *minigrid_levels(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    return level_names(minigrid_level_name);
}

PyObject *babyai_levels(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    return level_names(babyai_level_name);
}
