/* A compiled layout: checks a Python value and packs it into a row, or builds one from a row.
 *
 * The paths here take what envs commonly return. Anything else goes to the node's `conform`
 * (vecenv/rows/nodes.py), which converts it or raises the error that users read. What it returns
 * is checked again, so no Python code is trusted with a size.
 */
#include "core.h"

#define MAX_AXES 32 /* the limit of NumPy 1 */

typedef enum { PACK_ERROR = -1, PACK_DONE = 0, PACK_DECLINED = 1 } Packed;

/* ---- packing ---- */

static Packed pack_ndarray(const Node *node, PyArrayObject *array, char *dst) {
    if (PyArray_NDIM(array) != node->ndim) return PACK_DECLINED;
    for (int axis = 0; axis < node->ndim; axis++) {
        if (PyArray_DIM(array, axis) != node->shape[axis]) return PACK_DECLINED;
    }
    if (!PyArray_IS_C_CONTIGUOUS(array) || !PyArray_ISNOTSWAPPED(array)) return PACK_DECLINED;
    int type = node->dtype->type_num;
    if (PyArray_TYPE(array) == type || PyArray_EquivTypenums(PyArray_TYPE(array), type)) {
        if (__builtin_expect(node->nbytes >= LARGE_COPY_BYTES, 0)) {
            copy_large(dst, PyArray_DATA(array), node->nbytes);
        } else {
            memmove(dst, PyArray_DATA(array), node->nbytes);
        }
        return PACK_DONE;
    }
    return convert_numbers(PyArray_DATA(array), PyArray_TYPE(array), dst, type, node->count)
               ? PACK_DONE
               : PACK_DECLINED;
}

static Packed pack_scalar(const Node *node, PyObject *value, char *dst) {
    union {
        double real;
        long long integer;
    } number;
    int type, overflow = 0;
    if (PyFloat_Check(value)) {
        type = NPY_DOUBLE;
        number.real = PyFloat_AS_DOUBLE(value);
    } else if (PyLong_Check(value)) {
        type = NPY_LONGLONG;
        number.integer = PyLong_AsLongLongAndOverflow(value, &overflow);
    } else if (PyArray_IsScalar(value, Long)) {
        type = NPY_LONGLONG;
        number.integer = PyArrayScalar_VAL(value, Long);
    } else if (PyArray_IsScalar(value, Float)) {
        type = NPY_DOUBLE;
        number.real = PyArrayScalar_VAL(value, Float);
    } else if (PyArray_IsScalar(value, Bool)) {
        type = NPY_LONGLONG;
        number.integer = PyArrayScalar_VAL(value, Bool) != 0;
    } else {
        return PACK_DECLINED;
    }
    return !overflow && convert_numbers((char *)&number, type, dst, node->dtype->type_num, 1)
               ? PACK_DONE
               : PACK_DECLINED;
}

static Packed pack_numbers(const Node *node, PyObject *value, char *dst) {
    if (PyArray_Check(value)) {
        if (PyArray_IS_C_CONTIGUOUS((PyArrayObject *)value)) {
            return pack_ndarray(node, (PyArrayObject *)value, dst);
        }
    } else if (node->ndim == 0) {
        if (!PyArray_CheckAnyScalar(value)) return PACK_DECLINED;
        if (pack_scalar(node, value, dst) == PACK_DONE) return PACK_DONE;
    } else if (!PyList_CheckExact(value) && !PyTuple_CheckExact(value)) {
        return PACK_DECLINED;
    }
    /* A strided view, a rarer scalar or a list: let NumPy make a plain array of it. */
    PyObject *array = PyArray_FROM_OF(value, NPY_ARRAY_C_CONTIGUOUS);
    if (!array) {
        if (!PyErr_ExceptionMatches(PyExc_Exception)) return PACK_ERROR;
        PyErr_Clear();
        return PACK_DECLINED;
    }
    Packed packed = pack_ndarray(node, (PyArrayObject *)array, dst);
    Py_DECREF(array);
    return packed;
}

