#include "kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define BLOCK_ROWS 6
#define BLOCK_VECTORS 2
#define FMA _mm256_fmadd_ps
#define MIN _mm256_min_ps
#define MAX _mm256_max_ps
#define SQRT _mm256_sqrt_ps
#include "template.h"

static bool supported(void) {
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

const Kernels avx2_kernels = {"avx2", supported, KERNELS};
#endif
