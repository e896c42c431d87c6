/* What the agent is shown: its view or the whole grid, and the mission. */
#include "world.h"

#include <string.h>

enum { USUAL_VIEW = 7, LETTER_CODES = 28 };

static int clamp(int value, int size) {
    return value < -1 ? -1 : value > size ? size : value;
}

#define INLINE static inline __attribute__((always_inline))

/* The share of an index into `cells` that comes from one axis, `steps` from the agent along it. A
 * coordinate past the border of wall is held there. */
INLINE int offset_along(const World *world, int direction, int steps) {
    const Point heading = towards((Point){0, 0}, direction);
    if (heading.x) return clamp(world->agent.x + heading.x * steps, world->width) + 1;
    return (clamp(world->agent.y + heading.y * steps, world->height) + 1) * (world->width + 1);
}

/* Where walls hide nothing. Each cell is copied whole, and the next covers its fourth byte. */
INLINE void write_all_cells(const World *world, int view, const int *across,
                            uint8_t *restrict image) {
    int ahead[MAX_SIDE];
    for (int k = 0; k < view; k++) ahead[k] = offset_along(world, world->direction, view - 1 - k);
    for (int i = 0; i < view; i++) {
        const Cell *line = world->cells + across[i];
        for (int k = 0; k < view - 1; k++, image += 3) memcpy(image, line + ahead[k], 4);
        memcpy(image, line + ahead[view - 1], 3);
        image += 3;
    }
}

/* Light spreads along a row through clear cells, and from those to the three cells beyond. */
INLINE void write_lit_cells(const World *world, int view, const int *across,
                            uint8_t *restrict image) {
    const uint32_t all = (1u << view) - 1;
    memset(image, 0, view * view * 3); /* unseen */
    uint32_t seen = 1u << view / 2;
    for (int ahead = 0; ahead < view && seen; ahead++) {
        const Cell *row = world->cells + offset_along(world, world->direction, ahead);
        uint32_t clear = 0, lit, beyond;
        for (int i = 0; i < view; i++) clear |= (uint32_t)!row[across[i]].opaque << i;
        do {
            lit = seen & clear;
            seen |= beyond = (lit | lit << 1 | lit >> 1) & all;
        } while ((seen & clear) != lit);
        for (; seen; seen &= seen - 1) {
            int i = __builtin_ctz(seen);
            memcpy(image + (i * view + view - 1 - ahead) * 3, &row[across[i]], 3);
        }
        seen = beyond;
    }
}

/* The image is [across][ahead][3], with the agent at [view / 2][view - 1], facing towards 0. */
INLINE void write_view(const World *world, int view, uint8_t *restrict image) {
    const int right = (world->direction + 1) & 3;
    int across[MAX_SIDE];
    for (int i = 0; i < view; i++) across[i] = offset_along(world, right, i - view / 2);
    if (world->see_through) {
        write_all_cells(world, view, across, image);
    } else {
        write_lit_cells(world, view, across, image);
    }
    memcpy(image + (view / 2 * view + view - 1) * 3, &world->carried, 3);
}

/* As FullyObsWrapper gives it: [x][y][3]. */
static void write_grid(const World *world, uint8_t *restrict image) {
    for (int x = 0; x < world->width; x++) {
        for (int y = 0; y < world->height; y++) {
            memcpy(image + (x * world->height + y) * 3, &world->cells[index_of(world, x, y)], 3);
        }
    }
    const uint8_t agent[] = {AGENT, RED, (uint8_t)world->direction};
    memcpy(image + (world->agent.x * world->height + world->agent.y) * 3, agent, 3);
}

static void write_letters(const World *world, uint8_t *codes) {
    memset(codes, 0, (size_t)world->letters * LETTER_CODES);
    int left = world->letters;
    for (const char *const *phrase = world->mission; *phrase; phrase++) {
        for (const char *c = *phrase; *c && left; c++, left--, codes += LETTER_CODES) {
            codes[*c == ' ' ? 26 : *c == ',' ? 27 : *c - 'a'] = 1;
        }
    }
}

static size_t cell_bytes(const World *world) {
    int view = world->view_size;
    return 3 * (view ? view * view : world->width * world->height);
}

size_t image_bytes(const World *world) {
    return cell_bytes(world) + (size_t)world->letters * LETTER_CODES;
}

void write_image(const World *world, uint8_t *image) {
    switch (world->view_size) {
    case 0: write_grid(world, image); break;
    case USUAL_VIEW: write_view(world, USUAL_VIEW, image); break;
    default: write_view(world, world->view_size, image);
    }
    if (world->letters) write_letters(world, image + cell_bytes(world));
}

void write_mission(const World *world, char *text) {
    size_t left = world->mission_bytes;
    for (const char *const *phrase = world->mission; *phrase; phrase++) {
        size_t length = strlen(*phrase);
        if (length > left) length = left; /* Python has checked that the longest one fits */
        memcpy(text, *phrase, length);
        text += length, left -= length;
    }
    memset(text, 0, left);
}