static Packed pack_text(const Node *node, PyObject *value, char *dst) {
    if (!PyUnicode_Check(value)) return PACK_DECLINED;
    Py_ssize_t length;
    const char *text = PyUnicode_AsUTF8AndSize(value, &length);
    if (!text) {
        PyErr_Clear();
        return PACK_DECLINED;
    }
    /* A final NUL could not be told from the padding. */
    if (length > node->nbytes || (length && text[length - 1] == 0)) return PACK_DECLINED;
    memcpy(dst, text, length);
    memset(dst + length, 0, node->nbytes - length);
    return PACK_DONE;
}

/* A child's slow path runs user code, which may change the container: hold each item, and check
 * the container again for the next. */
static Packed pack_children(const Node *node, PyObject *value, char *row) {
    bool is_dict = node->kind == NODE_DICT;
    if (is_dict) {
        if (!PyDict_Check(value) || PyDict_GET_SIZE(value) != node->declared) return PACK_DECLINED;
    } else {
        bool is_sequence = PyTuple_Check(value) || PyList_Check(value);
        if (!is_sequence || Py_SIZE(value) != node->declared) return PACK_DECLINED;
    }
    for (Py_ssize_t i = 0; i < node->num_children; i++) {
        PyObject *item = NULL;
        if (is_dict) {
            item = PyDict_GetItemWithError(value, PyTuple_GET_ITEM(node->keys, i));
        } else if (i < Py_SIZE(value)) {
            item = PySequence_Fast_GET_ITEM(value, i);
        }
        if (!item) return PyErr_Occurred() ? PACK_ERROR : PACK_DECLINED;
        Py_INCREF(item);
        int status = node_pack(&node->children[i], item, row);
        Py_DECREF(item);
        if (status < 0) return PACK_ERROR;
    }
    return PACK_DONE;
}

static Packed try_pack(const Node *node, PyObject *value, char *row) {
    switch (node->kind) {
    case NODE_ARRAY:
    case NODE_VARIABLE:
    case NODE_DISCRETE: return pack_numbers(node, value, row + node->offset);
    case NODE_TEXT: return pack_text(node, value, row + node->offset);
    default: return pack_children(node, value, row);
    }
}

int node_pack(const Node *node, PyObject *value, char *row) {
    Packed packed = node->kind == NODE_VARIABLE ? PACK_DECLINED : try_pack(node, value, row);
    if (packed != PACK_DECLINED) return packed;
    PyObject *conformed = PyObject_CallOneArg(node->conform, value);
    if (!conformed) return -1;
    packed = try_pack(node, conformed, row);
    Py_DECREF(conformed);
    if (packed != PACK_DECLINED) return packed;
    PyErr_SetString(PyExc_ValueError, "a value changed while it was being packed");
    return -1;
}

/* ---- building ---- */

static PyObject *build_discrete(const Node *node, const char *src) {
    if (node->scalars) {
        int64_t value;
        memcpy(&value, src, sizeof value);
        uint64_t index = (uint64_t)value - (uint64_t)node->first_scalar;
        if (index < (uint64_t)PyTuple_GET_SIZE(node->scalars)) {
            return Py_NewRef(PyTuple_GET_ITEM(node->scalars, index));
        }
    }
    return PyArray_Scalar((void *)src, node->dtype, NULL);
}

static PyObject *build_children(const Node *node, const char *row) {
    bool is_dict = node->kind == NODE_DICT;
    PyObject *built = is_dict ? PyDict_New() : PyTuple_New(node->num_children);
    for (Py_ssize_t i = 0; built && i < node->num_children; i++) {
        PyObject *item = node_build(&node->children[i], row);
        if (!item) {
            Py_CLEAR(built);
        } else if (is_dict) {
            if (PyDict_SetItem(built, PyTuple_GET_ITEM(node->keys, i), item) < 0) Py_CLEAR(built);
            Py_DECREF(item);
        } else {
            PyTuple_SET_ITEM(built, i, item);
        }
    }
    return built;
}

