/* Lays out all the memory, and the parameters in the order of vecenv/train/model/description.py. */
#include "network.h"

#include <stdlib.h>

#define SLICE_FLOATS 4096 /* the most in one Slice of a plain array */
#define GROUP_FLOATS 4096 /* the most in any layer of a group of small images */

/* ---- parameters ---- */

static void add_slice(Network *net, Slice slice) {
    slice.place = net->size;
    if (net->slices) net->slices[net->num_slices] = slice;
    net->num_slices++;
    net->size.flat += slice.rows * slice.columns;
    net->size.shard += slice.rows * padded(slice.columns);
}

/* A parameter that is read from the weights themselves. */
static Place add_array(Network *net, Size count) {
    Place place = net->size;
    for (Size start = 0; start < count; start += SLICE_FLOATS) {
        add_slice(net, (Slice){.rows = 1, .columns = min_size(SLICE_FLOATS, count - start)});
    }
    return place;
}

static Panels take_panels(const Network *net, Arena *arena, Size depth, Size columns) {
    Size panel = min_size(net->kernels->panel, max_size(columns, LINE));
    Size floats = ceil_divide(columns, panel) * panel * depth;
    return (Panels){arena_take(arena, floats, sizeof(float)), depth, panel, depth * panel};
}

static void add_weight(Network *net, Arena *arena, Linear *linear, Size inputs, Size outputs,
                       Size blocks) {
    Size block = padded(outputs);
    *linear = (Linear){.inputs = inputs, .outputs = outputs, .blocks = blocks, .weight = net->size};
    for (Size b = 0; b < blocks; b++) {
        for (Size row = 0; row < outputs; row += LINE) {
            add_slice(net, (Slice){.rows = min_size(LINE, outputs - row),
                                   .columns = inputs,
                                   .linear = linear,
                                   .first_output = b * block + row});
        }
        if (b + 1 < blocks) net->size.shard += (block - outputs) * padded(inputs);
    }
    linear->gradient_stride = padded(inputs);
    linear->forward = take_panels(net, arena, inputs, blocks * block);
    linear->backward = take_panels(net, arena, (blocks - 1) * block + outputs, padded(inputs));
}

/* A weight, and then its bias. */
static void add_linear(Network *net, Arena *arena, Linear *linear, Size inputs, Size outputs,
                       Size blocks) {
    const Size block = padded(outputs);
    add_weight(net, arena, linear, inputs, outputs, blocks);
    linear->bias = net->size;
    for (Size b = 0; b < blocks; b++) {
        add_slice(net, (Slice){.rows = 1,
                               .columns = outputs,
                               .linear = linear,
                               .is_bias = true,
                               .first_output = b * block});
    }
    linear->padded_bias = arena_take(arena, blocks * block, sizeof(float));
}

static void add_convolution(Network *net, Arena *arena, Convolution *layer, Size group) {
    const Size filters = layer->output.depth, taps = layer->num_taps;
    layer->weight = net->size;
    for (Size first = 0; first < filters; first += LINE) {
        add_slice(
            net,
            (Slice){.rows = LINE, .columns = taps, .convolution = layer, .first_output = first});
    }
    layer->bias = add_array(net, filters);
    layer->patches = arena_take(arena, group * pixels_of(layer->output), sizeof(int32_t));
    layer->taps = arena_take(arena, taps, sizeof(int32_t));
    layer->tap_columns = arena_take(arena, taps, sizeof(int32_t));
    if (arena->base) fill_convolution_tables(layer, group);
    layer->forward = take_panels(net, arena, taps, filters);
    const Size patch = layer->kernel * layer->kernel * layer->input.pixel;
    layer->backward =
        arena_take(arena, layer->passes_gradient ? filters * patch : 0, sizeof(float));
}

/* The most floats that a sample has in any layer. */
static Size largest_volume(const Image *image) {
    Size most = floats_of(image->first);
    for (Size k = 0; k < image->num_layers; k++) {
        most = max_size(most, floats_of(image->layers[k].output));
    }
    return most;
}

