/* Normalizer's methods in vecenv/train/model/features.py. */
#include "normalize.h"

#define LEAST_REACH_COUNT 1e6 /* so a `reach` is at least 1,000 standard deviations */

/* The statistics never forget, so without a `reach` one outlier would shrink its column to nothing
 * for the rest of the run. Late in a run each outlier can still double the variance, so a lasting
 * change is soon followed. */
void find_scales(Scales *scales, const double *moments, double constant_below) {
    const double *count = moments, *variance = moments + 2 * scales->size;
    scales->mean = moments + scales->size;
    for (Size k = 0; k < scales->size; k++) {
        const double deviation = sqrt(variance[k] + NORMALIZE_EPSILON);
        const bool has_varied = count[k] && variance[k] > constant_below;
        scales->scale[k] = variance[k] < constant_below ? 0 : 1 / deviation;
        const double reach_count = count[k] > LEAST_REACH_COUNT ? count[k] : LEAST_REACH_COUNT;
        scales->reach[k] = has_varied ? deviation * sqrt(reach_count) : INFINITY;
    }
}

/* The number of rows of `array`, if it has two axes. */
static Size rows_of(PyArrayObject *array) {
    return require(PyArray_NDIM(array) == 2, "array") ? PyArray_DIM(array, 0) : 0;
}

PyObject *normalize(PyObject *Py_UNUSED(module), PyObject *args) {
    PyArrayObject *moments_array, *values_array, *sums_array;
    PyObject *ids_array, *live_array;
    double constant_below;
    if (!PyArg_ParseTuple(args, "O!dO!O!OO", &PyArray_Type, &moments_array, &constant_below,
                          &PyArray_Type, &values_array, &PyArray_Type, &sums_array, &ids_array,
                          &live_array)) {
        return NULL;
    }
    const Size size = PyArray_SIZE(moments_array) / 3, width = sums_width(size);
    const Size count = rows_of(values_array), rows = rows_of(sums_array);
    const double *moments = data_of((PyObject *)moments_array, NPY_DOUBLE, 3, size, "moment");
    const double *values = data_of((PyObject *)values_array, NPY_DOUBLE, count, size, "value");
    double *sums = writable_data((PyObject *)sums_array, NPY_DOUBLE, rows, width, "sum");
    const int64_t *ids = optional_data(ids_array, NPY_INT64, count, 1, "row");
    const npy_bool *live = data_of(live_array, NPY_BOOL, count, 1, "live");
    for (Size k = 0; ids && k < count; k++) require(ids[k] >= 0 && ids[k] < rows, "row");
    if (PyErr_Occurred()) return NULL;
    if (!all_below_limit(values, count * size)) Py_RETURN_NONE;

    double *memory = PyMem_New(double, 2 * size + 1);
    if (!memory) return PyErr_NoMemory();
    Scales scales = {.size = size, .scale = memory, .reach = memory + size};
    find_scales(&scales, moments, constant_below);
    PyObject *result = PyArray_SimpleNew(2, PyArray_DIMS(values_array), NPY_FLOAT);
    for (Size k = 0; result && k < count; k++) {
        standardise(&scales, values + k * size, PyArray_GETPTR1((PyArrayObject *)result, k));
        if (ids && live[k]) add_to_sums(&scales, values + k * size, sums + ids[k] * width);
    }
    PyMem_Free(memory);
    return result;
}

/* The rows are added in order, so it does not matter who filled them, or when. */
PyObject *update_moments(PyObject *Py_UNUSED(module), PyObject *args) {
    PyArrayObject *moments_array, *sums_array;
    if (!PyArg_ParseTuple(args, "O!O!", &PyArray_Type, &moments_array, &PyArray_Type,
                          &sums_array)) {
        return NULL;
    }
    const Size size = PyArray_SIZE(moments_array) / 3, width = sums_width(size);
    const Size rows = rows_of(sums_array);
    double *count = writable_data((PyObject *)moments_array, NPY_DOUBLE, 3, size, "moment");
    double *total = writable_data((PyObject *)sums_array, NPY_DOUBLE, rows, width, "sum");
    if (!require(rows, "sum")) return NULL;
    for (Size row = 1; row < rows; row++) {
        for (Size k = 0; k < width; k++) total[k] += total[row * width + k];
    }
    double *mean = count + size, *variance = mean + size;
    for (Size k = 0; total[0] && k < size; k++) {
        const double sum = total[1 + k], squares = total[1 + size + k], all = count[k] + total[0];
        variance[k] = fmax((count[k] * variance[k] + squares - sum * sum / all) / all, 0);
        mean[k] += sum / all;
        count[k] = all;
    }
    memset(total, 0, rows * width * sizeof(double));
    Py_RETURN_NONE;
}
