/* A blue ball behind locked doors. A key may be in a box, and a door behind a green ball. */
#include "room_grid.h"

static void add_locked_door(RoomGrid *grid, Point room, int side, int colour) {
    Point at = add_door(grid, room, side, door(colour, LOCKED));
    if (grid->world->keywords.blocked) {
        *cell_at(grid->world, towards(at, opposite(side))) = object(BALL, GREEN);
    }
}

static void add_key(RoomGrid *grid, Point room, int colour) {
    Cell box = {.type = BOX, .colour = GREY, .holds_key = true, .key_colour = colour};
    add_object(grid, room, grid->world->keywords.key_in_box ? box : object(KEY, colour));
}

static void one_door(World *world, vecenv_rng *rng) {
    RoomGrid grid;
    int colours[NUM_COLOURS];
    begin_room_grid(&grid, world, rng);
    different_colours(rng, colours, NUM_COLOURS);
    add_locked_door(&grid, (Point){0, 0}, EAST, colours[0]);
    add_key(&grid, (Point){0, 0}, colours[0]);
    add_wanted_object(&grid, (Point){1, 0}, object(BALL, BLUE));
    place_agent_in_room(&grid, (Point){0, 0});
}

static const char *check_one_door(const World *world) {
    return check_room_grid(world, 2, 1);
}

const Level MAZE_ONE_DOOR = {"ObstructedMazeOneDoor", 3, check_one_door, one_door, pick_up_wanted};

/* Three rooms by three. A quarter is a side room, with locked doors to the corners beside it.
 *
 * Unless the keys come last, the ball before a room's second door may replace its first key.
 */
static void quarters(World *world, vecenv_rng *rng, bool keys_last) {
    static const Point middle = {1, 1}, corners[] = {{2, 0}, {2, 2}, {0, 2}, {0, 0}};
    RoomGrid grid;
    int colours[NUM_COLOURS];
    begin_room_grid(&grid, world, rng);
    different_colours(rng, colours, NUM_COLOURS);
    for (int side = 0; side < world->keywords.count; side++) {
        Point room = towards(middle, side);
        int first = colours[(side + NUM_COLOURS - 1) % NUM_COLOURS], second = colours[side + 1];
        add_door(&grid, middle, side, door(colours[side], CLOSED));
        add_locked_door(&grid, room, (side + 3) % 4, first);
        if (!keys_last) add_key(&grid, room, first);
        add_locked_door(&grid, room, (side + 1) % 4, second);
        if (keys_last) add_key(&grid, room, first);
        add_key(&grid, room, second);
    }
    Point corner = corners[vecenv_integers(rng, 0, world->keywords.count)];
    add_wanted_object(&grid, corner, object(BALL, BLUE));
    place_agent_in_room(&grid, world->keywords.start);
}

static void full(World *world, vecenv_rng *rng) {
    quarters(world, rng, false);
}

static void full_v1(World *world, vecenv_rng *rng) {
    quarters(world, rng, true);
}

static const char *check_full(const World *world) {
    Point room = world->keywords.start;
    if (room.x < 0 || room.x > 2 || room.y < 0 || room.y > 2) {
        return "agent_room's column and row must be from 0 to 2";
    }
    int count = world->keywords.count;
    return count < 1 || count > 4 ? "num_quarters must be from 1 to 4"
                                  : check_room_grid(world, 3, 3);
}

const Level MAZE_FULL = {"ObstructedMazeFull", 3, check_full, full, pick_up_wanted};
const Level MAZE_FULL_V1 = {"ObstructedMazeFullV1", 3, check_full, full_v1, pick_up_wanted};
