/* The arithmetic of the compiled network, built once for each instruction set from template.h.
 *
 * No sum's order depends on the vector width, and nothing is fused but by FMA, so the sets that
 * have that instruction give the same bits.
 */
#ifndef VECENV_KERNELS_H
#define VECENV_KERNELS_H

#include "train/sizes.h"

/* Floats in a cache line. A width or count marked "padded" is a multiple of it. */
enum { LINE = CACHE_LINE / sizeof(float) };

typedef struct {
    float *data;
    Size stride; /* from one row to the next */
} Matrix;

/* c = a b + addend, of (rows, depth) by (depth, columns). */
typedef struct {
    Size rows, columns /* padded */, depth;
    /* a(i, k) is a[i * a_row + k * a_depth], so it may be a transpose. */
    const float *a;
    Size a_row, a_depth;
    /* b(k, j) is b[j / panel * b_panel + k * b_depth + j % panel]. */
    const float *b;
    Size b_panel, b_depth;
    Matrix addend; /* none if its data is NULL; a bias if its stride is 0; may be c */
    Matrix c;
    bool relu; /* c is the ReLU of the result */
    /* If this is set, the result is a gradient, and goes back through the ReLU that gave this. */
    const float *relu_out;
    const int32_t *row_offsets, *depth_offsets; /* for multiply_gathered and multiply_scattered */
} Product;

/* y = x * scale, or with a mean, (x * scale - mean) * contrast. */
typedef struct {
    bool are_bytes; /* or else floats */
    float scale, contrast;
    const float *mean;
} Pixels;

/* One time step of one LSTM layer, after its matrix products. */
typedef struct {
    Size rows, width /* padded */;
    Matrix gates; /* input, forget, cell and output, each `width` wide */
    Size stride;  /* of every other array */
    const float *c_before;
    float *tanh_c;
} LstmCell;

/* One time step of one GRU layer, after its matrix products. */
typedef struct {
    Size rows, width /* padded */;
    /* Each has reset, update and candidate: the product with the input, and that with h_before. */
    Matrix gates, from_h;
    Matrix h_before; /* whose stride is that of every other array */
} GruCell;

typedef struct {
    float *real, *imaginary;
} ComplexArray;

/* The constants of an LRU's units: the three rows of `spectrum` in model/cores/lru.py. */
typedef struct {
    float *logits, *angles, *steering;
} Spectrum;

/* One time step of one LRU layer, after the product with its input. */
typedef struct {
    Size rows, width /* padded */, units /* the width without that */;
    Matrix gates;               /* the input's real and imaginary parts, the leak and the angle */
    const uint8_t *begins;      /* for each row, whether it begins an episode */
    Size stride;                /* of every other array */
    ComplexArray before, after; /* the state */
    float *sigmoids;            /* from which the leaks follow */
    Spectrum spectrum;
} LruCell;

/* Each sample names `count` rows of a table, and its row of `sums` stands for their sum. */
typedef struct {
    Size samples, count, width;
    const int32_t *rows;
    Size rows_stride;
    Matrix table, sums;
} Lookup;

typedef struct {
    float gradient_scale;
    float beta1, rate1, beta2, rate2; /* a rate is 1 - beta */
    float step_size, deviation_scale; /* both hold their bias corrections */
    float epsilon;
} AdamStep;

typedef struct {
    const char *name;
    bool (*supported)(void);
    Size panel; /* the columns of b that `multiply` reads together */

    void (*multiply)(const Product *product);
    /* a(i, k) is a[row_offsets[i] + depth_offsets[k]]. It takes no relu_out. */
    void (*multiply_gathered)(const Product *product);
    /* Adds row i of the product to the floats from c.data + row_offsets[i] on. No two such rows may
     * overlap. It takes no addend and no ReLU. */
    void (*multiply_scattered)(const Product *product);
    /* For a few columns, which are not padded; the depth is. It takes b's transpose, a bias as the
     * addend, a_depth 1 and no ReLU. */
    void (*multiply_narrow)(const Product *product);
    /* Turns the gates into their activations. */
    void (*lstm_forward)(const LstmCell *cell, const float *bias, float *c, float *h);
    /* Turns the activations into the gates' gradients, and d_c into that of c_before. The gradient
     * of h is d_h + d_h_later. */
    void (*lstm_backward)(const LstmCell *cell, const float *d_h, const float *d_h_later,
                          float *d_c);
    /* Turns the gates into their activations. */
    void (*gru_forward)(const GruCell *cell, float *h);
    /* Turns `gates` and `from_h` into their gradients. The gradient of h is d_h + d_h_later, and
     * d_h_later becomes that of h_before, less what goes back through `from_h`. */
    void (*gru_backward)(const GruCell *cell, const float *d_h, float *d_h_later);
    /* Puts the angle's cosine and sine in the last two gates. */
    void (*lru_forward)(const LruCell *cell);
    /* Each row of `after`, over its root mean square. The rows may be those of several steps. */
    void (*lru_normalize)(const LruCell *cell, ComplexArray normalized);
    /* Turns the gates into their gradients, and d_later from the gradient of `after` into that of
     * `before`. */
    void (*lru_backward)(const LruCell *cell, ComplexArray d_normalized, ComplexArray d_later);
    void (*embed)(const Lookup *lookup);          /* adds the table's rows to the sums */
    void (*embed_backward)(const Lookup *lookup); /* adds the sums to the table's rows */

    /* Counts are padded. */
    void (*add)(Size count, const float *a, const float *b, float *sum);
    void (*add_rows)(Size rows, Size columns, Matrix matrix, float *sum);
    void (*relu)(Size count, float *x);
    void (*relu_backward)(Size count, const float *y, float *d);
    void (*exp)(Size count, const float *x, float *y); /* for x <= 0 */
    double (*sum_squares)(Size count, const float *x);

    /* Any count. */
    void (*scale_pixels)(const Pixels *pixels, Size count, const void *x, float *y);
    void (*adam)(const AdamStep *step, Size count, const float *gradient, float *mean,
                 float *square, float *weights);
} Kernels;

extern const Kernels avx512_kernels, avx2_kernels, neon_kernels, plain_kernels;

#endif
