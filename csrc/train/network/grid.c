/* The encoder of a grid or a text: an embedding of each cell or word, then a linear layer.
 *
 * The layer's output is a sum over the cells, and among a chunk's samples one cell takes few
 * values. So each distinct value of each cell, an "entry", is multiplied by that cell's weights
 * once, and a sample only adds up its entries' products. The sum is the same however few are
 * shared.
 */
#include "network.h"

#include <string.h>

#define HASH_BITS 8
#define GOLDEN_RATIO 0x9e3779b1u

_Static_assert(2 * CELL_WIDTH == LINE, "two neighbouring cells share a line of the layer's inputs");

/* Up to STRIP cells of the chunk. Its entries are numbered from 0, in the order of their cells. */
typedef struct {
    const Tile *tile;
    const Part *part;
    const uint8_t *ids;
    Size cells, first, count; /* the part's cells; this strip's first, and its number */
    int32_t *entries;         /* the entry of sample s in cell c is at s * cells + c */
    int32_t *owners;          /* for each entry, a sample that has it */
    int32_t *ends;            /* for each cell, where its entries end */
} Strip;

/* Of `count` words from `first` on, how many there are up to the last that any sample has. Those
 * after it are all "no word", which adds nothing while its embedding is zero, as it is built. */
static Size words_in_use(const Tile *tile, Size index, Size first, Size count) {
    static const float zeros[CELL_WIDTH];
    if (memcmp(tile->net->weights + tile->net->parts[index].table.flat, zeros, sizeof zeros))
        return count;
    uint16_t any[STRIP] = {0};
    for (Size s = tile->start; s < tile->start + tile->count; s++) {
        const uint16_t *words = (const uint16_t *)observation_of(tile, index, s) + first;
        for (Size k = 0; k < count; k++) any[k] |= words[k];
    }
    while (count && !any[count - 1]) count--;
    return count;
}

static Strip strip_at(const Tile *tile, Size index, Size first) {
    const Part *part = &tile->net->parts[index];
    const PartActivations *kept = &tile->space->parts[index];
    const Size cells = part->entries / part->channels, chunk = tile->start * cells;
    const Size count = min_size(STRIP, cells - first);
    return (Strip){tile,
                   part,
                   tile->samples->inputs[index],
                   cells,
                   first,
                   part->kind == INPUT_TEXT ? words_in_use(tile, index, first, count) : count,
                   kept->rows + chunk + first,
                   kept->owners + chunk + first * tile->count,
                   kept->ends + chunk + first};
}

static Size first_entry(const Strip *strip, Size cell) {
    return cell ? strip->ends[cell - 1] : 0;
}

static const uint8_t *ids_of(const Strip *strip, Size sample, Size cell) {
    const Size place = strip->tile->space->input_places[strip->tile->start + sample];
    const Size bytes = strip->part->channels * strip->part->item_bytes;
    return strip->ids + (place * strip->cells + strip->first + cell) * bytes;
}

/* Up to four bytes it is the value, and past that a hash. */
static inline uint32_t key_of(const uint8_t *ids, Size bytes) {
    uint32_t key = 0;
    if (bytes == 3) {
        uint16_t pair;
        memcpy(&pair, ids, sizeof pair);
        return pair | (uint32_t)ids[2] << 16;
    }
    for (Size k = 0; k < bytes; k++) key = key * (bytes > 4 ? GOLDEN_RATIO : 256) + ids[k];
    return key;
}

/* Two values that collide only make an entry each time they alternate. */
static inline __attribute__((always_inline)) void find_entries_of(const Strip *strip, Size bytes) {
    struct {
        uint32_t key;
        int32_t entry;
    } seen[1 << HASH_BITS];
    memset(seen, 0xff, sizeof seen);
    const Size *places = strip->tile->space->input_places + strip->tile->start;
    const Size samples = strip->tile->count, cells = strip->cells;
    int32_t *restrict owners = strip->owners, count = 0;
    for (Size cell = 0; cell < strip->count; cell++) {
        const uint8_t *column = strip->ids + (strip->first + cell) * bytes;
        const int32_t first = count;
        int32_t *restrict entries = strip->entries + cell;
        for (Size s = 0; s < samples; s++, entries += cells) {
            const uint8_t *ids = column + places[s] * (cells * bytes);
            const uint32_t key = key_of(ids, bytes), slot = key * GOLDEN_RATIO >> (32 - HASH_BITS);
            int32_t entry = seen[slot].entry;
            if (__builtin_expect(entry < first || seen[slot].key != key, false) ||
                (bytes > 4 && memcmp(ids, ids_of(strip, owners[entry], cell), bytes))) {
                seen[slot].key = key;
                seen[slot].entry = entry = count++;
                owners[entry] = (int32_t)s;
            }
            *entries = entry;
        }
        strip->ends[cell] = count;
    }
}

