/* MiniGrid as one vecenv_port. Its parameters choose the level and the form of the observation. */
#include "port.h"

#include "envs/shipped.h"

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

static const char *step(const vecenv_batch *batch) {
    for (size_t env = 0; env < batch->count; env++) {
        World *world = VECENV_AT(World, batch->states, env);
        if (!world->is_built) return "the last reset failed";
        int action = (int)*VECENV_AT(int64_t, batch->actions[0], env);
        Outcome outcome = LEVELS[world->level]->step(world, action, batch->rngs[env]);
        end_step(batch, env, world, world->mission, outcome);
    }
    return NULL;
}

static const char *reset(const vecenv_batch *batch, size_t env, const double *options) {
    (void)options;
    World *world = VECENV_AT(World, batch->states, env);
    if (!world->width) return "the world has no level";
    clear_world(world);
    LEVELS[world->level]->build(world, batch->rngs[env]);
    world->is_built = !world->problem;
    if (world->problem) return world->problem;
    begin_episode(batch, env, world, world->mission); /* Python has checked that it fits */
    return NULL;
}

// clang-format off
#define LEVEL_PARAMETERS(X)                                                                        \
    X(start_x, -1) X(start_y, -1) X(start_direction, 0) X(goal_x, -1) X(goal_y, -1)                \
    X(count, 0) X(most_rooms, 0) X(room_size, 0) X(lava_row, 0) X(object_type, 0)                  \
    X(random_length, 0) X(key_in_box, 0) X(blocked, 0) X(checks_object, 0)
// clang-format on

static const char *init(void *state, const double *values) {
    World *world = state;
    struct {
        LEVEL_PARAMETERS(AS_FIELD)
    } p;
    const char *problem = read_whole_numbers(values + NUM_WORLD_PARAMETERS, &p, sizeof p);
    if (problem || (problem = init_world(world, values, NUM_LEVELS))) return problem;
    const Level *level = LEVELS[world->level];
    if (world->width < level->min_side || world->height < level->min_side)
        return "size is too small for this level";
    if (p.start_direction < 0 || p.start_direction > 3)
        return "agent_start_dir must be from 0 to 3";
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
    return level->check ? level->check(world) : NULL;
}

VECENV_EXPORT const vecenv_port vecenv_minigrid = {
    .abi = VECENV_ABI,
    .state_bytes = sizeof(World),
    .observations = (const vecenv_leaf[]){WORLD_OBSERVATIONS, {0}},
    .actions = (const vecenv_leaf[]){{"", "int64", 8}, {0}},
    .parameters =
        (const vecenv_setting[]){WORLD_PARAMETERS(AS_SETTING) LEVEL_PARAMETERS(AS_SETTING){0}},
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
