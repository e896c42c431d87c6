/* A room with a cue, a hallway, and a fork with one object at each end. */
#include "world.h"

static void memory(World *world, vecenv_rng *rng) {
    int middle = world->height / 2, last = world->width - 1;
    int end = world->keywords.random_length ? vecenv_integers(rng, 4, last - 1) : last - 2;
    for (int side = -1; side <= 1; side += 2) {
        fill(world, 1, middle + 2 * side, 4, middle + 2 * side, A_WALL);
        fill(world, 4, middle + side, end, middle + side, A_WALL);
    }
    fill(world, end, 0, end, last, A_WALL);
    put(world, end, middle, NOTHING);
    fill(world, end + 2, 0, end + 2, last, A_WALL);
    world->agent = (Point){vecenv_integers(rng, 1, end + 1), middle};
    world->direction = EAST;

    const Cell objects[] = {object(KEY, GREEN), object(BALL, GREEN)};
    int cue = vecenv_integers(rng, 0, 2);
    int lower = vecenv_integers(rng, 0, 2);
    put(world, 1, middle - 1, objects[cue]);
    put(world, end + 1, middle - 2, objects[!lower]);
    put(world, end + 1, middle + 2, objects[lower]);
    int towards_match = cue == lower ? 1 : -1;
    world->success = (Point){end + 1, middle + towards_match};
    world->failure = (Point){end + 1, middle - towards_match};
    SET_MISSION(world, "go to the matching object at the end of the hallway");
}

static Outcome choose(World *world, int action, vecenv_rng *rng) {
    act(world, action == PICK_UP ? TOGGLE : action, rng);
    if (same_place(world->agent, world->success)) return WON;
    return same_place(world->agent, world->failure) ? LOST : PLAYING;
}

static const char *check_memory(const World *world) {
    return world->width % 2 ? NULL : "size must be odd for this level";
}

const Level MEMORY = {"Memory", 7, check_memory, memory, choose};
