/* The convolutions of an image or a board: ImageEncoder of model/encoders.py. */
#ifndef VECENV_IMAGE_H
#define VECENV_IMAGE_H

#include "parameters.h"
#include "train/kernels/kernels.h"

enum { MAX_CONVOLUTIONS = 3 };

/* One sample's numbers, as [planes][rows][columns][pixel]. The first `depth` numbers of a pixel are
 * channels, and any others are padding. So an image with its channels first has a depth of 1, and
 * one with its channels last has one plane. A convolution's output is of the second kind. */
typedef struct {
    Size planes, rows, columns, depth, pixel;
} Volume;

static inline Size pixels_of(Volume volume) {
    return volume.rows * volume.columns;
}
static inline Size floats_of(Volume volume) {
    return volume.planes * pixels_of(volume) * volume.pixel;
}

/* A convolution is a matrix product, with a row for each pixel of the output. That row is a square
 * "patch" of the input, and each number in a patch is a "tap". The patches are never copied out:
 * tap t of patch p is input[patches[p] + taps[t]]. */
typedef struct {
    Volume input, output; /* the output's depth is a whole number of lines */
    Size kernel, stride, num_taps;
    bool passes_gradient; /* to its input, which pixels do not need */
    Place weight, bias;
    int32_t *patches;     /* for a group of samples that lie side by side */
    int32_t *taps;        /* in the order of the memory */
    int32_t *tap_columns; /* where each tap's weight is in a filter, which has torch's order */
    Panels forward;       /* copies of the weights: (taps, filters) */
    float *backward;      /* and (spans, filters, a span's floats): see convolution_backward */
} Convolution;

typedef struct {
    Volume given;      /* a sample as it comes: bytes, floats or ids */
    Size border;       /* of zeros, on each side */
    float scale;       /* what a given number is multiplied by */
    const float *mean; /* laid out as `given`. NULL if the image is not centred. */
    Size num_layers;
    Convolution layers[MAX_CONVOLUTIONS];
    Volume first, last; /* what the first layer reads, with the border; and the last one's output */
    Size group;         /* samples that go through the layers together, and stay in cache */
} Image;

typedef struct {
    float *first;                       /* for a group. Nothing writes to its border. */
    float *outputs[MAX_CONVOLUTIONS];   /* for the tile, of every layer but the last */
    float *spare[2];                    /* for a group: the last layer's output, and gradients */
    float *d_filters[MAX_CONVOLUTIONS]; /* a chunk's gradient, as (taps, filters) */
    Matrix d_flat;                      /* for a chunk: the gradient of the dense layer's input */
} ImageActivations;

#endif
