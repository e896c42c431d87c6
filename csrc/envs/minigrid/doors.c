/* Levels whose doors are in a fixed plan of walls. */
#include "world.h"

static void door_key(World *world, vecenv_rng *rng) {
    put(world, world->width - 2, world->height - 2, A_GOAL);
    int x = vecenv_integers(rng, 2, world->width - 2);
    Area left = {0, 0, x, world->height};
    fill(world, x, 1, x, world->height - 2, A_WALL);
    place_agent(world, rng, left);
    put(world, x, vecenv_integers(rng, 1, world->height - 2), door(YELLOW, LOCKED));
    place(world, rng, left, object(KEY, YELLOW));
    SET_MISSION(world, "use the key to open the door and then get to the goal");
}

const Level DOOR_KEY = {"DoorKey", 5, NULL, door_key, act};

/* `success` is the red door, which must be open when the blue one, `failure`, is opened. */
static void red_blue_doors(World *world, vecenv_rng *rng) {
    int size = world->height;
    Area middle = {size / 2, 0, size, size};
    put_walls(world, middle);
    place_agent(world, rng, middle);
    world->success = (Point){middle.x, vecenv_integers(rng, 1, size - 1)};
    world->failure = (Point){middle.x + size - 1, vecenv_integers(rng, 1, size - 1)};
    *cell_at(world, world->success) = door(RED, CLOSED);
    *cell_at(world, world->failure) = door(BLUE, CLOSED);
    SET_MISSION(world, "open the red door then the blue door");
}

static Outcome open_in_order(World *world, int action, vecenv_rng *rng) {
    act(world, action, rng);
    if (cell_at(world, world->failure)->state != OPEN) return PLAYING;
    return cell_at(world, world->success)->state == OPEN ? WON : LOST;
}

const Level RED_BLUE_DOORS = {"RedBlueDoors", 3, NULL, red_blue_doors, open_in_order};

static void put_inside(World *world, vecenv_rng *rng, Area room, Cell cell) {
    int x = vecenv_integers(rng, room.x + 1, room.x + room.width - 1);
    put(world, x, vecenv_integers(rng, room.y + 1, room.y + room.height - 1), cell);
}

/* A hallway with three rooms on each side. One is locked, and its key is in another. */
static void locked_room(World *world, vecenv_rng *rng) {
    enum { ROOMS = 6 };
    int last = world->width - 1, left = world->width / 2 - 2, right = left + 4;
    fill(world, left, 0, left, last, A_WALL);
    fill(world, right, 0, right, last, A_WALL);
    Area rooms[ROOMS];
    for (int k = 0; k < ROOMS; k++) {
        int y = k / 2 * (world->height / 3);
        rooms[k] = (Area){k % 2 ? right : 0, y, left + 1, world->height / 3 + 1};
        fill(world, rooms[k].x, y, k % 2 ? last : left, y, A_WALL);
    }
    int locked = vecenv_integers(rng, 0, ROOMS), with_key, colours[NUM_COLOURS];
    put_inside(world, rng, rooms[locked], A_GOAL);
    different_colours(rng, colours, NUM_COLOURS);
    for (int k = 0; k < ROOMS; k++) {
        put(world, k % 2 ? right : left, rooms[k].y + 3,
            door(colours[k], k == locked ? LOCKED : CLOSED));
    }
    do {
        with_key = vecenv_integers(rng, 0, ROOMS);
    } while (with_key == locked);
    Cell key = object(KEY, colours[locked]);
    put_inside(world, rng, rooms[with_key], key);
    place_agent(world, rng, (Area){left, 0, right - left, world->height});
    SET_MISSION(world, "get the ", colour_name(key), " key from the ",
                colour_name(door(colours[with_key], CLOSED)), " room, unlock the ",
                colour_name(key), " door and go to the goal");
}

const Level LOCKED_ROOM = {"LockedRoom", 12, NULL, locked_room, act};
