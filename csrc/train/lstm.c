/* The part of a small LSTM that must go step by step, for CPUs with AVX2.
 *
 * A minibatch is a few long segments, for which general kernels reach a third of the core's speed.
 * The products that span all steps are left to torch. vecenv/train/model/cores.py states the
 * shapes.
 */
#include "core.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2,fma")))
#define MAX_WIDTH 128 /* a wider layer's weights outgrow the core's own cache */
#define PANEL 16      /* columns of weights that lie together */
#define BLOCK 6       /* rows at a time: their sums over a panel fill the registers */

typedef __m256 Lanes;
#define LOAD _mm256_loadu_ps
#define STORE _mm256_storeu_ps
#define ALL _mm256_set1_ps

AVX2 static inline Lanes sigmoid(Lanes x) {
    /* exp(-x) = 2**n * exp(r), with |r| <= ln(2) / 2. A NaN passes through as the second operand.
     */
    x = _mm256_max_ps(ALL(-80), _mm256_min_ps(ALL(80), -x));
    Lanes n = _mm256_round_ps(x * 1.44269504f, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    Lanes r = _mm256_fmadd_ps(n, ALL(-0.693147181f), x), series = ALL(1 / 720.0f);
    const float terms[] = {1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
    for (int k = 0; k < 6; k++) series = _mm256_fmadd_ps(series, r, ALL(terms[k]));
    __m256i power = _mm256_slli_epi32(_mm256_cvtps_epi32(n + 127), 23);
    return 1 / _mm256_fmadd_ps(series, _mm256_castsi256_ps(power), ALL(1));
}

AVX2 static inline Lanes tanh_lanes(Lanes x) {
    return 2 * sigmoid(2 * x) - 1;
}

/* out (BLOCK, columns) = in (BLOCK, depth) times weights (columns / PANEL, depth, PANEL) */
AVX2 static void multiply(const float *in, const float *weights, float *out, int depth,
                          int columns) {
    for (int column = 0; column < columns; column += PANEL) {
        Lanes sums[BLOCK][2];
#pragma GCC unroll 6
        for (int row = 0; row < BLOCK; row++) sums[row][0] = sums[row][1] = _mm256_setzero_ps();
        for (int k = 0; k < depth; k++, weights += PANEL) {
            Lanes left = LOAD(weights), right = LOAD(weights + 8);
#pragma GCC unroll 6
            for (int row = 0; row < BLOCK; row++) {
                Lanes value = ALL(in[row * depth + k]);
                sums[row][0] = _mm256_fmadd_ps(value, left, sums[row][0]);
                sums[row][1] = _mm256_fmadd_ps(value, right, sums[row][1]);
            }
        }
#pragma GCC unroll 6
        for (int row = 0; row < BLOCK; row++) {
            STORE(out + row * columns + column, sums[row][0]);
            STORE(out + row * columns + column + 8, sums[row][1]);
        }
    }
}

/* One step of one row. `gates` has one share of each gate's input, and ends with its output. */
AVX2 static void forward_step(float *gates, const float *other_share, float *h, float *c,
                              int width) {
    for (int k = 0; k < width; k += 8) {
        Lanes g[4]; /* torch's order: input, forget, cell, output */
        for (int n = 0; n < 4; n++) {
            Lanes sum = LOAD(gates + n * width + k) + LOAD(other_share + n * width + k);
            STORE(gates + n * width + k, g[n] = n == 2 ? tanh_lanes(sum) : sigmoid(sum));
        }
        Lanes cell = g[1] * LOAD(c + k) + g[0] * g[2];
        STORE(c + k, cell);
        STORE(h + k, g[3] * tanh_lanes(cell));
    }
}

/* The reverse: from the gradients of h and c after a step to those of its gates and of c before. */
AVX2 static void backward_step(const float *gates, const float *c_before, const float *d_out,
                               const float *d_h, float *d_c, float *d_gates, int width) {
    for (int k = 0; k < width; k += 8) {
        Lanes in = LOAD(gates + k), forget = LOAD(gates + width + k);
        Lanes new = LOAD(gates + 2 * width + k), out = LOAD(gates + 3 * width + k);
        Lanes old = LOAD(c_before + k), tanh_c = tanh_lanes(forget * old + in * new);
        Lanes dh = LOAD(d_out + k) + LOAD(d_h + k);
        Lanes dc = LOAD(d_c + k) + dh * out * (1 - tanh_c * tanh_c);
        STORE(d_gates + k, dc * new * in * (1 - in));
        STORE(d_gates + width + k, dc * old * forget * (1 - forget));
        STORE(d_gates + 2 * width + k, dc * in * (1 - new * new));
        STORE(d_gates + 3 * width + k, dh * tanh_c * out * (1 - out));
        STORE(d_c + k, dc * forget);
    }
}

/* What an unroll reads and its backward pass reads again. Each array is (rows, steps, ...). */
typedef struct {
    int width;
    npy_intp rows, steps;
    const npy_bool *first;
    float *weights;  /* in panels: (width, 4 * width) going forward, and its transpose going back */
    float *gates;    /* the input's share of each gate before the unroll, and its output after */
    float *c_before; /* the cell state before each step */
} Unroll;

static void clear_at_starts(const Unroll *u, npy_intp t, int rows, float *h, float *state) {
    for (int r = 0; r < rows; r++) {
        if (!u->first[t + r * u->steps]) continue;
        memset(h + r * u->width, 0, u->width * sizeof(float));
        memset(state + (2 * r + 1) * u->width, 0, u->width * sizeof(float));
    }
}

/* Up to BLOCK rows from `start`. `state` is (rows, 2, width): h, then c. */
static void unroll_forward(const Unroll *u, npy_intp start, float *state, float *outputs,
                           float *h_before) {
    const int width = u->width, rows = (int)Py_MIN(BLOCK, u->rows - start);
    const size_t bytes = width * sizeof(float);
    float h[BLOCK * MAX_WIDTH] = {0}, from_h[BLOCK * 4 * MAX_WIDTH];
    state += start * 2 * width;
    for (int r = 0; r < rows; r++) memcpy(h + r * width, state + r * 2 * width, bytes);
    for (npy_intp t = start * u->steps; t < (start + 1) * u->steps; t++) {
        clear_at_starts(u, t, rows, h, state);
        multiply(h, u->weights, from_h, width, 4 * width);
        for (int r = 0; r < rows; r++) {
            npy_intp at = (t + r * u->steps) * width;
            float *c = state + (2 * r + 1) * width;
            memcpy(h_before + at, h + r * width, bytes);
            memcpy(u->c_before + at, c, bytes);
            forward_step(u->gates + 4 * at, from_h + 4 * r * width, h + r * width, c, width);
            memcpy(outputs + at, h + r * width, bytes);
        }
    }
    for (int r = 0; r < rows; r++) memcpy(state + r * 2 * width, h + r * width, bytes);
}

/* `d_state` begins as the gradient of the last state, and ends as that of the first. */
static void unroll_backward(const Unroll *u, npy_intp start, float *d_state, const float *d_outputs,
                            float *d_gates) {
    const int width = u->width, rows = (int)Py_MIN(BLOCK, u->rows - start);
    const size_t bytes = width * sizeof(float);
    float d_h[BLOCK * MAX_WIDTH] = {0}, d_step[BLOCK * 4 * MAX_WIDTH] = {0};
    d_state += start * 2 * width;
    for (int r = 0; r < rows; r++) memcpy(d_h + r * width, d_state + r * 2 * width, bytes);
    for (npy_intp t = (start + 1) * u->steps - 1; t >= start * u->steps; t--) {
        for (int r = 0; r < rows; r++) {
            npy_intp at = (t + r * u->steps) * width;
            backward_step(u->gates + 4 * at, u->c_before + at, d_outputs + at, d_h + r * width,
                          d_state + (2 * r + 1) * width, d_step + 4 * r * width, width);
            memcpy(d_gates + 4 * at, d_step + 4 * r * width, 4 * bytes);
        }
        multiply(d_step, u->weights, d_h, 4 * width, width);
        clear_at_starts(u, t, rows, d_h, d_state);
    }
    for (int r = 0; r < rows; r++) memcpy(d_state + r * 2 * width, d_h + r * width, bytes);
}

static bool fits(long width) {
    return width > 0 && width <= MAX_WIDTH && width % PANEL == 0 &&
           __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

/* The data of a writable, contiguous float32 array of this size; else NULL, with an error set. */
static float *floats(PyObject *object, npy_intp size) {
    PyArrayObject *array = (PyArrayObject *)object;
    if (PyArray_Check(object) && PyArray_TYPE(array) == NPY_FLOAT && PyArray_ISCARRAY(array) &&
        PyArray_SIZE(array) == size) {
        return PyArray_DATA(array);
    }
    PyErr_SetString(PyExc_ValueError, "the LSTM's arrays do not agree in type or size");
    return NULL;
}

/* Fill `u` from the first five arguments, and put the other three in `rest`. */
static bool parse_unroll(PyObject *args, Unroll *u, PyObject *rest[3]) {
    PyArrayObject *first;
    PyObject *weights, *gates, *c_before;
    if (!PyArg_ParseTuple(args, "iO!OOOOOO", &u->width, &PyArray_Type, &first, &weights, &gates,
                          &c_before, &rest[0], &rest[1], &rest[2])) {
        return false;
    }
    if (!fits(u->width) || PyArray_TYPE(first) != NPY_BOOL || PyArray_NDIM(first) != 2 ||
        !PyArray_ISCARRAY_RO(first) || !PyArray_SIZE(first)) {
        PyErr_SetString(PyExc_ValueError, "the LSTM's width or starts cannot be used");
        return false;
    }
    u->rows = PyArray_DIM(first, 0);
    u->steps = PyArray_DIM(first, 1);
    u->first = PyArray_DATA(first);
    npy_intp size = u->rows * u->steps * u->width;
    return (u->weights = floats(weights, 4 * u->width * u->width)) &&
           (u->gates = floats(gates, 4 * size)) && (u->c_before = floats(c_before, size));
}

PyObject *lstm_unroll(PyObject *Py_UNUSED(module), PyObject *args) {
    Unroll u;
    PyObject *rest[3];
    if (!parse_unroll(args, &u, rest)) return NULL;
    npy_intp size = u.rows * u.steps * u.width;
    float *state = floats(rest[0], 2 * u.rows * u.width), *outputs = floats(rest[1], size),
          *h_before = floats(rest[2], size);
    if (!state || !outputs || !h_before) return NULL;
    for (npy_intp row = 0; row < u.rows; row += BLOCK)
        unroll_forward(&u, row, state, outputs, h_before);
    Py_RETURN_NONE;
}

PyObject *lstm_unroll_backward(PyObject *Py_UNUSED(module), PyObject *args) {
    Unroll u;
    PyObject *rest[3];
    if (!parse_unroll(args, &u, rest)) return NULL;
    npy_intp size = u.rows * u.steps * u.width;
    float *d_state = floats(rest[0], 2 * u.rows * u.width), *d_outputs = floats(rest[1], size),
          *d_gates = floats(rest[2], 4 * size);
    if (!d_state || !d_outputs || !d_gates) return NULL;
    for (npy_intp row = 0; row < u.rows; row += BLOCK)
        unroll_backward(&u, row, d_state, d_outputs, d_gates);
    Py_RETURN_NONE;
}

PyObject *lstm_step(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *o[3];
    int width, rows;
    if (!PyArg_ParseTuple(args, "iiOOO", &width, &rows, &o[0], &o[1], &o[2])) return NULL;
    if (!fits(width)) return PyErr_Format(PyExc_ValueError, "the LSTM's width cannot be used");
    npy_intp all = (npy_intp)rows * width;
    float *gates = floats(o[0], 4 * all), *other = floats(o[1], 4 * all),
          *state = floats(o[2], 2 * all);
    if (!gates || !other || !state) return NULL;
    for (npy_intp at = 0; at < all; at += width) {
        forward_step(gates + 4 * at, other + 4 * at, state + 2 * at, state + 2 * at + width, width);
    }
    Py_RETURN_NONE;
}

#else

static bool fits(long Py_UNUSED(width)) {
    return false;
}

PyObject *lstm_unroll(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    return PyErr_Format(PyExc_ValueError, "the LSTM's kernel needs x86-64");
}

PyObject *lstm_unroll_backward(PyObject *module, PyObject *args) {
    return lstm_unroll(module, args);
}

PyObject *lstm_step(PyObject *module, PyObject *args) {
    return lstm_unroll(module, args);
}

#endif

PyObject *lstm_fits(PyObject *Py_UNUSED(module), PyObject *width) {
    long value = PyLong_AsLong(width);
    return value == -1 && PyErr_Occurred() ? NULL : PyBool_FromLong(fits(value));
}
