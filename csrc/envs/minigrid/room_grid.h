/* Square rooms in rows and columns, which share their walls. A room is a Point: column and row. */
#ifndef VECENV_MINIGRID_ROOM_GRID_H
#define VECENV_MINIGRID_ROOM_GRID_H

#include "world.h"

#include <setjmp.h>

enum { MAX_ROOMS_A_SIDE = MAX_SIDE / 2 };

typedef struct {
    Point door_places[2]; /* where a door would be in its east and its south wall */
    bool open[2];         /* there is a door there, or no wall */
    bool locked;
} Room;

/* It lasts only while the level is built. */
typedef struct {
    World *world;
    vecenv_rng *rng;
    /* Where to go when a step below gives up, as the original's exception does. Without it, the
     * step sets the world's `problem` and returns. */
    jmp_buf *start_again;
    int columns, rows;
    Room rooms[MAX_ROOMS_A_SIDE][MAX_ROOMS_A_SIDE];
} RoomGrid;

/* Why the world is not a grid of at least this many rooms, or NULL. */
const char *check_room_grid(const World *world, int columns, int rows);
/* Put up the walls, and the agent in the middle for now. */
void begin_room_grid(RoomGrid *grid, World *world, vecenv_rng *rng);
Area area_of(const RoomGrid *grid, Point room); /* with its walls */
Point random_room(RoomGrid *grid);
/* Whether that side of the room is a whole wall, with another room behind it. */
bool can_add_door(RoomGrid *grid, Point room, int side);
Point add_door(RoomGrid *grid, Point room, int side, Cell cell);
/* The place of the door on that side, or NOWHERE if there is none. */
Point find_door(RoomGrid *grid, Point room, int side);
void remove_wall(RoomGrid *grid, Point room, int side); /* the east or the south one */
Point add_object(RoomGrid *grid, Point room, Cell cell);
/* It faces neither a door nor an object. */
void place_agent_in_room(RoomGrid *grid, Point room);
/* Add random doors between rooms that are not locked, until every room can be reached. */
void connect_all(RoomGrid *grid);
/* `colours` has a bit for each colour that no new door may have. */
void connect_all_except(RoomGrid *grid, unsigned colours);

/* Add the object that the mission is to pick up, and a Level's `step` that waits for that. */
void add_wanted_object(RoomGrid *grid, Point room, Cell cell);
Outcome pick_up_wanted(World *world, int action, vecenv_rng *rng);

/* KeyCorridor's rooms, which BabyAI has too. It returns the object that is locked in. */
Cell fill_key_corridor(RoomGrid *grid);
const char *check_key_corridor(const World *world);

#endif
