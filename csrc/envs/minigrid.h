/* A MiniGrid world, shared by its rules (minigrid.c) and its levels (minigrid_levels.c). */
#ifndef VECENV_MINIGRID_H
#define VECENV_MINIGRID_H

#include <stdbool.h>
#include <vecenv.h>

#define MAX_SIZE 31

/* The numbers are those of MiniGrid's observations. */
enum { EMPTY = 1, WALL = 2, DOOR = 4, KEY = 5, BALL = 6, GOAL = 8, LAVA = 9 };
enum { RED = 0, GREEN = 1, YELLOW = 4, GREY = 5 };
enum { OPEN, CLOSED, LOCKED };

/* The first three bytes are what the agent sees. */
typedef struct {
    _Alignas(4) uint8_t type;
    uint8_t colour, state;
    bool opaque;
} Cell;

#define NOTHING ((Cell){EMPTY, 0, 0, false})

/* In the order of LEVELS in vecenv/native/minigrid.py. */
typedef enum { EMPTY_ROOM, LAVA_GAP, DOOR_KEY, CROSSING, FOUR_ROOMS, MEMORY, NUM_LEVELS } Level;

/* A place is `y * size + x`. vecenv/native/minigrid.py reads up to `carried`, and `cells`. */
typedef struct {
    int32_t agent, direction;
    Cell carried;
    int32_t size, steps, max_steps;
    Level level;
    int32_t start, start_direction; /* EMPTY_ROOM: where the agent begins; 0 for anywhere */
    int32_t crossings;              /* CROSSING */
    bool walled;                    /* CROSSING: walls instead of lava */
    bool random_length;             /* MEMORY */
    int32_t success, failure;       /* MEMORY: the places that end an episode; else 0 */
    _Alignas(64) Cell cells[MAX_SIZE * MAX_SIZE];
} World;

_Static_assert(offsetof(World, cells) == 64, "vecenv/native/minigrid.py reads the cells there");

/* Why this world's level cannot be built at its size, or NULL. */
const char *check_level(const World *world);
/* Fill `cells`, within an unbroken outer wall, and place the agent. */
void build_level(World *world, vecenv_rng *rng);

#endif