PyObject *node_build(const Node *node, const char *row) {
    const char *src = row + node->offset;
    switch (node->kind) {
    case NODE_DISCRETE: return build_discrete(node, src);
    case NODE_VARIABLE:
    case NODE_ARRAY: {
        Py_INCREF(node->dtype);
        PyObject *array = PyArray_SimpleNewFromDescr(node->ndim, node->shape, node->dtype);
        if (array) memcpy(PyArray_DATA((PyArrayObject *)array), src, node->nbytes);
        return array;
    }
    case NODE_TEXT: {
        Py_ssize_t length = node->nbytes;
        while (length && src[length - 1] == 0) length--;
        return PyUnicode_DecodeUTF8(src, length, NULL);
    }
    default: return build_children(node, row);
    }
}

/* ---- compiling ---- */

static void node_free(Node *node) {
    for (Py_ssize_t i = 0; i < node->num_children; i++) node_free(&node->children[i]);
    PyMem_Free(node->children);
    PyMem_Free(node->shape);
    Py_XDECREF(node->conform);
    Py_XDECREF(node->dtype);
    Py_XDECREF(node->scalars);
    Py_XDECREF(node->keys);
}

static int invalid(const char *why) {
    PyErr_Format(PyExc_ValueError, "invalid layout: %s", why);
    return -1;
}

static int max_axes(NodeKind kind) {
    switch (kind) {
    case NODE_ARRAY: return MAX_AXES;
    case NODE_VARIABLE: return 1;
    default: return 0;
    }
}

/* ("array" | "discrete" | "text" | "variable", conform, offset, dtype, shape, scalars,
 * first_scalar) */
static int compile_leaf(Node *node, PyObject *spec, Py_ssize_t row_bytes) {
    PyObject *kind, *conform, *dtype, *shape, *scalars;
    long long first_scalar;
    if (!PyArg_ParseTuple(spec, "OOnO!O!O!L", &kind, &conform, &node->offset, &PyArrayDescr_Type,
                          &dtype, &PyTuple_Type, &shape, &PyTuple_Type, &scalars, &first_scalar)) {
        return -1;
    }
    node->dtype = (PyArray_Descr *)Py_NewRef(dtype);
    int type = node->dtype->type_num;
    if (node->kind == NODE_TEXT ? type != NPY_STRING : !PyTypeNum_ISNUMBER(type)) {
        return invalid("a dtype of the wrong kind");
    }
    if (PyTuple_GET_SIZE(shape) > max_axes(node->kind)) return invalid("too many axes");
    node->ndim = (int)PyTuple_GET_SIZE(shape);
    if (!(node->shape = PyMem_Calloc(node->ndim + 1, sizeof *node->shape))) {
        PyErr_NoMemory();
        return -1;
    }
    node->count = 1;
    for (int axis = 0; axis < node->ndim; axis++) {
        node->shape[axis] = as_index(PyTuple_GET_ITEM(shape, axis), PY_SSIZE_T_MAX);
        if (node->shape[axis] < 0) return -1;
        if (__builtin_mul_overflow(node->count, node->shape[axis], &node->count)) {
            return invalid("a leaf too large");
        }
    }
    if (__builtin_mul_overflow(node->count, PyDataType_ELSIZE(node->dtype), &node->nbytes) ||
        node->offset < 0 || node->nbytes > row_bytes || node->offset > row_bytes - node->nbytes) {
        return invalid("a leaf outside the row");
    }
    if (PyTuple_GET_SIZE(scalars) && node->nbytes == sizeof(int64_t)) {
        node->scalars = Py_NewRef(scalars);
        node->first_scalar = first_scalar;
    }
    return 0;
}

static int compile(Node *node, PyObject *spec, Py_ssize_t row_bytes, int depth);

