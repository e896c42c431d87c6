/* The compiled collector. vecenv/train/collect/transitions.py, with the Actor and the Storage that
 * it calls, is its definition. Only binding.c knows of Python.
 *
 * A batch's rows are cut into tiles, and a thread takes a tile through a whole stage. With native
 * envs that stage is many steps of the envs too, during which it meets no other thread. Nothing
 * that a row stores depends on the tiles, or on the threads.
 */
#ifndef VECENV_COLLECT_H
#define VECENV_COLLECT_H

#include "step/native.h"
#include "train/network/network.h"
#include "train/normalize.h"

#include <pthread.h>

/* How one leaf of the observation becomes one part's input. See model/features.py. */
typedef enum { READ_VECTOR, READ_IDS, READ_BYTES, READ_FLOATS, READ_WORDS } ReaderKind;

typedef struct {
    ReaderKind kind;
    Size offset, bytes; /* of the leaf in a row */
    int type;           /* NumPy's number for its entries */
    /* A vector's normaliser. `sums` has a row for each row of the envs. */
    const double *moments;
    double constant_below, *sums;
    Scales scales;
    /* For each id: the leaf's entry that it comes from, its lowest value, and how many it has. */
    const int64_t *sources, *lows, *counts;
} Reader;

/* What the network is fed beside the observation. Each of the first three that is not NULL is one
 * more of its parts, in this order. See collect/previous.py and model/feed.py. */
typedef struct {
    int64_t *discrete; /* each row's previous action */
    float *continuous;
    const double *reward_unit;
    const float *bounds; /* of the continuous parts: the lows, then the highs */
} Feed;

/* Where one discrete or continuous part of an action goes in a row. See model/decoding.py. */
typedef struct {
    int64_t offset, type, low;
} Column;

/* A continuous action x becomes centre + radius * x, clipped to between low and high. */
typedef struct {
    double centre, radius, low, high;
} Bounds;

/* The fields of Segments in model/segments.py, and Storage's places in them. */
typedef struct {
    Size segments, length;
    char **inputs;
    float *state, *continuous, *log_probs, *values, *rewards, *next_values;
    uint8_t *first, *live, *dones, *action_mask;
    int64_t *discrete, *version;
    const int64_t *starts;
    int64_t *filled;
} Storage;

/* What the network reads and writes for some rows. Each array has an entry a row. */
typedef struct {
    char **inputs;
    float *state;
    uint8_t *first, *live, *action_mask;
    float *uniform, *normal;
    Decisions decisions;
} Turn;

typedef enum { NO_FAULT, BAD_VALUE, BAD_ACTION, PORT_PROBLEM, BAD_PLACE } FaultKind;

typedef struct {
    FaultKind kind;
    Size step, place; /* counted from the start of the call, and of the batch */
    Problem problem;  /* in the port's words */
} Fault;

/* Consecutive places of the batch, whose rows are about to act. */
typedef struct {
    Size first, count;
    int64_t *ids;
    int64_t *starts, *filled, *steps; /* their entries in the collector's arrays, during a stage */
    Turn turn;
    /* What the last stage found. */
    Fault fault;
    Size acted;
    int64_t env_time, time; /* in the steps that were timed: of the envs, and in all */
    bool any_done, any_full;
} RowTile;

/* What a thread needs only during a stage. */
typedef struct {
    void *numbers; /* one leaf's entries, as doubles or as int64 */
    Turn ending;   /* of the rows that were truncated */
    Size *truncated;
    /* A tile's native envs step in a copy of their rows. In the block, the flags of several
     * threads' rows would share a cache line, which their cores would pass back and forth. */
    Rows rows;
    vecenv_array *leaves;
} Scratch;

/* The columns of some episodes' sums. For each info of a native env, two more follow: how many of
 * its values were finite, and their sum. */
enum { EPISODE_COUNT, TOTAL_RETURN, TOTAL_LENGTH, FIRST_INFO };

typedef struct {
    /* Set before collector_build. */
    Network *net;
    Size rows, batch_rows, slots; /* the rows of all the envs, of a batch, and of one env */
    Size obs_bytes, action_bytes;
    Size native_arrays; /* NativeEnvs.num_arrays, or 0 if the envs are stepped elsewhere */
    Size sums_width;    /* of the episodes' sums */
    uint64_t seed;
    pthread_mutex_t *port_lock; /* for a port that only one thread may call at a time, or NULL */
    Size num_leaves;            /* of the observation, which are the network's first parts */
    Reader *readers;            /* one for each leaf */
    Feed feed;
    const Column *columns; /* the discrete parts, then the continuous ones */
    const Bounds *bounds;  /* (slots, continuous parts) */
    Storage storage;
    float *states;            /* each row's recurrent state */
    int64_t *steps;           /* how many actions each row has taken */
    double *waiting_episodes; /* the sums of each row's episode whose native game is not over */

    double *episodes; /* each row's own sums, so that their total is the same in any tiles */
    bool has_masks;
    Size num_tiles, threads;
    /* The rows that the network takes at once. A tile of whole games may have more. */
    Size most_acting;
    RowTile **tiles;
    Scratch **scratch; /* one for each thread */
    void *memory;
} Collector;

/* ---- build.c ---- */

/* `threads` is the most to use while other processes step the envs. False if memory is short. */
bool collector_build(Collector *collector, Size threads);

/* ---- read.c ---- */

/* Before each stage that reads, as the normalisers may have changed. */
void prepare_readers(const Collector *collector);
/* Fill entry `at` of the turn's inputs from a row. If `id` is not negative, a live observation
 * joins that row's sums. False if it holds a value that cannot be learnt from. */
bool read_observation(const Collector *collector, const char *obs, bool live, int64_t id,
                      const Turn *turn, Size at, void *numbers);

/* ---- feed.c ---- */

static inline bool is_fed(const Collector *collector) {
    return collector->num_leaves < collector->net->num_parts;
}
/* Fill entry `at` of the turn's fed inputs, for row `id`. They are zero if it is `first`. */
void read_fed(const Collector *collector, int64_t id, double reward, bool first, const Turn *turn,
              Size at);
/* Keep the tile's actions, to feed them at the next step. */
void note_moves(const Collector *collector, const RowTile *tile);

/* ---- decode.c ---- */

/* Write a tile's actions as the env takes them. False if one is not finite. */
bool decode_actions(const Collector *collector, const RowTile *tile, char *actions);

/* ---- stages.c ---- */

/* What a stage found in all the tiles. Of several faults it is the earliest. */
typedef struct {
    Fault fault;
    Size acted;       /* live agents */
    double env_share; /* of the time of collector_play, which the envs themselves took */
    bool any_done, any_full;
} Report;

/* A Batch. Its rows lack the actions and the running totals, and may lack the action mask. */
typedef struct {
    Rows rows;
    const int64_t *ids;
    const uint8_t *restarted;
    bool count_episodes;
} Received;

/* Store the outcome of the rows' last actions, and choose their next ones. */
void collector_receive(Collector *collector, const Received *batch, Report *report);
/* Choose them again, after the weights have changed. */
void collector_decide(Collector *collector);
/* Commit to them: store them, and write them to `actions`. */
void collector_move(Collector *collector, int64_t version, char *actions, Report *report);
/* Add the episodes that have been counted since the last call to `sums`. */
void collector_take_episodes(Collector *collector, double *sums);
/* Decide, and then `steps` times move, step the envs and receive. */
Status collector_play(Collector *collector, const NativeEnvs *envs, Size steps, int64_t version,
                      Report *report);

#endif
