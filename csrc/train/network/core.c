/* What the recurrent cores share: their state, their stack of layers, and the residual connection
 * of model/policy.py. lstm.c, gru.c and lru.c each have one kind of layer. */
#include "network.h"

#include <string.h>

/* Where a row's layer begins in an array of states. */
static Size state_offset(const Tile *tile, Size row, Size layer) {
    const Network *net = tile->net;
    const Size segment = tile->space->places[row] / tile->samples->steps;
    return (segment * net->num_layers + layer) * net->core->states * net->width;
}

void core_load_state(const Tile *tile) {
    const Size width = tile->net->width;
    for (Size k = 0; k < tile->net->num_layers; k++) {
        const LayerActivations *kept = &tile->space->layers[k];
        for (Size row = 0; row < tile->rows; row++) {
            const float *state = tile->samples->state + state_offset(tile, row, k);
            for (Size part = 0; part < tile->net->core->states; part++, state += width) {
                float *loaded =
                    memcpy(row_of(kept->state[part], row), state, width * sizeof(float));
                for (Size pad = width; pad < padded(width); pad++) loaded[pad] = 0;
                if (tile->gradient) clear_row(kept->d_state[part], row);
            }
        }
    }
}

void core_save_state(const Tile *tile, float *next_state) {
    const Size width = tile->net->width;
    for (Size k = 0; k < tile->net->num_layers; k++) {
        const LayerActivations *kept = &tile->space->layers[k];
        for (Size row = 0; row < tile->rows; row++) {
            float *state = next_state + state_offset(tile, row, k);
            for (Size part = 0; part < tile->net->core->states; part++, state += width) {
                memcpy(state, row_of(kept->state[part], tile->rows + row), width * sizeof(float));
            }
        }
    }
}

/* The chunk's input to a layer, or with `num_layers` the last one's output. */
static Matrix input_of(const Tile *tile, Size layer) {
    if (!layer) return from_row(tile->space->encoded, tile->start);
    const LayerActivations *below = &tile->space->layers[layer - 1];
    return tile->net->core->is_linear ? from_row(below->output, tile->start)
                                      : from_row(below->state[0], tile->rows + tile->start);
}

void core_input_forward(const Tile *tile, Size layer) {
    const Linear *input = &tile->net->layers[layer].input;
    linear_forward(tile->net, input, tile->count, input_of(tile, layer), bias_of(input),
                   from_row(tile->space->layers[layer].gates, tile->start));
}

Matrix core_forward(const Tile *tile) {
    const Network *net = tile->net;
    if (!net->num_layers) return input_of(tile, 0);
    const uint8_t *first = tile->samples->first;
    for (Size s = tile->start; s < tile->start + tile->count; s++) {
        tile->space->begins[s] = first && first[tile->space->places[s]];
    }
    for (Size k = 0; k < net->num_layers; k++) {
        if (k) core_input_forward(tile, k);
        net->core->forward(tile, &net->layers[k], &tile->space->layers[k]);
    }
    Matrix trunk = tile->space->trunk;
    net->kernels->add(tile->count * trunk.stride, input_of(tile, 0).data,
                      input_of(tile, net->num_layers).data, trunk.data);
    return trunk;
}

void core_input_backward(const Tile *tile, Size layer) {
    const Linear *input = &tile->net->layers[layer].input;
    const Matrix d_gates = from_row(tile->space->layers[layer].gates, tile->start);
    const Matrix d_trunk = from_row(tile->space->d_trunk, tile->start);
    linear_gradient(tile, input, input_of(tile, layer), d_gates);
    linear_backward(tile->net, input, tile->count, d_gates, layer ? NO_ADDEND : d_trunk,
                    layer ? tile->space->d_layer : d_trunk);
}

void core_backward(const Tile *tile) {
    const Network *net = tile->net;
    Matrix d_output = from_row(tile->space->d_trunk, tile->start);
    for (Size k = net->num_layers - 1; k >= 0; k--, d_output = tile->space->d_layer) {
        net->core->backward(tile, &net->layers[k], &tile->space->layers[k], d_output);
        if (k) core_input_backward(tile, k);
    }
}

Matrix load_h_before(const Tile *tile, const LayerActivations *kept, Size at) {
    const Matrix h_before = from_row(kept->h_before, at);
    memcpy(h_before.data, row_of(kept->state[0], at), tile->rows * h_before.stride * sizeof(float));
    clear_where_episodes_begin(tile, at, h_before);
    return h_before;
}
