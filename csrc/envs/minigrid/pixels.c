/* The agent's view as RGBImgPartialObsWrapper draws it. The tiles are the original's own, from
 * vecenv/native/minigrid_tiles.py. */
#include "envs/shipped.h"
#include "world.h"

#include <string.h>

enum { NUM_CELL_TYPES = AGENT }; /* a view shows every type below that one */

/* By their side in pixels. A world holds only that side, so its snapshot suits any process. */
static const uint8_t *tile_sets[MAX_TILE_SIZE + 1];

/* A set is [without or with the agent][type][colour][state][row][column][RGB]. */
size_t minigrid_tiles_bytes(long size) {
    if (size < 1 || size > MAX_TILE_SIZE) return 0;
    return (size_t)2 * NUM_CELL_TYPES * NUM_COLOURS * NUM_DOOR_STATES * size * size * 3;
}

bool keep_minigrid_tiles(long size, const uint8_t *tiles) {
    if (tile_sets[size]) return true;
    uint8_t *copy = malloc(minigrid_tiles_bytes(size));
    if (copy) tile_sets[size] = memcpy(copy, tiles, minigrid_tiles_bytes(size));
    return copy;
}

bool has_tiles(int size) {
    return minigrid_tiles_bytes(size) && tile_sets[size];
}

static inline __attribute__((always_inline)) void draw(int view, size_t size, const uint8_t *cells,
                                                       uint8_t *restrict pixels) {
    const size_t tile_row = size * 3, image_row = view * tile_row;
    for (int x = 0; x < view; x++) {
        for (int y = 0; y < view; y++, cells += 3) {
            const int has_agent = x == view / 2 && y == view - 1;
            const int kind = (has_agent * NUM_CELL_TYPES + cells[0]) * NUM_COLOURS + cells[1];
            const uint8_t *tile =
                tile_sets[size] + (kind * NUM_DOOR_STATES + cells[2]) * size * tile_row;
            uint8_t *to = pixels + y * size * image_row + x * tile_row;
            for (size_t row = 0; row < size; row++) {
                memcpy(to + row * image_row, tile + row * tile_row, tile_row);
            }
        }
    }
}

void draw_view(const World *world, const uint8_t *cells, uint8_t *pixels) {
    enum { USUAL_TILE_SIZE = 8 }; /* as a constant, it makes each copy a few instructions */
    if (world->tile_size == USUAL_TILE_SIZE) {
        draw(world->view_size, USUAL_TILE_SIZE, cells, pixels);
    } else {
        draw(world->view_size, world->tile_size, cells, pixels);
    }
}
