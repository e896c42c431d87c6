/* Info dicts to bytes and back.
 *
 * Encoding an info the moment an env returns it is also what protects it from an env that reuses
 * the dict. Numbers, strings, arrays and dicts of them are written directly, because pickling a
 * few NumPy scalars takes as long as a cheap step; other values go to a Python callback.
 *
 * A message is a run of records: int64 row, a byte for "final", then a tagged dict.
 */
#include "core.h"

enum {
    TAG_NONE,
    TAG_FALSE,
    TAG_TRUE,
    TAG_INTEGER,
    TAG_REAL,
    TAG_TEXT,
    TAG_SCALAR,
    TAG_ARRAY,
    TAG_DICT,
    TAG_PICKLED
};

#define MAX_DICT_DEPTH 8     /* deeper dicts, and so cyclic ones, are pickled */
#define KEEP_BYTES (1 << 20) /* a larger buffer is freed once its message is taken */

struct InfoWriter {
    PyObject_HEAD
    PyObject *keys;      /* a tuple of the keys to deliver, or None for all */
    PyObject *dumps;     /* (key, value) -> bytes */
    PyObject *summarise; /* None, or from an episode's last info to the dict that is delivered */
    char *bytes;
    Py_ssize_t length, capacity;
};

/* ---- writing. A `put` function returns 0, or -1 with an error set. ---- */

enum { NEEDS_PICKLING = 1 }; /* from put_directly, put_scalar or put_array */

static int put(InfoWriter *self, const void *data, Py_ssize_t length) {
    if (length > self->capacity - self->length) {
        Py_ssize_t capacity = 2 * self->length + length + 256;
        char *grown = PyMem_Realloc(self->bytes, capacity);
        if (!grown) {
            PyErr_NoMemory();
            return -1;
        }
        self->bytes = grown;
        self->capacity = capacity;
    }
    if (length) memcpy(self->bytes + self->length, data, length);
    self->length += length;
    return 0;
}

static int put_byte(InfoWriter *self, int value) {
    uint8_t byte = (uint8_t)value;
    return put(self, &byte, 1);
}

static int put_number(InfoWriter *self, int tag, int64_t number) {
    return put_byte(self, tag) < 0 ? -1 : put(self, &number, sizeof number);
}

static int put_sized(InfoWriter *self, int tag, const char *data, Py_ssize_t length) {
    return put_number(self, tag, length) < 0 ? -1 : put(self, data, length);
}

static int put_scalar(InfoWriter *self, PyObject *value) {
    PyArray_Descr *dtype = PyArray_DescrFromScalar(value);
    if (!dtype) return -1;
    int status = NEEDS_PICKLING;
    if (PyTypeNum_ISNUMBER(dtype->type_num)) {
        npy_clongdouble widest;
        PyArray_ScalarAsCtype(value, &widest);
        status = put_byte(self, TAG_SCALAR) < 0 || put_byte(self, dtype->type_num) < 0
                     ? -1
                     : put(self, &widest, PyDataType_ELSIZE(dtype));
    }
    Py_DECREF(dtype);
    return status;
}

static int put_array(InfoWriter *self, PyArrayObject *array) {
    if (!PyArray_ISNUMBER(array) || !PyArray_ISCARRAY_RO(array)) return NEEDS_PICKLING;
    if (put_byte(self, TAG_ARRAY) < 0 || put_byte(self, PyArray_TYPE(array)) < 0 ||
        put_byte(self, PyArray_NDIM(array)) < 0 ||
        put(self, PyArray_DIMS(array), PyArray_NDIM(array) * sizeof(npy_intp)) < 0) {
        return -1;
    }
    return put(self, PyArray_DATA(array), PyArray_NBYTES(array));
}

static int put_dict(InfoWriter *self, PyObject *dict, PyObject *top_key, int depth);

