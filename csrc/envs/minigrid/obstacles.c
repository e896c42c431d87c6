/* One room, with a goal in a corner and perhaps something in the way. */
#include "world.h"

#define GET_TO_THE_GOAL "get to the green goal square"

static void put_goal_in_corner(World *world) {
    put(world, world->width - 2, world->height - 2, A_GOAL);
}

static void empty_room(World *world, vecenv_rng *rng) {
    put_goal_in_corner(world);
    start_agent(world, rng);
    SET_MISSION(world, GET_TO_THE_GOAL);
}

const Level EMPTY_ROOM = {"Empty", 4, check_places, empty_room, act};

/* Begins a level with lava or walls between opposite corners, and gives one cell of those. */
static Cell begin_with_barrier(World *world) {
    bool lava = world->keywords.object_type == LAVA;
    put_goal_in_corner(world);
    world->agent = (Point){1, 1};
    world->direction = EAST;
    SET_MISSION(world, lava ? "avoid the lava and " : "find the opening and ", GET_TO_THE_GOAL);
    return lava ? SOME_LAVA : A_WALL;
}

static void lava_gap(World *world, vecenv_rng *rng) {
    Cell barrier = begin_with_barrier(world);
    int x = vecenv_integers(rng, 2, world->width - 2);
    fill(world, x, 1, x, world->height - 2, barrier);
    put(world, x, vecenv_integers(rng, 1, world->height - 1), NOTHING);
}

const Level LAVA_GAP = {"LavaGap", 5, NULL, lava_gap, act};

/* The barriers beside a maze's passages that are yet to be tried, oldest first. */
typedef struct {
    int count;
    Point places[MAX_SIDE * MAX_SIDE];
} Frontier;

static void add_to_frontier(World *world, Frontier *frontier, Point at) {
    if (!is_inside_walls(world, at) || cell_at(world, at)->type == EMPTY) return;
    for (int k = 0; k < frontier->count; k++) {
        if (same_place(frontier->places[k], at)) return;
    }
    frontier->places[frontier->count++] = at;
}

/* A barrier is dug out if it touches just one passage, so the maze has no loops. */
static void try_to_dig(World *world, Frontier *frontier, Point at) {
    /* By the side on which that passage lies: the order in which the other three are added. */
    static const int ONWARD[4][3] = {[EAST] = {NORTH, SOUTH, WEST},
                                     [SOUTH] = {NORTH, WEST, EAST},
                                     [WEST] = {EAST, SOUTH, NORTH},
                                     [NORTH] = {SOUTH, WEST, EAST}};
    int passages = 0, from = 0;
    for (int side = 0; side < 4; side++) {
        if (cell_at(world, towards(at, side))->type == EMPTY) {
            passages++;
            from = side;
        }
    }
    if (passages != 1) return;
    *cell_at(world, at) = NOTHING;
    for (int k = 0; k < 3; k++) add_to_frontier(world, frontier, towards(at, ONWARD[from][k]));
}

/* One of a column's passages, which are counted from `first` on. A finished maze has some. */
static Point random_passage(World *world, vecenv_rng *rng, Point first, int direction) {
    Point found[MAX_SIDE] = {first};
    int count = 0;
    for (Point at = first; at.y > 0 && at.y < world->height - 1; at = towards(at, direction)) {
        if (cell_at(world, at)->type == EMPTY) found[count++] = at;
    }
    return found[vecenv_integers(rng, 0, count)];
}

/* Prim's algorithm, from a random cell. The agent starts on the left, and the goal is on the
 * right. */
static void maze(World *world, vecenv_rng *rng) {
    const int last = world->width - 2;
    fill(world, 1, 1, last, last, begin_with_barrier(world));
    Point start;
    start.x = vecenv_integers(rng, 1, last + 1);
    start.y = vecenv_integers(rng, 1, last + 1);
    *cell_at(world, start) = NOTHING;
    Frontier frontier = {0};
    static const int SIDES[] = {WEST, NORTH, SOUTH, EAST};
    for (int k = 0; k < 4; k++) add_to_frontier(world, &frontier, towards(start, SIDES[k]));
    while (frontier.count) {
        const int chosen = vecenv_integers(rng, 0, frontier.count);
        const Point at = frontier.places[chosen];
        frontier.count--;
        for (int k = chosen; k < frontier.count; k++) frontier.places[k] = frontier.places[k + 1];
        try_to_dig(world, &frontier, at);
    }
    world->agent = random_passage(world, rng, (Point){1, 1}, SOUTH);
    *cell_at(world, random_passage(world, rng, (Point){last, last}, NORTH)) = A_GOAL;
}

