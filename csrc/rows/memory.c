/* Who owns memory, and which part of it an index may reach. */
#include "core.h"

#include <sys/mman.h>
#include <sys/stat.h>

int pin(PyObject *array, Py_ssize_t nbytes, Py_buffer *view) {
    if (PyObject_GetBuffer(array, view, PyBUF_C_CONTIGUOUS | PyBUF_WRITABLE) < 0) return -1;
    if (nbytes >= 0 && view->len != nbytes) {
        PyErr_Format(PyExc_ValueError, "expected a buffer of %zd bytes, got %zd", nbytes,
                     view->len);
        PyBuffer_Release(view);
        return -1;
    }
    return 0;
}

int pin_attr(PyObject *owner, const char *name, Py_buffer *view) {
    PyObject *array = PyObject_GetAttrString(owner, name);
    if (!array) return -1;
    int status = pin(array, -1, view);
    Py_DECREF(array);
    return status;
}

int check_index(Py_ssize_t index, Py_ssize_t count) {
    if (index >= 0 && index < count) return 0;
    PyErr_Format(PyExc_IndexError, "index %zd is outside 0..%zd", index, count - 1);
    return -1;
}

int check_nargs(Py_ssize_t nargs, Py_ssize_t expected) {
    if (nargs == expected) return 0;
    PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", expected, nargs);
    return -1;
}

Py_ssize_t as_index(PyObject *index, Py_ssize_t count) {
    Py_ssize_t value = PyLong_AsSsize_t(index);
    if (value == -1 && PyErr_Occurred()) return -1;
    return check_index(value, count) < 0 ? -1 : value;
}

int split_check(Split split) {
    if (split.per_worker > 0 && split.per_worker <= split.rows) return 0;
    PyErr_SetString(PyExc_ValueError, "rows per worker must be between 1 and all the rows");
    return -1;
}

Span split_span(Split split, PyObject *workers, Py_ssize_t i) {
    Py_ssize_t worker = as_index(PyTuple_GET_ITEM(workers, i), split_workers(split));
    if (worker < 0) return (Span){-1, 0};
    Py_ssize_t start = worker * split.per_worker;
    return (Span){start, Py_MIN(split.per_worker, split.rows - start)};
}

Py_ssize_t split_total(Split split, PyObject *workers) {
    if (!PyTuple_Check(workers)) {
        PyErr_SetString(PyExc_TypeError, "workers must be a tuple");
        return -1;
    }
    Py_ssize_t total = 0;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(workers); i++) {
        Span span = split_span(split, workers, i);
        if (span.start < 0) return -1;
        total += span.count;
    }
    return total;
}

static void unmap(PyObject *capsule) {
    munmap(PyCapsule_GetPointer(capsule, NULL), (size_t)PyCapsule_GetContext(capsule));
}

/* Unlike mmap.mmap this keeps no descriptor and has no close(): the mapping goes exactly when the
 * last view of it does. */
PyObject *map_file(PyObject *Py_UNUSED(module), PyObject *args) {
    int fd;
    struct stat file;
    if (!PyArg_ParseTuple(args, "i", &fd)) return NULL;
    if (fstat(fd, &file) < 0) return PyErr_SetFromErrno(PyExc_OSError);
    npy_intp nbytes = file.st_size;
    void *memory = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED) return PyErr_SetFromErrno(PyExc_OSError);
    PyObject *owner = PyCapsule_New(memory, NULL, unmap);
    if (!owner) {
        munmap(memory, nbytes);
        return NULL;
    }
    PyCapsule_SetContext(owner, (void *)nbytes);
    PyObject *array = PyArray_SimpleNewFromData(1, &nbytes, NPY_UINT8, memory);
    if (!array) {
        Py_DECREF(owner);
        return NULL;
    }
    if (PyArray_SetBaseObject((PyArrayObject *)array, owner) < 0) Py_CLEAR(array);
    return array;
}
