/* The network of vecenv/train/model/, which is its definition. Only binding.c and parts.c know of
 * Python.
 *
 * Samples pass through in tiles that stay in a core's cache. A tile is some rows (segments) by all
 * their steps, stored time-major: sample `step * rows + row`. It is walked in chunks of whole
 * steps, forward and then back. Acting is the forward pass of a tile with one step.
 *
 * A minibatch is cut into shards by its shape alone. Each shard sums its own gradient, and these
 * are added in a fixed order, so results do not depend on the number of threads.
 */
#ifndef VECENV_NETWORK_H
#define VECENV_NETWORK_H

#include "image.h"
#include "parameters.h"
#include "train/kernels/kernels.h"
#include "train/threads.h"

#include <string.h>

enum { MAX_LAYERS = 64, MAX_SHARDS = MAX_THREADS };
enum { MAX_STATES = 2 };     /* the parts of a layer's state, such as an LSTM's h and c */
enum { CELL_WIDTH = 8 };     /* of a grid cell's or a word's embedding */
enum { FILTER_INPUTS = 16 }; /* the width of a conditioned grid's embedding, before its filter */
enum { STRIP = 64 };         /* the cells of a grid that are worked on together */

static inline Size padded(Size count) {
    return ceil_divide(count, LINE) * LINE;
}
static inline float *row_of(Matrix matrix, Size row) {
    return matrix.data + row * matrix.stride;
}
static inline Matrix from_row(Matrix matrix, Size row) {
    return (Matrix){row_of(matrix, row), matrix.stride};
}
static inline void clear_rows(Matrix matrix, Size rows) {
    memset(matrix.data, 0, rows * matrix.stride * sizeof(float));
}

static inline void clear_row(Matrix matrix, Size row) {
    clear_rows(from_row(matrix, row), 1);
}

/* Its outputs are `blocks` side by side, such as an LSTM's gates, each padded with zeros. */
typedef struct {
    Size inputs, outputs, blocks;
    Place weight, bias;
    Size gradient_stride;     /* of the weight's rows in a shard */
    Panels forward, backward; /* copies of the weights: transposed, and as they are */
    float *padded_bias;
} Linear;

typedef enum {
    INPUT_VECTOR,
    INPUT_CATEGORY,
    INPUT_GRID,
    INPUT_TEXT,
    INPUT_CONDITIONED,
    INPUT_IMAGE
} InputKind;

/* The encoder of one leaf of the observation. */
typedef struct {
    InputKind kind;
    Size entries, item_bytes; /* of one sample: floats, bytes, or ids of 1, 2 or 4 bytes */
    /* Ids come in groups of `channels`, each channel with rows of its own. Numbers have none. */
    Size channels, table_rows, table_width;
    int32_t *first_rows; /* of each channel */
    Place table;
    Linear linear;      /* all but a category */
    Linear filter;      /* of a conditioned grid: from the text's encoding to a filter's weights */
    Image image;        /* of an image or a board */
    bool is_privileged; /* only the critic reads it */
} Part;

static inline bool reads_floats(const Part *part) {
    return !part->channels && part->item_bytes == sizeof(float);
}

static inline Size input_bytes(const Part *part) {
    return part->entries * part->item_bytes;
}

/* Features has checked the ids. The limit only keeps any others inside the table. */
static inline int32_t table_row(const Part *part, const void *group, Size channel) {
    Size id = part->item_bytes == 1   ? ((const uint8_t *)group)[channel]
              : part->item_bytes == 2 ? ((const uint16_t *)group)[channel]
                                      : ((const uint32_t *)group)[channel];
    return (int32_t)min_size(part->first_rows[channel] + id, part->table_rows - 1);
}

typedef struct {
    Linear input;
    Linear recurrent;           /* of an LSTM or a GRU */
    Linear readout[MAX_STATES]; /* of an LRU, from each part of its state; the first has the bias */
} Layer;

typedef struct Core Core;

/* A run of one parameter that is summed, stepped and copied as one task. */
typedef struct {
    Place place;
    Size rows, columns;
    Linear *linear;           /* whose copies hold it, if any */
    Convolution *convolution; /* or this one's */
    bool is_bias;
    Size first_output; /* its place among the layer's padded outputs */
} Slice;

