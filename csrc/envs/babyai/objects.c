/* Levels whose instruction is to pick up an object, or to put it next to another. */
#include "babyai.h"

static const Point SECOND_ROOM = {1, 0}, THIRD_ROOM = {2, 0};

static void scatter_in_maze(Builder *b, int count) {
    add_agent(b, ANY_ROOM);
    connect_all(&b->grid);
    add_distractors(b, ANY_ROOM, count, false);
}

static void pick_up_in_maze(Builder *b) {
    scatter_in_maze(b, 18);
    require_reachable(b);
    ask(b, TAKE, exactly(draw_thing(b)));
}

static void pick_up_in_blocked_maze(Builder *b) {
    scatter_in_maze(b, 20);
    if (all_reachable(b->world)) reject(b);
    ask(b, TAKE, exactly(draw_thing(b)));
}

static void pick_up_by_type_or_colour(Builder *b) {
    enum { BY_TYPE, BY_COLOUR, BY_BOTH, NUM_WAYS };
    add_distractors(b, ANY_ROOM, 5, true);
    add_agent(b, FIRST_ROOM);
    Description wanted = exactly(draw_thing(b));
    const int way = vecenv_integers(b->rng, 0, NUM_WAYS);
    if (way == BY_TYPE) wanted.colour = ANY;
    if (way == BY_COLOUR) wanted.type = ANY;
    ask(b, TAKE, wanted)->is_strict = b->options->is_strict;
}

static void pick_up_above(Builder *b) {
    const Cell wanted = add_item(b, SECOND_ROOM, ANY, ANY);
    add_door_to(b, MIDDLE_ROOM, NORTH, ANY, CLOSED);
    add_agent(b, MIDDLE_ROOM);
    connect_all(&b->grid);
    ask(b, TAKE, exactly(wanted));
}

static void find_object(Builder *b) {
    const Cell wanted = add_item(b, random_room(&b->grid), ANY, ANY);
    add_agent(b, MIDDLE_ROOM);
    connect_all(&b->grid);
    ask(b, TAKE, any_of(wanted.type));
}

static void lone_ball(Builder *b) {
    add_item(b, FIRST_ROOM, BALL, ANY);
    add_agent(b, FIRST_ROOM);
    ask(b, TAKE, any_of(BALL));
}

static void key_corridor(Builder *b) {
    ask(b, TAKE, any_of(fill_key_corridor(&b->grid).type));
}

static const char *check_corridor(const Game *game) {
    return check_key_corridor(&game->world);
}

static void box_behind_door(Builder *b) {
    const Cell box = add_item(b, SECOND_ROOM, BOX, ANY);
    add_item(b, FIRST_ROOM, KEY, add_door_to(b, FIRST_ROOM, EAST, ANY, LOCKED).colour);
    add_distractors(b, ANY_ROOM, b->options->count, true);
    add_agent(b, FIRST_ROOM);
    ask(b, TAKE, exactly(box));
}

static void box_behind_blocked_door(Builder *b) {
    add_item(b, SECOND_ROOM, BOX, ANY);
    const Cell locked = add_door_to(b, FIRST_ROOM, EAST, ANY, LOCKED);
    const Point in_the_way = towards(find_door(&b->grid, FIRST_ROOM, EAST), WEST);
    *cell_at(b->world, in_the_way) = object(BALL, random_colour(b->rng));
    add_item(b, FIRST_ROOM, KEY, locked.colour);
    add_agent(b, FIRST_ROOM);
    ask(b, TAKE, any_of(BOX));
}

static void ball_behind_two_locks(Builder *b) {
    int colours[2];
    different_colours(b->rng, colours, 2);
    add_door_to(b, FIRST_ROOM, EAST, colours[0], LOCKED);
    add_item(b, THIRD_ROOM, KEY, colours[0]);
    add_door_to(b, SECOND_ROOM, EAST, colours[1], LOCKED);
    add_item(b, SECOND_ROOM, KEY, colours[1]);
    add_item(b, FIRST_ROOM, BALL, ANY);
    add_agent(b, SECOND_ROOM);
    ask(b, TAKE, any_of(BALL));
}

