/* Numbers from one dtype to another, by value: never a wrap-around or a dropped fraction.
 *
 * Values pass through a small buffer of int64 or double, so each type needs one loop in and one
 * out rather than one for every pair. Rare types (uint64, float16, long double) are left to the
 * Python slow path, which also words the error. Items move by memcpy, so alignment is not assumed.
 */
#include "core.h"

#include <float.h>
#include <math.h>

#define CHUNK 256

/* X(NumPy's type number, C type, lowest value, highest value) */
#define INTEGER_TYPES(X)                                                                           \
    X(NPY_BYTE, npy_byte, NPY_MIN_BYTE, NPY_MAX_BYTE)                                              \
    X(NPY_UBYTE, npy_ubyte, 0, NPY_MAX_UBYTE)                                                      \
    X(NPY_SHORT, npy_short, NPY_MIN_SHORT, NPY_MAX_SHORT)                                          \
    X(NPY_USHORT, npy_ushort, 0, NPY_MAX_USHORT)                                                   \
    X(NPY_INT, npy_int, NPY_MIN_INT, NPY_MAX_INT)                                                  \
    X(NPY_UINT, npy_uint, 0, NPY_MAX_UINT)                                                         \
    X(NPY_LONG, npy_long, NPY_MIN_LONG, NPY_MAX_LONG)                                              \
    X(NPY_LONGLONG, npy_longlong, NPY_MIN_LONGLONG, NPY_MAX_LONGLONG)

/* Each of these is the body of a `case` in the functions below, and uses their parameters. */
#define LOAD(ctype, expression)                                                                    \
    for (int i = 0; i < n; i++) {                                                                  \
        ctype item;                                                                                \
        memcpy(&item, src + (at + i) * sizeof item, sizeof item);                                  \
        out[i] = (expression);                                                                     \
    }                                                                                              \
    return true

#define STORE(ctype, fits)                                                                         \
    for (int i = 0; i < n; i++) {                                                                  \
        ctype item = (ctype)in[i];                                                                 \
        ok &= (fits);                                                                              \
        memcpy(dst + (at + i) * sizeof item, &item, sizeof item);                                  \
    }                                                                                              \
    return ok

static bool load_integers(const char *src, int type, Py_ssize_t at, int n, int64_t *out) {
    switch (type) {
#define X(number, ctype, low, high)                                                                \
    case number: LOAD(ctype, item);
        INTEGER_TYPES(X)
#undef X
    case NPY_BOOL: LOAD(npy_bool, item != 0);
    }
    return false;
}

static bool store_integers(const int64_t *in, int n, char *dst, int type, Py_ssize_t at) {
    bool ok = true;
    switch (type) {
#define X(number, ctype, low, high)                                                                \
    case number: STORE(ctype, (in[i] >= (int64_t)(low)) & (in[i] <= (int64_t)(high)));
        INTEGER_TYPES(X)
        X(NPY_BOOL, npy_bool, 0, 1)
#undef X
    case NPY_FLOAT: STORE(float, true);
    case NPY_DOUBLE: STORE(double, true);
    }
    return false;
}

static bool load_reals(const char *src, int type, Py_ssize_t at, int n, double *out) {
    switch (type) {
    case NPY_FLOAT: LOAD(float, item);
    case NPY_DOUBLE: LOAD(double, item);
    }
    return false;
}

static bool store_reals(const double *in, int n, char *dst, int type, Py_ssize_t at) {
    bool ok = true;
    switch (type) {
    /* Only a number that was infinite may be so after rounding. */
    case NPY_FLOAT: STORE(float, !(fabsf(item) > FLT_MAX) | (fabs(in[i]) > DBL_MAX));
    case NPY_DOUBLE: STORE(double, true);
    }
    int64_t whole[CHUNK];
    for (int i = 0; i < n; i++) {
        if (!(fabs(in[i]) < 0x1p63)) return false;
        whole[i] = (int64_t)in[i];
        if ((double)whole[i] != in[i]) return false;
    }
    return store_integers(whole, n, dst, type, at);
}

bool convert_numbers(const char *src, int src_type, char *dst, int dst_type, Py_ssize_t count) {
    for (Py_ssize_t at = 0; at < count; at += CHUNK) {
        int n = (int)Py_MIN(CHUNK, count - at);
        if (PyTypeNum_ISFLOAT(src_type)) {
            double reals[CHUNK];
            if (!load_reals(src, src_type, at, n, reals)) return false;
            if (!store_reals(reals, n, dst, dst_type, at)) return false;
        } else {
            int64_t integers[CHUNK];
            if (!load_integers(src, src_type, at, n, integers)) return false;
            if (!store_integers(integers, n, dst, dst_type, at)) return false;
        }
    }
    return true;
}
