/* LRULayer of model/cores/lru.py. Its products take a whole chunk at once, not a step. */
#include "network.h"

enum { REAL, IMAGINARY }; /* the parts of its state */

/* The step whose first sample is `at`. */
static LruCell cell_at(const Tile *tile, const LayerActivations *kept, Size at) {
    const Size next = at + tile->rows;
    return (LruCell){
        .rows = tile->rows,
        .width = padded(tile->net->width),
        .units = tile->net->width,
        .gates = from_row(kept->gates, at),
        .begins = tile->space->begins + at,
        .stride = kept->state[REAL].stride,
        .before = {row_of(kept->state[REAL], at), row_of(kept->state[IMAGINARY], at)},
        .after = {row_of(kept->state[REAL], next), row_of(kept->state[IMAGINARY], next)},
        .sigmoids = row_of(kept->for_backward, at),
        .spectrum = tile->net->spectrum};
}

/* Fill `normalized` from the chunk's states. Doing so twice is cheaper than keeping the result. */
static void normalize(const Tile *tile, const LayerActivations *kept) {
    const Matrix *normalized = tile->space->normalized;
    LruCell chunk = cell_at(tile, kept, tile->start);
    chunk.rows = tile->count;
    tile->net->kernels->lru_normalize(
        &chunk, (ComplexArray){normalized[REAL].data, normalized[IMAGINARY].data});
}

static void forward(const Tile *tile, const Layer *layer, const LayerActivations *kept) {
    const Network *net = tile->net;
    for (Size at = tile->start; at < tile->start + tile->count; at += tile->rows) {
        const LruCell cell = cell_at(tile, kept, at);
        net->kernels->lru_forward(&cell);
    }
    normalize(tile, kept);
    const Matrix *normalized = tile->space->normalized;
    const Matrix output = from_row(kept->output, tile->start);
    const Linear *readout = layer->readout;
    linear_forward(net, &readout[REAL], tile->count, normalized[REAL], bias_of(&readout[REAL]),
                   output);
    linear_forward(net, &readout[IMAGINARY], tile->count, normalized[IMAGINARY], output, output);
    net->kernels->relu(tile->count * output.stride, output.data);
}

static void backward(const Tile *tile, const Layer *layer, const LayerActivations *kept,
                     Matrix d_output) {
    const Network *net = tile->net;
    /* The residual connection still needs d_output, and the trunk's memory is free by now. */
    const Matrix d_sums = tile->space->trunk;
    const Size floats = tile->count * d_sums.stride;
    memcpy(d_sums.data, d_output.data, floats * sizeof(float));
    net->kernels->relu_backward(floats, row_of(kept->output, tile->start), d_sums.data);
    bias_gradient(tile, &layer->readout[REAL], d_sums);

    normalize(tile, kept);
    const Matrix *normalized = tile->space->normalized; /* which turns into its own gradient */
    for (int part = REAL; part <= IMAGINARY; part++) {
        const Linear *readout = &layer->readout[part];
        weight_gradient(tile, readout, tile->count, normalized[part], d_sums);
        linear_backward(net, readout, tile->count, d_sums, NO_ADDEND, normalized[part]);
    }
    const ComplexArray d_later = {kept->d_state[REAL].data, kept->d_state[IMAGINARY].data};
    for (Size s = tile->count - tile->rows; s >= 0; s -= tile->rows) {
        const LruCell cell = cell_at(tile, kept, tile->start + s);
        const ComplexArray d = {row_of(normalized[REAL], s), row_of(normalized[IMAGINARY], s)};
        net->kernels->lru_backward(&cell, d, d_later);
    }
}

const Core lru_core = {.name = "lru",
                       .gates = 4,
                       .states = 2,
                       .for_backward = 1,
                       .is_linear = true,
                       .forward = forward,
                       .backward = backward};
