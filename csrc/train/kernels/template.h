/* The body of kernels.h. The file that includes it defines:
 *
 *   TARGET                  the attribute that enables the instruction set
 *   LANES                   floats in a vector
 *   BLOCK_ROWS, BLOCK_VECTORS  the block of a product that stays in registers; at most 6 by 4
 *   FMA(a, b, c), SQRT(a)   on vectors
 *   MIN(a, b), MAX(a, b)    optionally, if an instruction gives b where that is NaN
 *
 * and then fills its table with KERNELS.
 */
#include "kernels.h"

#include <math.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline)) TARGET
#define PANEL (BLOCK_VECTORS * LANES)
#define DOT_ROWS (LANES / 2) /* which makes eight vectors of sums */
#define UNROLL _Pragma("GCC unroll 8")

/* With any further attribute on this type, GCC keeps a product's sums on the stack. */
typedef float Vector __attribute__((vector_size(4 * LANES)));
typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
#define AT(pointer) (*(Unaligned *)(pointer))

/* x in every lane. */
INLINE Vector splat(float x) {
    return x - (Vector){0};
}

INLINE Vector choose(Bits condition, Vector yes, Vector no) {
    return (Vector)((condition & (Bits)yes) | (~condition & (Bits)no));
}

#ifndef MIN
#define MIN(a, b) choose((Bits)((a) < (b)), a, b)
#define MAX(a, b) choose((Bits)((a) > (b)), a, b)
#endif

INLINE Vector rectified(Vector x) {
    return MAX(splat(0), x);
}

INLINE Vector before_relu(Vector y, Vector d_y) {
    return choose((Bits)(y <= 0), splat(0), d_y);
}

/* ---- matrix products ---- */

/* How a product finds the rows of a and of c. Each function below gets a constant. */
typedef enum { STRIDED, GATHERED, SCATTERED } Addressing;

INLINE void multiply_block(const Product *p, Addressing how, Size row, Size column, int rows,
                           int vectors) {
    const float *a = p->a + row * p->a_row, *b = p->b + column / PANEL * p->b_panel;
    const Size a_row = p->a_row, a_depth = p->a_depth, b_depth = p->b_depth;
    const Matrix c = p->c, addend = how == SCATTERED ? c : p->addend;
    const int32_t *row_offsets = p->row_offsets, *depth_offsets = p->depth_offsets;
    const float *gathered[BLOCK_ROWS];
    Vector sums[BLOCK_ROWS][BLOCK_VECTORS];
    UNROLL for (int i = 0; i < rows; i++) {
        if (how == GATHERED) gathered[i] = p->a + row_offsets[row + i];
        const Size at =
            column + (how == SCATTERED ? row_offsets[row + i] : (row + i) * addend.stride);
        UNROLL for (int v = 0; v < vectors; v++) {
            sums[i][v] = addend.data ? AT(addend.data + at + v * LANES) : splat(0);
        }
    }
    for (Size k = p->depth; k > 0; k--, a += a_depth, b += b_depth) {
        const Size offset = how == GATHERED ? *depth_offsets++ : 0;
        UNROLL for (int i = 0; i < rows; i++) {
            Vector x = splat(how == GATHERED ? gathered[i][offset] : a[i * a_row]);
            UNROLL for (int v = 0; v < vectors; v++) {
                sums[i][v] = FMA(x, AT(b + v * LANES), sums[i][v]);
            }
        }
    }
    const bool relu = how != SCATTERED && p->relu;
    const float *relu_out = how == STRIDED ? p->relu_out : NULL;
    UNROLL for (int i = 0; i < rows; i++) {
        const Size at = column + (how == SCATTERED ? row_offsets[row + i] : (row + i) * c.stride);
        UNROLL for (int v = 0; v < vectors; v++) {
            Vector sum = sums[i][v];
            if (relu) {
                sum = rectified(sum);
            } else if (relu_out) {
                sum = before_relu(AT(relu_out + at + v * LANES), sum);
            }
            AT(c.data + at + v * LANES) = sum;
        }
    }
}

