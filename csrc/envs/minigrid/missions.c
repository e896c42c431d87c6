/* One room, in which only the mission tells which of several things to go for. */
#include "world.h"

enum { MAX_KINDS = 3 * NUM_COLOURS }; /* of key, ball and box */

static void fetch(World *world, vecenv_rng *rng) {
    static const char *const verbs[] = {"get a ", "go get a ", "fetch a ", "go fetch a ",
                                        "you must fetch a "};
    Cell objects[MAX_SIDE * MAX_SIDE];
    for (int k = 0; k < world->keywords.count; k++) {
        objects[k] = random_object(rng, 2);
        place(world, rng, whole_grid(world), objects[k]);
    }
    place_agent(world, rng, whole_grid(world));
    Cell target = world->target = objects[vecenv_integers(rng, 0, world->keywords.count)];
    SET_MISSION(world, verbs[vecenv_integers(rng, 0, 5)], colour_name(target), " ",
                type_name(target));
}

static Outcome fetch_step(World *world, int action, vecenv_rng *rng) {
    act(world, action, rng);
    if (world->carried.type == EMPTY) return PLAYING;
    return same_kind(world->carried, world->target) ? WON : LOST;
}

static const char *check_fetch(const World *world) {
    int count = world->keywords.count, vacant = (world->width - 2) * (world->height - 2) - 1;
    return count < 1 || count > vacant
               ? "numObjs must be at least 1, and leave a cell for the agent"
               : NULL;
}

const Level FETCH = {"Fetch", 4, check_fetch, fetch, fetch_step};

static void set_destination(World *world, Point at) {
    Cell target = world->target = *cell_at(world, at);
    world->success = at;
    SET_MISSION(world, "go to the ", colour_name(target), " ", type_name(target));
}

static bool has_arrived(World *world) {
    if (!world->keywords.checks_object) return distance(world->agent, world->success) == 1;
    for (int side = 0; side < 4; side++) {
        if (same_kind(*cell_at(world, towards(world->agent, side)), world->target)) return true;
    }
    return false;
}

/* The agent says when it has arrived. */
static Outcome go_to(World *world, int action, vecenv_rng *rng) {
    act(world, action, rng);
    if (action == DONE && has_arrived(world)) return WON;
    return action == DONE || action == TOGGLE ? LOST : PLAYING;
}

/* The room may be smaller than the grid, and has a door in each wall. */
static void go_to_door(World *world, vecenv_rng *rng) {
    int width = vecenv_integers(rng, 5, world->width + 1);
    int height = vecenv_integers(rng, 5, world->height + 1);
    Area room = {0, 0, width, height};
    fill(world, 0, 0, world->width - 1, world->height - 1, NOTHING);
    put_walls(world, room);
    Point doors[4];
    doors[0] = (Point){vecenv_integers(rng, 2, width - 2), 0};
    doors[1] = (Point){vecenv_integers(rng, 2, width - 2), height - 1};
    doors[2] = (Point){0, vecenv_integers(rng, 2, height - 2)};
    doors[3] = (Point){width - 1, vecenv_integers(rng, 2, height - 2)};
    for (unsigned k = 0, used = 0; k < 4;) {
        int colour = random_colour(rng);
        if (used >> colour & 1) continue;
        used |= 1u << colour;
        *cell_at(world, doors[k++]) = door(colour, CLOSED);
    }
    place_agent(world, rng, room);
    set_destination(world, doors[vecenv_integers(rng, 0, 4)]);
}

const Level GO_TO_DOOR = {"GoToDoor", 5, NULL, go_to_door, go_to};

/* Objects that are all of different kinds, and then the agent. */
static void scatter(World *world, vecenv_rng *rng, bool (*suits)(const World *, Point),
                    Point places[MAX_KINDS]) {
    uint32_t used = 0;
    for (int k = 0; k < world->keywords.count;) {
        Cell drawn = random_object(rng, 3);
        uint32_t kind = kind_bit(drawn);
        if (used & kind) continue;
        used |= kind;
        places[k++] = place_where(world, rng, whole_grid(world), drawn, suits);
    }
    place_agent(world, rng, whole_grid(world));
}

static void go_to_object(World *world, vecenv_rng *rng) {
    Point places[MAX_KINDS];
    scatter(world, rng, NULL, places);
    if (world->problem) return;
    set_destination(world, places[vecenv_integers(rng, 0, world->keywords.count)]);
}

static const char *check_go_to_object(const World *world) {
    int count = world->keywords.count;
    return count < 1 || count > MAX_KINDS ? "numObjs must be from 1 to 18" : check_fetch(world);
}

const Level GO_TO_OBJECT = {"GoToObject", 4, check_go_to_object, go_to_object, go_to};

static bool touches_no_object(const World *world, Point at) {
    for (int y = at.y - 1; y <= at.y + 1; y++) {
        for (int x = at.x - 1; x <= at.x + 1; x++) {
            if (world->cells[index_of(world, x, y)].type >= KEY) return false;
        }
    }
    return true;
}

static void put_near(World *world, vecenv_rng *rng) {
    Point places[MAX_KINDS];
    scatter(world, rng, touches_no_object, places);
    if (world->problem) return;
    int moved = vecenv_integers(rng, 0, world->keywords.count), fixed;
    do {
        fixed = vecenv_integers(rng, 0, world->keywords.count);
    } while (fixed == moved);
    Cell target = world->target = *cell_at(world, places[moved]);
    world->success = places[fixed];
    Cell other = world->landmark = *cell_at(world, places[fixed]);
    SET_MISSION(world, "put the ", colour_name(target), " ", type_name(target), " near the ",
                colour_name(other), " ", type_name(other));
}

/* Taking the wrong object ends the episode, and so does any try at dropping the right one. */
static Outcome put_near_step(World *world, int action, vecenv_rng *rng) {
    bool was_carrying = world->carried.type != EMPTY;
    act(world, action, rng);
    bool carrying = world->carried.type != EMPTY;
    if (carrying && !same_kind(world->carried, world->target)) return LOST;
    if (action != DROP || !was_carrying) return PLAYING;
    Point at = front_of(world), aim = world->success;
    if (world->keywords.checks_object && !same_kind(*cell_at(world, aim), world->landmark))
        return LOST;
    return !carrying && abs(at.x - aim.x) <= 1 && abs(at.y - aim.y) <= 1 ? WON : LOST;
}

static const char *check_put_near(const World *world) {
    int count = world->keywords.count;
    return count < 2 || count > MAX_KINDS ? "numObjs must be from 2 to 18" : NULL;
}

const Level PUT_NEAR = {"PutNear", 5, check_put_near, put_near, put_near_step};