/* Half the time, it is enough to go there. */
static void act_on_object_or_door(Builder *b) {
    add_distractors(b, MIDDLE_ROOM, 5, true);
    for (int k = 0; k < 4; k++) add_door_to(b, MIDDLE_ROOM, ANY, ANY, CLOSED);
    add_agent(b, MIDDLE_ROOM);
    const Cell thing = draw_thing(b);
    ask(b, coin(b) ? GO_TO : thing.type == DOOR ? OPEN_DOOR : TAKE, exactly(thing));
}

static void put_next_in_one_room(Builder *b) {
    add_agent(b, FIRST_ROOM);
    add_distractors(b, ANY_ROOM, b->options->count, true);
    require_reachable(b);
    const Cell moved = draw_thing(b), fixed = draw_thing(b);
    ask_put_next(b, exactly(moved), exactly(fixed));
}

static const char *check_num_objs(const Game *game) {
    const int count = game->options.count;
    return count < 2 || count > 3 * NUM_COLOURS ? "num_objs must be from 2 to 18" : NULL;
}

/* Two rooms with no wall between them. It draws this many of each room's objects. */
static void fill_two_halves(Builder *b, int drawn, Cell *west, Cell *east) {
    const int count = b->options->count;
    add_agent(b, FIRST_ROOM);
    add_distractors(b, FIRST_ROOM, count, true);
    add_distractors(b, SECOND_ROOM, count, true);
    remove_wall(&b->grid, FIRST_ROOM, EAST);
    b->num_things = count;
    for (int k = 0; k < drawn; k++) west[k] = draw_thing(b);
    for (int k = 0; k < count; k++) b->things[k] = b->things[count + k];
    b->num_things = count;
    for (int k = 0; k < drawn; k++) east[k] = draw_thing(b);
}

static void put_one_across(Builder *b) {
    Cell west, east;
    fill_two_halves(b, 1, &west, &east);
    const bool westwards = coin(b);
    ask_put_next(b, exactly(westwards ? east : west), exactly(westwards ? west : east));
}

static const char *check_one_across(const Game *game) {
    const int count = game->options.count;
    return count < 1 || count > 9 ? "objs_per_room must be from 1 to 9" : NULL;
}

static void put_two_across(Builder *b) {
    Cell west[2], east[2];
    fill_two_halves(b, 2, west, east);
    ask_put_next(b, exactly(west[0]), exactly(east[0]));
    begin_second_stage(b);
    ask_put_next(b, exactly(east[1]), exactly(west[1]));
}

static const char *check_two_across(const Game *game) {
    const int count = game->options.count;
    return count < 2 || count > 9 ? "objs_per_room must be from 2 to 9" : NULL;
}

const BabyLevel OBJECT_LEVELS[] = {
    {"Pickup", 1, 1, pick_up_in_maze, NULL},
    {"UnblockPickup", 1, 1, pick_up_in_blocked_maze, NULL},
    {"PickupDist", 1, 1, pick_up_by_type_or_colour, NULL},
    {"PickupAbove", 2, 2, pick_up_above, NULL},
    {"FindObj", 2, 2, find_object, NULL},
    {"OneRoom", 1, 1, lone_ball, NULL},
    {"KeyCorridor", 3, 1, key_corridor, check_corridor},
    {"UnlockPickup", 2, 1, box_behind_door, NULL},
    {"BlockedUnlockPickup", 2, 1, box_behind_blocked_door, NULL},
    {"UnlockToUnlock", 3, 1, ball_behind_two_locks, NULL},
    {"ActionObjDoor", 3, 3, act_on_object_or_door, NULL},
    {"PutNextLocal", 1, 1, put_next_in_one_room, check_num_objs},
    {"PutNext", 2, 1, put_one_across, check_one_across},
    {"MoveTwoAcross", 2, 1, put_two_across, check_two_across},
    {0},
};