/* Blocks are as equal as can be: one of very few rows would wait for its own sums. */
INLINE void multiply_panel(const Product *p, Addressing how, Size column, int vectors) {
    Size blocks = (p->rows + BLOCK_ROWS - 1) / BLOCK_ROWS;
    Size least = p->rows / blocks, larger = p->rows % blocks;
    for (Size block = 0, row = 0; block < blocks; block++) {
        Size rows = least + (block < larger);
        UNROLL for (int constant = 1; constant <= BLOCK_ROWS; constant++) {
            if (rows == constant) multiply_block(p, how, row, column, constant, vectors);
        }
        row += rows;
    }
}

INLINE void multiply_panels(const Product *p, Addressing how) {
    for (Size column = 0; column < p->columns; column += PANEL) {
        Size vectors = (p->columns - column) / LANES;
        if (PANEL <= LINE || vectors >= BLOCK_VECTORS) {
            multiply_panel(p, how, column, BLOCK_VECTORS);
            continue;
        }
        UNROLL for (int constant = 1; constant < BLOCK_VECTORS; constant++) {
            if (vectors == constant) multiply_panel(p, how, column, constant);
        }
    }
}

static TARGET void multiply(const Product *p) {
    multiply_panels(p, STRIDED);
}

static TARGET void multiply_gathered(const Product *p) {
    multiply_panels(p, GATHERED);
}

static TARGET void multiply_scattered(const Product *p) {
    multiply_panels(p, SCATTERED);
}

typedef float Quad __attribute__((vector_size(16)));