static int put_directly(InfoWriter *self, PyObject *value, PyObject *top_key, int depth) {
    if (PyUnicode_CheckExact(value)) {
        Py_ssize_t length;
        const char *text = PyUnicode_AsUTF8AndSize(value, &length);
        if (text) return put_sized(self, TAG_TEXT, text, length);
        PyErr_Clear();
        return NEEDS_PICKLING;
    }
    if (PyLong_CheckExact(value)) {
        int overflow;
        long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
        return overflow ? NEEDS_PICKLING : put_number(self, TAG_INTEGER, number);
    }
    if (PyFloat_CheckExact(value)) {
        double real = PyFloat_AS_DOUBLE(value);
        return put_byte(self, TAG_REAL) < 0 ? -1 : put(self, &real, sizeof real);
    }
    if (value == Py_None) return put_byte(self, TAG_NONE);
    if (PyBool_Check(value)) return put_byte(self, value == Py_True ? TAG_TRUE : TAG_FALSE);
    if (PyArray_CheckExact(value)) return put_array(self, (PyArrayObject *)value);
    if (PyArray_IsScalar(value, Generic) && PyArray_CheckAnyScalarExact(value)) {
        return put_scalar(self, value);
    }
    if (PyDict_CheckExact(value) && depth < MAX_DICT_DEPTH) {
        return put_dict(self, value, top_key, depth + 1);
    }
    return NEEDS_PICKLING;
}

static int put_value(InfoWriter *self, PyObject *value, PyObject *top_key, int depth) {
    int status = put_directly(self, value, top_key, depth);
    if (status != NEEDS_PICKLING) return status;
    PyObject *pickled = PyObject_CallFunctionObjArgs(self->dumps, top_key, value, NULL);
    if (!pickled) return -1;
    char *data;
    Py_ssize_t length;
    status = PyBytes_AsStringAndSize(pickled, &data, &length) < 0
                 ? -1
                 : put_sized(self, TAG_PICKLED, data, length);
    Py_DECREF(pickled);
    return status;
}

/* `top_key` names the info's own key in an error; NULL for the info itself. */
static int put_dict(InfoWriter *self, PyObject *dict, PyObject *top_key, int depth) {
    Py_ssize_t left = PyDict_GET_SIZE(dict), position = 0;
    PyObject *key, *value;
    if (put_number(self, TAG_DICT, left) < 0) return -1;
    for (; PyDict_Next(dict, &position, &key, &value); left--) {
        Py_INCREF(key);
        Py_INCREF(value);
        PyObject *name = top_key ? top_key : key;
        bool failed =
            put_value(self, key, name, depth) < 0 || put_value(self, value, name, depth) < 0;
        Py_DECREF(key);
        Py_DECREF(value);
        if (failed) return -1;
    }
    if (left == 0) return 0;
    PyErr_SetString(PyExc_RuntimeError, "an info changed size while it was being copied");
    return -1;
}

/* A record that fails leaves no bytes behind. */
static int put_record(InfoWriter *self, int64_t row, PyObject *info, bool final) {
    const Py_ssize_t before = self->length;
    if (put(self, &row, sizeof row) < 0 || put_byte(self, final) < 0 ||
        put_dict(self, info, NULL, 0) < 0) {
        self->length = Py_MIN(before, self->length);
        return -1;
    }
    return 0;
}

static PyObject *summary_of(InfoWriter *self, PyObject *info) {
    PyObject *summary = PyObject_CallOneArg(self->summarise, info);
    if (summary && !PyDict_Check(summary)) {
        Py_CLEAR(summary);
        PyErr_SetString(PyExc_TypeError, "a summary must be a dict");
    }
    return summary;
}

static PyObject *chosen_keys(PyObject *info, PyObject *keys) {
    if (keys == Py_None) return Py_NewRef(info);
    PyObject *chosen = PyDict_New();
    for (Py_ssize_t i = 0; chosen && i < PyTuple_GET_SIZE(keys); i++) {
        PyObject *key = PyTuple_GET_ITEM(keys, i);
        PyObject *value = Py_XNewRef(PyDict_GetItemWithError(info, key));
        if (value ? PyDict_SetItem(chosen, key, value) < 0 : PyErr_Occurred() != NULL) {
            Py_CLEAR(chosen);
        }
        Py_XDECREF(value);
    }
    return chosen;
}