static void add_part(Network *net, Arena *arena, Part *part) {
    Size inputs = part->entries;
    if (part->channels) {
        part->table = add_array(net, part->table_rows * part->table_width);
        inputs = part->entries / part->channels * CELL_WIDTH;
    }
    if (part->kind == INPUT_CONDITIONED) {
        add_linear(net, arena, &part->filter, net->width, FILTER_INPUTS * CELL_WIDTH, 1);
        net->has_conditioning = true;
    }
    if (part->kind == INPUT_IMAGE) {
        Image *image = &part->image;
        image->group = max_size(1, GROUP_FLOATS / largest_volume(image));
        for (Size k = 0; k < image->num_layers; k++) {
            add_convolution(net, arena, &image->layers[k], image->group);
        }
        inputs = floats_of(image->last);
        net->has_convolutions = true;
    }
    if (part->kind != INPUT_CATEGORY) add_linear(net, arena, &part->linear, inputs, net->width, 1);
    net->has_privileged |= part->is_privileged;
}

static void add_core_layer(Network *net, Arena *arena, Layer *layer) {
    const Size width = net->width, gates = net->core->gates;
    add_linear(net, arena, &layer->input, width, width, gates);
    if (net->core->is_linear) {
        add_linear(net, arena, &layer->readout[0], width, width, 1);
        add_weight(net, arena, &layer->readout[1], width, width, 1);
    } else {
        add_linear(net, arena, &layer->recurrent, width, width, gates);
    }
}

static void lay_out_parameters(Network *net, Arena *arena) {
    const Size width = net->width;
    net->slices = arena_take(arena, net->num_slices, sizeof(Slice));
    net->slice_squares = arena_take(arena, net->num_slices, sizeof(double));
    net->size = (Place){0, 0};
    net->num_slices = 0;
    for (Size k = 0; k < net->num_parts; k++) add_part(net, arena, &net->parts[k]);
    for (Size k = 0; k < net->num_layers; k++) add_core_layer(net, arena, &net->layers[k]);
    net->spectrum.logits = arena_take(arena, padded(width), sizeof(float));
    net->spectrum.angles = arena_take(arena, padded(width), sizeof(float));
    net->spectrum.steering = arena_take(arena, padded(width), sizeof(float));
    add_linear(net, arena, &net->hidden, width, width, 2);
    if (net->has_privileged) add_weight(net, arena, &net->privileged, width, width, 1);
    add_linear(net, arena, &net->actor, width, net->num_logits + net->num_continuous, 1);
    add_linear(net, arena, &net->critic, width, 1, 1);
    net->log_std = add_array(net, net->num_continuous);
}

/* The multiply-adds of one sample's forward pass. An id, or a whole cell of a grid, costs about as
 * much as two numbers do: see grid.c. */
static Size count_work(const Network *net) {
    Size inputs = 0, convolutions = 0;
    for (const Part *part = net->parts; part < net->parts + net->num_parts; part++) {
        switch (part->kind) {
        case INPUT_VECTOR:
        case INPUT_IMAGE: inputs += part->linear.inputs; break;
        case INPUT_CONDITIONED: inputs += part->linear.inputs + part->filter.outputs; break;
        case INPUT_CATEGORY: inputs += 2 * part->entries; break;
        default: inputs += 2 * part->entries / part->channels;
        }
        for (Size k = 0; k < part->image.num_layers; k++) {
            const Convolution *layer = &part->image.layers[k];
            convolutions += floats_of(layer->output) * layer->num_taps;
        }
    }
    const Size blocks = net->core->gates + (net->core->is_linear ? 2 : net->core->gates);
    const Size core = blocks * net->width * net->num_layers, heads = net->actor.outputs + 1;
    const Size hidden = (2 + net->has_privileged) * net->width;
    return convolutions + net->width * (inputs + core + hidden + heads);
}

/* Floats hardly ever repeat, and a category alone costs no more to encode than to compare. */
static bool gains_from_repeats(const Network *net) {
    bool is_costly = net->num_layers > 0;
    for (const Part *part = net->parts; part < net->parts + net->num_parts; part++) {
        if (reads_floats(part)) return false;
        is_costly |= part->kind != INPUT_CATEGORY;
    }
    return is_costly;
}

