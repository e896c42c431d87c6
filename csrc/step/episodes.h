/* The one keeper of episodes: only these functions write a row's totals, `final_obs` and `first`.
 *
 * A step of any kind of env goes:
 *   1. clear_outcome (or clear_outcomes);
 *   2. the adapter writes the reward, the two flags and `obs`;
 *   3. count_step, and end_episode if a flag is set;
 *   4. begin_episode for each row whose next `obs` starts one, or vacate if the agent has left.
 *
 * Adapters written in Python reach them through _C.Episodes (episodes.c).
 */
#ifndef VECENV_EPISODES_H
#define VECENV_EPISODES_H

#include "rows/rows.h"

static inline bool is_done(const Rows *rows, Py_ssize_t row) {
    return rows->terminated[row] | rows->truncated[row];
}

/* Only the few rows that finished an episode need this. Their length marks them, rather than their
 * flags, which a BatchedEnv may have overwritten. */
static inline void clear_ending(const Rows *rows, Py_ssize_t row) {
    if (!rows->episode_lengths[row]) return;
    rows->episode_returns[row] = rows->episode_lengths[row] = 0;
    memset(rows->final_obs + row * rows->obs_bytes, 0, rows->obs_bytes);
}

static inline void clear_outcome(const Rows *rows, Py_ssize_t row) {
    clear_ending(rows, row);
    rows->rewards[row] = rows->terminated[row] = rows->truncated[row] = rows->first[row] = 0;
}

static inline void clear_outcomes(const Rows *rows) {
    const size_t count = rows->count;
    for (size_t row = 0; row < count; row++) clear_ending(rows, row);
    memset(rows->rewards, 0, count * sizeof(double));
    memset(rows->terminated, 0, count);
    memset(rows->truncated, 0, count);
    memset(rows->first, 0, count);
}

/* An agent that joins may get a reward without having `acted`. */
static inline void count_step(const Rows *rows, Py_ssize_t row, bool acted) {
    rows->running_returns[row] += rows->rewards[row];
    rows->running_lengths[row] += acted;
}

/* `obs` must still hold the episode's last observation. */
static inline void end_episode(const Rows *rows, Py_ssize_t row) {
    rows->episode_returns[row] = rows->running_returns[row];
    rows->episode_lengths[row] = rows->running_lengths[row];
    rows->running_returns[row] = rows->running_lengths[row] = 0;
    memcpy(rows->final_obs + row * rows->obs_bytes, obs_of(rows, row), rows->obs_bytes);
}

static inline void begin_episode(const Rows *rows, Py_ssize_t row) {
    rows->running_returns[row] = rows->running_lengths[row] = 0;
    rows->mask[row] = rows->first[row] = true;
}

static inline void vacate(const Rows *rows, Py_ssize_t row) {
    rows->mask[row] = rows->first[row] = false;
    memset(obs_of(rows, row), 0, rows->obs_bytes);
    memset(rows->action_mask + row * rows->mask_size, 0, rows->mask_size);
}

#endif
