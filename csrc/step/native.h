/* Envs written in C, for whoever steps them: _C.NativeStepper, or the trainer's collector. */
#ifndef VECENV_NATIVE_H
#define VECENV_NATIVE_H

#include "rows/rows.h"

/* Consecutive envs of one port. `batch` points into `rows`, except for keys that are dropped. */
typedef struct {
    const vecenv_port *port;
    vecenv_batch batch;
    Rows rows;
    const uint64_t *time_limits;
    const double *default_options;
    Py_ssize_t num_obs, num_leaves; /* the observation's leaves are followed by the action's */
    Py_ssize_t mask_leaf;           /* the one that is the action mask, or -1 */
    Py_ssize_t mask_item_bytes;
    int mask_is_float;
} NativeEnvs;

/* One step with the actions in the rows. NULL, or what the port says is wrong. It needs no GIL. */
const char *step_envs(const NativeEnvs *envs);

/* A _C.NativeStepper's envs, or NULL with an error set. */
const NativeEnvs *envs_of(PyObject *stepper);
/* The same, if they can be stepped now. Nobody else steps them until they are returned. */
const NativeEnvs *borrow_envs(PyObject *stepper);
void return_envs(PyObject *stepper);

#endif