/* One thread's activations. Those of a "chunk" are reused by the next; the rest span the tile. */
typedef struct {
    Matrix gates;               /* the product with the input, and at last its gradient */
    Matrix for_backward;        /* whatever else the kind of layer keeps */
    Matrix state[MAX_STATES];   /* with the initial state in front */
    Matrix d_state[MAX_STATES]; /* a row each: what the later steps pass back */
    Matrix h_before;            /* of an LSTM or a GRU: h, cleared where an episode begins */
    Matrix output;              /* of an LRU. The others give h. */
} LayerActivations;

typedef struct {
    Matrix inputs; /* of the linear layer of a vector, an image or a conditioned grid */
    Matrix filters, d_filters, d_inputs; /* of a conditioned grid; the gradients are a chunk's */
    int32_t *rows;          /* what each sample looks up: see encoder.c, grid.c and conditioned.c */
    int32_t *owners, *ends; /* see Strip in grid.c */
    ImageActivations image;
} PartActivations;

/* What a thread remembers between the shards of one gradient. See gradient.c. */
enum { MAX_SPARES = 8 };
typedef struct {
    Size gradients_begun; /* the network's count, when this was last cleared */
    int num_spares;
    float *spares[MAX_SPARES]; /* sums that it has added to others, whose memory is free again */
    bool holds[MAX_SHARDS];    /* the shards that it has done */
} Adder;

typedef struct {
    void *memory;
    Size *places;    /* each sample's index in the arrays of Samples */
    uint8_t *begins; /* whether each sample begins an episode */
    /* See repeats.c: where each distinct observation of a chunk is, which one each sample has, and
     * at the chunk's first sample how many there are. */
    Size *input_places;
    int16_t *distinct_indices;
    int32_t *distinct_counts;
    PartActivations *parts;
    LayerActivations *layers;
    Matrix encoded, d_trunk;
    Matrix privileged, d_privileged; /* like those two, for the parts that only the critic reads */
    Matrix text, d_text;             /* what conditions the grids, and a chunk's gradient of it */
    Matrix embeddings, products;     /* of the entries of one strip in grid.c, or their gradients */
    /* A chunk each. `outputs` has the logits, which become log-probabilities, then the means. */
    Matrix trunk, d_layer, hidden, d_hidden, outputs, probabilities, d_outputs, value, d_value;
    Matrix normalized[MAX_STATES]; /* a chunk each: what an LRU's readout reads */
    Adder adder;
    char gap[CACHE_LINE]; /* keeps the next thread's fields out of this one's cache lines */
} Workspace;

/* What a Workspace has room for: the rows and samples of a tile, and the samples of a chunk. */
typedef struct {
    Size rows, samples, chunk;
} Capacity;

/* The terms of the loss. */
enum { POLICY_LOSS, VALUE_LOSS, ENTROPY, APPROX_KL, CLIP_FRACTION, NUM_TERMS };
enum { ACTION_ERROR = APPROX_KL, ACCURACY = CLIP_FRACTION }; /* cloning's, in place of PPO's */

typedef struct {
    /* Set before network_build. `parts` and `choices` are freed with the network. */
    const Kernels *kernels;
    ThreadPool *pool;
    const Core *core;
    Size width, num_parts, num_layers, num_discrete, num_continuous;
    Part *parts;
    int32_t *choices; /* of each discrete action */
    float *weights, *gradient, *adam_mean, *adam_square;

    float value_mean, value_std;

    Size num_logits;
    Layer layers[MAX_LAYERS];
    Spectrum spectrum; /* of an LRU, padded with zeros */
    Linear hidden, actor, critic;
    Linear privileged; /* from those parts' encoding to the critic's half of the hidden layer */
    Place log_std;
    Place size; /* of all the parameters */
    Size work;  /* multiply-adds in one sample's forward pass */
    bool shares_repeats, has_convolutions, has_privileged, has_conditioning;
    void *copies; /* one allocation, for the packed copies of the weights and the tables below */
    Slice *slices;
    Size num_slices;
    double *slice_squares; /* the sum of the squares of each one's gradient */
    float *shards[MAX_SHARDS];
    Capacity capacity;
    Workspace *workspaces; /* one for each thread */
    Size gradients_begun;
} Network;

/* Arrays of (segments, steps, ...), as in model/segments.py. Where a minibatch is made of single
 * samples, each of those is a segment of one step. */
typedef struct {
    Size segments, steps;
    const void **inputs;
    const float *state;                 /* (segments, layers, parts, width) */
    const uint8_t *first, *action_mask; /* either may be NULL */
    /* For the loss only. */
    const uint8_t *live; /* NULL if all are */
    const int64_t *discrete;
    const float *continuous, *log_probs, *advantages, *returns;
} Samples;

