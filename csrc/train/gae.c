/* Generalised advantage estimation. `estimate_advantages` in vecenv/train/learn/ppo.py states the
 * time alignment.
 */
#include "core.h"

enum { REWARDS, VALUES, NEXT_VALUES, DONES, LIVE, NUM_INPUTS };

static void fill_segment(float *out, const float *rewards, const float *values,
                         const float *next_values, const npy_bool *dones, const npy_bool *live,
                         npy_intp steps, double gamma, double lambda) {
    double advantage = 0;
    for (npy_intp t = steps - 1; t >= 0; t--) {
        double delta = rewards[t] + gamma * next_values[t] - values[t];
        advantage = !live[t] ? 0 : dones[t] ? delta : delta + gamma * lambda * advantage;
        out[t] = (float)advantage;
    }
}

PyObject *compute_gae(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *given[NUM_INPUTS];
    PyArrayObject *in[NUM_INPUTS] = {NULL}, *out = NULL;
    double gamma, lambda;
    if (!PyArg_ParseTuple(args, "OOOOOdd", &given[REWARDS], &given[VALUES], &given[NEXT_VALUES],
                          &given[DONES], &given[LIVE], &gamma, &lambda)) {
        return NULL;
    }
    for (int k = 0; k < NUM_INPUTS; k++) {
        in[k] = (PyArrayObject *)PyArray_FROMANY(given[k], k >= DONES ? NPY_BOOL : NPY_FLOAT, 2, 2,
                                                 NPY_ARRAY_CARRAY_RO);
        if (!in[k]) goto done;
        if (!PyArray_SAMESHAPE(in[k], in[0])) {
            PyErr_SetString(PyExc_ValueError,
                            "gae needs five arrays of one shape (segments, steps)");
            goto done;
        }
    }
    out = (PyArrayObject *)PyArray_SimpleNew(2, PyArray_DIMS(in[0]), NPY_FLOAT);
    for (npy_intp s = 0; out && s < PyArray_DIM(out, 0); s++) {
        fill_segment(PyArray_GETPTR1(out, s), PyArray_GETPTR1(in[REWARDS], s),
                     PyArray_GETPTR1(in[VALUES], s), PyArray_GETPTR1(in[NEXT_VALUES], s),
                     PyArray_GETPTR1(in[DONES], s), PyArray_GETPTR1(in[LIVE], s),
                     PyArray_DIM(out, 1), gamma, lambda);
    }
done:
    for (int k = 0; k < NUM_INPUTS; k++) Py_XDECREF(in[k]);
    return (PyObject *)out;
}
