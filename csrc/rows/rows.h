/* A worker's rows of the block, as C pointers. `Rows` in vecenv/rows/block.py defines the fields;
 * they are found here by name, and each one's size is checked. */
#ifndef VECENV_ROWS_H
#define VECENV_ROWS_H

#include "core.h"

/* X(type, name, how many of `type` there are), in terms of a Rows called `rows`. */
#define EACH_ROWS_FIELDS(X)                                                                        \
    X(char, obs, rows->count * rows->obs_bytes)                                                    \
    X(char, final_obs, rows->count * rows->obs_bytes)                                              \
    X(char, actions, rows->count * rows->action_bytes)                                             \
    X(npy_bool, action_mask, rows->count * rows->mask_size)                                        \
    X(double, rewards, rows->count)                                                                \
    X(double, episode_returns, rows->count)                                                        \
    X(uint64_t, episode_lengths, rows->count)                                                      \
    X(double, running_returns, rows->count)                                                        \
    X(uint64_t, running_lengths, rows->count)                                                      \
    X(npy_bool, terminated, rows->count)                                                           \
    X(npy_bool, truncated, rows->count)                                                            \
    X(npy_bool, mask, rows->count)                                                                 \
    X(npy_bool, acting, rows->count)                                                               \
    X(npy_bool, first, rows->count)                                                                \
    X(npy_bool, game_over, rows->count)
/* And one flag for all the rows. */
#define ROW_FIELDS(X) EACH_ROWS_FIELDS(X) X(npy_bool, has_action_mask, 1)

#define DECLARE_POINTER(type, name, length) type *name;
typedef struct {
    Py_ssize_t count, obs_bytes, action_bytes, mask_size;
    ROW_FIELDS(DECLARE_POINTER)
} Rows;

#define DECLARE_PIN(type, name, length) Py_buffer name;
typedef struct {
    ROW_FIELDS(DECLARE_PIN)
} RowPins;

/* Point `rows` at the arrays of a Python Rows, until unpin_rows. `pins` must start zeroed, and be
 * unpinned even after a failure. */
int pin_rows(PyObject *source, Rows *rows, RowPins *pins);
void unpin_rows(RowPins *pins);

static inline char *obs_of(const Rows *rows, Py_ssize_t row) {
    return rows->obs + row * rows->obs_bytes;
}

/* `count` of the rows, from `first` on. A field that is NULL stays so. */
static inline Rows rows_from(const Rows *all, Py_ssize_t first, Py_ssize_t count) {
    Rows part = *all, *rows = &part;
    part.count = first; /* so that each field's length is that of the rows to skip */
#define SKIP(type, name, length)                                                                   \
    if (part.name) part.name += (length);
    EACH_ROWS_FIELDS(SKIP)
    part.count = count;
    return part;
}

#endif