static void find_entries(const Strip *strip) {
    const Size bytes = strip->part->channels * strip->part->item_bytes;
    switch (bytes) {
    case 1: find_entries_of(strip, 1); break;
    case 2: find_entries_of(strip, 2); break;
    case 3: find_entries_of(strip, 3); break;
    default: find_entries_of(strip, bytes);
    }
}

/* An entry's row of embeddings has its cell's half of a line, and zeros in the other. */
static Size half_of(Size cell) {
    return cell % 2 * CELL_WIDTH;
}

static void add_embedding(const float *restrict from, float *restrict to) {
    for (int k = 0; k < CELL_WIDTH; k++) to[k] += from[k];
}

static void embed_entries(const Strip *strip) {
    const Matrix embeddings = strip->tile->space->embeddings;
    const float *table = strip->tile->net->weights + strip->part->table.flat;
    memset(embeddings.data, 0, first_entry(strip, strip->count) * LINE * sizeof(float));
    for (Size cell = 0, entry = 0; cell < strip->count; cell++) {
        for (; entry < strip->ends[cell]; entry++) {
            const uint8_t *ids = ids_of(strip, strip->owners[entry], cell);
            for (Size c = 0; c < strip->part->channels; c++) {
                add_embedding(table + CELL_WIDTH * table_row(strip->part, ids, c),
                              row_of(embeddings, entry) + half_of(cell));
            }
        }
    }
}

static Lookup lookup_of(const Strip *strip, Matrix sums) {
    const Tile *tile = strip->tile;
    return (Lookup){.samples = tile->count,
                    .count = strip->count,
                    .width = padded(tile->net->width),
                    .rows = strip->entries,
                    .rows_stride = strip->cells,
                    .table = tile->space->products,
                    .sums = sums};
}

void grid_forward(const Tile *tile, Size index, Matrix sums) {
    const Workspace *space = tile->space;
    const Part *part = &tile->net->parts[index];
    for (Size first = 0; first < part->entries / part->channels; first += STRIP) {
        Strip strip = strip_at(tile, index, first);
        find_entries(&strip);
        embed_entries(&strip);
        for (Size cell = 0; cell < strip.count; cell++) {
            Size entry = first_entry(&strip, cell);
            Linear window = linear_window(&part->linear, (first + cell) * CELL_WIDTH, CELL_WIDTH);
            Matrix embeddings = {row_of(space->embeddings, entry) + half_of(cell), LINE};
            linear_forward(tile->net, &window, strip.ends[cell] - entry, embeddings, NO_ADDEND,
                           from_row(space->products, entry));
        }
        Lookup lookup = lookup_of(&strip, sums);
        tile->net->kernels->embed(&lookup);
    }
}

/* From the gradients of the entries' products, two cells at a time. */
static void entries_backward(const Strip *strip) {
    const Tile *tile = strip->tile;
    const Workspace *space = tile->space;
    for (Size cell = 0; cell < strip->count; cell += 2) {
        Size entry = first_entry(strip, cell);
        Size count = first_entry(strip, min_size(cell + 2, strip->count)) - entry;
        Linear window =
            linear_window(&strip->part->linear, (strip->first + cell) * CELL_WIDTH, LINE);
        Matrix embeddings = from_row(space->embeddings, entry);
        Matrix d_products = from_row(space->products, entry);
        weight_gradient(tile, &window, count, embeddings, d_products);
        linear_backward(tile->net, &window, count, d_products, NO_ADDEND, embeddings);
    }
    float *d_table = tile->gradient + strip->part->table.shard;
    for (Size cell = 0, entry = 0; cell < strip->count; cell++) {
        for (; entry < strip->ends[cell]; entry++) {
            const uint8_t *ids = ids_of(strip, strip->owners[entry], cell);
            for (Size c = 0; c < strip->part->channels; c++) {
                add_embedding(row_of(space->embeddings, entry) + half_of(cell),
                              d_table + CELL_WIDTH * table_row(strip->part, ids, c));
            }
        }
    }
}

void grid_backward(const Tile *tile, Size index, Matrix d_sums) {
    const Matrix d_products = tile->space->products;
    const Part *part = &tile->net->parts[index];
    bias_gradient(tile, &part->linear, d_sums);
    for (Size first = 0; first < part->entries / part->channels; first += STRIP) {
        Strip strip = strip_at(tile, index, first);
        Lookup lookup = lookup_of(&strip, d_sums);
        clear_rows(d_products, first_entry(&strip, strip.count));
        tile->net->kernels->embed_backward(&lookup);
        embed_entries(&strip);
        entries_backward(&strip);
    }
    if (part->kind == INPUT_TEXT) { /* row 0 stands for no word, and is never learnt */
        memset(tile->gradient + part->table.shard, 0, CELL_WIDTH * sizeof(float));
    }
}
