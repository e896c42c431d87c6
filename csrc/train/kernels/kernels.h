/* The arithmetic of the compiled network, built once for each instruction set from template.h.
 *
 * No sum's order depends on the vector width, and nothing is fused but by FMA, so the sets that
 * have that instruction give the same bits.
 */
#ifndef VECENV_KERNELS_H
#define VECENV_KERNELS_H

#include "train/sizes.h"

/* Floats in a cache line. A width or count marked "padded" is a multiple of it. */
enum { LINE = 16 };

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
    const float
        *relu_out; /* or it is a gradient, which goes back through the ReLU that gave this */
} Product;

/* One time step of one LSTM layer, after its matrix products. */
typedef struct {
    Size rows, width /* padded */;
    Matrix gates; /* input, forget, cell and output, each `width` wide */
    Size stride;  /* of every other array */
    const float *c_before;
    float *tanh_c;
} Cell;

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
    /* For a few columns, which are not padded; the depth is. It takes b's transpose, a bias as the
     * addend, a_depth 1 and no ReLU. */
    void (*multiply_narrow)(const Product *product);
    /* Turns the gates into their activations. */
    void (*cell_forward)(const Cell *cell, const float *bias, float *c, float *h);
    /* Turns the activations into the gates' gradients, and d_c into that of c_before. The gradient
     * of h is d_h + d_h_later. */
    void (*cell_backward)(const Cell *cell, const float *d_h, const float *d_h_later, float *d_c);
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
    void (*adam)(const AdamStep *step, Size count, const float *gradient, float *mean,
                 float *square, float *weights);
} Kernels;

extern const Kernels avx512_kernels, avx2_kernels, neon_kernels, plain_kernels;

#endif
