/* Levels whose instruction is to go to something. */
#include "babyai.h"

static void red_ball(Builder *b) {
    add_agent(b, FIRST_ROOM);
    const Cell ball = add_item(b, FIRST_ROOM, BALL, RED);
    add_distractors(b, ANY_ROOM, b->options->count, false);
    require_reachable(b);
    ask(b, GO_TO, exactly(ball));
}

static void red_ball_among_grey(Builder *b) {
    red_ball(b);
    for (int k = 0; k < b->num_things; k++) cell_at(b->world, b->things[k])->colour = GREY;
}

static void red_or_blue_ball(Builder *b) {
    add_agent(b, FIRST_ROOM);
    add_distractors(b, ANY_ROOM, b->options->count, false);
    for (int k = 0; k < b->num_things; k++) {
        const Cell thing = *cell_at(b->world, b->things[k]);
        if (thing.type == BALL && (thing.colour == RED || thing.colour == BLUE)) reject(b);
    }
    const Cell ball = add_item(b, FIRST_ROOM, BALL, coin(b) ? RED : BLUE);
    require_reachable(b);
    ask(b, GO_TO, exactly(ball));
}

static void lone_object(Builder *b) {
    add_agent(b, FIRST_ROOM);
    add_distractors(b, ANY_ROOM, 1, true);
    ask(b, GO_TO, exactly(draw_thing(b)));
}

/* In one room, there is nothing to connect. */
static void one_of_many(Builder *b) {
    add_agent(b, ANY_ROOM);
    connect_all(&b->grid);
    add_distractors(b, ANY_ROOM, b->options->count, false);
    require_reachable(b);
    ask(b, GO_TO, exactly(draw_thing(b)));
    Point doors[MAX_DOORS];
    const int count = b->options->doors_open ? list_doors(b, doors) : 0;
    for (int k = 0; k < count; k++) {
        Cell *cell = cell_at(b->world, doors[k]);
        *cell = door(cell->colour, OPEN);
    }
}

static const char *check_one_of_many(const Game *game) {
    return game->options.count < 1 ? "num_dists must be at least 1" : NULL;
}

static void object_in_locked_room(Builder *b) {
    const Point locked = random_room(&b->grid);
    add_key_elsewhere(b, locked, add_door_to(b, locked, ANY, ANY, LOCKED).colour);
    connect_all(&b->grid);
    fill_other_rooms(b, locked, 2);
    add_agent_elsewhere(b, locked);
    require_reachable(b);
    add_distractors(b, locked, 1, false);
    ask(b, GO_TO, exactly(draw_thing(b)));
}

static void one_of_four_doors(Builder *b) {
    for (int k = 0; k < 4; k++) add_door_to(b, MIDDLE_ROOM, ANY, ANY, ANY);
    add_agent(b, MIDDLE_ROOM);
    ask(b, GO_TO, exactly(draw_thing(b)));
}

static void object_or_door(Builder *b) {
    add_agent(b, MIDDLE_ROOM);
    add_distractors(b, MIDDLE_ROOM, 8, false);
    for (int k = 0; k < 4; k++) add_door_to(b, MIDDLE_ROOM, ANY, ANY, ANY);
    require_reachable(b);
    ask(b, GO_TO, exactly(draw_thing(b)));
}

const BabyLevel GO_TO_LEVELS[] = {
    {"GoToRedBall", 1, 1, red_ball, NULL},
    {"GoToRedBallGrey", 1, 1, red_ball_among_grey, NULL},
    {"GoToRedBlueBall", 1, 1, red_or_blue_ball, NULL},
    {"GoToObj", 1, 1, lone_object, NULL},
    {"GoTo", 1, 1, one_of_many, check_one_of_many},
    {"GoToImpUnlock", 1, 1, object_in_locked_room, check_several_rooms},
    {"GoToDoor", 3, 3, one_of_four_doors, NULL},
    {"GoToObjDoor", 3, 3, object_or_door, NULL},
    {0},
};
