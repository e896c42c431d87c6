/* Room grids with one locked door. */
#include "room_grid.h"

static const Point WEST_ROOM = {0, 0}, EAST_ROOM = {1, 0};

static const char *check_two_rooms(const World *world) {
    return check_room_grid(world, 2, 1);
}

/* The door between two rooms, whose place becomes `success`; then its key and the agent. */
static void lock_in(RoomGrid *grid, bool blocked) {
    World *world = grid->world;
    int colour = random_colour(grid->rng);
    world->success = add_door(grid, WEST_ROOM, EAST, door(colour, LOCKED));
    if (blocked) {
        *cell_at(world, towards(world->success, WEST)) = object(BALL, random_colour(grid->rng));
    }
    add_object(grid, WEST_ROOM, object(KEY, colour));
    place_agent_in_room(grid, WEST_ROOM);
}

static void unlock(World *world, vecenv_rng *rng) {
    RoomGrid grid;
    begin_room_grid(&grid, world, rng);
    lock_in(&grid, false);
    SET_MISSION(world, "open the door");
}

static Outcome open_the_door(World *world, int action, vecenv_rng *rng) {
    act(world, action, rng);
    return cell_at(world, world->success)->state == OPEN ? WON : PLAYING;
}

const Level UNLOCK = {"Unlock", 3, check_two_rooms, unlock, open_the_door};

static void box_behind_door(World *world, vecenv_rng *rng, bool blocked) {
    RoomGrid grid;
    begin_room_grid(&grid, world, rng);
    add_wanted_object(&grid, EAST_ROOM, object(BOX, random_colour(rng)));
    lock_in(&grid, blocked);
}

static void unlock_pickup(World *world, vecenv_rng *rng) {
    box_behind_door(world, rng, false);
}

static void blocked_unlock_pickup(World *world, vecenv_rng *rng) {
    box_behind_door(world, rng, true);
}

const Level UNLOCK_PICKUP = {"UnlockPickup", 3, check_two_rooms, unlock_pickup, pick_up_wanted};
const Level BLOCKED_UNLOCK_PICKUP = {"BlockedUnlockPickup", 3, check_two_rooms,
                                     blocked_unlock_pickup, pick_up_wanted};

/* The second column is a corridor. The object is locked in on its right, and the key is on its
 * left. */
Cell fill_key_corridor(RoomGrid *grid) {
    vecenv_rng *rng = grid->rng;
    for (int row = 0; row < grid->rows - 1; row++) remove_wall(grid, (Point){1, row}, SOUTH);
    Point locked = {2, vecenv_integers(rng, 0, grid->rows)};
    int colour = random_colour(rng);
    add_door(grid, locked, WEST, door(colour, LOCKED));
    Cell wanted = object(grid->world->keywords.object_type, random_colour(rng));
    add_wanted_object(grid, locked, wanted);
    add_object(grid, (Point){0, vecenv_integers(rng, 0, grid->rows)}, object(KEY, colour));
    place_agent_in_room(grid, (Point){1, grid->rows / 2});
    connect_all(grid);
    return wanted;
}

static void key_corridor(World *world, vecenv_rng *rng) {
    RoomGrid grid;
    begin_room_grid(&grid, world, rng);
    fill_key_corridor(&grid);
}

const char *check_key_corridor(const World *world) {
    int type = world->keywords.object_type;
    if (type < KEY || type > BOX) return "obj_type must be key, ball or box";
    return check_room_grid(world, 3, 1);
}

const Level KEY_CORRIDOR = {"KeyCorridor", 3, check_key_corridor, key_corridor, pick_up_wanted};