/* An entry a row. Without noise, the likeliest actions are taken. */
typedef struct {
    const float *uniform, *normal;
    int64_t *discrete;
    float *continuous, *log_probs, *values, *next_state;
    float *probabilities; /* of every choice, or NULL */
} Decisions;

typedef struct {
    float clip_coef, vf_coef, ent_coef;
    int clones;          /* it is cloning's loss, and not PPO's */
    float sample_weight; /* 1 over the minibatch's live samples */
} Objective;

/* The tile that one thread is working on, and its present chunk. */
typedef struct {
    const Network *net;
    const Samples *samples;
    Workspace *space;
    Size rows;
    Size start, count; /* the chunk's samples */
    float *gradient;   /* the shard's */
} Tile;

/* A kind of recurrent layer. */
struct Core {
    const char *name;
    Size gates, states, for_backward; /* the sizes of those in LayerActivations, in widths */
    bool is_linear; /* the LRU, which has a spectrum and a readout, and no recurrent product */
    /* For the tile's present chunk, from the gates on, and back to their gradients. */
    void (*forward)(const Tile *tile, const Layer *layer, const LayerActivations *kept);
    void (*backward)(const Tile *tile, const Layer *layer, const LayerActivations *kept,
                     Matrix d_output);
};

extern const Core lstm_core, gru_core, lru_core;

static inline Size state_floats(const Network *net) {
    return net->num_layers * net->core->states * net->width;
}

/* ---- build.c. False means that memory is short. ---- */

bool network_build(Network *net, const float *spectrum); /* an LRU's, as (3, width), or NULL */
void network_free(Network *net);
bool reserve_workspaces(Network *net, Capacity wanted);
bool reserve_shards(Network *net, Size count);

/* ---- linear.c ---- */

/* y = x W' + addend */
void linear_forward(const Network *net, const Linear *linear, Size rows, Matrix x, Matrix addend,
                    Matrix y);
/* These two add the bias. A head leaves the padding of y as it was. */
void linear_relu(const Network *net, const Linear *linear, Size rows, Matrix x, Matrix y);
void linear_head(const Network *net, const Linear *linear, Size rows, Matrix x, Matrix y);
/* The gradient before the ReLU that gave x, which has the stride of d_x. */
void linear_backward_relu(const Network *net, const Linear *linear, Size rows, Matrix d_y, Matrix x,
                          Matrix d_x);
/* d_x = d_y W + addend */
void linear_backward(const Network *net, const Linear *linear, Size rows, Matrix d_y, Matrix addend,
                     Matrix d_x);
/* Add the chunk's share to the gradients of the weight and the bias. */
void linear_gradient(const Tile *tile, const Linear *linear, Matrix x, Matrix d_y);
/* Its two halves. */
void weight_gradient(const Tile *tile, const Linear *linear, Size rows, Matrix x, Matrix d_y);
void bias_gradient(const Tile *tile, const Linear *linear, Matrix d_y);
/* The layer on only some of its inputs. Going backward, they must be whole lines. */
Linear linear_window(const Linear *linear, Size first, Size inputs);
/* Bring the copies of a slice up to date with the weights. */
void copy_slice(const Network *net, const Slice *slice);
/* `from` has `rows` of `columns`, side by side. `stride` is that of `to`. */
void transpose(const float *from, Size rows, Size columns, float *to, Size stride);

static const Matrix NO_ADDEND = {NULL, 0};
static inline Matrix bias_of(const Linear *linear) {
    return (Matrix){linear->padded_bias, 0};
}

/* ---- convolution.c. Each product is for at most a group of samples. ---- */

void fill_convolution_tables(const Convolution *layer, Size group);
void copy_filters(const Convolution *layer, Size first, Size count, const float *filters);
/* With the bias and the ReLU. */
void convolution_forward(const Network *net, const Convolution *layer, Size samples, const float *x,
                         float *y);
void convolution_backward(const Network *net, const Convolution *layer, Size samples,
                          const float *d_y, float *d_x);
/* It adds the bias's gradient to the shard's, and the weight's to `d_filters`. The next function
 * adds those to the shard's. */
void convolution_gradient(const Tile *tile, const Convolution *layer, Size samples, const float *x,
                          float *d_y, float *d_filters);
