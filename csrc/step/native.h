/* Envs behind vecenv.h, for whoever steps them: _C.NativeStepper, or the trainer's collector. */
#ifndef VECENV_NATIVE_H
#define VECENV_NATIVE_H

#include "rows/rows.h"

/* Consecutive envs of one port. `batch` points into `rows`, except for keys that are dropped. */
typedef struct {
    const vecenv_port *port;
    vecenv_batch batch;
    Rows rows;
    Py_ssize_t num_obs, num_arrays; /* those of `batch.obs` are followed by those of `actions` */
    const double *default_options;
    const uint64_t *time_limits; /* by env */
    uint64_t *game_steps;        /* by env. Outside a game, a row's running length counts them. */
    double *infos;               /* by row: the values of its last episode's info */
    Py_ssize_t num_infos;
    const int64_t *choices; /* by agent: how much of a row's action mask is its own */
    bool has_masks;
    Py_ssize_t mask_leaf; /* the leaf of the observation that is the action mask, or -1 */
    int mask_is_float;
} NativeEnvs;

#define UNKNOWN_ENV SIZE_MAX

typedef struct {
    const char *text; /* what the port says is wrong, or NULL */
    size_t env;
} Problem;

/* ---- native.c. These need no GIL. ---- */

const char *reset_env(const NativeEnvs *envs, size_t env, const double *options);
/* One step with the actions in the rows. */
Problem step_envs(const NativeEnvs *envs);

/* ---- native_object.c ---- */

/* Raise ValueError(text, env), where env is None if it is unknown. Returns NULL. */
PyObject *raise_problem(Problem problem);
/* A _C.NativeStepper's envs, or NULL with an error set. */
const NativeEnvs *envs_of(PyObject *stepper);
/* The same, if they can be stepped now. Nobody else steps them until they are returned. */
const NativeEnvs *borrow_envs(PyObject *stepper);
void return_envs(PyObject *stepper);

#endif
