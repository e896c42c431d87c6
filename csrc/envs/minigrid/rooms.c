/* Rooms to find one's way through, none of them locked. */
#include "world.h"

static void four_rooms(World *world, vecenv_rng *rng) {
    int middle = world->width / 2, last = world->width - 1;
    fill(world, middle, 0, middle, last, A_WALL);
    fill(world, 0, middle, last, middle, A_WALL);
    put(world, middle, vecenv_integers(rng, 1, middle), NOTHING);
    put(world, vecenv_integers(rng, 1, middle), middle, NOTHING);
    put(world, vecenv_integers(rng, middle + 1, last), middle, NOTHING);
    put(world, middle, vecenv_integers(rng, middle + 1, last), NOTHING);
    if (world->keywords.start.x < 0) {
        place_agent(world, rng, whole_grid(world));
    } else {
        world->agent = world->keywords.start;
        *cell_at(world, world->agent) = NOTHING;
        world->direction = vecenv_integers(rng, 0, 4);
    }
    if (world->keywords.goal.x < 0) {
        place(world, rng, whole_grid(world), A_GOAL);
    } else {
        *cell_at(world, world->keywords.goal) = A_GOAL;
    }
    SET_MISSION(world, "reach the goal");
}

const Level FOUR_ROOMS = {"FourRooms", 5, check_places, four_rooms, act};

/* Three rooms by three, with objects and no goal. */
static void playground(World *world, vecenv_rng *rng) {
    int side = world->width / 3, last = world->width - 1;
    for (int line = side; line <= 2 * side; line += side) {
        fill(world, line, 0, line, last, A_WALL);
        fill(world, 0, line, last, line, A_WALL);
    }
    for (int top = 0; top <= 2 * side; top += side) {
        for (int left = 0; left <= 2 * side; left += side) {
            if (left < 2 * side) {
                int y = vecenv_integers(rng, top + 1, top + side - 1);
                put(world, left + side, y, door(random_colour(rng), CLOSED));
            }
            if (top < 2 * side) {
                int x = vecenv_integers(rng, left + 1, left + side - 1);
                put(world, x, top + side, door(random_colour(rng), CLOSED));
            }
        }
    }
    place_agent(world, rng, whole_grid(world));
    for (int k = 0; k < 12; k++) place(world, rng, whole_grid(world), random_object(rng, 3));
    SET_MISSION(world, "");
}

const Level PLAYGROUND = {"Playground", 9, NULL, playground, act};

enum { MAX_CHAIN = 64, MIN_ROOM = 4, EXIT_TRIES = 8 };

/* Rooms in a row, each entered from the one before. */
typedef struct {
    int count;
    Area rooms[MAX_CHAIN];
    Point entries[MAX_CHAIN];
} Chain;

/* As in the original, a room must keep one cell further away to the left of an old room, or above
 * it, than on its other sides. */
static bool is_apart(Area added, Area old) {
    return added.x + added.width < old.x || old.x + old.width <= added.x ||
           added.y + added.height < old.y || old.y + old.height <= added.y;
}

/* Try one room, whose wall on the side `wall` has the door `entry`. */
static bool add_room(const World *world, vecenv_rng *rng, Chain *chain, int wall, Point entry) {
    Area room = {entry.x, entry.y, 0, 0};
    room.width = vecenv_integers(rng, MIN_ROOM, world->keywords.room_size + 1);
    room.height = vecenv_integers(rng, MIN_ROOM, world->keywords.room_size + 1);
    if (chain->count && (wall == EAST || wall == WEST)) {
        room.x -= wall == EAST ? room.width - 1 : 0;
        room.y = vecenv_integers(rng, entry.y - room.height + 2, entry.y);
    } else if (chain->count) {
        room.x = vecenv_integers(rng, entry.x - room.width + 2, entry.x);
        room.y -= wall == SOUTH ? room.height - 1 : 0;
    }
    if (room.x < 0 || room.x + room.width > world->width) return false;
    if (room.y < 0 || room.y + room.height >= world->height) return false;
    for (int k = 0; k < chain->count - 1; k++) {
        if (!is_apart(room, chain->rooms[k])) return false;
    }
    chain->rooms[chain->count] = room;
    chain->entries[chain->count++] = entry;
    return true;
}

static Point random_exit(vecenv_rng *rng, Area room, int wall) {
    if (wall == EAST || wall == WEST) {
        int y = room.y + vecenv_integers(rng, 1, room.height - 1);
        return (Point){room.x + (wall == EAST ? room.width - 1 : 0), y};
    }
    int x = room.x + vecenv_integers(rng, 1, room.width - 1);
    return (Point){x, room.y + (wall == SOUTH ? room.height - 1 : 0)};
}

/* One try at a chain of `length` rooms. It gives up at the first dead end. */
static bool grow_chain(const World *world, vecenv_rng *rng, Chain *chain, int length) {
    chain->count = 0;
    Point corner;
    corner.x = vecenv_integers(rng, 0, world->width - 2);
    corner.y = vecenv_integers(rng, 0, world->width - 2);
    int entry_wall = WEST;
    if (!add_room(world, rng, chain, entry_wall, corner)) return false;
    for (int tries = 0; chain->count < length;) {
        int exit_wall = vecenv_integers(rng, 0, 3);
        if (exit_wall >= entry_wall) exit_wall++; /* any wall but that one */
        Point exit = random_exit(rng, chain->rooms[chain->count - 1], exit_wall);
        if (add_room(world, rng, chain, opposite(exit_wall), exit)) {
            entry_wall = opposite(exit_wall);
            tries = 0;
        } else if (++tries == EXIT_TRIES) {
            return false;
        }
    }
    return true;
}

static void multi_room(World *world, vecenv_rng *rng) {
    int length = vecenv_integers(rng, world->keywords.count, world->keywords.most_rooms + 1);
    Chain chain;
    for (int tries = 0; !grow_chain(world, rng, &chain, length); tries++) {
        if (tries < MAX_TRIES) continue;
        world->problem = "the grid has no space for that many rooms";
        return;
    }
    fill(world, 0, 0, world->width - 1, world->height - 1, NOTHING);
    put_walls(world, chain.rooms[0]);
    for (int k = 1, last_colour_bit = 0; k < length; k++) {
        put_walls(world, chain.rooms[k]);
        int colour = random_colour_except(rng, last_colour_bit);
        last_colour_bit = 1 << colour;
        *cell_at(world, chain.entries[k]) = door(colour, CLOSED);
    }
    place_agent(world, rng, chain.rooms[0]);
    place(world, rng, chain.rooms[length - 1], A_GOAL);
    SET_MISSION(world, "traverse the rooms to get to the goal");
}

static const char *check_multi_room(const World *world) {
    const Keywords *given = &world->keywords;
    if (given->count < 1 || given->most_rooms < given->count || given->most_rooms > MAX_CHAIN) {
        return "minNumRooms and maxNumRooms must be in order, and from 1 to 64";
    }
    return given->room_size < MIN_ROOM ? "maxRoomSize must be at least 4" : NULL;
}

const Level MULTI_ROOM = {"MultiRoom", 5, check_multi_room, multi_room, act};
