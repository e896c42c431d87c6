#include "kernels.h"

#ifdef __aarch64__
#include <arm_neon.h>

#define TARGET
#define LANES 4
#define BLOCK_ROWS 5
#define BLOCK_VECTORS 4
#define FMA(a, b, c) ((Vector)vfmaq_f32((float32x4_t)(c), (float32x4_t)(a), (float32x4_t)(b)))
#define SQRT(a) ((Vector)vsqrtq_f32((float32x4_t)(a)))
#include "template.h"

static bool supported(void) {
    return true;
}

const Kernels neon_kernels = {"neon", supported, KERNELS};
#endif
