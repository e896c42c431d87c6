/* Means and variances: the arithmetic of Normalizer in vecenv/train/model/features.py, and the
 * statistics by which ppo.py scales returns and advantages. */
#include "core.h"

#include <math.h>

/* Columns are taken a few at a time, so that their sums stay in registers. */
enum { STRIP = 4 };

/* Some columns of `values`, and of each row of the moments. */
typedef struct {
    npy_intp rows, stride;
    const double *values;
    double *count, *mean, *variance;
    double constant_below; /* a column with less variance than this is normalised to 0 */
} Strip;

/* How far from the mean a value may count in column k's statistics. They never forget, so one
 * outlier would otherwise shrink the column to nothing for the rest of the run. Late in a run each
 * outlier can still double the variance, so a lasting change is soon followed. */
static inline double squared_reach(Strip s, int k) {
    return (s.variance[k] + NORMALIZE_EPSILON) * (s.count[k] > 1e6 ? s.count[k] : 1e6);
}

/* `update` for one column that may hold outliers. */
static void update_within_reach(Strip s, int k, const npy_bool *live, npy_intp added) {
    const double reach = sqrt(squared_reach(s, k)), count = s.count[k] + added;
    double sum = 0, squares = 0;
    for (npy_intp row = 0; row < s.rows; row++) {
        if (!live[row]) continue;
        double deviation = fmax(-reach, fmin(s.values[row * s.stride + k] - s.mean[k], reach));
        sum += deviation;
        squares += deviation * deviation;
    }
    s.variance[k] = (s.count[k] * s.variance[k] + squares - sum * sum / count) / count;
    s.mean[k] += sum / count;
    s.count[k] = count;
}

static inline void update(Strip s, int width, const npy_bool *live, npy_intp added) {
    double mean[STRIP], new_mean[STRIP], sums[STRIP] = {0}, squares[STRIP] = {0};
    /* The first deviations are from a value, not from 0, so that a constant's are exactly 0. */
    npy_intp first = 0;
    while (!live[first]) first++;
    for (int k = 0; k < width; k++)
        mean[k] = s.count[k] ? s.mean[k] : s.values[first * s.stride + k];
    for (npy_intp row = 0; row < s.rows; row++) {
        if (!live[row]) continue;
        for (int k = 0; k < width; k++) sums[k] += s.values[row * s.stride + k] - mean[k];
    }
    for (int k = 0; k < width; k++) new_mean[k] = mean[k] + sums[k] / (s.count[k] + added);
    for (npy_intp row = 0; row < s.rows; row++) {
        if (!live[row]) continue;
        const double *x = s.values + row * s.stride;
        for (int k = 0; k < width; k++) squares[k] += (x[k] - mean[k]) * (x[k] - new_mean[k]);
    }
    for (int k = 0; k < width; k++) {
        if (squares[k] > squared_reach(s, k) && s.count[k] && s.variance[k] > s.constant_below) {
            update_within_reach(s, k, live, added);
            continue;
        }
        s.variance[k] = fmax((s.count[k] * s.variance[k] + squares[k]) / (s.count[k] + added), 0);
        s.mean[k] = new_mean[k];
        s.count[k] += added;
    }
}

static inline void apply(Strip s, int width, float *out) {
    double mean[STRIP], scale[STRIP];
    for (int k = 0; k < width; k++) {
        mean[k] = s.mean[k];
        scale[k] =
            s.variance[k] < s.constant_below ? 0 : 1 / sqrt(s.variance[k] + NORMALIZE_EPSILON);
    }
    for (npy_intp at = 0; at < s.rows * s.stride; at += s.stride) {
        for (int k = 0; k < width; k++) out[at + k] = (s.values[at + k] - mean[k]) * scale[k];
    }
}

static void normalize_all(Strip s, const npy_bool *live, float *out) {
    npy_intp added = 0, size = s.stride;
    for (npy_intp row = 0; live && row < s.rows; row++) added += live[row] != 0;
    for (npy_intp k = 0; k < size;) {
        Strip part = s;
        part.values += k, part.count += k, part.mean += k, part.variance += k;
        if (size - k >= STRIP) {
            if (added) update(part, STRIP, live, added);
            apply(part, STRIP, out + k);
            k += STRIP;
        } else {
            if (added) update(part, 1, live, added);
            apply(part, 1, out + k++);
        }
    }
    for (npy_intp k = 0; k < s.rows * size; k++) {
        float x = out[k] < -NORMALIZE_CLIP ? -NORMALIZE_CLIP : out[k];
        out[k] = x > NORMALIZE_CLIP ? NORMALIZE_CLIP : x;
    }
}