bool network_build(Network *net, const float *spectrum) {
    for (Size k = 0; k < net->num_discrete; k++) net->num_logits += net->choices[k];
    /* The layout runs three times: to count the slices, to count the bytes, and to hand them out.
     */
    lay_out_parameters(net, &(Arena){0});
    Arena arena = {0};
    lay_out_parameters(net, &arena);
    if (!(net->copies = arena_allocate(&arena))) return false;
    lay_out_parameters(net, &arena);
    if (spectrum) {
        const size_t bytes = net->width * sizeof(float);
        memcpy(net->spectrum.logits, spectrum, bytes);
        memcpy(net->spectrum.angles, spectrum + net->width, bytes);
        memcpy(net->spectrum.steering, spectrum + 2 * net->width, bytes);
    }
    net->work = count_work(net);
    net->shares_repeats = gains_from_repeats(net);
    return (net->workspaces = calloc(pool_size(net->pool), sizeof(Workspace))) != NULL;
}

void network_free(Network *net) {
    for (int k = 0; net->workspaces && k < pool_size(net->pool); k++) {
        free(net->workspaces[k].memory);
    }
    free(net->workspaces);
    for (int k = 0; k < MAX_SHARDS; k++) free(net->shards[k]);
    for (Size k = 0; k < net->num_parts; k++) free(net->parts[k].first_rows);
    free(net->parts);
    free(net->choices);
    free(net->copies);
}

bool reserve_shards(Network *net, Size count) {
    for (Size k = 0; k < count; k++) {
        if (!net->shards[k])
            net->shards[k] = aligned_alloc(CACHE_LINE, net->size.shard * sizeof(float));
        if (!net->shards[k]) return false;
    }
    return true;
}

/* ---- activations ---- */

static Matrix take_matrix(Arena *arena, Size rows, Size columns) {
    /* Rows a large power of two apart would compete for the same few sets of the cache. */
    Size stride = padded(columns) + (padded(columns) % 128 ? 0 : LINE);
    return (Matrix){arena_take(arena, rows * stride, sizeof(float)), stride};
}

static LayerActivations take_layer(const Network *net, Capacity size, Arena *arena) {
    const Core *core = net->core;
    const Size width = padded(net->width);
    LayerActivations taken = {.gates = take_matrix(arena, size.samples, core->gates * width)};
    taken.for_backward = take_matrix(arena, size.samples, core->for_backward * width);
    for (Size part = 0; part < core->states; part++) {
        taken.state[part] = take_matrix(arena, size.rows + size.samples, width);
        taken.d_state[part] = take_matrix(arena, size.rows, width);
    }
    if (core->is_linear) {
        taken.output = take_matrix(arena, size.samples, width);
    } else {
        taken.h_before = take_matrix(arena, size.samples, width);
    }
    return taken;
}

static ImageActivations take_image(const Image *image, Capacity size, Arena *arena) {
    ImageActivations taken = {.d_flat = take_matrix(arena, size.chunk, floats_of(image->last))};
    taken.first = arena_take(arena, image->group * floats_of(image->first), sizeof(float));
    for (int k = 0; k < 2; k++) {
        taken.spare[k] = arena_take(arena, image->group * largest_volume(image), sizeof(float));
    }
    for (Size k = 0; k < image->num_layers; k++) {
        const Convolution *layer = &image->layers[k];
        const Size samples = k < image->num_layers - 1 ? size.samples : 0;
        taken.outputs[k] = arena_take(arena, samples * floats_of(layer->output), sizeof(float));
        taken.d_filters[k] =
            arena_take(arena, layer->num_taps * layer->output.depth, sizeof(float));
    }
    return taken;
}