const Level MAZE = {"Maze", 5, NULL, maze, act};

/* Rivers run along even lines. Then a random staircase of openings leads to the goal. */
static void crossing(World *world, vecenv_rng *rng) {
    Cell barrier = begin_with_barrier(world);
    int last = world->width - 1, lines = last / 2 - 1;
    int rivers[MAX_SIDE]; /* the first `lines` are columns, the rest rows */
    for (int k = 0; k < 2 * lines; k++) rivers[k] = k;
    vecenv_shuffle(rng, rivers, 2 * lines);
    uint32_t chosen = 0;
    for (int k = 0; k < world->keywords.count && k < 2 * lines; k++) chosen |= 1u << rivers[k];

    /* For x and for y: the rooms' edges, in order. */
    int edges[2][MAX_SIDE] = {{0}}, counts[2] = {0}, path[MAX_SIDE], length = 0;
    for (int axis = 0; axis < 2; axis++) {
        for (int k = 0; k < lines; k++) {
            if (!(chosen >> (axis * lines + k) & 1)) continue;
            int at = edges[axis][++counts[axis]] = 2 + 2 * k;
            if (axis) {
                fill(world, 1, at, last - 1, at, barrier);
            } else {
                fill(world, at, 1, at, last - 1, barrier);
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

static const char *check_crossing(const World *world) {
    if (world->keywords.count < 0) return "num_crossings must be 0 or more";
    return world->width % 2 ? NULL : "size must be odd for this level";
}

const Level CROSSING = {"Crossing", 5, check_crossing, crossing, act};

static void dist_shift(World *world, vecenv_rng *rng) {
    int row = world->keywords.lava_row;
    put(world, world->width - 2, 1, A_GOAL);
    fill(world, 3, 1, world->width - 4, 1, SOME_LAVA);
    fill(world, 3, row, world->width - 4, row, SOME_LAVA);
    start_agent(world, rng);
    SET_MISSION(world, GET_TO_THE_GOAL);
}

static const char *check_dist_shift(const World *world) {
    int row = world->keywords.lava_row;
    return row < 1 || row > world->height - 2 ? "strip2_row must be inside the walls"
                                              : check_places(world);
}

const Level DIST_SHIFT = {"DistShift", 3, check_dist_shift, dist_shift, act};

enum { OBSTACLE_TRIES = 101 }; /* the original's limit */

static void dynamic_obstacles(World *world, vecenv_rng *rng) {
    empty_room(world, rng);
    for (int k = 0; k < world->keywords.count; k++) {
        world->obstacles[k] = place(world, rng, whole_grid(world), object(BALL, BLUE));
    }
}

static void move_obstacle(World *world, vecenv_rng *rng, Point *at) {
    Point to;
    for (int tries = 0; tries < OBSTACLE_TRIES; tries++) {
        if (!try_place(world, rng, (Area){at->x - 1, at->y - 1, 3, 3}, &to)) continue;
        *cell_at(world, to) = *cell_at(world, *at);
        *cell_at(world, *at) = NOTHING;
        *at = to;
        return;
    }
}

/* Whether the way is blocked is decided before the obstacles move. */
static Outcome dodge(World *world, int action, vecenv_rng *rng) {
    int ahead = cell_at(world, front_of(world))->type;
    for (int k = 0; k < world->keywords.count; k++) move_obstacle(world, rng, &world->obstacles[k]);
    Outcome outcome = act(world, action > FORWARD ? LEFT : action, rng);
    return action == FORWARD && ahead != EMPTY && ahead != GOAL ? CRASHED : outcome;
}

static const char *check_dynamic_obstacles(const World *world) {
    return world->keywords.count > MAX_OBSTACLES ? "n_obstacles must be at most 16"
                                                 : check_places(world);
}

const Level DYNAMIC_OBSTACLES = {"DynamicObstacles", 4, check_dynamic_obstacles, dynamic_obstacles,
                                 dodge};
