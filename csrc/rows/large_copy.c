/* Copies a large observation into the block, by whichever of two kinds of store is faster now.
 *
 * An ordinary store must first take its cache line from every core that has read it. If the parent
 * runs on another die of the processor, that makes a worker's copy three times as slow. Streaming
 * stores go straight to memory and avoid this, but they are the slower kind on a shared die. No
 * system call says which case holds, and in a virtual machine it changes from second to second. So
 * each process times both kinds now and then. The GIL guards what it finds.
 */
#include "core.h"

#include "cache_line.h"
#include "clock.h"

#ifdef __SSE2__
#include <emmintrin.h>

/* In copies. A trial of one kind first warms up, and is then timed. */
enum { LONGEST_WARM_UP = 4096, TIMED = 32 };
#define WARM_UP_ROUNDS 2 /* in each of which every row is written */
/* The pause between trials is this many trials long, so that few copies are of the slower kind. */
#define PAUSE_IN_TRIALS 96
/* Streaming must win by this much, since its reader then has to fetch from memory. */
#define STREAMING_MARGIN 1.5f

static void stream(char *dst, const char *src, size_t nbytes) {
    size_t at = -(uintptr_t)dst % CACHE_LINE; /* where the first whole line begins */
    memcpy(dst, src, at);
    for (; at + CACHE_LINE <= nbytes; at += CACHE_LINE) {
        for (size_t part = at; part < at + CACHE_LINE; part += sizeof(__m128i))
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

static struct {
    bool streaming;
    const char *first_row; /* a round ends when this is written again */
    int rounds, warmed, timed;
    float costs[TIMED]; /* nanoseconds a byte */
} trial;

/* Copies as a part of the trial. Returns whether that was its last copy. */
static bool copy_on_trial(char *dst, const char *src, size_t nbytes) {
    trial.rounds += dst == trial.first_row;
    const bool is_warm = trial.rounds >= WARM_UP_ROUNDS || trial.warmed == LONGEST_WARM_UP;
    const int64_t started = now();
    copy(dst, src, nbytes, trial.streaming);
    if (is_warm) {
        trial.costs[trial.timed++] = (float)(now() - started) / nbytes;
    } else if (trial.warmed++ == 0) {
        trial.first_row = dst;
    }
    return trial.timed == TIMED;
}

void copy_large(char *dst, const char *src, size_t nbytes) {
    static int copies_until_trials;
    static bool streaming_wins;
    static float ordinary_cost;

    if (copies_until_trials) {
        copies_until_trials--;
        copy(dst, src, nbytes, streaming_wins);
        return;
    }
    if (!copy_on_trial(dst, src, nbytes)) return;
    if (trial.streaming) {
        streaming_wins = STREAMING_MARGIN * median(trial.costs) < ordinary_cost;
        copies_until_trials = PAUSE_IN_TRIALS * (trial.warmed + TIMED);
    } else {
        ordinary_cost = median(trial.costs);
    }
    trial.streaming = !trial.streaming;
    trial.first_row = NULL;
    trial.rounds = trial.warmed = trial.timed = 0;
}

#else

void copy_large(char *dst, const char *src, size_t nbytes) {
    memmove(dst, src, nbytes);
}

#endif
