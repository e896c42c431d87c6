/* ResettingLSTM of model/cores/lstm.py, with the residual connection of model/policy.py. */
#include "network.h"

#include <string.h>

static bool begins_episode(const Tile *tile, Size sample) {
    return tile->samples->first && tile->samples->first[tile->space->places[sample]];
}

static void clear_row(Matrix matrix, Size row) {
    clear_rows(from_row(matrix, row), 1);
}

/* Where a row's h begins in an array of states. Its c follows. */
static Size state_offset(const Tile *tile, Size row, Size layer) {
    Size segment = tile->space->places[row] / tile->samples->steps;
    return (segment * tile->net->num_layers + layer) * 2 * tile->net->width;
}

void lstm_load_state(const Tile *tile) {
    const Size width = tile->net->width;
    for (Size k = 0; k < tile->net->num_layers; k++) {
        const LayerActivations *kept = &tile->space->layers[k];
        for (Size row = 0; row < tile->rows; row++) {
            const float *state = tile->samples->state + state_offset(tile, row, k);
            float *h = row_of(kept->h, row), *c = row_of(kept->c, row);
            memcpy(h, state, width * sizeof(float));
            memcpy(c, state + width, width * sizeof(float));
            for (Size pad = width; pad < padded(width); pad++) h[pad] = c[pad] = 0;
            if (tile->gradient) {
                clear_row(kept->d_h, row);
                clear_row(kept->d_c, row);
            }
        }
    }
}

void lstm_save_state(const Tile *tile, float *next_state) {
    const Size width = tile->net->width;
    for (Size k = 0; k < tile->net->num_layers; k++) {
        const LayerActivations *kept = &tile->space->layers[k];
        for (Size row = 0; row < tile->rows; row++) {
            float *state = next_state + state_offset(tile, row, k);
            memcpy(state, row_of(kept->h, tile->rows + row), width * sizeof(float));
            memcpy(state + width, row_of(kept->c, tile->rows + row), width * sizeof(float));
        }
    }
}

/* The step whose first sample is `at`. */
static Cell cell_at(const Tile *tile, const LayerActivations *kept, Size at) {
    return (Cell){.rows = tile->rows,
                  .width = padded(tile->net->width),
                  .gates = from_row(kept->gates, at),
                  .stride = kept->c.stride,
                  .c_before = row_of(kept->c, at),
                  .tanh_c = row_of(kept->tanh_c, at)};
}

/* The chunk's input to a layer, or with `num_layers` the last one's output. */
static Matrix input_of(const Tile *tile, Size layer) {
    return layer ? from_row(tile->space->layers[layer - 1].h, tile->rows + tile->start)
                 : from_row(tile->space->encoded, tile->start);
}

static void step_forward(const Tile *tile, const Layer *layer, const LayerActivations *kept,
                         Size at) {
    const Size next = at + tile->rows;
    memcpy(row_of(kept->h_before, at), row_of(kept->h, at),
           tile->rows * kept->h.stride * sizeof(float));
    for (Size s = at; s < next; s++) {
        if (!begins_episode(tile, s)) continue;
        clear_row(kept->h_before, s);
        clear_row(kept->c, s);
    }
    Cell cell = cell_at(tile, kept, at);
    linear_forward(tile->net, &layer->recurrent, tile->rows, from_row(kept->h_before, at),
                   cell.gates, cell.gates);
    tile->net->kernels->cell_forward(&cell, layer->recurrent.padded_bias, row_of(kept->c, next),
                                     row_of(kept->h, next));
}

void lstm_input_forward(const Tile *tile, Size layer) {
    const Linear *input = &tile->net->layers[layer].input;
    linear_forward(tile->net, input, tile->count, input_of(tile, layer), bias_of(input),
                   from_row(tile->space->layers[layer].gates, tile->start));
}

Matrix lstm_forward(const Tile *tile) {
    const Network *net = tile->net;
    if (!net->num_layers) return input_of(tile, 0);
    for (Size k = 0; k < net->num_layers; k++) {
        const Layer *layer = &net->layers[k];
        const LayerActivations *kept = &tile->space->layers[k];
        if (k) lstm_input_forward(tile, k);
        for (Size at = tile->start; at < tile->start + tile->count; at += tile->rows) {
            step_forward(tile, layer, kept, at);
        }
    }
    Matrix trunk = tile->space->trunk;
    net->kernels->add(tile->count * trunk.stride, input_of(tile, 0).data,
                      input_of(tile, net->num_layers).data, trunk.data);
    return trunk;
}

static void step_backward(const Tile *tile, const Layer *layer, const LayerActivations *kept,
                          Size at, const float *d_output) {
    Cell cell = cell_at(tile, kept, at);
    tile->net->kernels->cell_backward(&cell, d_output, kept->d_h.data, kept->d_c.data);
    if (at == 0) return; /* the initial state is data */
    linear_backward(tile->net, &layer->recurrent, tile->rows, cell.gates, NO_ADDEND, kept->d_h);
    for (Size row = 0; row < tile->rows; row++) {
        if (!begins_episode(tile, at + row)) continue;
        clear_row(kept->d_h, row);
        clear_row(kept->d_c, row);
    }
}

void lstm_input_backward(const Tile *tile, Size layer) {
    const Linear *input = &tile->net->layers[layer].input;
    const Matrix d_gates = from_row(tile->space->layers[layer].gates, tile->start);
    const Matrix d_trunk = from_row(tile->space->d_trunk, tile->start);
    linear_gradient(tile, input, input_of(tile, layer), d_gates);
    linear_backward(tile->net, input, tile->count, d_gates, layer ? NO_ADDEND : d_trunk,
                    layer ? tile->space->d_layer : d_trunk);
}

void lstm_backward(const Tile *tile) {
    const Network *net = tile->net;
    Matrix d_output = from_row(tile->space->d_trunk, tile->start);
    for (Size k = net->num_layers - 1; k >= 0; k--, d_output = tile->space->d_layer) {
        const Layer *layer = &net->layers[k];
        const LayerActivations *kept = &tile->space->layers[k];
        for (Size s = tile->count - tile->rows; s >= 0; s -= tile->rows) {
            step_backward(tile, layer, kept, tile->start + s, row_of(d_output, s));
        }
        linear_gradient(tile, &layer->recurrent, from_row(kept->h_before, tile->start),
                        from_row(kept->gates, tile->start));
        if (k) lstm_input_backward(tile, k);
    }
}
