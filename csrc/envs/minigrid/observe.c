/* What the agent is shown: its view or the whole grid, and the mission. */
#include "world.h"

#include <string.h>

enum { USUAL_VIEW = 7 }; /* as a constant, it lets the compiler unroll the loops */
enum { SPACE_CODE = 26, COMMA_CODE, LETTER_CODES }; /* FlatObsWrapper's, after those of a to z */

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

/* The runs of `clear` bits that hold a bit of `lit`. No branch depends on either. */
INLINE uint32_t runs_holding(uint32_t lit, uint32_t clear, int view) {
    lit |= ((clear + lit) ^ clear) & clear; /* upwards, by the carry */
    for (int reach = 1; reach < view; reach *= 2) {
        lit |= clear & lit >> reach;
        clear &= clear >> reach;
    }
    return lit;
}

/* Light spreads along a row through clear cells, and from those to the three cells beyond. */
INLINE void write_lit_cells(const World *world, int view, const int *across,
                            uint8_t *restrict image) {
    /* An unseen cell is all zeros. The image is cleared in two halves, as GCC would clear the whole
     * with a string instruction that is slow to start. */
    const int bytes = view * view * 3;
    memset(image, 0, bytes / 2);
    memset(image + bytes / 2, 0, bytes - bytes / 2);
    uint32_t seen = 1u << view / 2;
    for (int ahead = 0; ahead < view && seen; ahead++) {
        const Cell *row = world->cells + offset_along(world, world->direction, ahead);
        uint32_t clear = 0;
        for (int i = 0; i < view; i++) clear |= (uint32_t)!row[across[i]].opaque << i;
        uint32_t lit = runs_holding(seen & clear, clear, view);
        uint32_t beyond = (lit | lit << 1 | lit >> 1) & ((1u << view) - 1);
        seen |= beyond;
#pragma GCC unroll 7
        for (int i = 0; i < view; i++) {
            uint8_t *to = image + (i * view + view - 1 - ahead) * 3;
            uint16_t mask = -(seen >> i & 1), type_and_colour;
            memcpy(&type_and_colour, &row[across[i]], 2);
            type_and_colour &= mask;
            memcpy(to, &type_and_colour, 2);
            to[2] = row[across[i]].state & mask;
        }
        seen = beyond;
    }
}

/* The image is [across][ahead][3], with the agent at [view / 2][view - 1], facing towards 0. */
INLINE void write_view(const World *world, int view, uint8_t *restrict image) {
    if (view > MAX_SIDE) __builtin_unreachable(); /* parameters.c refuses it */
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

static void write_letters(const World *world, const char *mission, uint8_t *codes) {
    memset(codes, 0, (size_t)world->letters * LETTER_CODES);
    for (int k = 0; k < world->letters && mission[k]; k++, codes += LETTER_CODES) {
        const char c = mission[k];
        codes[c == ' ' ? SPACE_CODE : c == ',' ? COMMA_CODE : c - 'a'] = 1;
    }
}

static size_t cell_bytes(const World *world) {
    int view = world->view_size;
    size_t pixels = world->tile_size ? world->tile_size * world->tile_size : 1;
    return 3 * pixels * (view ? view * view : world->width * world->height);
}

size_t image_bytes(const World *world) {
    return cell_bytes(world) + (size_t)world->letters * LETTER_CODES;
}

static void write_cells(const World *world, uint8_t *image) {
    switch (world->view_size) {
    case 0: write_grid(world, image); break;
    case USUAL_VIEW: write_view(world, USUAL_VIEW, image); break;
    default: write_view(world, world->view_size, image);
    }
}

void write_image(const World *world, const char *mission, uint8_t *image) {
    if (world->tile_size) {
        uint8_t cells[MAX_SIDE * MAX_SIDE * 3];
        write_cells(world, cells);
        draw_view(world, cells, image);
    } else {
        write_cells(world, image);
    }
    if (world->letters) write_letters(world, mission, image + cell_bytes(world));
}