/* Whether all are below 2^400, so that sums of their squares stay finite. */
static bool all_moderate(const double *values, npy_intp count) {
    uint64_t overflow = 0; /* any larger exponent carries into the sign bit */
    for (npy_intp k = 0; k < count; k++) {
        uint64_t bits;
        memcpy(&bits, values + k, sizeof bits);
        overflow |= (bits & 0x7ff0000000000000) + ((uint64_t)(2048 - 1023 - 400) << 52);
    }
    return !(overflow >> 63);
}

static bool is_plain(PyArrayObject *array, int type, int ndim) {
    return PyArray_Check(array) && PyArray_ISCARRAY_RO(array) && PyArray_TYPE(array) == type &&
           PyArray_NDIM(array) == ndim;
}

PyObject *normalize(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t nargs) {
    if (check_nargs(nargs, 4) < 0) return NULL;
    const double constant_below = PyFloat_AsDouble(args[3]);
    if (constant_below == -1 && PyErr_Occurred()) return NULL;
    PyArrayObject *moments = (PyArrayObject *)args[0], *values = (PyArrayObject *)args[1];
    PyArrayObject *live = args[2] == Py_None ? NULL : (PyArrayObject *)args[2];
    if (!is_plain(moments, NPY_DOUBLE, 2) || !is_plain(values, NPY_DOUBLE, 2) ||
        !PyArray_ISWRITEABLE(moments) || PyArray_DIM(moments, 0) != 3 ||
        PyArray_DIM(moments, 1) != PyArray_DIM(values, 1) ||
        (live &&
         (!is_plain(live, NPY_BOOL, 1) || PyArray_DIM(live, 0) != PyArray_DIM(values, 0)))) {
        return PyErr_Format(PyExc_ValueError, "normalize's arrays do not agree");
    }
    if (!all_moderate(PyArray_DATA(values), PyArray_SIZE(values))) Py_RETURN_NONE;
    PyArrayObject *out = (PyArrayObject *)PyArray_SimpleNew(2, PyArray_DIMS(values), NPY_FLOAT);
    if (!out) return NULL;
    const npy_intp rows = PyArray_DIM(values, 0), size = PyArray_DIM(values, 1);
    double *count = PyArray_DATA(moments);
    double *mean = count + size, *variance = mean + size;
    normalize_all((Strip){rows, size, PyArray_DATA(values), count, mean, variance, constant_below},
                  live ? PyArray_DATA(live) : NULL, PyArray_DATA(out));
    return (PyObject *)out;
}

/* Of (x - centre), or of its square, over the live samples. */
static inline double live_sum(const float *x, const npy_bool *live, npy_intp count, double centre,
                              bool squared) {
    double sums[STRIP] = {0}, total = 0;
    for (npy_intp at = 0; at < count; at += STRIP) {
        for (int k = 0; k < STRIP && at + k < count; k++) {
            double deviation = live[at + k] ? x[at + k] - centre : 0;
            sums[k] += squared ? deviation * deviation : deviation;
        }
    }
    for (int k = 0; k < STRIP; k++) total += sums[k];
    return total;
}

PyObject *mean_and_variance(PyObject *Py_UNUSED(module), PyObject *args) {
    PyArrayObject *samples, *mask;
    if (!PyArg_ParseTuple(args, "OO", &samples, &mask)) return NULL;
    if (!is_plain(samples, NPY_FLOAT, 2) || !is_plain(mask, NPY_BOOL, 2) ||
        !PyArray_SAMESHAPE(samples, mask)) {
        return PyErr_Format(PyExc_ValueError, "mean_and_variance's arrays do not agree");
    }
    const float *x = PyArray_DATA(samples);
    const npy_bool *live = PyArray_DATA(mask);
    const npy_intp size = PyArray_SIZE(samples), count = PyArray_CountNonzero(mask);
    const double mean = live_sum(x, live, size, 0, false) / count;
    return Py_BuildValue("dd", mean, live_sum(x, live, size, mean, true) / count);
}
