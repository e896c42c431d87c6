/* The part of template.h that takes a recurrent layer through one time step, and back. */

/* ---- the LSTM ---- */

static TARGET void lstm_forward(const LstmCell *given, const float *bias, float *c, float *h) {
    const LstmCell cell = *given;
    const Size width = cell.width;
    for (Size row = 0; row < cell.rows; row++) {
        float *gates = cell.gates.data + row * cell.gates.stride;
        activate(2 * width, false, gates, bias, gates);
        activate(width, true, gates + 2 * width, bias + 2 * width, gates + 2 * width);
        activate(width, false, gates + 3 * width, bias + 3 * width, gates + 3 * width);
    }
    for (Size row = 0, at = 0; row < cell.rows; row++, at += cell.stride) {
        const float *gates = cell.gates.data + row * cell.gates.stride;
        for (Size k = 0; k < width; k += LANES) {
            Vector kept = AT(gates + width + k) * AT(cell.c_before + at + k);
            AT(c + at + k) = FMA(AT(gates + k), AT(gates + 2 * width + k), kept);
        }
        activate(width, true, c + at, NULL, cell.tanh_c + at);
        for (Size k = 0; k < width; k += LANES) {
            AT(h + at + k) = AT(gates + 3 * width + k) * AT(cell.tanh_c + at + k);
        }
    }
}

static TARGET void lstm_backward(const LstmCell *given, const float *d_h, const float *d_h_later,
                                 float *d_c) {
    const LstmCell cell = *given;
    const Size width = cell.width;
    for (Size row = 0; row < cell.rows; row++) {
        float *gate = cell.gates.data + row * cell.gates.stride;
        for (Size k = row * cell.stride, end = k + width; k < end; k += LANES, gate += LANES) {
            Vector input = AT(gate), forget = AT(gate + width), update = AT(gate + 2 * width);
            Vector output = AT(gate + 3 * width), tanh_c = AT(cell.tanh_c + k);
            Vector dh = AT(d_h + k) + AT(d_h_later + k);
            Vector dc = FMA(dh * output, 1 - tanh_c * tanh_c, AT(d_c + k));
            AT(gate) = dc * update * input * (1 - input);
            AT(gate + width) = dc * AT(cell.c_before + k) * forget * (1 - forget);
            AT(gate + 2 * width) = dc * input * (1 - update * update);
            AT(gate + 3 * width) = dh * tanh_c * output * (1 - output);
            AT(d_c + k) = dc * forget;
        }
    }
}

/* ---- the GRU ---- */

static TARGET void gru_forward(const GruCell *given, float *h) {
    const GruCell cell = *given;
    const Size width = cell.width;
    for (Size row = 0; row < cell.rows; row++) {
        float *reset = cell.gates.data + row * cell.gates.stride;
        float *update = reset + width, *candidate = update + width;
        const float *from_h = cell.from_h.data + row * cell.from_h.stride;
        activate(2 * width, false, reset, from_h, reset);
        for (Size k = 0; k < width; k += LANES) {
            AT(candidate + k) = FMA(AT(reset + k), AT(from_h + 2 * width + k), AT(candidate + k));
        }
        activate(width, true, candidate, NULL, candidate);
        for (Size k = 0, at = row * cell.h_before.stride; k < width; k += LANES, at += LANES) {
            Vector change = AT(cell.h_before.data + at) - AT(candidate + k);
            AT(h + at) = FMA(AT(update + k), change, AT(candidate + k));
        }
    }
}

static TARGET void gru_backward(const GruCell *given, const float *d_h, float *d_h_later) {
    const GruCell cell = *given;
    const Size width = cell.width;
    for (Size row = 0; row < cell.rows; row++) {
        float *gate = cell.gates.data + row * cell.gates.stride;
        float *from_h = cell.from_h.data + row * cell.from_h.stride;
        for (Size k = 0, at = row * cell.h_before.stride; k < width; k += LANES, at += LANES) {
            Vector reset = AT(gate + k), update = AT(gate + width + k);
            Vector candidate = AT(gate + 2 * width + k);
            Vector dh = AT(d_h + at) + AT(d_h_later + at);
            Vector d_candidate = dh * (1 - update) * (1 - candidate * candidate);
            Vector d_reset = d_candidate * AT(from_h + 2 * width + k) * reset * (1 - reset);
            Vector d_update =
                dh * (AT(cell.h_before.data + at) - candidate) * update * (1 - update);
            AT(gate + k) = AT(from_h + k) = d_reset;
            AT(gate + width + k) = AT(from_h + width + k) = d_update;
            AT(gate + 2 * width + k) = d_candidate;
            AT(from_h + 2 * width + k) = d_candidate * reset;
            AT(d_h_later + at) = dh * update;
        }
    }
}