/* ("dict" | "tuple", conform, keys, children, declared) */
static int compile_branch(Node *node, PyObject *spec, Py_ssize_t row_bytes, int depth) {
    PyObject *kind, *conform, *keys, *children;
    if (!PyArg_ParseTuple(spec, "OOO!O!n", &kind, &conform, &PyTuple_Type, &keys, &PyTuple_Type,
                          &children, &node->declared)) {
        return -1;
    }
    Py_ssize_t count = PyTuple_GET_SIZE(children);
    if (PyTuple_GET_SIZE(keys) != count) return invalid("a key is needed for each child");
    node->keys = Py_NewRef(keys);
    if (!(node->children = PyMem_Calloc(count + 1, sizeof *node->children))) {
        PyErr_NoMemory();
        return -1;
    }
    node->num_children = count;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (compile(&node->children[i], PyTuple_GET_ITEM(children, i), row_bytes, depth + 1) < 0) {
            return -1;
        }
    }
    return 0;
}

static int compile(Node *node, PyObject *spec, Py_ssize_t row_bytes, int depth) {
    static const char *const names[] = {"array", "discrete", "text", "variable", "dict", "tuple"};
    if (depth > MAX_DEPTH) return invalid("nested too deeply");
    if (!PyTuple_Check(spec) || PyTuple_GET_SIZE(spec) < 2 ||
        !PyUnicode_Check(PyTuple_GET_ITEM(spec, 0))) {
        return invalid("a node is a tuple that starts with its kind");
    }
    node->conform = Py_NewRef(PyTuple_GET_ITEM(spec, 1));
    for (NodeKind kind = NODE_ARRAY; kind <= NODE_TUPLE; kind++) {
        if (PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(spec, 0), names[kind]) != 0) continue;
        node->kind = kind;
        if (kind == NODE_DICT || kind == NODE_TUPLE)
            return compile_branch(node, spec, row_bytes, depth);
        return compile_leaf(node, spec, row_bytes);
    }
    return invalid("an unknown kind of node");
}

/* ---- the Python type ---- */

static PyObject *codec_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs)) {
    PyObject *spec;
    Py_ssize_t nbytes;
    if (!PyArg_ParseTuple(args, "On", &spec, &nbytes)) return NULL;
    if (check_index(nbytes, PY_SSIZE_T_MAX) < 0) return NULL;
    Codec *self = (Codec *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->nbytes = nbytes;
    if (compile(&self->root, spec, nbytes, 0) < 0) Py_CLEAR(self);
    return (PyObject *)self;
}

static void codec_dealloc(Codec *self) {
    node_free(&self->root);
    Py_TYPE(self)->tp_free(self);
}

/* Pin `rows` and return row `index` of it, or NULL with nothing pinned. */
static char *pin_row(Codec *self, PyObject *rows, PyObject *index, Py_buffer *view) {
    if (pin(rows, -1, view) < 0) return NULL;
    Py_ssize_t row = as_index(index, self->nbytes ? view->len / self->nbytes : PY_SSIZE_T_MAX);
    if (row >= 0) return (char *)view->buf + row * self->nbytes;
    PyBuffer_Release(view);
    return NULL;
}

static PyObject *codec_pack(Codec *self, PyObject *const *args, Py_ssize_t nargs) {
    Py_buffer view;
    char *row;
    if (check_nargs(nargs, 3) < 0 || !(row = pin_row(self, args[1], args[2], &view))) return NULL;
    int status = node_pack(&self->root, args[0], row);
    PyBuffer_Release(&view);
    return status < 0 ? NULL : Py_NewRef(Py_None);
}

static PyObject *codec_build(Codec *self, PyObject *const *args, Py_ssize_t nargs) {
    Py_buffer view;
    char *row;
    if (check_nargs(nargs, 2) < 0 || !(row = pin_row(self, args[0], args[1], &view))) return NULL;
    PyObject *value = node_build(&self->root, row);
    PyBuffer_Release(&view);
    return value;
}

static PyMethodDef codec_methods[] = {
    {"pack", METHOD(codec_pack), METH_FASTCALL, NULL},
    {"build", METHOD(codec_build), METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

PyTypeObject CodecType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "vecenv._C.Codec",
    .tp_basicsize = sizeof(Codec),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = codec_new,
    .tp_dealloc = (destructor)codec_dealloc,
    .tp_methods = codec_methods,
};
