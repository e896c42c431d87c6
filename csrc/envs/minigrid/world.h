/* A MiniGrid world, and what its levels are built from.
 *
 * "The original" is the minigrid package. Each level makes the random draws that the original
 * makes, in the same order: that is what gives a seed the same episodes. So no two draws may share
 * an expression, whose order C leaves open.
 */
#ifndef VECENV_MINIGRID_WORLD_H
#define VECENV_MINIGRID_WORLD_H

#include <stdbool.h>
#include <stdlib.h>
#include <vecenv.h>

enum { MAX_SIDE = 31, MAX_OBSTACLES = MAX_SIDE / 2 + 1, MAX_PHRASES = 10, MAX_MISSION = 127 };
/* Where the original would draw for ever, a level gives up after this many tries. */
enum { MAX_TRIES = 1000000 };
enum { MAX_TILE_SIZE = 64 };

/* The numbers are those of MiniGrid's observations and actions. */
enum { EMPTY = 1, WALL = 2, DOOR = 4, KEY = 5, BALL = 6, BOX = 7, GOAL = 8, LAVA = 9, AGENT = 10 };
enum { RED, GREEN, BLUE, PURPLE, YELLOW, GREY, NUM_COLOURS };
enum { OPEN, CLOSED, LOCKED, NUM_DOOR_STATES };
enum { EAST, SOUTH, WEST, NORTH };
enum { LEFT, RIGHT, FORWARD, PICK_UP, DROP, TOGGLE, DONE };

/* The first three bytes are what the agent sees. */
typedef struct {
    _Alignas(4) uint8_t type;
    uint8_t colour, state;
    uint8_t opaque : 1;
    uint8_t wanted : 1;                    /* the very object that the mission names */
    uint8_t holds_key : 1, key_colour : 3; /* of a box */
} Cell;

#define NOTHING ((Cell){.type = EMPTY})
#define A_WALL ((Cell){.type = WALL, .colour = GREY, .opaque = true})
#define A_GOAL ((Cell){.type = GOAL, .colour = GREEN})
#define SOME_LAVA ((Cell){.type = LAVA, .colour = RED})

static inline Cell object(int type, int colour) {
    return (Cell){.type = type, .colour = colour};
}
static inline Cell door(int colour, int state) {
    return (Cell){.type = DOOR, .colour = colour, .state = state, .opaque = state != OPEN};
}

typedef struct {
    int32_t x, y;
} Point;

#define NOWHERE ((Point){-1, -1})

/* A rectangle, by its top left cell. */
typedef struct {
    int x, y, width, height;
} Area;

/* The keywords of the levels. Each reads its own. */
typedef struct {
    Point start, goal; /* NOWHERE for a random place */
    int32_t start_direction;
    int32_t count;       /* of crossings, obstacles, objects or quarters; the fewest rooms */
    int32_t most_rooms;  /* MultiRoom */
    int32_t room_size;   /* with its walls; in MultiRoom, the largest */
    int32_t lava_row;    /* DistShift */
    int32_t object_type; /* KeyCorridor's target, or what LavaGap and Crossing put in the way */
    int32_t random_length, key_in_box, blocked;
    int32_t checks_object; /* GoToObject and PutNear: it must still be there, as in their v1 */
} Keywords;

typedef enum { PLAYING, WON, LOST, CRASHED } Outcome;

typedef struct World World;

typedef struct {
    const char *name;
    int min_side;
    /* Why the world's keywords do not suit the level, or NULL. It may be NULL itself. */
    const char *(*check)(const World *world);
    /* Fill a grid that has only its outer wall, place the agent, and set the mission. */
    void (*build)(World *world, vecenv_rng *rng);
    /* `act`, or a function that adds the level's own rules to it. */
    Outcome (*step)(World *world, int action, vecenv_rng *rng);
} Level;

/* What every step reads comes first, in one cache line. It holds no pointer between two calls of
 * the port, so that a snapshot can be restored in another process. */
struct World {
    const char *problem; /* during a reset: why the level cannot be built */
    int32_t level;       /* its place in port.c's list */
    bool is_built;
    Point agent;
    int32_t direction;
    Cell carried;
    int32_t width, height, steps, max_steps;
    int32_t view_size; /* 0 for the whole grid */
    bool see_through, shows_direction, shows_image;
    uint8_t tile_size; /* a cell's side in pixels, or 0 if the image holds ids */
    int32_t letters;   /* of the mission, one-hot after the image, as FlatObsWrapper gives them */
    /* Row by row, within a border of wall, which is what the agent sees beyond the edge. A row's
     * right border is the next one's left. */
    _Alignas(64) Cell cells[(MAX_SIDE + 2) * (MAX_SIDE + 1) + 1];
    Point success, failure; /* places that a level's rules look at */
    Cell target, landmark;  /* the kinds of object that the mission names */
    Point obstacles[MAX_OBSTACLES];
    Keywords keywords;
    int32_t mission_bytes;
    char mission[MAX_MISSION + 1];
};