/* ---- the LRU. model/cores/lru.py gives the reasons for these constants. ---- */

#define LEAK_STEERING 0.1f
#define LEAST_LEAK 1e-6f
#define NORM_EPSILON 0.01f

typedef struct {
    Vector real, imaginary;
} Complex;

INLINE Complex load_complex(ComplexArray array, Size at) {
    return (Complex){AT(array.real + at), AT(array.imaginary + at)};
}

INLINE void store_complex(ComplexArray array, Size at, Complex z) {
    AT(array.real + at) = z.real;
    AT(array.imaginary + at) = z.imaginary;
}

INLINE Complex scaled(Complex z, Vector factor) {
    return (Complex){z.real * factor, z.imaginary * factor};
}

/* factor * z + addend */
INLINE Complex scaled_plus(Complex z, Vector factor, Complex addend) {
    return (Complex){FMA(factor, z.real, addend.real), FMA(factor, z.imaginary, addend.imaginary)};
}

INLINE Complex times(Complex a, Complex b) {
    return (Complex){FMA(a.real, b.real, -(a.imaginary * b.imaginary)),
                     FMA(a.real, b.imaginary, a.imaginary * b.real)};
}

/* Of the two as vectors in the plane. */
INLINE Vector dot(Complex a, Complex b) {
    return FMA(a.real, b.real, a.imaginary * b.imaginary);
}

/* The sum of `dot` over a row of `width`. */
INLINE float dot_row(ComplexArray a, ComplexArray b, Size at, Size width) {
    Vector sums[LINE / LANES] = {{0}};
    for (Size k = at; k < at + width; k += LINE) {
        UNROLL for (int v = 0; v < LINE / LANES; v++) {
            sums[v] += dot(load_complex(a, k + v * LANES), load_complex(b, k + v * LANES));
        }
    }
    return sum_line(sums);
}

/* cos(angle) + i sin(angle) */
INLINE Complex rotation(Vector angle) {
    static const float COSINE[] = {-1.0f / 3628800, 1.0f / 40320, -1.0f / 720, 1.0f / 24, -0.5f, 1};
    static const float SINE[] = {-1.0f / 39916800, 1.0f / 362880, -1.0f / 5040,
                                 1.0f / 120,       -1.0f / 6,     1};
    const Vector rounder = splat(0x1.8p23f); /* adding it leaves an integer in the lowest bits */
    const Vector shifted = FMA(angle, splat(0.318309886f), rounder);
    /* The angle less a whole multiple of pi, with pi in two parts; then the Taylor series. */
    Vector x = FMA(shifted - rounder, splat(-3.140625f), angle);
    x = FMA(shifted - rounder, splat(-9.67653590e-4f), x);
    Vector cosine = splat(1.0f / 479001600), sine = splat(1.0f / 6227020800);
    UNROLL for (int term = 0; term < 6; term++) {
        cosine = FMA(x * x, cosine, splat(COSINE[term]));
        sine = FMA(x * x, sine, splat(SINE[term]));
    }
    const Bits sign = (Bits)shifted << 31; /* an odd multiple changes both signs */
    return (Complex){(Vector)((Bits)cosine ^ sign), (Vector)((Bits)(sine * x) ^ sign)};
}

/* How much of the old state a step keeps, and how much of the input it takes. */
typedef struct {
    Vector kept, gain;
} Shares;

INLINE Shares shares_at(const LruCell *cell, Size at) {
    const Vector leak = FMA(AT(cell->sigmoids + at), splat(1 - LEAST_LEAK), splat(LEAST_LEAK));
    return (Shares){1 - leak, SQRT(leak * (2 - leak))};
}

/* One over the root mean square of a row's new state. */
INLINE float norm_scale(const LruCell *cell, Size row) {
    const float squares = dot_row(cell->after, cell->after, row * cell->stride, cell->width);
    return 1 / sqrtf(squares / (float)(2 * cell->units) + NORM_EPSILON);
}

