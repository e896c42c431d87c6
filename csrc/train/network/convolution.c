/* A convolution's three matrix products, and the tables and copies that they read. */
#include "network.h"

void fill_convolution_tables(const Convolution *layer, Size group) {
    const Volume in = layer->input, out = layer->output;
    const Size kernel = layer->kernel, line = in.columns * in.pixel;
    for (Size p = 0; p < group * pixels_of(out); p++) {
        const Size sample = p / pixels_of(out), y = p / out.columns % out.rows, x = p % out.columns;
        layer->patches[p] = sample * floats_of(in) + layer->stride * (y * line + x * in.pixel);
    }
    for (Size t = 0; t < layer->num_taps; t++) {
        const Size d = t % in.depth, x = t / in.depth % kernel, y = t / in.depth / kernel % kernel;
        const Size plane = t / in.depth / kernel / kernel;
        layer->taps[t] = (plane * in.rows + y) * line + x * in.pixel + d;
        layer->tap_columns[t] = ((plane * in.depth + d) * kernel + y) * kernel + x;
    }
}

void copy_filters(const Convolution *layer, Size first, Size count, const float *filters) {
    const Size taps = layer->num_taps, depth = layer->input.depth, pixel = layer->input.pixel;
    for (Size t = 0; t < taps; t++) {
        const float *weights = filters + layer->tap_columns[t];
        for (Size f = 0; f < count; f += layer->forward.panel) {
            float *to = panel_entry(layer->forward, t, first + f);
            for (Size k = 0; k < min_size(count - f, layer->forward.panel); k++) {
                to[k] = weights[(f + k) * taps];
            }
        }
        if (!layer->passes_gradient) continue;
        const Size place = t / depth, span = layer->stride * pixel;
        float *to = layer->backward + (place / layer->stride * layer->output.depth + first) * span +
                    place % layer->stride * pixel + t % depth;
        for (Size f = 0; f < count; f++) to[f * span] = weights[f * taps];
    }
}

void convolution_forward(const Network *net, const Convolution *layer, Size samples, const float *x,
                         float *y) {
    net->kernels->multiply_gathered(&(Product){.rows = samples * pixels_of(layer->output),
                                               .columns = layer->output.depth,
                                               .depth = layer->num_taps,
                                               .a = x,
                                               .row_offsets = layer->patches,
                                               .depth_offsets = layer->taps,
                                               .b = layer->forward.data,
                                               .b_panel = layer->forward.panel_floats,
                                               .b_depth = layer->forward.panel,
                                               .addend = {net->weights + layer->bias.flat, 0},
                                               .c = {y, layer->output.depth},
                                               .relu = true});
}

#define CACHED_FLOATS 4096 /* of d_y, which a product reads again for every few taps */

void convolution_gradient(const Tile *tile, const Convolution *layer, Size samples, const float *x,
                          float *d_y, float *d_filters) {
    const Kernels *kernels = tile->net->kernels;
    const Size filters = layer->output.depth, pixels = samples * pixels_of(layer->output);
    const Size pieces = max_size(1, pixels * filters / CACHED_FLOATS);
    for (Size piece = 0; piece < pieces; piece++) {
        const Size first = cut(pixels, pieces, piece);
        kernels->multiply_gathered(&(Product){.rows = layer->num_taps,
                                              .columns = filters,
                                              .depth = cut(pixels, pieces, piece + 1) - first,
                                              .a = x,
                                              .row_offsets = layer->taps,
                                              .depth_offsets = layer->patches + first,
                                              .b = d_y + first * filters,
                                              .b_panel = kernels->panel,
                                              .b_depth = filters,
                                              .addend = {d_filters, filters},
                                              .c = {d_filters, filters}});
    }
    kernels->add_rows(pixels, filters, (Matrix){d_y, filters}, tile->gradient + layer->bias.shard);
}

void add_filter_gradient(const Tile *tile, const Convolution *layer, const float *d_filters) {
    const Size filters = layer->output.depth, stride = padded(layer->num_taps);
    for (Size t = 0; t < layer->num_taps; t++) {
        float *sums = tile->gradient + layer->weight.shard + layer->tap_columns[t];
        for (Size f = 0; f < filters; f++) sums[f * stride] += d_filters[t * filters + f];
    }
}

/* Each output pixel adds to its whole patch, and patches overlap. So a patch is cut into "spans"
 * of `stride` pixels in a row. The same span of two patches never overlaps, and is one product. */
void convolution_backward(const Network *net, const Convolution *layer, Size samples,
                          const float *d_y, float *d_x) {
    const Size filters = layer->output.depth, span = layer->stride * layer->input.pixel;
    memset(d_x, 0, samples * floats_of(layer->input) * sizeof(float));
    for (Size k = 0; k < layer->kernel * layer->kernel / layer->stride; k++) {
        const Size first_tap = k * layer->stride * layer->input.depth;
        net->kernels->multiply_scattered(&(Product){.rows = samples * pixels_of(layer->output),
                                                    .columns = span,
                                                    .depth = filters,
                                                    .a = d_y,
                                                    .a_row = filters,
                                                    .a_depth = 1,
                                                    .b = layer->backward + k * filters * span,
                                                    .b_panel = net->kernels->panel,
                                                    .b_depth = span,
                                                    .c = {d_x + layer->taps[first_tap], 0},
                                                    .row_offsets = layer->patches});
    }
}
