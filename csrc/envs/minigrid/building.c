/* The steps that levels are built from: walls, random objects and places, and missions. */
#include "world.h"

#include <string.h>

const uint8_t SORTED_COLOURS[NUM_COLOURS] = {BLUE, GREEN, GREY, PURPLE, RED, YELLOW};

const char *colour_name(Cell cell) {
    static const char *const names[] = {"red", "green", "blue", "purple", "yellow", "grey"};
    return names[cell.colour];
}

const char *type_name(Cell cell) {
    static const char *const names[] = {"door", "key", "ball", "box"};
    return names[cell.type - DOOR];
}

void set_mission(World *world, const char *const phrases[MAX_PHRASES]) {
    char *end = world->mission;
    for (; *phrases; phrases++) {
        const size_t length = strlen(*phrases);
        if (length > (size_t)(world->mission + MAX_MISSION - end))
            abort(); /* a level's own fault */
        memcpy(end, *phrases, length);
        end += length;
    }
    *end = 0;
}

void fill(World *world, int x0, int y0, int x1, int y1, Cell cell) {
    for (int y = y0; y <= y1; y++) {
        Cell *row = cell_at(world, (Point){0, y});
        for (int x = x0; x <= x1; x++) row[x] = cell;
    }
}

void put_walls(World *world, Area area) {
    int right = area.x + area.width - 1, bottom = area.y + area.height - 1;
    fill(world, area.x, area.y, right, area.y, A_WALL);
    fill(world, area.x, bottom, right, bottom, A_WALL);
    for (int y = area.y; y < bottom; y++) {
        put(world, area.x, y, A_WALL);
        put(world, right, y, A_WALL);
    }
}

int random_colour(vecenv_rng *rng) {
    return SORTED_COLOURS[vecenv_integers(rng, 0, NUM_COLOURS)];
}

int random_colour_except(vecenv_rng *rng, unsigned used) {
    int left[NUM_COLOURS], count = 0;
    for (int k = 0; k < NUM_COLOURS; k++) {
        if (!(used >> SORTED_COLOURS[k] & 1)) left[count++] = SORTED_COLOURS[k];
    }
    return left[vecenv_integers(rng, 0, count)];
}

void different_colours(vecenv_rng *rng, int *colours, int count) {
    unsigned used = 0;
    for (int k = 0; k < count; k++) {
        colours[k] = random_colour_except(rng, used);
        used |= 1u << colours[k];
    }
}

Cell random_object(vecenv_rng *rng, int types) {
    int type = KEY + vecenv_integers(rng, 0, types);
    return object(type, random_colour(rng));
}

Point place_where(World *world, vecenv_rng *rng, Area area, Cell cell,
                  bool (*suits)(const World *, Point)) {
    Point found;
    for (int tries = 0; tries < MAX_TRIES && !world->problem; tries++) {
        if (try_place(world, rng, area, &found) && (!suits || suits(world, found))) {
            *cell_at(world, found) = cell;
            return found;
        }
    }
    world->problem = NO_FREE_PLACE;
    return (Point){1, 1};
}

Point place(World *world, vecenv_rng *rng, Area area, Cell cell) {
    return place_where(world, rng, area, cell, NULL);
}

void place_agent(World *world, vecenv_rng *rng, Area area) {
    world->agent = NOWHERE;
    world->agent = place(world, rng, area, NOTHING);
    world->direction = vecenv_integers(rng, 0, 4);
}

void start_agent(World *world, vecenv_rng *rng) {
    world->agent = world->keywords.start;
    world->direction = world->keywords.start_direction;
    if (world->agent.x < 0) place_agent(world, rng, whole_grid(world));
}

static bool is_allowed(const World *world, Point at) {
    return is_inside_walls(world, at) || same_place(at, NOWHERE);
}

const char *check_places(const World *world) {
    if (!is_allowed(world, world->keywords.start)) return "the agent must start inside the walls";
    return is_allowed(world, world->keywords.goal) ? NULL : "goal_pos must be inside the walls";
}