int info_add(InfoWriter *self, Py_ssize_t row, PyObject *info, bool final) {
    if (!PyDict_Check(info)) {
        PyErr_Format(PyExc_TypeError, "info: expected a dict, got %.100s", Py_TYPE(info)->tp_name);
        return -1;
    }
    if (PyDict_GET_SIZE(info) == 0) return 0;
    const bool is_summarised = final && self->summarise != Py_None;
    const bool wants_no_keys = self->keys != Py_None && PyTuple_GET_SIZE(self->keys) == 0;
    if (wants_no_keys && !is_summarised) return 0;
    PyObject *delivered = is_summarised ? summary_of(self, info) : chosen_keys(info, self->keys);
    if (!delivered) return -1;
    const int status = PyDict_GET_SIZE(delivered) ? put_record(self, row, delivered, final) : 0;
    Py_DECREF(delivered);
    return status;
}

static PyObject *writer_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *keys, *dumps, *summarise = Py_None;
    if (!PyArg_ParseTuple(args, "OO|O", &keys, &dumps, &summarise)) return NULL;
    if (keys != Py_None && !PyTuple_Check(keys)) {
        return PyErr_Format(PyExc_TypeError, "keys must be a tuple or None");
    }
    InfoWriter *self = (InfoWriter *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->keys = Py_NewRef(keys);
    self->dumps = Py_NewRef(dumps);
    self->summarise = Py_NewRef(summarise);
    return (PyObject *)self;
}

