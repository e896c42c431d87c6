/* Counting, and cutting memory and work into pieces. */
#ifndef VECENV_SIZES_H
#define VECENV_SIZES_H

#include "cache_line.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

typedef ptrdiff_t Size;

static inline Size min_size(Size a, Size b) {
    return a < b ? a : b;
}
static inline Size max_size(Size a, Size b) {
    return a > b ? a : b;
}
static inline Size ceil_divide(Size a, Size b) {
    return (a + b - 1) / b;
}

/* Where part `index` begins when `total` is cut into `parts` that are as equal as can be. */
static inline Size cut(Size total, Size parts, Size index) {
    return total * index / parts;
}

/* Hands out zeroed pieces of one allocation, each in cache lines of its own. While `base` is NULL
 * it only counts. So the code that takes the pieces runs twice, with `arena_allocate` in between.
 */
typedef struct {
    char *base;
    size_t used;
} Arena;

static inline void *arena_take(Arena *arena, Size count, size_t item_bytes) {
    void *piece = arena->base ? arena->base + arena->used : NULL;
    arena->used += (count * item_bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
    return piece;
}

/* Allocate what has been counted, and start again. Returns the pointer to free, or NULL. */
static inline void *arena_allocate(Arena *arena) {
    char *memory = calloc(arena->used + CACHE_LINE, 1);
    if (!memory) return NULL;
    const size_t to_next_line = -(uintptr_t)memory % CACHE_LINE;
    *arena = (Arena){.base = memory + to_next_line};
    return memory;
}

#endif
