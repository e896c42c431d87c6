/* A linear layer's three matrix products, and the copies of its weights that they read. */
#include "network.h"

#include <string.h>

/* Up to this many, a dot product for each is less work than a padded line. */
#define NARROW_OUTPUTS 3

static Product product_of(Panels b, Size columns, Size rows, Matrix a, Matrix addend, Matrix c) {
    return (Product){.rows = rows,
                     .columns = columns,
                     .depth = b.depth,
                     .a = a.data,
                     .a_row = a.stride,
                     .a_depth = 1,
                     .b = b.data,
                     .b_panel = b.panel_floats,
                     .b_depth = b.panel,
                     .addend = addend,
                     .c = c};
}

static Size padded_outputs(const Linear *linear) {
    return linear->blocks * padded(linear->outputs);
}

void linear_forward(const Network *net, const Linear *linear, Size rows, Matrix x, Matrix addend,
                    Matrix y) {
    Product product = product_of(linear->forward, padded_outputs(linear), rows, x, addend, y);
    net->kernels->multiply(&product);
}

void linear_relu(const Network *net, const Linear *linear, Size rows, Matrix x, Matrix y) {
    Product product =
        product_of(linear->forward, padded_outputs(linear), rows, x, bias_of(linear), y);
    product.relu = true;
    net->kernels->multiply(&product);
}

void linear_head(const Network *net, const Linear *linear, Size rows, Matrix x, Matrix y) {
    if (linear->outputs > NARROW_OUTPUTS) {
        linear_forward(net, linear, rows, x, bias_of(linear), y);
        return;
    }
    Product product = product_of(linear->backward, linear->outputs, rows, x, bias_of(linear), y);
    product.depth = padded(linear->inputs);
    net->kernels->multiply_narrow(&product);
}

void linear_backward(const Network *net, const Linear *linear, Size rows, Matrix d_y, Matrix addend,
                     Matrix d_x) {
    Product product = product_of(linear->backward, padded(linear->inputs), rows, d_y, addend, d_x);
    net->kernels->multiply(&product);
}

void linear_backward_relu(const Network *net, const Linear *linear, Size rows, Matrix d_y, Matrix x,
                          Matrix d_x) {
    Product product =
        product_of(linear->backward, padded(linear->inputs), rows, d_y, NO_ADDEND, d_x);
    product.relu_out = x.data;
    net->kernels->multiply(&product);
}

void weight_gradient(const Tile *tile, const Linear *linear, Size rows, Matrix x, Matrix d_y) {
    const Kernels *kernels = tile->net->kernels;
    Matrix d_weight = {tile->gradient + linear->weight.shard, linear->gradient_stride};
    kernels->multiply(&(Product){.rows = linear->backward.depth,
                                 .columns = padded(linear->inputs),
                                 .depth = rows,
                                 .a = d_y.data,
                                 .a_row = 1,
                                 .a_depth = d_y.stride,
                                 .b = x.data,
                                 .b_panel = kernels->panel,
                                 .b_depth = x.stride,
                                 .addend = d_weight,
                                 .c = d_weight});
}

void bias_gradient(const Tile *tile, const Linear *linear, Matrix d_y) {
    tile->net->kernels->add_rows(tile->count, padded_outputs(linear), d_y,
                                 tile->gradient + linear->bias.shard);
}

void linear_gradient(const Tile *tile, const Linear *linear, Matrix x, Matrix d_y) {
    weight_gradient(tile, linear, tile->count, x, d_y);
    bias_gradient(tile, linear, d_y);
}

Linear linear_window(const Linear *linear, Size first, Size inputs) {
    Linear window = *linear;
    window.inputs = window.forward.depth = inputs;
    window.weight.shard += first;
    window.forward.data += first * linear->forward.panel;
    window.backward.data = panel_entry(linear->backward, 0, first);
    return window;
}

typedef float Quad __attribute__((vector_size(16), aligned(4)));

/* Four rows by four columns. The compiler makes shuffles of it. */
static void transpose_block(const float *from, Size from_stride, float *to, Size to_stride) {
    Quad a = *(const Quad *)from, b = *(const Quad *)(from + from_stride);
    Quad c = *(const Quad *)(from + 2 * from_stride), d = *(const Quad *)(from + 3 * from_stride);
    Quad ab_low = {a[0], b[0], a[1], b[1]}, ab_high = {a[2], b[2], a[3], b[3]};
    Quad cd_low = {c[0], d[0], c[1], d[1]}, cd_high = {c[2], d[2], c[3], d[3]};
    *(Quad *)to = (Quad){ab_low[0], ab_low[1], cd_low[0], cd_low[1]};
    *(Quad *)(to + to_stride) = (Quad){ab_low[2], ab_low[3], cd_low[2], cd_low[3]};
    *(Quad *)(to + 2 * to_stride) = (Quad){ab_high[0], ab_high[1], cd_high[0], cd_high[1]};
    *(Quad *)(to + 3 * to_stride) = (Quad){ab_high[2], ab_high[3], cd_high[2], cd_high[3]};
}

void transpose(const float *from, Size rows, Size columns, float *to, Size stride) {
    const Size whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
    for (Size k = 0; k < whole_columns; k += 4) {
        for (Size row = 0; row < whole_rows; row += 4) {
            transpose_block(from + row * columns + k, columns, to + k * stride + row, stride);
        }
    }
    for (Size row = 0; row < rows; row++) {
        for (Size k = row < whole_rows ? whole_columns : 0; k < columns; k++) {
            to[k * stride + row] = from[row * columns + k];
        }
    }
}

void copy_slice(const Network *net, const Slice *slice) {
    const Linear *linear = slice->linear;
    const float *weights = net->weights + slice->place.flat;
    const Size rows = slice->rows, columns = slice->columns, first = slice->first_output;
    if (slice->convolution) copy_filters(slice->convolution, first, rows, weights);
    if (!linear) return;
    if (slice->is_bias) {
        memcpy(linear->padded_bias + first, weights, columns * sizeof(float));
        return;
    }
    const Panels forward = linear->forward, backward = linear->backward;
    for (Size row = 0; row < rows; row += forward.panel) {
        transpose(weights + row * columns, min_size(forward.panel, rows - row), columns,
                  panel_entry(forward, 0, first + row), forward.panel);
    }
    for (Size k = 0; k < columns; k += backward.panel) {
        float *to = panel_entry(backward, first, k);
        size_t bytes = min_size(backward.panel, columns - k) * sizeof(float);
        for (Size row = 0; row < rows; row++, to += backward.panel) {
            memcpy(to, weights + row * columns + k, bytes);
        }
    }
}
