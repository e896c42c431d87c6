#ifndef VECENV_CLOCK_H
#define VECENV_CLOCK_H

#include <stdint.h>
#include <time.h>

/* In nanoseconds. */
static inline int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

#endif
