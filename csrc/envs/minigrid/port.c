/* MiniGrid as one vecenv_port. Its parameters choose the level and the form of the observation. */
#include "envs/shipped.h"
#include "world.h"

enum { DIRECTION, IMAGE, MISSION };

static const Level *const LEVELS[] = {
    &EMPTY_ROOM,
    &LAVA_GAP,
    &CROSSING,
    &DIST_SHIFT,
    &DYNAMIC_OBSTACLES,
    &DOOR_KEY,
    &RED_BLUE_DOORS,
    &LOCKED_ROOM,
    &FETCH,
    &GO_TO_DOOR,
    &GO_TO_OBJECT,
    &PUT_NEAR,
    &FOUR_ROOMS,
    &PLAYGROUND,
    &MULTI_ROOM,
    &MEMORY,
    &UNLOCK,
    &UNLOCK_PICKUP,
    &BLOCKED_UNLOCK_PICKUP,
    &KEY_CORRIDOR,
    &MAZE_ONE_DOOR,
    &MAZE_FULL,
    &MAZE_FULL_V1,
    &MAZE,
};
enum { NUM_LEVELS = sizeof LEVELS / sizeof *LEVELS };

const char *minigrid_level_name(size_t level) {
    return level < NUM_LEVELS ? LEVELS[level]->name : NULL;
}

static void observe(const vecenv_batch *batch, size_t env) {
    const World *world = VECENV_AT(World, batch->states, env);
    if (world->shows_direction) *VECENV_AT(int64_t, batch->obs[DIRECTION], env) = world->direction;
    if (world->shows_image) write_image(world, VECENV_AT(uint8_t, batch->obs[IMAGE], env));
}

static const char *step(const vecenv_batch *batch) {
    for (size_t env = 0; env < batch->count; env++) {
        World *world = VECENV_AT(World, batch->states, env);
        if (!world->is_built) return "the last reset failed";
        int action = (int)*VECENV_AT(int64_t, batch->actions[0], env);
        Outcome outcome = LEVELS[world->level]->step(world, action, batch->rngs[env]);
        world->steps++;
        if (outcome == WON)
            batch->rewards[env] = 1 - 0.9 * ((double)world->steps / world->max_steps);
        if (outcome == CRASHED) batch->rewards[env] = -1;
        batch->terminated[env] = outcome != PLAYING;
        batch->truncated[env] = world->steps >= world->max_steps;
        observe(batch, env);
    }
    return NULL;
}

/* The mission is written only here: it stays in the row for the whole episode. */
static const char *reset(const vecenv_batch *batch, size_t env, const double *options) {
    (void)options;
    World *world = VECENV_AT(World, batch->states, env);
    if (!world->width) return "the world has no level";
    world->steps = 0;
    world->carried = NOTHING;
    world->agent = NOWHERE;
    world->problem = NULL;
    fill(world, -1, -1, world->width, world->height, A_WALL);
    fill(world, 1, 1, world->width - 2, world->height - 2, NOTHING);
    LEVELS[world->level]->build(world, batch->rngs[env]);
    world->is_built = !world->problem;
    if (world->problem) return world->problem;
    observe(batch, env);
    if (world->mission_bytes) write_mission(world, VECENV_AT(char, batch->obs[MISSION], env));
    return NULL;
}

/* Each parameter's name and default. All are whole numbers. */
// clang-format off
#define PARAMETERS(X)                                                                              \
    X(level, 0) X(width, 8) X(height, 8) X(max_steps, 100) X(see_through, 0) X(view_size, 7)       \
    X(letters, 0) X(direction_bytes, 0) X(image_bytes, 0) X(mission_bytes, 0)                      \
    X(start_x, -1) X(start_y, -1) X(start_direction, 0) X(goal_x, -1) X(goal_y, -1)                \
    X(count, 0) X(most_rooms, 0) X(room_size, 0) X(lava_row, 0) X(object_type, 0)                  \
    X(random_length, 0) X(key_in_box, 0) X(blocked, 0) X(checks_object, 0) X(tile_size, 0)
