/* SpaceEncoder of model/encoders.py: the ReLU of the sum of each part's output. */
#include "network.h"

#include <string.h>

/* A category's table is as wide as the network, and its rows are not padded. */
static Lookup lookup_of(const Tile *tile, Size index, float *table, Matrix sums) {
    const Size entries = tile->net->parts[index].entries;
    return (Lookup){.samples = tile->count,
                    .count = entries,
                    .width = tile->net->width,
                    .rows = tile->space->parts[index].rows + tile->start * entries,
                    .rows_stride = entries,
                    .table = {table, tile->net->width},
                    .sums = sums};
}

static void category_forward(const Tile *tile, Size index, Matrix sums) {
    const Part *part = &tile->net->parts[index];
    int32_t *rows = tile->space->parts[index].rows + tile->start * part->entries;
    for (Size s = tile->start; s < tile->start + tile->count; s++) {
        const char *ids = observation_of(tile, index, s);
        for (Size k = 0; k < part->entries; k++) *rows++ = table_row(part, ids, k);
    }
    Lookup lookup = lookup_of(tile, index, tile->net->weights + part->table.flat, sums);
    tile->net->kernels->embed(&lookup);
}

static Matrix gather_vectors(const Tile *tile, Size index) {
    const Part *part = &tile->net->parts[index];
    const Matrix inputs = from_row(tile->space->parts[index].inputs, tile->start);
    for (Size s = 0; s < tile->count; s++) {
        memcpy(row_of(inputs, s), observation_of(tile, index, tile->start + s),
               part->entries * sizeof(float));
    }
    return inputs;
}

static void part_forward(const Tile *tile, Size index, Matrix sums) {
    const Network *net = tile->net;
    const Part *part = &net->parts[index];
    for (Size s = 0; part->kind != INPUT_CATEGORY && s < tile->count; s++) {
        float *sum = row_of(sums, s);
        net->kernels->add(padded(net->width), sum, part->linear.padded_bias, sum);
    }
    switch (part->kind) {
    case INPUT_VECTOR:
        linear_forward(net, &part->linear, tile->count, gather_vectors(tile, index), sums, sums);
        break;
    case INPUT_CATEGORY: category_forward(tile, index, sums); break;
    case INPUT_CONDITIONED: conditioned_forward(tile, index, sums); break;
    case INPUT_IMAGE: image_forward(tile, index, sums); break;
    default: grid_forward(tile, index, sums);
    }
}

static void part_backward(const Tile *tile, Size index, Matrix d_sums) {
    const Part *part = &tile->net->parts[index];
    switch (part->kind) {
    case INPUT_VECTOR: {
        Matrix inputs = from_row(tile->space->parts[index].inputs, tile->start);
        linear_gradient(tile, &part->linear, inputs, d_sums);
        break;
    }
    case INPUT_CATEGORY: {
        Lookup lookup = lookup_of(tile, index, tile->gradient + part->table.shard, d_sums);
        tile->net->kernels->embed_backward(&lookup);
        break;
    }
    case INPUT_CONDITIONED: conditioned_backward(tile, index, d_sums); break;
    case INPUT_IMAGE: image_backward(tile, index, d_sums); break;
    default: grid_backward(tile, index, d_sums);
    }
}

/* The parts that are summed together. Conditioning texts are encoded before the grids that read
 * them, and their sum joins the actor's. */
typedef enum { ACTORS, PRIVILEGED, CONDITIONING } Group;

static void run_group(const Tile *tile, Group group, void (*run)(const Tile *, Size, Matrix),
                      Matrix sums) {
    const Network *net = tile->net;
    for (Size k = 0; k < net->num_parts; k++) {
        const bool conditions = net->has_conditioning && net->parts[k].kind == INPUT_TEXT;
        const Group own = net->parts[k].is_privileged ? PRIVILEGED
                          : conditions                ? CONDITIONING
                                                      : ACTORS;
        if (own == group) run(tile, k, sums);
    }
}

static void copy_rows(Matrix to, Matrix from, Size rows) {
    memcpy(to.data, from.data, rows * from.stride * sizeof(float));
}

static void parts_forward(const Tile *tile, Group group, Matrix encoded) {
    const Network *net = tile->net;
    const Matrix sums = from_row(encoded, tile->start);
    if (net->num_parts == 1 && net->parts->kind == INPUT_VECTOR) {
        linear_relu(net, &net->parts->linear, tile->count, gather_vectors(tile, 0), sums);
        return;
    }
    clear_rows(sums, tile->count);
    if (net->has_conditioning && group == ACTORS) {
        run_group(tile, CONDITIONING, part_forward, sums);
        copy_rows(from_row(tile->space->text, tile->start), sums, tile->count);
    }
    run_group(tile, group, part_forward, sums);
    net->kernels->relu(tile->count * sums.stride, sums.data);
}

static void parts_backward(const Tile *tile, Group group, Matrix encoded, Matrix d_encoded) {
    const Network *net = tile->net;
    const Matrix d_sums = from_row(d_encoded, tile->start);
    const bool is_conditioned = net->has_conditioning && group == ACTORS;
    net->kernels->relu_backward(tile->count * d_sums.stride, row_of(encoded, tile->start),
                                d_sums.data);
    if (is_conditioned) copy_rows(tile->space->d_text, d_sums, tile->count);
    run_group(tile, group, part_backward, d_sums);
    if (is_conditioned) run_group(tile, CONDITIONING, part_backward, tile->space->d_text);
}

void encoder_forward(const Tile *tile) {
    parts_forward(tile, ACTORS, tile->space->encoded);
    if (tile->net->has_privileged) parts_forward(tile, PRIVILEGED, tile->space->privileged);
}

void encoder_backward(const Tile *tile) {
    const Workspace *space = tile->space;
    parts_backward(tile, ACTORS, space->encoded, space->d_trunk);
    if (tile->net->has_privileged)
        parts_backward(tile, PRIVILEGED, space->privileged, space->d_privileged);
}
