/* Loads a port (vecenv/include/vecenv.h) from a shared library, and describes it to Python. */
#include "core.h"
#include "envs/shipped.h"

#include <dlfcn.h>

#define CAPSULE "vecenv_port"

const vecenv_port *as_port(PyObject *capsule) {
    return PyCapsule_GetPointer(capsule, CAPSULE);
}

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

static const vecenv_port *find_port(PyObject *args) {
    const vecenv_port *port = find_symbol(args);
    if (!port) return NULL;
    uint64_t abi;
    memcpy(&abi, (const char *)port, sizeof abi); /* the symbol may be anything, aligned or not */
    if (abi >> 8 != VECENV_ABI >> 8) {
        PyErr_Format(PyExc_ValueError, "it is not a vecenv_port that begins with VECENV_ABI");
    } else if (abi != VECENV_ABI) {
        PyErr_Format(PyExc_ValueError, "it was built for version %d of vecenv.h, and this is %d",
                     (int)(abi & 255), (int)(VECENV_ABI & 255));
    } else if (!port->observations || !port->actions || !port->reset || !port->step) {
        PyErr_Format(PyExc_ValueError, "its observations, actions, reset and step must all be set");
    } else {
        return port;
    }
    return NULL;
}

PyObject *load_port(PyObject *Py_UNUSED(module), PyObject *args) {
    const vecenv_port *port = find_port(args);
    if (!port) return NULL;
    return Py_BuildValue("NKNNNN", PyCapsule_New((void *)port, CAPSULE, NULL),
                         (unsigned long long)port->state_bytes, leaves(port->observations),
                         leaves(port->actions), settings(port->parameters),
                         settings(port->options));
}

PyObject *state_fields(PyObject *Py_UNUSED(module), PyObject *args) {
    const StateField *field = find_symbol(args);
    PyObject *list = field ? PyList_New(0) : NULL;
    for (; list && field->name; field++) {
        append(&list, Py_BuildValue("ssnn", field->name, field->dtype, (Py_ssize_t)field->offset,
                                    (Py_ssize_t)field->bytes));
    }
    return list;
}

PyObject *minigrid_levels(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(ignored)) {
    PyObject *list = PyList_New(0);
    for (size_t level = 0; list && minigrid_level_name(level); level++) {
        append(&list, PyUnicode_FromString(minigrid_level_name(level)));
    }
    return list;
}
