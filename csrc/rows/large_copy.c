/* Copies a large observation into the block, by whichever of two kinds of store is faster now.
 *
 * An ordinary store must first take its cache line from every core that has read it. If the parent
 * runs on another die of the processor, that makes a worker's copy three times as slow. Streaming
 * stores go straight to memory and avoid this, but they are the slower kind on a shared die. No
 * system call says which case holds, and in a virtual machine it changes from second to second. So
 * each process times both kinds now and then. The GIL guards what it finds.
 */
#include "core.h"

#include "clock.h"

#ifdef __SSE2__
#include <emmintrin.h>

#define LINE_BYTES 64
/* In copies. Each cycle begins with a trial of each kind, whose first copies only set the caches.
 */
enum { CYCLE = 2048, WARM_UP = 32, TIMED = 16, TRIAL = WARM_UP + TIMED };
/* Streaming must win by this much, since its reader then has to fetch from memory. */
#define STREAMING_MARGIN 1.5f

static void stream(char *dst, const char *src, size_t nbytes) {
    size_t at = -(uintptr_t)dst % LINE_BYTES;
    memcpy(dst, src, at);
    for (; at + LINE_BYTES <= nbytes; at += LINE_BYTES) {
        for (size_t part = at; part < at + LINE_BYTES; part += sizeof(__m128i))
            _mm_stream_si128((void *)(dst + part), _mm_loadu_si128((const void *)(src + part)));
    }
    memcpy(dst + at, src + at, nbytes - at);
    _mm_sfence(); /* or the parent could be told of the step before these stores arrive */
}

static void copy(char *dst, const char *src, size_t nbytes, bool streaming) {
    const bool overlap =
        (uintptr_t)dst < (uintptr_t)src + nbytes && (uintptr_t)src < (uintptr_t)dst + nbytes;
    if (streaming && !overlap) {
        stream(dst, src, nbytes);
    } else {
        memmove(dst, src, nbytes);
    }
}

static int ascending(const void *first, const void *second) {
    const float a = *(const float *)first, b = *(const float *)second;
    return (a > b) - (a < b);
}

static float median(float *costs) {
    qsort(costs, TIMED, sizeof *costs, ascending);
    return costs[TIMED / 2];
}

void copy_large(char *dst, const char *src, size_t nbytes) {
    static unsigned copies;
    static bool streaming_wins;
    static float costs[2][TIMED]; /* nanoseconds a byte: of ordinary stores, then of streaming */

    const unsigned place = copies++ % CYCLE;
    if (place == 2 * TRIAL) streaming_wins = STREAMING_MARGIN * median(costs[1]) < median(costs[0]);
    if (place >= 2 * TRIAL) {
        copy(dst, src, nbytes, streaming_wins);
        return;
    }
    const bool streaming = place >= TRIAL;
    const int64_t started = now();
    copy(dst, src, nbytes, streaming);
    if (place % TRIAL >= WARM_UP)
        costs[streaming][place % TRIAL - WARM_UP] = (float)(now() - started) / nbytes;
}

#else

void copy_large(char *dst, const char *src, size_t nbytes) {
    memmove(dst, src, nbytes);
}

#endif
