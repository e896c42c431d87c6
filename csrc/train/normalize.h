/* The arithmetic of Normalizer in vecenv/train/model/features.py, which both collectors use. */
#ifndef VECENV_NORMALIZE_H
#define VECENV_NORMALIZE_H

#include "binding.h"

#include <math.h>

#define LARGEST_NUMBER 0x1p400 /* below it, sums of squares stay finite */

/* An entry for each column. */
typedef struct {
    Size size;
    const double *mean;
    double *scale;
    double *reach; /* how far from the mean a value may count in the statistics */
} Scales;

/* `moments` has the columns' counts, then their means, then their variances. */
void find_scales(Scales *scales, const double *moments, double constant_below);

/* A row's sums of new observations: their count, then for each column the sum of their deviations
 * from the mean, and then the sum of the squares of those. */
static inline Size sums_width(Size size) {
    return 1 + 2 * size;
}

static inline bool all_below_limit(const double *values, Size count) {
    bool below = true;
    for (Size k = 0; k < count; k++) below &= fabs(values[k]) < LARGEST_NUMBER;
    return below;
}

static inline double clip_to(double x, double limit) {
    x = x < -limit ? -limit : x;
    return x > limit ? limit : x;
}

static inline void standardise(const Scales *s, const double *values, float *restrict out) {
    for (Size k = 0; k < s->size; k++) {
        out[k] = (float)clip_to((values[k] - s->mean[k]) * s->scale[k], NORMALIZE_CLIP);
    }
}

static inline void add_to_sums(const Scales *s, const double *values, double *restrict sums) {
    sums[0] += 1;
    for (Size k = 0; k < s->size; k++) {
        const double deviation = clip_to(values[k] - s->mean[k], s->reach[k]);
        sums[1 + k] += deviation;
        sums[1 + s->size + k] += deviation * deviation;
    }
}

#endif