static TARGET void lru_forward(const LruCell *given) {
    const LruCell cell = *given;
    const Size width = cell.width;
    const Spectrum base = cell.spectrum;
    for (Size row = 0; row < cell.rows; row++) {
        float *gates = cell.gates.data + row * cell.gates.stride;
        const ComplexArray inputs = {gates, gates + width};
        const ComplexArray turns = {gates + 2 * width, gates + 3 * width};
        const Size start = row * cell.stride;
        if (cell.begins[row]) {
            for (Size k = 0; k < width; k += LANES) {
                store_complex(cell.after, start + k, load_complex(inputs, k));
            }
            continue;
        }
        float *sigmoids = cell.sigmoids + start;
        for (Size k = 0; k < width; k += LANES) {
            const Vector leak = AT(gates + 2 * width + k), angle = AT(gates + 3 * width + k);
            AT(sigmoids + k) = FMA(leak, splat(LEAK_STEERING), AT(base.logits + k));
            store_complex(turns, k,
                          rotation(FMA(angle, AT(base.steering + k), AT(base.angles + k))));
        }
        activate(width, false, sigmoids, NULL, sigmoids);
        for (Size k = 0, at = start; k < width; k += LANES, at += LANES) {
            const Shares shares = shares_at(&cell, at);
            const Complex turned = times(load_complex(cell.before, at), load_complex(turns, k));
            const Complex input = scaled(load_complex(inputs, k), shares.gain);
            store_complex(cell.after, at, scaled_plus(turned, shares.kept, input));
        }
    }
}

static TARGET void lru_normalize(const LruCell *given, ComplexArray normalized) {
    const LruCell cell = *given;
    for (Size row = 0; row < cell.rows; row++) {
        const Vector scale = splat(norm_scale(&cell, row));
        for (Size at = row * cell.stride, end = at + cell.width; at < end; at += LANES) {
            store_complex(normalized, at, scaled(load_complex(cell.after, at), scale));
        }
    }
}

static TARGET void lru_backward(const LruCell *given, ComplexArray d_normalized,
                                ComplexArray d_later) {
    const LruCell cell = *given;
    const Size width = cell.width;
    const Complex zero = {splat(0), splat(0)};
    for (Size row = 0; row < cell.rows; row++) {
        float *gates = cell.gates.data + row * cell.gates.stride;
        const ComplexArray inputs = {gates, gates + width};
        const ComplexArray turns = {gates + 2 * width, gates + 3 * width};
        /* Normalising takes out the part of the gradient that would only scale the state. */
        const float scale = norm_scale(&cell, row);
        const float along = dot_row(d_normalized, cell.after, row * cell.stride, width);
        const float shrink = -along * scale * scale * scale / (float)(2 * cell.units);
        for (Size k = 0, at = row * cell.stride; k < width; k += LANES, at += LANES) {
            Complex d = scaled_plus(load_complex(d_normalized, at), splat(scale),
                                    load_complex(d_later, at));
            d = scaled_plus(load_complex(cell.after, at), splat(shrink), d);
            if (cell.begins[row]) {
                store_complex(inputs, k, d);
                store_complex(turns, k, zero);
                store_complex(d_later, at, zero);
                continue;
            }
            const Shares shares = shares_at(&cell, at);
            const Complex turn = load_complex(turns, k);
            const Complex turned = times(load_complex(cell.before, at), turn);
            const Vector d_gain = dot(d, load_complex(inputs, k));
            const Vector d_leak = d_gain * shares.kept / shares.gain - dot(d, turned);
            const Vector d_angle = shares.kept * dot(d, (Complex){-turned.imaginary, turned.real});
            store_complex(inputs, k, scaled(d, shares.gain));
            /* The leak's slope is (1 - LEAST_LEAK) * sigmoid * (1 - sigmoid), or sigmoid * kept. */
            AT(gates + 2 * width + k) =
                d_leak * AT(cell.sigmoids + at) * shares.kept * LEAK_STEERING;
            AT(gates + 3 * width + k) = d_angle * AT(cell.spectrum.steering + k);
            const Complex turned_back = times(d, (Complex){turn.real, -turn.imaginary});
            store_complex(d_later, at, scaled(turned_back, shares.kept));
        }
    }
}
