/* Reads and checks the parameters that every world has. */
#include "port.h"

typedef struct {
    WORLD_PARAMETERS(AS_FIELD)
} Parameters;

const char *read_whole_numbers(const double *values, void *fields, size_t bytes) {
    for (size_t k = 0; k < bytes / sizeof(int32_t); k++) {
        const double value = values[k];
        if (!(value >= -INT32_MAX && value <= INT32_MAX) || value != (int32_t)value) {
            return "sizes, counts, places and max_steps must be whole numbers below 2**31";
        }
        const int32_t whole = (int32_t)value;
        memcpy((char *)fields + k * sizeof whole, &whole, sizeof whole);
    }
    return NULL;
}

static bool within(int value, int low, int high) {
    return value >= low && value <= high;
}

static const char *check(const Parameters *p, int num_levels) {
    if (!within(p->level, 0, num_levels - 1)) return "there is no such level";
    if (p->width > MAX_SIDE || p->height > MAX_SIDE)
        return "the grid's size must be at most 31 by 31";
    if (p->width < 3 || p->height < 3) return "size is too small for this level";
    if (p->max_steps < 1) return "max_steps must be from 1 to 2**31 - 1";
    if (p->view_size && !(within(p->view_size, 3, MAX_SIDE) && p->view_size % 2)) {
        return "agent_view_size must be odd, and from 3 to 31";
    }
    if (p->tile_size && !(p->view_size && has_tiles(p->tile_size)))
        return "there are no such tiles";
    return p->letters < 0 || p->mission_bytes < 0 ? "a length is negative" : NULL;
}

const char *init_world(World *world, const double *values, int num_levels) {
    Parameters p;
    const char *problem = read_whole_numbers(values, &p, sizeof p);
    if (problem || (problem = check(&p, num_levels))) return problem;
    world->level = p.level;
    world->width = p.width;
    world->height = p.height;
    world->max_steps = p.max_steps;
    world->view_size = p.view_size;
    world->see_through = p.see_through;
    world->shows_direction = p.direction_bytes != 0;
    world->shows_image = p.image_bytes != 0;
    world->tile_size = p.tile_size;
    world->letters = p.letters;
    world->mission_bytes = p.mission_bytes;
    if ((p.image_bytes && (size_t)p.image_bytes != image_bytes(world)) ||
        (p.direction_bytes && p.direction_bytes != sizeof(int64_t))) {
        return "the observation space is not the one that the port would fill";
    }
    return NULL;
}
