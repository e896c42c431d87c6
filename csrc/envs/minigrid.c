/* The rules of MiniGrid: moving, carrying, doors, rewards, and the agent's view. */
#include "minigrid.h"

#include <string.h>

#define VIEW 7

enum { LEFT, RIGHT, FORWARD, PICK_UP, DROP, TOGGLE };
enum { DIRECTION, IMAGE };

static const int DX[] = {1, 0, -1, 0}, DY[] = {0, 1, 0, -1};

static int clamp(int value, int highest) {
    return value < 0 ? 0 : value > highest ? highest : value;
}

/* The bits of `lit`, and those beside them. */
static unsigned widen(unsigned lit) {
    return (lit | lit << 1 | lit >> 1) & ((1u << VIEW) - 1);
}

/* The image is [across][ahead][3], with the agent at [VIEW / 2][VIEW - 1], facing towards 0. */
static void draw_view(const World *world, uint8_t *image) {
    int size = world->size, x = world->agent % size, y = world->agent / size;
    int dx = DX[world->direction], dy = DY[world->direction];
    /* Beyond the edge the agent sees wall, and so does a coordinate that is held at the edge. */
    int across[VIEW];
    for (int i = 0; i < VIEW; i++) {
        int side = i - VIEW / 2;
        across[i] = dx ? clamp(y + dx * side, size - 1) * size : clamp(x - dy * side, size - 1);
    }
    memset(image, 0, VIEW * VIEW * 3); /* unseen */
    bool see_through = world->level == EMPTY_ROOM;
    /* Light spreads along a row through clear cells, and from those to the three cells beyond. */
    unsigned seen = 1u << VIEW / 2;
    for (int ahead = 0; ahead < VIEW && seen; ahead++) {
        const Cell *row = world->cells + (dx ? clamp(x + dx * ahead, size - 1)
                                             : clamp(y + dy * ahead, size - 1) * size);
        unsigned clear = 0, lit, beyond;
        for (int i = 0; i < VIEW; i++)
            clear |= (unsigned)(see_through | !row[across[i]].opaque) << i;
        do {
            lit = seen & clear;
            seen |= beyond = widen(lit);
        } while ((seen & clear) != lit);
        for (; seen; seen &= seen - 1) {
            int i = __builtin_ctz(seen);
            memcpy(image + (i * VIEW + VIEW - 1 - ahead) * 3, &row[across[i]], 3);
        }
        seen = beyond;
    }
    memcpy(image + (VIEW / 2 * VIEW + VIEW - 1) * 3, &world->carried, 3);
}

static void observe(const vecenv_batch *batch, size_t env) {
    const World *world = VECENV_AT(World, batch->states, env);
    *VECENV_AT(int64_t, batch->obs[DIRECTION], env) = world->direction;
    draw_view(world, VECENV_AT(uint8_t, batch->obs[IMAGE], env));
}

static void toggle(Cell *door, Cell carried) {
    if (door->state == LOCKED && !(carried.type == KEY && carried.colour == door->colour)) return;
    door->opaque = door->state == OPEN;
    door->state = door->opaque ? CLOSED : OPEN;
}

static void act(World *world, int64_t action) {
    int front = world->agent + DX[world->direction] + DY[world->direction] * world->size;
    Cell *cell = &world->cells[front];
    bool portable = cell->type == KEY || cell->type == BALL;
    if (action == PICK_UP && world->level == MEMORY) action = TOGGLE;
    switch (action) {
    case LEFT: world->direction = (world->direction + 3) % 4; break;
    case RIGHT: world->direction = (world->direction + 1) % 4; break;
    case FORWARD:
        if (!cell->opaque && !portable) world->agent = front;
        break;
    case PICK_UP:
        if (portable && world->carried.type == EMPTY) world->carried = *cell, *cell = NOTHING;
        break;
    case DROP:
        if (cell->type == EMPTY) *cell = world->carried, world->carried = NOTHING;
        break;
    case TOGGLE:
        if (cell->type == DOOR) toggle(cell, world->carried);
        break;
    }
}

static const char *step(const vecenv_batch *batch) {
    for (size_t env = 0; env < batch->count; env++) {
        World *world = VECENV_AT(World, batch->states, env);
        int before = world->agent;
        act(world, *VECENV_AT(int64_t, batch->actions[0], env));
        world->steps++;
        int entered = world->agent == before ? EMPTY : world->cells[world->agent].type;
        bool won = entered == GOAL || world->agent == world->success;
        if (won) batch->rewards[env] = 1 - 0.9 * ((double)world->steps / world->max_steps);
        batch->terminated[env] = won || entered == LAVA || world->agent == world->failure;
        batch->truncated[env] = world->steps >= world->max_steps;
        observe(batch, env);
    }
    return NULL;
}

static const char *reset(const vecenv_batch *batch, size_t env, const double *options) {
    (void)options;
    World *world = VECENV_AT(World, batch->states, env);
    if (!world->size) return "the world has no size";
    world->steps = 0;
    world->carried = NOTHING;
    build_level(world, batch->rngs[env]);
    observe(batch, env);
    return NULL;
}

enum {
    LEVEL,
    SIZE,
    MAX_STEPS,
    START_X,
    START_Y,
    START_DIRECTION,
    CROSSINGS,
    WALLED,
    RANDOM_LENGTH
};

static bool within(double value, int low, int high) {
    return value >= low && value <= high && value == (int)value;
}

static const char *init(void *state, const double *p) {
    if (!within(p[LEVEL], 0, NUM_LEVELS - 1)) return "there is no such level";
    if (!within(p[SIZE], 4, MAX_SIZE)) return "size must be from 4 to 31";
    if (!within(p[MAX_STEPS], 1, INT32_MAX)) return "max_steps must be from 1 to 2**31 - 1";
    if (!within(p[CROSSINGS], 0, INT32_MAX)) return "num_crossings must be 0 or more";
    if (!within(p[START_DIRECTION], 0, 3)) return "agent_start_dir must be from 0 to 3";
    int size = (int)p[SIZE];
    bool anywhere = p[START_X] == -1 && p[START_Y] == -1;
    if (!anywhere && !(within(p[START_X], 1, size - 2) && within(p[START_Y], 1, size - 2))) {
        return "agent_start_pos must be inside the walls";
    }
    World world = {
        .size = size,
        .max_steps = (int32_t)p[MAX_STEPS],
        .level = (Level)p[LEVEL],
        .start = anywhere ? 0 : (int)(p[START_Y] * size + p[START_X]),
        .start_direction = (int32_t)p[START_DIRECTION],
        .crossings = (int32_t)p[CROSSINGS],
        .walled = p[WALLED],
        .random_length = p[RANDOM_LENGTH],
    };
    const char *problem = check_level(&world);
    if (!problem) memcpy(state, &world, offsetof(World, cells));
    return problem;
}

VECENV_EXPORT const vecenv_port vecenv_minigrid = {
    .abi = VECENV_ABI,
    .state_bytes = sizeof(World),
    .observations =
        (const vecenv_leaf[]){{"direction", "int64", 8}, {"image", "uint8", VIEW * VIEW * 3}, {0}},
    .actions = (const vecenv_leaf[]){{"", "int64", 8}, {0}},
    .parameters = (const vecenv_setting[]){{"level", 0},
                                           {"size", 8},
                                           {"max_steps", 100},
                                           {"start_x", -1},
                                           {"start_y", -1},
                                           {"start_direction", 0},
                                           {"crossings", 0},
                                           {"walled", 0},
                                           {"random_length", 0},
                                           {0}},
    .init = init,
    .reset = reset,
    .step = step,
};
