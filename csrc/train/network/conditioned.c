/* ConditionedGrid of model/encoders.py: the text chooses a filter, which each cell passes through.
 *
 * Most cells of a grid are alike, so within a sample the filter is applied once to each kind.
 */
#include "network.h"

enum { SLOTS = 64 }; /* of the hash table that finds equal cells */

/* One sample's cells, and what is kept for them. */
typedef struct {
    const Part *part;
    const uint8_t *ids;
    Size cells, cell_bytes;
    int32_t *sources;    /* for each cell, an earlier one with the same ids, or else itself */
    const float *filter; /* (FILTER_INPUTS, CELL_WIDTH) */
    float *outputs;      /* (cells, CELL_WIDTH) */
} Grid;

static Grid grid_of(const Tile *tile, Size index, Size sample) {
    const Part *part = &tile->net->parts[index];
    const PartActivations *kept = &tile->space->parts[index];
    const Size cells = part->entries / part->channels;
    return (Grid){.part = part,
                  .ids = (const uint8_t *)observation_of(tile, index, sample),
                  .cells = cells,
                  .cell_bytes = part->channels * part->item_bytes,
                  .sources = kept->rows + sample * cells,
                  .filter = row_of(kept->filters, sample),
                  .outputs = row_of(kept->inputs, sample)};
}

static inline __attribute__((always_inline)) void find_sources_of(const Grid *grid, Size bytes) {
    int32_t last_seen[SLOTS] = {0};
    for (Size cell = 0; cell < grid->cells; cell++) {
        const uint8_t *ids = grid->ids + cell * bytes;
        uint32_t hash = 0;
        for (Size k = 0; k < bytes; k++) hash = hash * 7 + ids[k];
        int32_t *source = &last_seen[hash % SLOTS];
        if (memcmp(ids, grid->ids + *source * bytes, bytes)) *source = (int32_t)cell;
        grid->sources[cell] = *source;
    }
}

static void find_sources(const Grid *grid) {
    if (grid->cell_bytes == 3) {
        find_sources_of(grid, 3); /* MiniGrid's, as a constant */
    } else {
        find_sources_of(grid, grid->cell_bytes);
    }
}

static Size table_offset(const Grid *grid, Size cell, Size channel) {
    return FILTER_INPUTS * table_row(grid->part, grid->ids + cell * grid->cell_bytes, channel);
}

static void embed_cell(const Grid *grid, const float *table, Size cell, float *restrict embedding) {
    memset(embedding, 0, FILTER_INPUTS * sizeof(float));
    for (Size channel = 0; channel < grid->part->channels; channel++) {
        const float *row = table + table_offset(grid, cell, channel);
        for (int i = 0; i < FILTER_INPUTS; i++) embedding[i] += row[i];
    }
}

static void filter_cells(const Grid *grid, const float *table) {
    for (Size cell = 0; cell < grid->cells; cell++) {
        if (grid->sources[cell] != cell) continue;
        float embedding[FILTER_INPUTS], sums[CELL_WIDTH] = {0};
        embed_cell(grid, table, cell, embedding);
        for (int i = 0; i < FILTER_INPUTS; i++) {
            const float *weights = grid->filter + i * CELL_WIDTH;
            for (int k = 0; k < CELL_WIDTH; k++) sums[k] += embedding[i] * weights[k];
        }
        float *output = grid->outputs + cell * CELL_WIDTH;
        for (int k = 0; k < CELL_WIDTH; k++) output[k] = sums[k] < 0 ? 0 : sums[k];
    }
    for (Size cell = 0; cell < grid->cells; cell++) {
        memmove(grid->outputs + cell * CELL_WIDTH, grid->outputs + grid->sources[cell] * CELL_WIDTH,
                CELL_WIDTH * sizeof(float));
    }
}

void conditioned_forward(const Tile *tile, Size index, Matrix sums) {
    const Network *net = tile->net;
    const Part *part = &net->parts[index];
    const PartActivations *kept = &tile->space->parts[index];
    linear_forward(net, &part->filter, tile->count, from_row(tile->space->text, tile->start),
                   bias_of(&part->filter), from_row(kept->filters, tile->start));
    for (Size s = tile->start; s < tile->start + tile->count; s++) {
        const Grid grid = grid_of(tile, index, s);
        find_sources(&grid);
        filter_cells(&grid, net->weights + part->table.flat);
    }
    linear_forward(net, &part->linear, tile->count, from_row(kept->inputs, tile->start), sums,
                   sums);
}

static void add_to(float *restrict sum, const float *restrict added, int count) {
    for (int k = 0; k < count; k++) sum[k] += added[k];
}

/* `d_outputs` is from before the ReLU. From the last cell back, so that a source has the
 * gradients of all its equal cells by the time that it is reached. */
static void filter_backward(const Grid *grid, const float *table, float *d_outputs,
                            float *restrict d_filter, float *d_table) {
    memset(d_filter, 0, FILTER_INPUTS * CELL_WIDTH * sizeof(float));
    for (Size cell = grid->cells - 1; cell >= 0; cell--) {
        const float *d_output = d_outputs + cell * CELL_WIDTH;
        if (grid->sources[cell] != cell) {
            add_to(d_outputs + grid->sources[cell] * CELL_WIDTH, d_output, CELL_WIDTH);
            continue;
        }
        float embedding[FILTER_INPUTS], d_embedding[FILTER_INPUTS] = {0};
        embed_cell(grid, table, cell, embedding);
        for (int i = 0; i < FILTER_INPUTS; i++) {
            for (int k = 0; k < CELL_WIDTH; k++) {
                d_filter[i * CELL_WIDTH + k] += embedding[i] * d_output[k];
                d_embedding[i] += grid->filter[i * CELL_WIDTH + k] * d_output[k];
            }
        }
        for (Size channel = 0; channel < grid->part->channels; channel++) {
            add_to(d_table + table_offset(grid, cell, channel), d_embedding, FILTER_INPUTS);
        }
    }
}

void conditioned_backward(const Tile *tile, Size index, Matrix d_sums) {
    const Network *net = tile->net;
    const Part *part = &net->parts[index];
    const PartActivations *kept = &tile->space->parts[index];
    const Matrix outputs = from_row(kept->inputs, tile->start), d_text = tile->space->d_text;
    linear_gradient(tile, &part->linear, outputs, d_sums);
    linear_backward_relu(net, &part->linear, tile->count, d_sums, outputs, kept->d_inputs);
    for (Size s = 0; s < tile->count; s++) {
        const Grid grid = grid_of(tile, index, tile->start + s);
        filter_backward(&grid, net->weights + part->table.flat, row_of(kept->d_inputs, s),
                        row_of(kept->d_filters, s), tile->gradient + part->table.shard);
    }
    linear_gradient(tile, &part->filter, from_row(tile->space->text, tile->start), kept->d_filters);
    linear_backward(net, &part->filter, tile->count, kept->d_filters, d_text, d_text);
}