static void writer_dealloc(InfoWriter *self) {
    Py_XDECREF(self->keys);
    Py_XDECREF(self->dumps);
    Py_XDECREF(self->summarise);
    PyMem_Free(self->bytes);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *writer_add(InfoWriter *self, PyObject *const *args, Py_ssize_t nargs) {
    Py_ssize_t row;
    if (check_nargs(nargs, 3) < 0 || (row = as_index(args[0], PY_SSIZE_T_MAX)) < 0) return NULL;
    return info_add(self, row, args[1], args[2] == Py_True) < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *writer_take(InfoWriter *self, PyObject *Py_UNUSED(ignored)) {
    if (!self->length) Py_RETURN_NONE;
    PyObject *message = PyBytes_FromStringAndSize(self->bytes, self->length);
    self->length = 0;
    if (self->capacity > KEEP_BYTES) {
        PyMem_Free(self->bytes);
        self->bytes = NULL;
        self->capacity = 0;
    }
    return message;
}

static PyMethodDef writer_methods[] = {
    {"add", METHOD(writer_add), METH_FASTCALL, NULL},
    {"take", METHOD(writer_take), METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject InfoWriterType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "vecenv._C.InfoWriter",
    .tp_basicsize = sizeof(InfoWriter),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = writer_new,
    .tp_dealloc = (destructor)writer_dealloc,
    .tp_methods = writer_methods,
};

/* ---- reading ---- */

typedef struct {
    const char *at, *end;
    PyObject *loads;
} Reader;

static void *malformed(void) {
    PyErr_SetString(PyExc_ValueError, "malformed info message");
    return NULL;
}

static const char *take(Reader *reader, int64_t length) {
    if (length < 0 || length > reader->end - reader->at) return malformed();
    reader->at += length;
    return reader->at - length;
}

static int get(Reader *reader, void *out, int64_t length) {
    const char *data = take(reader, length);
    if (data) memcpy(out, data, length);
    return data ? 0 : -1;
}

static PyArray_Descr *get_dtype(Reader *reader) {
    uint8_t type;
    if (get(reader, &type, 1) < 0) return NULL;
    return PyTypeNum_ISNUMBER(type) ? PyArray_DescrFromType(type) : malformed();
}

static PyObject *get_scalar(Reader *reader) {
    PyArray_Descr *dtype = get_dtype(reader);
    if (!dtype) return NULL;
    npy_clongdouble widest;
    PyObject *value = get(reader, &widest, PyDataType_ELSIZE(dtype)) < 0
                          ? NULL
                          : PyArray_Scalar(&widest, dtype, NULL);
    Py_DECREF(dtype);
    return value;
}

/* Negative for a shape that no array can have. */
static int64_t array_bytes(PyArray_Descr *dtype, int ndim, const npy_intp *shape) {
    int64_t bytes = PyDataType_ELSIZE(dtype);
    for (int k = 0; k < ndim; k++) {
        if (shape[k] < 0 || __builtin_mul_overflow(bytes, shape[k], &bytes)) return -1;
    }
    return bytes;
}

static PyObject *get_array(Reader *reader) {
    PyArray_Descr *dtype = get_dtype(reader);
    if (!dtype) return NULL;
    uint8_t ndim;
    npy_intp shape[UINT8_MAX];
    const char *data;
    if (get(reader, &ndim, 1) < 0 || get(reader, shape, ndim * sizeof *shape) < 0 ||
        !(data = take(reader, array_bytes(dtype, ndim, shape)))) {
        Py_DECREF(dtype);
        return NULL;
    }
    PyArrayObject *array = (PyArrayObject *)PyArray_SimpleNewFromDescr(ndim, shape, dtype);
    if (array) memcpy(PyArray_DATA(array), data, PyArray_NBYTES(array));
    return (PyObject *)array;
}

static PyObject *get_value(Reader *reader, int depth);

static PyObject *get_dict(Reader *reader, int64_t size, int depth) {
    PyObject *dict = depth > MAX_DEPTH ? malformed() : PyDict_New();
    for (int64_t i = 0; dict && i < size; i++) {
        PyObject *key = get_value(reader, depth + 1);
        PyObject *value = key ? get_value(reader, depth + 1) : NULL;
        if (!value || PyDict_SetItem(dict, key, value) < 0) Py_CLEAR(dict);
        Py_XDECREF(key);
        Py_XDECREF(value);
    }
    return dict;
}

static PyObject *get_value(Reader *reader, int depth) {
    uint8_t tag;
    if (get(reader, &tag, 1) < 0) return NULL;
    switch (tag) {
    case TAG_NONE: Py_RETURN_NONE;
    case TAG_FALSE: Py_RETURN_FALSE;
    case TAG_TRUE: Py_RETURN_TRUE;
    case TAG_SCALAR: return get_scalar(reader);
    case TAG_ARRAY: return get_array(reader);
    }
    union {
        int64_t integer;
        double real;
    } number;
    const char *data;
    if (get(reader, &number, sizeof number) < 0) return NULL;
    switch (tag) {
    case TAG_INTEGER: return PyLong_FromLongLong(number.integer);
    case TAG_REAL: return PyFloat_FromDouble(number.real);
    case TAG_DICT: return get_dict(reader, number.integer, depth);
    case TAG_TEXT:
        data = take(reader, number.integer);
        return data ? PyUnicode_DecodeUTF8(data, number.integer, NULL) : NULL;
    case TAG_PICKLED:
        data = take(reader, number.integer);
        return data ? PyObject_CallFunction(reader->loads, "y#", data, (Py_ssize_t)number.integer)
                    : NULL;
    }
    return malformed();
}

PyObject *read_infos(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *message, *infos, *final_infos, *loads;
    Py_ssize_t offset;
    if (!PyArg_ParseTuple(args, "SnO!O!O", &message, &offset, &PyDict_Type, &infos, &PyDict_Type,
                          &final_infos, &loads)) {
        return NULL;
    }
    const char *start = PyBytes_AS_STRING(message);
    Reader reader = {start, start + PyBytes_GET_SIZE(message), loads};
    while (reader.at < reader.end) {
        int64_t row;
        uint8_t final;
        if (get(&reader, &row, sizeof row) < 0 || get(&reader, &final, 1) < 0) return NULL;
        if (__builtin_add_overflow(row, offset, &row)) return malformed();
        PyObject *info = get_value(&reader, 0);
        PyObject *position = info ? PyLong_FromLongLong(row) : NULL;
        bool failed = !position || PyDict_SetItem(final ? final_infos : infos, position, info) < 0;
        Py_XDECREF(info);
        Py_XDECREF(position);
        if (failed) return NULL;
    }
    Py_RETURN_NONE;
}
