#include "kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx512f")))
#define LANES 16
#define BLOCK_ROWS 6
#define BLOCK_VECTORS 4
#define FMA _mm512_fmadd_ps
#define MIN _mm512_min_ps
#define MAX _mm512_max_ps
#define SQRT _mm512_sqrt_ps
#include "template.h"

static bool supported(void) {
    return __builtin_cpu_supports("avx512f");
}

const Kernels avx512_kernels = {"avx512", supported, KERNELS};
#endif