void add_filter_gradient(const Tile *tile, const Convolution *layer, const float *d_filters);

/* ---- From repeats.c, through the encoders and core.c, to heads.c: for the present chunk ---- */

static inline const char *observation_of(const Tile *tile, Size part, Size sample) {
    const Size bytes = input_bytes(&tile->net->parts[part]);
    return (const char *)tile->samples->inputs[part] + tile->space->input_places[sample] * bytes;
}

/* The encoder, and `core_input_forward` of the first layer. Then the same in reverse. */
void inputs_forward(const Tile *tile);
void inputs_backward(const Tile *tile);

void encoder_forward(const Tile *tile);
void encoder_backward(const Tile *tile); /* from d_trunk and d_privileged */

void grid_forward(const Tile *tile, Size part, Matrix sums); /* adds all but the bias */
void grid_backward(const Tile *tile, Size part, Matrix d_sums);
void conditioned_forward(const Tile *tile, Size part, Matrix sums);    /* likewise */
void conditioned_backward(const Tile *tile, Size part, Matrix d_sums); /* it adds to d_text */
void image_forward(const Tile *tile, Size part, Matrix sums);          /* likewise */
void image_backward(const Tile *tile, Size part, Matrix d_sums);

void core_load_state(const Tile *tile);
void core_save_state(const Tile *tile, float *next_state); /* after one step */
/* A layer's product with its input. The first layer's adds its input's gradient to d_trunk. */
void core_input_forward(const Tile *tile, Size layer);
void core_input_backward(const Tile *tile, Size layer);
/* The whole core, but for the first layer's product with its input. It returns the trunk, which is
 * the encoder's output plus the core's. */
Matrix core_forward(const Tile *tile);
void core_backward(const Tile *tile);
/* Fill and return h_before of the step whose first sample is `at`. */
Matrix load_h_before(const Tile *tile, const LayerActivations *kept, Size at);
/* `step` has a row for each sample of that step. */
static inline void clear_where_episodes_begin(const Tile *tile, Size at, Matrix step) {
    for (Size row = 0; row < tile->rows; row++) {
        if (tile->space->begins[at + row]) clear_row(step, row);
    }
}

void heads_forward(const Tile *tile, Matrix trunk);
void heads_decide(const Tile *tile, const Decisions *decisions);
/* Adds to `terms`, and passes the loss's gradient back to d_trunk. False if a sample's discrete
 * action is none of the choices. */
bool heads_learn(const Tile *tile, Matrix trunk, const Objective *objective, double *terms);

/* ---- acting.c ---- */

#define THREAD_WORK 500000 /* multiply-adds that are worth handing to another thread */
#define CACHED_WIDTH 128   /* up to this width, an LSTM's weights stay in a core's cache */

/* Samples in a chunk. Weights that do not stay in cache must serve more on each visit. */
static inline Size chunk_samples(const Network *net) {
    return net->width <= CACHED_WIDTH ? 128 : 256;
}

/* How many tiles these threads should cut the rows into. It reserves their workspaces, and gives 0
 * if memory is short. A row's result does not depend on the rest of its tile. */
Size plan_acting(Network *net, Size rows, Size threads);
/* One step of `count` rows from `first` on, which is at most one such tile. */
void act_on_rows(const Network *net, const Samples *samples, Size first, Size count,
                 const Decisions *decisions, int thread);
Status network_act(Network *net, const Samples *samples, Size rows, const Decisions *decisions,
                   Size threads);

/* ---- gradient.c ---- */

typedef struct {
    const int64_t *segments;
    Size count;
    Objective objective;
    /* The results, beside net->gradient. */
    double terms[NUM_TERMS], norm;
    bool is_out_of_range; /* a segment, or a live sample's discrete action, does not exist */
} Minibatch;

Status network_gradient(Network *net, const Samples *samples, Minibatch *minibatch);
double network_gradient_norm(const Network *net); /* after it was changed from outside */

/* ---- weights.c ---- */

typedef struct {
    double learning_rate, max_norm, beta1, beta2, epsilon;
    long long steps; /* taken so far */
} Adam;

void run_on_slices(const Network *net, void (*run)(void *, Size, int), void *context);
void network_load(Network *net);        /* after the weights were changed from outside */
void network_load_critic(Network *net); /* where only those of the critic's last layer were */
/* Scale net->gradient, which has this norm, down to max_norm, and take Adam's step. */
void network_step(Network *net, Adam *adam, double norm);

#endif
