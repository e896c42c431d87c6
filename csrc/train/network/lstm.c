/* A layer of ResettingLSTM in model/cores/lstm.py. */
#include "network.h"

enum { H, C }; /* the parts of its state */

/* The step whose first sample is `at`. */
static LstmCell cell_at(const Tile *tile, const LayerActivations *kept, Size at) {
    return (LstmCell){.rows = tile->rows,
                      .width = padded(tile->net->width),
                      .gates = from_row(kept->gates, at),
                      .stride = kept->state[C].stride,
                      .c_before = row_of(kept->state[C], at),
                      .tanh_c = row_of(kept->for_backward, at)};
}

static void forward(const Tile *tile, const Layer *layer, const LayerActivations *kept) {
    const Network *net = tile->net;
    for (Size at = tile->start; at < tile->start + tile->count; at += tile->rows) {
        const Size next = at + tile->rows;
        const LstmCell cell = cell_at(tile, kept, at);
        clear_where_episodes_begin(tile, at, from_row(kept->state[C], at));
        linear_forward(net, &layer->recurrent, tile->rows, load_h_before(tile, kept, at),
                       cell.gates, cell.gates);
        net->kernels->lstm_forward(&cell, layer->recurrent.padded_bias,
                                   row_of(kept->state[C], next), row_of(kept->state[H], next));
    }
}

static void backward(const Tile *tile, const Layer *layer, const LayerActivations *kept,
                     Matrix d_output) {
    const Network *net = tile->net;
    const Matrix d_h = kept->d_state[H], d_c = kept->d_state[C];
    for (Size s = tile->count - tile->rows; s >= 0; s -= tile->rows) {
        const Size at = tile->start + s;
        const LstmCell cell = cell_at(tile, kept, at);
        net->kernels->lstm_backward(&cell, row_of(d_output, s), d_h.data, d_c.data);
        if (at == 0) break; /* the initial state is data */
        linear_backward(net, &layer->recurrent, tile->rows, cell.gates, NO_ADDEND, d_h);
        clear_where_episodes_begin(tile, at, d_h);
        clear_where_episodes_begin(tile, at, d_c);
    }
    linear_gradient(tile, &layer->recurrent, from_row(kept->h_before, tile->start),
                    from_row(kept->gates, tile->start));
}

const Core lstm_core = {.name = "lstm",
                        .gates = 4,
                        .states = 2,
                        .for_backward = 1,
                        .forward = forward,
                        .backward = backward};
