/* Where a layer's parameters lie, and the form of the copies that its products read. */
#ifndef VECENV_PARAMETERS_H
#define VECENV_PARAMETERS_H

#include "train/sizes.h"

/* Where a parameter begins: in the flat weights, and in a shard's gradient, which is padded. */
typedef struct {
    Size flat, shard;
} Place;

/* A matrix cut into panels of columns, each contiguous: the order in which a product reads it. */
typedef struct {
    float *data;
    Size depth, panel, panel_floats;
} Panels;

static inline float *panel_entry(Panels panels, Size k, Size column) {
    return panels.data + column / panels.panel * panels.panel_floats + k * panels.panel +
           column % panels.panel;
}

#endif
