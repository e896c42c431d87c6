/* Random numbers that follow from a key, and so not from the order in which they are drawn. */
#ifndef VECENV_RANDOM_H
#define VECENV_RANDOM_H

#include "train/sizes.h"

#include <math.h>
#include <string.h>

#define GOLDEN_64 0x9e3779b97f4a7c15ull /* 2^64 over the golden ratio */

/* Output number `index` of SplitMix64 (Steele, Lea and Flood, 2014) with the seed `key`. It also
 * serves as the key of a further stream. */
static inline uint64_t random_bits(uint64_t key, uint64_t index) {
    uint64_t x = key + GOLDEN_64 * (index + 1);
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ x >> 27) * 0x94d049bb133111ebull;
    return x ^ x >> 31;
}

/* Mix some bytes into a hash. Even and odd words go apart, so that neither waits for the other. */
static inline uint64_t hash_bytes(uint64_t hash, const char *data, Size bytes) {
    uint64_t lanes[2] = {hash, 0}, words[2], rest = 0;
    Size at = 0;
    for (; at + 16 <= bytes; at += 16) {
        memcpy(words, data + at, sizeof words);
        for (int k = 0; k < 2; k++) {
            lanes[k] = (lanes[k] ^ words[k]) * GOLDEN_64;
            lanes[k] ^= lanes[k] >> 32;
        }
    }
    if (at + 8 <= bytes) {
        memcpy(words, data + at, 8);
        lanes[0] = random_bits(lanes[0], words[0]);
        at += 8;
    }
    for (; at < bytes; at++) rest = rest << 8 | (uint8_t)data[at];
    return random_bits(random_bits(lanes[0], rest), lanes[1]);
}

/* From the lowest 24 bits: at least 0, and below 1. */
static inline float as_uniform(uint64_t bits) {
    return (float)(int32_t)(bits & 0xffffff) * 0x1p-24f;
}

/* The noise of the action that `row` takes after `step` earlier ones: a uniform number for each
 * discrete part, and a normal one for each continuous part, by Box and Muller's method. */
static inline void draw_noise(uint64_t seed, int64_t row, int64_t step, Size num_discrete,
                              float *uniform, Size num_continuous, float *normal) {
    const uint64_t key = random_bits(random_bits(random_bits(seed, 0), row), step);
    for (Size k = 0; k < num_discrete; k++) uniform[k] = as_uniform(random_bits(key, k));
    for (Size d = 0; d < num_continuous; d++) {
        const uint64_t bits = random_bits(key, num_discrete + d);
        const float radius = sqrtf(-2 * logf(1 - as_uniform(bits)));
        normal[d] = radius * cosf(6.28318531f * as_uniform(bits >> 32));
    }
}

#endif