// clang-format on
#define AS_FIELD(name, value) int32_t name;
#define AS_SETTING(name, value) {#name, value},
#define READ(name, value) p.name = (int32_t)*values++;

typedef struct {
    PARAMETERS(AS_FIELD)
} Parameters;

static bool within(int value, int low, int high) {
    return value >= low && value <= high;
}

static const char *check(const Parameters *p) {
    if (!within(p->level, 0, NUM_LEVELS - 1)) return "there is no such level";
    if (p->width > MAX_SIDE || p->height > MAX_SIDE)
        return "the grid's size must be at most 31 by 31";
    int least = LEVELS[p->level]->min_side;
    if (p->width < least || p->height < least) return "size is too small for this level";
    if (p->max_steps < 1) return "max_steps must be from 1 to 2**31 - 1";
    if (p->view_size && !(within(p->view_size, 3, MAX_SIDE) && p->view_size % 2)) {
        return "agent_view_size must be odd, and from 3 to 31";
    }
    if (p->tile_size && !(p->view_size && has_tiles(p->tile_size)))
        return "there are no such tiles";
    if (!within(p->start_direction, 0, 3)) return "agent_start_dir must be from 0 to 3";
    return p->letters < 0 || p->mission_bytes < 0 ? "a length is negative" : NULL;
}

static const char *init(void *state, const double *values) {
    for (size_t k = 0; k < sizeof(Parameters) / sizeof(int32_t); k++) {
        double value = values[k];
        if (!(value >= -INT32_MAX && value <= INT32_MAX) || value != (int32_t)value) {
            return "sizes, counts, places and max_steps must be whole numbers below 2**31";
        }
    }
    Parameters p;
    PARAMETERS(READ)
    const char *problem = check(&p);
    if (problem) return problem;
    World *world = state;
    world->width = p.width, world->height = p.height, world->max_steps = p.max_steps;
    world->view_size = p.view_size, world->see_through = p.see_through;
    world->shows_direction = p.direction_bytes, world->shows_image = p.image_bytes;
    world->tile_size = p.tile_size;
    world->letters = p.letters, world->mission_bytes = p.mission_bytes;
    world->keywords = (Keywords){
        .start = {p.start_x, p.start_y},
        .goal = {p.goal_x, p.goal_y},
        .start_direction = p.start_direction,
        .count = p.count,
        .most_rooms = p.most_rooms,
        .room_size = p.room_size,
        .lava_row = p.lava_row,
        .object_type = p.object_type,
        .random_length = p.random_length,
        .key_in_box = p.key_in_box,
        .blocked = p.blocked,
        .checks_object = p.checks_object,
    };
    if ((p.image_bytes && (size_t)p.image_bytes != image_bytes(world)) ||
        (p.direction_bytes && p.direction_bytes != sizeof(int64_t))) {
        return "the observation space is not the one that the port would fill";
    }
    const Level *level = LEVELS[p.level];
    world->level = p.level;
    return level->check ? level->check(world) : NULL;
}

/* The leaves' sizes are among the parameters: see `PortInstance.choose_leaves`. */
VECENV_EXPORT const vecenv_port vecenv_minigrid = {
    .abi = VECENV_ABI,
    .state_bytes = sizeof(World),
    .observations =
        (const vecenv_leaf[]){
            {"direction", "int64", 0}, {"image", "uint8", 0}, {"mission", "bytes", 0}, {0}},
    .actions = (const vecenv_leaf[]){{"", "int64", 8}, {0}},
    .parameters = (const vecenv_setting[]){PARAMETERS(AS_SETTING){0}},
    .init = init,
    .reset = reset,
    .step = step,
};

VECENV_EXPORT const StateField vecenv_minigrid_fields[] = {
    STATE_FIELD(World, agent, "int32"),
    STATE_FIELD(World, direction, "int32"),
    STATE_FIELD(World, carried, "uint8"),
    STATE_FIELD(World, cells, "uint8"),
    {0},
};