INLINE float sum_line(const Vector *line) {
    Quad quads[4];
    memcpy(quads, line, sizeof quads);
    Quad sum = (quads[0] + quads[2]) + (quads[1] + quads[3]);
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

INLINE void dot_rows(const Product *p, Size row, Size column, int rows) {
    const float *a = p->a + row * p->a_row, *b = p->b + column * p->b_depth;
    Vector sums[DOT_ROWS][LINE / LANES] = {{{0}}};
    for (size_t line = 0; line < (size_t)p->depth; line += LINE) {
        UNROLL for (int v = 0; v < LINE / LANES; v++) {
            const size_t k = line + v * LANES;
            Vector weights = AT(b + k / PANEL * p->b_panel + k % PANEL);
            UNROLL for (int i = 0; i < rows; i++) {
                sums[i][v] = FMA(AT(a + i * p->a_row + k), weights, sums[i][v]);
            }
        }
    }
    UNROLL for (int i = 0; i < rows; i++) {
        p->c.data[(row + i) * p->c.stride + column] = sum_line(sums[i]) + p->addend.data[column];
    }
}

static TARGET void multiply_narrow(const Product *given) {
    const Product p = *given;
    for (Size column = 0; column < p.columns; column++) {
        Size row = 0;
        for (; row + DOT_ROWS <= p.rows; row += DOT_ROWS) dot_rows(&p, row, column, DOT_ROWS);
        for (; row < p.rows; row++) dot_rows(&p, row, column, 1);
    }
}

/* ---- activations. All pass a NaN on. ---- */

#define EXP_LIMIT 87.0f /* the exponential of anything within it is a normal float */

/* An activation is a long chain of steps that each wait for the last. So these functions take `n`
 * vectors through each step together, where n is a constant of at most this. */
#define TOGETHER 4
#define EACH(n) UNROLL for (int v = 0; v < (n); v++)

/* exp(x) is power * (1 + excess). */
typedef struct {
    Vector power, excess;
} Exponential;

INLINE void exponentials(int n, const Vector *given, Exponential *e) {
    const Vector rounder = splat(0x1.8p23f); /* adding it leaves an integer in the lowest bits */
    Vector x[TOGETHER], shifted[TOGETHER], r[TOGETHER], series[TOGETHER];
    EACH(n) x[v] = MAX(splat(-EXP_LIMIT), MIN(splat(EXP_LIMIT), given[v]));
    EACH(n) shifted[v] = FMA(x[v], splat(1.44269504f), rounder);
    /* x less a whole multiple of log 2, with log 2 in two parts; then its Taylor series. */
    EACH(n) r[v] = FMA(shifted[v] - rounder, splat(-0.693359375f), x[v]);
    EACH(n) r[v] = FMA(shifted[v] - rounder, splat(2.12194440e-4f), r[v]);
    EACH(n) series[v] = FMA(r[v], splat(1.0f / 5040), splat(1.0f / 720));
    EACH(n) series[v] = FMA(r[v], series[v], splat(1.0f / 120));
    EACH(n) series[v] = FMA(r[v], series[v], splat(1.0f / 24));
    EACH(n) series[v] = FMA(r[v], series[v], splat(1.0f / 6));
    EACH(n) series[v] = FMA(r[v], series[v], splat(0.5f));
    EACH(n) e[v].excess = FMA(r[v] * r[v], series[v], r[v]);
    EACH(n) e[v].power = (Vector)(((Bits)shifted[v] + 127) << 23);
}

/* y is the sigmoid or the tanh of x + bias. The bias may be NULL. */
INLINE void activate_vectors(int n, bool is_tanh, const float *x, const float *bias, float *y) {
    Vector sums[TOGETHER];
    Exponential e[TOGETHER];
    EACH(n) sums[v] = bias ? AT(x + v * LANES) + AT(bias + v * LANES) : AT(x + v * LANES);
    EACH(n) sums[v] = is_tanh ? sums[v] + sums[v] : -sums[v];
    exponentials(n, sums, e);
    EACH(n) {
        if (is_tanh) {
            Vector less_one = FMA(e[v].power, e[v].excess, e[v].power - 1); /* precise near 0 */
            AT(y + v * LANES) = less_one / (less_one + 2);
        } else {
            AT(y + v * LANES) = 1 / FMA(e[v].power, e[v].excess, e[v].power + 1);
        }
    }
}

INLINE void activate(Size count, bool is_tanh, const float *x, const float *bias, float *y) {
    Size k = 0;
    for (; k + TOGETHER * LANES <= count; k += TOGETHER * LANES) {
        activate_vectors(TOGETHER, is_tanh, x + k, bias ? bias + k : NULL, y + k);
    }
    for (; k < count; k += LANES)
        activate_vectors(1, is_tanh, x + k, bias ? bias + k : NULL, y + k);
}

static TARGET void exp_all(Size count, const float *x, float *y) {
    for (Size k = 0; k < count; k += LANES) {
        const Vector given = AT(x + k);
        Exponential e;
        exponentials(1, &given, &e);
        Bits tiny = (Bits)(given < -EXP_LIMIT); /* an illegal action's chance is exactly 0 */
        AT(y + k) = choose(tiny, splat(0), FMA(e.power, e.excess, e.power));
    }
}

static TARGET void relu(Size count, float *x) {
    for (Size k = 0; k < count; k += LANES) {
        AT(x + k) = rectified(AT(x + k));
    }
}

static TARGET void relu_backward(Size count, const float *y, float *d) {
    for (Size k = 0; k < count; k += LANES) {
        AT(d + k) = before_relu(AT(y + k), AT(d + k));
    }
}

/* The compiler makes a loop of vectors for each case. */
static TARGET void scale_pixels(const Pixels *given, Size count, const void *restrict x,
                                float *restrict y) {
    const Pixels p = *given;
    for (Size k = 0; k < count; k++) {
        const float scaled =
            (p.are_bytes ? ((const uint8_t *)x)[k] : ((const float *)x)[k]) * p.scale;
        y[k] = p.mean ? (scaled - p.mean[k]) * p.contrast : scaled;
    }
}

/* ---- embeddings ---- */

/* Vectors of sums that are held at once: enough that none waits for its last addition. */
#define HELD (64 / LANES < 8 ? 64 / LANES : 8)

/* `vectors` of one sample's columns, from `k`. They stay in registers over all its rows. */
INLINE void embed_columns(const Lookup *l, Size sample, Size k, int vectors, bool backward) {
    const int32_t *rows = l->rows + sample * l->rows_stride;
    float *sums = l->sums.data + sample * l->sums.stride + k;
    Vector held[HELD];
    UNROLL for (int v = 0; v < vectors; v++) held[v] = AT(sums + v * LANES);
    for (Size j = 0; j < l->count; j++) {
        float *row = l->table.data + rows[j] * l->table.stride + k;
        UNROLL for (int v = 0; v < vectors; v++) {
            if (backward) {
                AT(row + v * LANES) += held[v];
            } else {
                held[v] += AT(row + v * LANES);
            }
        }
    }
    if (backward) return;
    UNROLL for (int v = 0; v < vectors; v++) AT(sums + v * LANES) = held[v];
}

INLINE void embed_all(const Lookup l, bool backward) {
    for (Size s = 0; s < l.samples; s++) {
        Size k = 0;
        for (; k + HELD * LANES <= l.width; k += HELD * LANES)
            embed_columns(&l, s, k, HELD, backward);
        for (; k + LANES <= l.width; k += LANES) embed_columns(&l, s, k, 1, backward);
        float *sums = l.sums.data + s * l.sums.stride;
        for (Size j = 0; k < l.width && j < l.count; j++) {
            float *row = l.table.data + l.rows[s * l.rows_stride + j] * l.table.stride;
            for (Size i = k; i < l.width; i++) (backward ? row : sums)[i] = row[i] + sums[i];
        }
    }
}

static TARGET void embed(const Lookup *lookup) {
    embed_all(*lookup, false);
}

static TARGET void embed_backward(const Lookup *lookup) {
    embed_all(*lookup, true);
}

/* ---- sums, and the optimiser ---- */

static TARGET void add(Size count, const float *a, const float *b, float *sum) {
    for (Size k = 0; k < count; k += LANES) AT(sum + k) = AT(a + k) + AT(b + k);
}

static TARGET void add_rows(Size rows, Size columns, Matrix matrix, float *sum) {
    for (Size k = 0; k < columns; k += LANES) {
        Vector even = AT(sum + k), odd = splat(0);
        for (Size row = 0; row < rows; row += 2) {
            even += AT(matrix.data + row * matrix.stride + k);
            if (row + 1 < rows) odd += AT(matrix.data + (row + 1) * matrix.stride + k);
        }
        AT(sum + k) = even + odd;
    }
}

static TARGET double sum_squares(Size count, const float *x) {
    Vector sums[LINE / LANES] = {{0}};
    for (Size k = 0; k < count; k += LINE) {
        UNROLL for (int v = 0; v < LINE / LANES; v++) {
            sums[v] = FMA(AT(x + k + v * LANES), AT(x + k + v * LANES), sums[v]);
        }
    }
    double total = 0;
    for (int k = 0; k < LINE; k++) total += sums[k / LANES][k % LANES];
    return total;
}

INLINE void adam_vector(const AdamStep *s, const float *gradient, float *mean, float *square,
                        float *weights) {
    Vector g = AT(gradient) * s->gradient_scale;
    Vector m = FMA(g, splat(s->rate1), AT(mean) * s->beta1);
    Vector v = FMA(g * g, splat(s->rate2), AT(square) * s->beta2);
    AT(mean) = m;
    AT(square) = v;
    AT(weights) -= s->step_size * m / FMA(SQRT(v), splat(s->deviation_scale), splat(s->epsilon));
}

static TARGET void adam(const AdamStep *given, Size count, const float *gradient, float *mean,
                        float *square, float *weights) {
    const AdamStep step = *given;
    Size k = 0;
    for (; k + LANES <= count; k += LANES) {
        adam_vector(&step, gradient + k, mean + k, square + k, weights + k);
    }
    if (k == count) return;
    float g[LANES] = {0}, m[LANES] = {0}, v[LANES] = {0}, w[LANES] = {0};
    size_t bytes = (count - k) * sizeof(float);
    adam_vector(&step, memcpy(g, gradient + k, bytes), memcpy(m, mean + k, bytes),
                memcpy(v, square + k, bytes), memcpy(w, weights + k, bytes));
    memcpy(mean + k, m, bytes);
    memcpy(square + k, v, bytes);
    memcpy(weights + k, w, bytes);
}

#include "cells.h"

#define KERNELS                                                                                    \
    .panel = PANEL, .multiply = multiply, .multiply_gathered = multiply_gathered,                  \
    .multiply_scattered = multiply_scattered, .scale_pixels = scale_pixels,                        \
    .multiply_narrow = multiply_narrow, .lru_normalize = lru_normalize,                            \
    .lstm_forward = lstm_forward, .lstm_backward = lstm_backward, .gru_forward = gru_forward,      \
    .gru_backward = gru_backward, .lru_forward = lru_forward, .lru_backward = lru_backward,        \
    .embed = embed, .embed_backward = embed_backward, .add = add, .add_rows = add_rows,            \
    .relu = relu, .relu_backward = relu_backward, .exp = exp_all, .sum_squares = sum_squares,      \
    .adam = adam
