/* Levels whose instruction is to open doors. */
#include "babyai.h"

static void any_door_of_a_maze(Builder *b) {
    add_agent(b, ANY_ROOM);
    connect_all(&b->grid);
    add_distractors(b, ANY_ROOM, 18, false);
    require_reachable(b);
    Point doors[MAX_DOORS];
    const int count = list_doors(b, doors);
    ask(b, OPEN_DOOR, exactly(*cell_at(b->world, doors[vecenv_integers(b->rng, 0, count)])));
}

static void red_door(Builder *b) {
    const Cell red = add_door_to(b, FIRST_ROOM, EAST, RED, CLOSED);
    add_agent(b, FIRST_ROOM);
    ask(b, OPEN_DOOR, exactly(red));
}

static void one_of_four(Builder *b) {
    int colours[4];
    different_colours(b->rng, colours, 4);
    for (int side = 0; side < 4; side++) add_door_to(b, MIDDLE_ROOM, side, colours[side], CLOSED);
    const bool by_location = b->options->by_location == ANY ? !coin(b) : b->options->by_location;
    Description wanted = any_of(DOOR);
    if (by_location) {
        wanted.location = vecenv_integers(b->rng, 0, NUM_LOCATIONS);
    } else {
        wanted.colour = colours[0];
    }
    add_agent(b, MIDDLE_ROOM);
    ask(b, OPEN_DOOR, wanted)->is_strict = b->options->is_strict;
}

static void west_then_east(Builder *b) {
    int colours[2];
    different_colours(b->rng, colours, 2);
    if (b->options->first_colour != ANY) colours[0] = b->options->first_colour;
    if (b->options->second_colour != ANY) colours[1] = b->options->second_colour;
    const Cell first = add_door_to(b, MIDDLE_ROOM, WEST, colours[0], CLOSED);
    const Cell second = add_door_to(b, MIDDLE_ROOM, EAST, colours[1], CLOSED);
    add_agent(b, MIDDLE_ROOM);
    ask(b, OPEN_DOOR, exactly(first))->is_strict = b->options->is_strict;
    begin_second_stage(b);
    ask(b, OPEN_DOOR, exactly(second));
}

static const char *check_colours(const Game *game) {
    const int first = game->options.first_colour, second = game->options.second_colour;
    const bool known = first >= ANY && first < NUM_COLOURS && second >= ANY && second < NUM_COLOURS;
    return known ? NULL : "there is no such colour";
}

static void one_or_two_in_order(Builder *b) {
    enum { ONE, BEFORE, AFTER, NUM_ORDERS };
    int colours[4];
    different_colours(b->rng, colours, b->options->count);
    for (int k = 0; k < b->options->count; k++) {
        add_door_to(b, MIDDLE_ROOM, ANY, colours[k], CLOSED);
    }
    add_agent(b, MIDDLE_ROOM);
    const Cell first = draw_thing(b), second = draw_thing(b);
    const int order = vecenv_integers(b->rng, 0, NUM_ORDERS);
    ask(b, OPEN_DOOR, exactly(first))->is_strict = b->options->is_strict;
    if (order == ONE) return;
    begin_second_stage(b);
    ask(b, OPEN_DOOR, exactly(second))->is_strict = b->options->is_strict;
    b->instruction->second_comes_first = order == AFTER;
}

static const char *check_num_doors(const Game *game) {
    const int count = game->options.count;
    return count < 2 || count > 4 ? "num_doors must be from 2 to 4" : NULL;
}

/* Half the time, no other door has its colour. */
static void locked_door_of_a_maze(Builder *b) {
    const Point locked = random_room(&b->grid);
    const Cell wanted = add_door_to(b, locked, ANY, ANY, LOCKED);
    add_key_elsewhere(b, locked, wanted.colour);
    connect_all_except(&b->grid, coin(b) ? 1u << wanted.colour : 0);
    fill_other_rooms(b, locked, 3);
    add_agent_elsewhere(b, locked);
    require_reachable(b);
    ask(b, OPEN_DOOR, exactly(wanted));
}

static void key_in_the_room(Builder *b) {
    add_item(b, MIDDLE_ROOM, KEY, add_door_to(b, MIDDLE_ROOM, ANY, ANY, LOCKED).colour);
    add_distractors(b, MIDDLE_ROOM, b->options->count, true);
    add_agent(b, MIDDLE_ROOM);
    ask(b, OPEN_DOOR, any_of(DOOR));
}

static void key_in_a_box(Builder *b) {
    const Cell locked = add_door_to(b, MIDDLE_ROOM, ANY, ANY, LOCKED);
    Cell box = object(BOX, random_colour(b->rng));
    box.holds_key = true;
    box.key_colour = locked.colour;
    add_object(&b->grid, MIDDLE_ROOM, box);
    add_agent(b, MIDDLE_ROOM);
    ask(b, OPEN_DOOR, any_of(DOOR));
}

const BabyLevel DOOR_LEVELS[] = {
    {"Open", 1, 1, any_door_of_a_maze, check_several_rooms},
    {"OpenRedDoor", 2, 1, red_door, NULL},
    {"OpenDoor", 3, 3, one_of_four, NULL},
    {"OpenTwoDoors", 3, 2, west_then_east, check_colours},
    {"OpenDoorsOrder", 3, 3, one_or_two_in_order, check_num_doors},
    {"Unlock", 1, 1, locked_door_of_a_maze, check_several_rooms},
    {"UnlockLocal", 2, 2, key_in_the_room, NULL},
    {"KeyInBox", 2, 2, key_in_a_box, NULL},
    {0},
};
