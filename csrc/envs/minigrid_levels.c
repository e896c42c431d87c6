/* MiniGrid's levels. Each makes the draws that the original makes, in the same order: that is what
 * gives a seed the same levels. So no two draws may share an expression, whose order C leaves open.
 */
#include "minigrid.h"

#define A_WALL ((Cell){WALL, GREY, 0, true})
#define A_GOAL ((Cell){GOAL, GREEN, 0, false})
#define SOME_LAVA ((Cell){LAVA, RED, 0, false})

static int place(const World *world, int x, int y) {
    return y * world->size + x;
}

/* A rectangle, both corners included. */
static void fill(World *world, int x0, int y0, int x1, int y1, Cell cell) {
    for (int y = y0; y <= y1; y++) {
        for (int x = x0; x <= x1; x++) world->cells[place(world, x, y)] = cell;
    }
}

static void put(World *world, int x, int y, Cell cell) {
    world->cells[place(world, x, y)] = cell;
}

/* A random empty place left of `x_end`, other than the agent's. */
static int vacancy(World *world, vecenv_rng *rng, int x_end) {
    for (;;) {
        int x = vecenv_integers(rng, 0, x_end);
        int found = place(world, x, vecenv_integers(rng, 0, world->size));
        if (world->cells[found].type == EMPTY && found != world->agent) return found;
    }
}

static void drop_agent(World *world, vecenv_rng *rng, int x_end) {
    world->agent = 0;
    world->agent = vacancy(world, rng, x_end);
    world->direction = vecenv_integers(rng, 0, 4);
}

static void empty_room(World *world, vecenv_rng *rng) {
    world->agent = world->start;
    world->direction = world->start_direction;
    if (!world->start) drop_agent(world, rng, world->size);
}

static void lava_gap(World *world, vecenv_rng *rng) {
    int x = vecenv_integers(rng, 2, world->size - 2);
    fill(world, x, 1, x, world->size - 2, SOME_LAVA);
    put(world, x, vecenv_integers(rng, 1, world->size - 1), NOTHING);
}

static void door_key(World *world, vecenv_rng *rng) {
    int x = vecenv_integers(rng, 2, world->size - 2);
    fill(world, x, 1, x, world->size - 2, A_WALL);
    drop_agent(world, rng, x);
    put(world, x, vecenv_integers(rng, 1, world->size - 2), (Cell){DOOR, YELLOW, LOCKED, true});
    world->cells[vacancy(world, rng, x)] = (Cell){KEY, YELLOW, 0, false};
}

/* Rivers run along even lines. Then a random staircase of openings leads to the goal. */
static void crossing(World *world, vecenv_rng *rng) {
    int last = world->size - 1, lines = last / 2 - 1;
    int rivers[MAX_SIZE]; /* the first `lines` are columns, the rest rows */
    for (int k = 0; k < 2 * lines; k++) rivers[k] = k;
    vecenv_shuffle(rng, rivers, 2 * lines);
    uint32_t chosen = 0;
    for (int k = 0; k < world->crossings && k < 2 * lines; k++) chosen |= 1u << rivers[k];

    /* For x and for y: the rooms' edges, in order. */
    int edges[2][MAX_SIZE] = {{0}}, counts[2] = {0}, path[MAX_SIZE], length = 0;
    Cell obstacle = world->walled ? A_WALL : SOME_LAVA;
    for (int axis = 0; axis < 2; axis++) {
        for (int k = 0; k < lines; k++) {
            if (!(chosen >> (axis * lines + k) & 1)) continue;
            int at = edges[axis][++counts[axis]] = 2 + 2 * k;
            if (axis) {
                fill(world, 1, at, last - 1, at, obstacle);
            } else {
                fill(world, at, 1, at, last - 1, obstacle);
            }
            path[length++] = axis;
        }
        edges[axis][counts[axis] + 1] = last;
    }
    vecenv_shuffle(rng, path, length);
    int room[2] = {0};
    for (int k = 0; k < length; k++) {
        int axis = path[k], other = !axis, opening[2];
        const int *sides = &edges[other][room[other]];
        opening[other] = vecenv_integers(rng, sides[0] + 1, sides[1]);
        opening[axis] = edges[axis][++room[axis]];
        put(world, opening[0], opening[1], NOTHING);
    }
}

static void four_rooms(World *world, vecenv_rng *rng) {
    int middle = world->size / 2, last = world->size - 1;
    fill(world, middle, 0, middle, last, A_WALL);
    fill(world, 0, middle, last, middle, A_WALL);
    put(world, middle, vecenv_integers(rng, 1, middle), NOTHING);
    put(world, vecenv_integers(rng, 1, middle), middle, NOTHING);
    put(world, vecenv_integers(rng, middle + 1, last), middle, NOTHING);
    put(world, middle, vecenv_integers(rng, middle + 1, last), NOTHING);
    drop_agent(world, rng, world->size);
    world->cells[vacancy(world, rng, world->size)] = A_GOAL;
}

/* A room with a cue, a hallway, and a fork with one object at each end. */
static void memory(World *world, vecenv_rng *rng) {
    int middle = world->size / 2, last = world->size - 1;
    int end = world->random_length ? vecenv_integers(rng, 4, last - 1) : last - 2;
    for (int side = -1; side <= 1; side += 2) {
        fill(world, 1, middle + 2 * side, 4, middle + 2 * side, A_WALL);
        fill(world, 4, middle + side, end, middle + side, A_WALL);
    }
    fill(world, end, 0, end, last, A_WALL);
    put(world, end, middle, NOTHING);
    fill(world, end + 2, 0, end + 2, last, A_WALL);
    world->agent = place(world, vecenv_integers(rng, 1, end + 1), middle);

    const Cell objects[] = {{KEY, GREEN, 0, false}, {BALL, GREEN, 0, false}};
    int cue = vecenv_integers(rng, 0, 2);
    int lower = vecenv_integers(rng, 0, 2);
    put(world, 1, middle - 1, objects[cue]);
    put(world, end + 1, middle - 2, objects[!lower]);
    put(world, end + 1, middle + 2, objects[lower]);
    int towards_match = cue == lower ? 1 : -1;
    world->success = place(world, end + 1, middle + towards_match);
    world->failure = place(world, end + 1, middle - towards_match);
}

static const struct {
    void (*build)(World *, vecenv_rng *);
    bool goal_in_corner, odd;
    int smallest;
} LEVELS[NUM_LEVELS] = {
    [EMPTY_ROOM] = {empty_room, true, false, 4}, [LAVA_GAP] = {lava_gap, true, false, 5},
    [DOOR_KEY] = {door_key, true, false, 5},     [CROSSING] = {crossing, true, true, 5},
    [FOUR_ROOMS] = {four_rooms, false, true, 5}, [MEMORY] = {memory, false, true, 7},
};

const char *check_level(const World *world) {
    if (world->size < LEVELS[world->level].smallest) return "size is too small for this level";
    return LEVELS[world->level].odd && world->size % 2 == 0 ? "size must be odd for this level"
                                                            : NULL;
}

void build_level(World *world, vecenv_rng *rng) {
    int last = world->size - 1;
    fill(world, 0, 0, last, last, A_WALL);
    fill(world, 1, 1, last - 1, last - 1, NOTHING);
    if (LEVELS[world->level].goal_in_corner) put(world, last - 1, last - 1, A_GOAL);
    world->agent = place(world, 1, 1);
    world->direction = 0;
    LEVELS[world->level].build(world, rng);
}
