/* The encoder of an image or a board: its convolutions, and then a dense layer. See image.h. */
#include "network.h"

#define CONTRAST 4.0f    /* as in model/encoders.py */
#define DENSE_INPUTS 256 /* of the dense layer at a time, so that their weights stay in cache */

/* Where a row of the given pixels lies in `first`, inside the border. */
static Size inside_border(const Image *image, Size plane, Size row) {
    const Volume first = image->first;
    const Size line = plane * first.rows + image->border + row;
    return (line * first.columns + image->border) * first.pixel;
}

/* A cell's embedding is the sum of a row of the table for each of its ids. */
static void embed_cells(const Part *part, const char *ids, float *table, float *cells,
                        bool backward) {
    const Image *image = &part->image;
    for (Size row = 0; row < image->given.rows; row++) {
        float *cell = cells + inside_border(image, 0, row);
        for (Size column = 0; column < image->given.columns; column++) {
            float sum[CELL_WIDTH] = {0};
            for (Size channel = 0; channel < part->channels; channel++) {
                float *embedding = table + table_row(part, ids, channel) * CELL_WIDTH;
                for (int k = 0; k < CELL_WIDTH; k++) {
                    if (backward) {
                        embedding[k] += cell[k];
                    } else {
                        sum[k] += embedding[k];
                    }
                }
            }
            if (!backward) memcpy(cell, sum, sizeof sum);
            cell += image->first.pixel;
            ids += part->channels * part->item_bytes;
        }
    }
}

static void read_pixels(const Network *net, const Part *part, const char *given, float *first) {
    const Image *image = &part->image;
    Pixels pixels = {.are_bytes = part->item_bytes == 1,
                     .scale = image->scale,
                     .mean = image->mean,
                     .contrast = CONTRAST};
    if (!image->border) {
        net->kernels->scale_pixels(&pixels, part->entries, given, first);
        return;
    }
    const Size count = image->given.columns * image->given.depth;
    for (Size plane = 0; plane < image->given.planes; plane++) {
        for (Size row = 0; row < image->given.rows; row++, given += count * part->item_bytes) {
            float *to = first + inside_border(image, plane, row);
            net->kernels->scale_pixels(&pixels, count, given, to);
        }
    }
}

/* Some samples of a chunk, which go through the convolutions together. */
typedef struct {
    const Tile *tile;
    Size index; /* of the part */
    const Part *part;
    const ImageActivations *kept;
    Size start, count; /* in the tile */
} Group;

static Group group_at(const Tile *tile, Size index, Size done) {
    const Part *part = &tile->net->parts[index];
    return (Group){.tile = tile,
                   .index = index,
                   .part = part,
                   .kept = &tile->space->parts[index].image,
                   .start = tile->start + done,
                   .count = min_size(part->image.group, tile->count - done)};
}

/* The first layer's input. It is four times the size of the bytes, so it is not kept. */
static float *read_group(const Group *group) {
    const Network *net = group->tile->net;
    const Part *part = group->part;
    for (Size s = 0; s < group->count; s++) {
        const char *given = observation_of(group->tile, group->index, group->start + s);
        float *first = group->kept->first + s * floats_of(part->image.first);
        if (part->channels) {
            embed_cells(part, given, net->weights + part->table.flat, first, false);
        } else {
            read_pixels(net, part, given, first);
        }
    }
    return group->kept->first;
}

static float *output_of(const Group *group, Size layer) {
    const Image *image = &group->part->image;
    if (layer == image->num_layers - 1) return group->kept->spare[0];
    return group->kept->outputs[layer] + group->start * floats_of(image->layers[layer].output);
}

/* The dense layer reads a channel at a time, as torch flattens them. */
static void group_forward(const Group *group, Matrix flat) {
    const Image *image = &group->part->image;
    const float *x = read_group(group);
    for (Size k = 0; k < image->num_layers; k++) {
        float *y = output_of(group, k);
        convolution_forward(group->tile->net, &image->layers[k], group->count, x, y);
        x = y;
    }
    const Size pixels = pixels_of(image->last), depth = image->last.depth;
    for (Size s = 0; s < group->count; s++) {
        for (Size plane = 0; plane < image->last.planes; plane++, x += pixels * depth) {
            transpose(x, pixels, depth, row_of(flat, s) + plane * pixels * depth, pixels);
        }
    }
}

void image_forward(const Tile *tile, Size index, Matrix sums) {
    const Part *part = &tile->net->parts[index];
    const Matrix flat = from_row(tile->space->parts[index].inputs, tile->start);
    for (Size done = 0; done < tile->count; done += part->image.group) {
        const Group group = group_at(tile, index, done);
        group_forward(&group, from_row(flat, done));
    }
    for (Size first = 0; first < part->linear.inputs; first += DENSE_INPUTS) {
        const Size inputs = min_size(DENSE_INPUTS, part->linear.inputs - first);
        const Linear window = linear_window(&part->linear, first, inputs);
        const Matrix x = {flat.data + first, flat.stride};
        linear_forward(tile->net, &window, tile->count, x, sums, sums);
    }
}

static void group_backward(const Group *group, Matrix d_flat) {
    const Tile *tile = group->tile;
    const Part *part = group->part;
    const Image *image = &part->image;
    float *d_y = group->kept->spare[0], *d_x = group->kept->spare[1];
    for (Size s = 0; s < group->count; s++) {
        transpose(row_of(d_flat, s), image->last.depth, pixels_of(image->last),
                  d_y + s * floats_of(image->last), image->last.depth);
    }
    for (Size k = image->num_layers - 1; k >= 0; k--) {
        const Convolution *layer = &image->layers[k];
        const float *x = k ? output_of(group, k - 1) : read_group(group);
        convolution_gradient(tile, layer, group->count, x, d_y, group->kept->d_filters[k]);
        if (!layer->passes_gradient) return;
        convolution_backward(tile->net, layer, group->count, d_y, d_x);
        if (k) tile->net->kernels->relu_backward(group->count * floats_of(layer->input), x, d_x);
        float *used = d_y;
        d_y = d_x;
        d_x = used;
    }
    /* Only a board of ids gets here: its first layer passes the gradient on to the embeddings. */
    for (Size s = 0; s < group->count; s++) {
        const char *ids = observation_of(tile, group->index, group->start + s);
        float *d_cells = d_y + s * floats_of(image->first);
        embed_cells(part, ids, tile->gradient + part->table.shard, d_cells, true);
    }
}

void image_backward(const Tile *tile, Size index, Matrix d_sums) {
    const Part *part = &tile->net->parts[index];
    const Image *image = &part->image;
    const ImageActivations *kept = &tile->space->parts[index].image;
    const Matrix flat = from_row(tile->space->parts[index].inputs, tile->start);
    linear_gradient(tile, &part->linear, flat, d_sums);
    if (!image->num_layers) return;
    linear_backward_relu(tile->net, &part->linear, tile->count, d_sums, flat, kept->d_flat);
    for (Size k = 0; k < image->num_layers; k++) {
        const Convolution *layer = &image->layers[k];
        memset(kept->d_filters[k], 0, layer->num_taps * layer->output.depth * sizeof(float));
    }
    for (Size done = 0; done < tile->count; done += image->group) {
        const Group group = group_at(tile, index, done);
        group_backward(&group, from_row(kept->d_flat, done));
    }
    for (Size k = 0; k < image->num_layers; k++) {
        add_filter_gradient(tile, &image->layers[k], kept->d_filters[k]);
    }
}
