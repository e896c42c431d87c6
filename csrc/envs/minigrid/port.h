/* What the ports of MiniGrid and BabyAI share: the world's parameters, and writing a row. */
#ifndef VECENV_MINIGRID_PORT_H
#define VECENV_MINIGRID_PORT_H

#include "world.h"

#include <string.h>

/* Each parameter's name and default. A port's own follow these. */
// clang-format off
#define WORLD_PARAMETERS(X)                                                                        \
    X(level, 0) X(width, 8) X(height, 8) X(max_steps, 100) X(see_through, 0) X(view_size, 7)       \
    X(letters, 0) X(direction_bytes, 0) X(image_bytes, 0) X(mission_bytes, 0) X(tile_size, 0)
// clang-format on
/* To pass as X: they make the fields of a struct, a list of vecenv_setting, and a count. */
#define AS_FIELD(name, value) int32_t name;
#define AS_SETTING(name, value) {#name, value},
#define AS_ONE(name, value) +1
enum { NUM_WORLD_PARAMETERS = WORLD_PARAMETERS(AS_ONE) };

/* The leaves' sizes are among the parameters: see `PortInstance.choose_leaves`. */
enum { DIRECTION, IMAGE, MISSION };
// clang-format off
#define WORLD_OBSERVATIONS {"direction", "int64", 0}, {"image", "uint8", 0}, {"mission", "bytes", 0}
// clang-format on

/* ---- parameters.c. Each gives why the values are refused, or NULL. ---- */

/* Into a struct of this size, whose fields are all int32_t. */
const char *read_whole_numbers(const double *values, void *fields, size_t bytes);
const char *init_world(World *world, const double *values, int num_levels);

/* An empty grid within its outer wall, and no agent. */
static inline void clear_world(World *world) {
    world->steps = 0;
    world->carried = NOTHING;
    world->agent = NOWHERE;
    world->problem = NULL;
    fill(world, -1, -1, world->width, world->height, A_WALL);
    fill(world, 1, 1, world->width - 2, world->height - 2, NOTHING);
}

static inline void observe(const vecenv_batch *batch, size_t env, const World *world,
                           const char *mission) {
    if (world->shows_direction) *VECENV_AT(int64_t, batch->obs[DIRECTION], env) = world->direction;
    if (world->shows_image) write_image(world, mission, VECENV_AT(uint8_t, batch->obs[IMAGE], env));
}

/* The mission, which must fit, is written only here: it stays in the row for the whole episode. */
static inline void begin_episode(const vecenv_batch *batch, size_t env, const World *world,
                                 const char *mission) {
    observe(batch, env, world, mission);
    if (world->mission_bytes) {
        strncpy(VECENV_AT(char, batch->obs[MISSION], env), mission, world->mission_bytes);
    }
}

static inline void end_step(const vecenv_batch *batch, size_t env, World *world,
                            const char *mission, Outcome outcome) {
    world->steps++;
    if (outcome == WON) batch->rewards[env] = 1 - 0.9 * ((double)world->steps / world->max_steps);
    if (outcome == CRASHED) batch->rewards[env] = -1;
    batch->terminated[env] = outcome != PLAYING;
    batch->truncated[env] = world->steps >= world->max_steps;
    observe(batch, env, world, mission);
}

#endif
