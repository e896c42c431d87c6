/* For any processor: the compiler turns the vectors into whatever its baseline has. */
#define TARGET
#define LANES 4
#define BLOCK_ROWS 4
#define BLOCK_VECTORS 2
#define FMA(a, b, c) ((a) * (b) + (c))
#define SQRT(a) ((Vector){sqrtf((a)[0]), sqrtf((a)[1]), sqrtf((a)[2]), sqrtf((a)[3])})
#include "template.h"

static bool supported(void) {
    return true;
}

const Kernels plain_kernels = {"plain", supported, KERNELS};
