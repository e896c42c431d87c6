/* A layer of GRU in model/cores/gru.py. */
#include "network.h"

/* The step whose first sample is `at`. */
static GruCell cell_at(const Tile *tile, const LayerActivations *kept, Size at) {
    return (GruCell){.rows = tile->rows,
                     .width = padded(tile->net->width),
                     .gates = from_row(kept->gates, at),
                     .from_h = from_row(kept->for_backward, at),
                     .h_before = from_row(kept->h_before, at)};
}

static void forward(const Tile *tile, const Layer *layer, const LayerActivations *kept) {
    const Network *net = tile->net;
    for (Size at = tile->start; at < tile->start + tile->count; at += tile->rows) {
        const GruCell cell = cell_at(tile, kept, at);
        linear_forward(net, &layer->recurrent, tile->rows, load_h_before(tile, kept, at),
                       bias_of(&layer->recurrent), cell.from_h);
        net->kernels->gru_forward(&cell, row_of(kept->state[0], at + tile->rows));
    }
}

static void backward(const Tile *tile, const Layer *layer, const LayerActivations *kept,
                     Matrix d_output) {
    const Network *net = tile->net;
    const Matrix d_h = kept->d_state[0];
    for (Size s = tile->count - tile->rows; s >= 0; s -= tile->rows) {
        const Size at = tile->start + s;
        const GruCell cell = cell_at(tile, kept, at);
        net->kernels->gru_backward(&cell, row_of(d_output, s), d_h.data);
        if (at == 0) break; /* the initial state is data */
        linear_backward(net, &layer->recurrent, tile->rows, cell.from_h, d_h, d_h);
        clear_where_episodes_begin(tile, at, d_h);
    }
    linear_gradient(tile, &layer->recurrent, from_row(kept->h_before, tile->start),
                    from_row(kept->for_backward, tile->start));
}

const Core gru_core = {.name = "gru",
                       .gates = 3,
                       .states = 1,
                       .for_backward = 3,
                       .forward = forward,
                       .backward = backward};
