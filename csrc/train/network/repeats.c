/* All that follows from one observation alone: the encoder, and the first core layer's product with
 * its output. The twin of `without_repeats` in model/encoders.py.
 *
 * Observations that are only ids often repeat, as a grid does while its agent walks into a wall. So
 * that work is done once for each distinct one of a chunk. These are numbered in the order in which
 * they first appear, and take the chunk's first rows. No sample comes before its observation's row,
 * so results are spread, and gradients gathered, in place.
 */
#include "network.h"

#include "train/random.h"

enum { SLOTS = 1024 }; /* of the hash table: twice the samples of the largest chunk */

static const char *input_at(const Tile *tile, Size part, Size place) {
    return (const char *)tile->samples->inputs[part] + place * input_bytes(&tile->net->parts[part]);
}

static uint64_t hash_of(const Tile *tile, Size place) {
    uint64_t hash = 0;
    for (Size k = 0; k < tile->net->num_parts; k++) {
        hash = hash_bytes(hash, input_at(tile, k, place), input_bytes(&tile->net->parts[k]));
    }
    return hash;
}

static bool are_equal(const Tile *tile, Size place, Size other) {
    for (Size k = 0; k < tile->net->num_parts; k++) {
        const Size bytes = input_bytes(&tile->net->parts[k]);
        if (memcmp(input_at(tile, k, place), input_at(tile, k, other), bytes)) return false;
    }
    return true;
}

/* Fill the chunk's `distinct_indices` and `input_places`, and return how many observations are
 * distinct. */
static Size find_distinct(const Tile *tile) {
    const Size *places = tile->space->places + tile->start;
    Size *distinct = tile->space->input_places + tile->start, count = 0;
    if (!tile->net->shares_repeats || tile->count == 1) {
        memcpy(distinct, places, tile->count * sizeof(Size));
        return tile->count;
    }
    int16_t *indices = tile->space->distinct_indices + tile->start, table[SLOTS];
    memset(table, 0xff, sizeof table);
    for (Size s = 0; s < tile->count; s++) {
        Size slot = hash_of(tile, places[s]) % SLOTS;
        while (table[slot] >= 0 && !are_equal(tile, places[s], distinct[table[slot]])) {
            slot = (slot + 1) % SLOTS;
        }
        if (table[slot] < 0) {
            table[slot] = (int16_t)count;
            distinct[count++] = places[s];
        }
        indices[s] = table[slot];
    }
    return count;
}

static void spread(const Tile *tile, Matrix matrix, Size columns) {
    const int16_t *indices = tile->space->distinct_indices + tile->start;
    matrix = from_row(matrix, tile->start);
    for (Size s = tile->count - 1; indices[s] < s; s--) {
        memcpy(row_of(matrix, s), row_of(matrix, indices[s]), columns * sizeof(float));
    }
}

/* The reverse. Each distinct observation gets the sum of its samples' rows, or else its first's. */
static void gather(const Tile *tile, Matrix matrix, Size columns, bool summing) {
    const int16_t *indices = tile->space->distinct_indices + tile->start;
    matrix = from_row(matrix, tile->start);
    for (Size s = 0, seen = 0; s < tile->count; s++) {
        float *to = row_of(matrix, indices[s]);
        if (indices[s] < seen) {
            if (summing) tile->net->kernels->add(columns, to, row_of(matrix, s), to);
        } else if (seen++ < s) {
            memcpy(to, row_of(matrix, s), columns * sizeof(float));
        }
    }
}

void inputs_forward(const Tile *tile) {
    const Workspace *space = tile->space;
    const Size width = padded(tile->net->width), gates = tile->net->core->gates * width;
    Tile distinct = *tile;
    distinct.count = space->distinct_counts[tile->start] = (int32_t)find_distinct(tile);
    encoder_forward(&distinct);
    if (tile->net->num_layers) core_input_forward(&distinct, 0);
    if (distinct.count == tile->count) return;
    spread(tile, space->encoded, width);
    if (tile->net->has_privileged) spread(tile, space->privileged, width);
    if (tile->net->num_layers) spread(tile, space->layers[0].gates, gates);
}

void inputs_backward(const Tile *tile) {
    const Workspace *space = tile->space;
    const Size width = padded(tile->net->width), gates = tile->net->core->gates * width;
    Tile distinct = *tile;
    distinct.count = space->distinct_counts[tile->start];
    if (distinct.count < tile->count) {
        gather(tile, space->encoded, width, false);
        gather(tile, space->d_trunk, width, true);
        if (tile->net->has_privileged) {
            gather(tile, space->privileged, width, false);
            gather(tile, space->d_privileged, width, true);
        }
        if (tile->net->num_layers) gather(tile, space->layers[0].gates, gates, true);
    }
    if (tile->net->num_layers) core_input_backward(&distinct, 0);
    encoder_backward(&distinct);
}