static void lay_out_workspace(const Network *net, Capacity size, Arena *arena, Workspace *space) {
    const Size width = padded(net->width), outputs = net->actor.outputs;
    space->places = arena_take(arena, size.samples, sizeof(Size));
    space->begins = arena_take(arena, size.samples, 1);
    space->input_places = arena_take(arena, size.samples, sizeof(Size));
    space->distinct_indices = arena_take(arena, size.samples, sizeof(int16_t));
    space->distinct_counts = arena_take(arena, size.samples, sizeof(int32_t));
    space->parts = arena_take(arena, net->num_parts, sizeof(PartActivations));
    space->layers = arena_take(arena, net->num_layers, sizeof(LayerActivations));
    Size strip = 0;
    for (Size k = 0; k < net->num_parts; k++) {
        const Part *part = &net->parts[k];
        PartActivations taken = {0};
        if (part->kind == INPUT_VECTOR) {
            taken.inputs = take_matrix(arena, size.samples, part->entries);
        } else if (part->kind == INPUT_IMAGE) {
            taken.inputs = take_matrix(arena, size.samples, part->linear.inputs);
            taken.image = take_image(&part->image, size, arena);
        } else if (part->kind == INPUT_CONDITIONED) {
            taken.inputs = take_matrix(arena, size.samples, part->linear.inputs);
            taken.d_inputs = take_matrix(arena, size.chunk, part->linear.inputs);
            taken.filters = take_matrix(arena, size.samples, part->filter.outputs);
            taken.d_filters = take_matrix(arena, size.chunk, part->filter.outputs);
            Size cells = part->entries / part->channels;
            taken.rows = arena_take(arena, size.samples * cells, sizeof(int32_t));
        } else if (part->kind == INPUT_CATEGORY) {
            taken.rows = arena_take(arena, size.samples * part->entries, sizeof(int32_t));
        } else {
            Size cells = part->entries / part->channels;
            taken.rows = arena_take(arena, size.samples * cells, sizeof(int32_t));
            taken.owners = arena_take(arena, size.samples * cells, sizeof(int32_t));
            taken.ends = arena_take(arena, size.samples * cells, sizeof(int32_t));
            strip = max_size(strip, min_size(cells, STRIP));
        }
        if (space->parts) space->parts[k] = taken;
    }
    space->embeddings = take_matrix(arena, strip * size.chunk, LINE);
    space->products = take_matrix(arena, strip * size.chunk, width);
    for (Size k = 0; k < net->num_layers; k++) {
        const LayerActivations taken = take_layer(net, size, arena);
        if (space->layers) space->layers[k] = taken;
    }
    space->encoded = take_matrix(arena, size.samples, width);
    space->d_trunk = take_matrix(arena, size.samples, width);
    if (net->has_privileged) {
        space->privileged = take_matrix(arena, size.samples, width);
        space->d_privileged = take_matrix(arena, size.samples, width);
    }
    if (net->has_conditioning) {
        space->text = take_matrix(arena, size.samples, width);
        space->d_text = take_matrix(arena, size.chunk, width);
    }
    space->trunk = take_matrix(arena, size.chunk, width);
    space->d_layer = take_matrix(arena, size.chunk, width);
    for (Size part = 0; net->core->is_linear && part < MAX_STATES; part++) {
        space->normalized[part] = take_matrix(arena, size.chunk, width);
    }
    space->hidden = take_matrix(arena, size.chunk, 2 * width);
    space->d_hidden = take_matrix(arena, size.chunk, 2 * width);
    space->outputs = take_matrix(arena, size.chunk, outputs);
    space->probabilities = take_matrix(arena, size.chunk, outputs);
    space->d_outputs = take_matrix(arena, size.chunk, outputs);
    space->value = take_matrix(arena, size.chunk, 1);
    space->d_value = take_matrix(arena, size.chunk, 1);
}

bool reserve_workspaces(Network *net, Capacity wanted) {
    Capacity had = net->capacity;
    if (wanted.rows <= had.rows && wanted.samples <= had.samples && wanted.chunk <= had.chunk) {
        return true;
    }
    wanted = (Capacity){max_size(wanted.rows, had.rows), max_size(wanted.samples, had.samples),
                        max_size(wanted.chunk, had.chunk)};
    net->capacity = (Capacity){0, 0, 0};
    for (int thread = 0; thread < pool_size(net->pool); thread++) {
        Workspace *space = &net->workspaces[thread];
        Arena arena = {0};
        free(space->memory);
        lay_out_workspace(net, wanted, &arena, space);
        if (!(space->memory = arena_allocate(&arena))) return false;
        lay_out_workspace(net, wanted, &arena, space);
    }
    net->capacity = wanted;
    return true;
}