/* x may be from -1 to the width, and y likewise. */
static inline int index_of(const World *world, int x, int y) {
    return (y + 1) * (world->width + 1) + x + 1;
}
static inline Cell *cell_at(World *world, Point at) {
    return &world->cells[index_of(world, at.x, at.y)];
}
static inline void put(World *world, int x, int y, Cell cell) {
    world->cells[index_of(world, x, y)] = cell;
}
static inline Point towards(Point from, int direction) {
    static const int dx[] = {1, 0, -1, 0}, dy[] = {0, 1, 0, -1};
    return (Point){from.x + dx[direction], from.y + dy[direction]};
}
static inline int opposite(int direction) {
    return (direction + 2) % 4;
}
static inline Point front_of(const World *world) {
    return towards(world->agent, world->direction);
}
static inline int distance(Point a, Point b) {
    return abs(a.x - b.x) + abs(a.y - b.y);
}
static inline bool same_place(Point a, Point b) {
    return a.x == b.x && a.y == b.y;
}
static inline bool is_inside_walls(const World *world, Point at) {
    return at.x > 0 && at.x < world->width - 1 && at.y > 0 && at.y < world->height - 1;
}
static inline bool same_kind(Cell a, Cell b) {
    return a.type == b.type && a.colour == b.colour;
}
/* A bit of its own for each colour of key, ball and box. */
static inline uint32_t kind_bit(Cell cell) {
    return 1u << ((cell.type - KEY) * NUM_COLOURS + cell.colour);
}
static inline Area whole_grid(const World *world) {
    return (Area){0, 0, world->width, world->height};
}

/* The mission is these strings joined, of which there must be fewer than MAX_PHRASES. */
#define SET_MISSION(world, ...) set_mission(world, (const char *[MAX_PHRASES]){__VA_ARGS__})

/* ---- rules.c ---- */

/* What every level does with an action. */
Outcome act(World *world, int action, vecenv_rng *rng);

/* ---- observe.c ---- */

size_t image_bytes(const World *world);
void write_image(const World *world, const char *mission, uint8_t *image);

/* ---- pixels.c ---- */

bool has_tiles(int size);
/* From the view's ids, as `write_image` would give them. */
void draw_view(const World *world, const uint8_t *cells, uint8_t *pixels);

/* ---- building.c ---- */

/* A function that finds no place sets the world's `problem` to this, and still returns a place. */
#define NO_FREE_PLACE "the grid has no room for all of the level's objects: make it larger"

/* In the order of their names, which is the one that the original draws from. */
extern const uint8_t SORTED_COLOURS[NUM_COLOURS];

const char *colour_name(Cell cell);
const char *type_name(Cell cell);
void set_mission(World *world, const char *const phrases[MAX_PHRASES]);

void fill(World *world, int x0, int y0, int x1, int y1, Cell cell); /* both corners included */
void put_walls(World *world, Area area);

int random_colour(vecenv_rng *rng);
int random_colour_except(vecenv_rng *rng, unsigned used); /* a bit for each colour */
void different_colours(vecenv_rng *rng, int *colours, int count);
Cell random_object(vecenv_rng *rng, int types); /* of the first `types` of key, ball and box */

/* One try at a place in `area` that is empty and not the agent's. */
static inline bool try_place(World *world, vecenv_rng *rng, Area area, Point *found) {
    found->x = vecenv_integers(rng, area.x, area.x + area.width);
    found->y = vecenv_integers(rng, area.y, area.y + area.height);
    return cell_at(world, *found)->type == EMPTY && !same_place(*found, world->agent);
}
/* Put `cell` at such a place. `suits`, if given, may turn one down. */
Point place_where(World *world, vecenv_rng *rng, Area area, Cell cell,
                  bool (*suits)(const World *, Point));
Point place(World *world, vecenv_rng *rng, Area area, Cell cell);
void place_agent(World *world, vecenv_rng *rng, Area area);
/* At the `start` of its keywords, or else anywhere. */
void start_agent(World *world, vecenv_rng *rng);
/* A level's `check`, where `start` and `goal` are cells. */
const char *check_places(const World *world);

/* ---- The levels, by their files ---- */

/* obstacles.c */
extern const Level EMPTY_ROOM, LAVA_GAP, CROSSING, MAZE, DIST_SHIFT, DYNAMIC_OBSTACLES;
/* doors.c */
extern const Level DOOR_KEY, RED_BLUE_DOORS, LOCKED_ROOM;
/* missions.c */
extern const Level FETCH, GO_TO_DOOR, GO_TO_OBJECT, PUT_NEAR;
/* rooms.c */
extern const Level FOUR_ROOMS, PLAYGROUND, MULTI_ROOM;
/* memory.c */
extern const Level MEMORY;
/* unlock.c */
extern const Level UNLOCK, UNLOCK_PICKUP, BLOCKED_UNLOCK_PICKUP, KEY_CORRIDOR;
/* obstructed_maze.c */
extern const Level MAZE_ONE_DOOR, MAZE_FULL, MAZE_FULL_V1;

#endif
