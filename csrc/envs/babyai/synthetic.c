/* The original's LevelGen: a random maze, and an instruction drawn from BabyAI's whole grammar. */
#include "babyai.h"

typedef enum { ONE_TASK, TWO_TASKS, TWO_STAGES, NUM_FORMS } Form;
enum { DESCRIPTION_TRIES = 101 }; /* the original's limit */

/* A list is a number, whose decimal digits from the last are its items, each plus 1. */
static int draw_from(Builder *b, int list) {
    int items[10], count = 0;
    for (; list; list /= 10) items[count++] = list % 10 - 1;
    return items[vecenv_integers(b->rng, 0, count)];
}

static bool is_list(int list, int num_items) {
    if (list <= 0) return false;
    for (; list; list /= 10) {
        if (list % 10 < 1 || list % 10 > num_items) return false;
    }
    return true;
}

typedef struct {
    Builder *b;
    Point locked_room; /* or NOWHERE */
    int locked_colour; /* of its door */
    bool names_the_key;
} Maze;

static void lock_a_room(Maze *maze) {
    Builder *b = maze->b;
    int side;
    do {
        maze->locked_room = random_room(&b->grid);
        side = vecenv_integers(b->rng, 0, 4);
    } while (!can_add_door(&b->grid, maze->locked_room, side));
    maze->locked_colour = add_door_to(b, maze->locked_room, side, ANY, LOCKED).colour;
    add_key_elsewhere(b, maze->locked_room, maze->locked_colour);
}

/* Something must fit, and without `implicit_unlock` it must be outside the locked room. */
static bool can_be_found(const Maze *maze, Description wanted) {
    const Builder *b = maze->b;
    Point places[MAX_SIDE * MAX_SIDE];
    const int count = find_matches(b->world, wanted, places);
    if (b->options->implicit_unlock || same_place(maze->locked_room, NOWHERE)) return count;
    for (int k = 0; k < count; k++) {
        if (!is_inside(area_of(&b->grid, maze->locked_room), places[k])) return true;
    }
    return false;
}

/* Of a type from `first` to `last` in the original's order, which is from BOX down to DOOR. */
static Description draw_description(Maze *maze, int first, int last) {
    Builder *b = maze->b;
    for (int tries = 0; tries < DESCRIPTION_TRIES; tries++) {
        const int colour = vecenv_integers(b->rng, 0, 1 + NUM_COLOURS);
        Description drawn = any_of(first - vecenv_integers(b->rng, 0, first - last + 1));
        if (colour) drawn.colour = SORTED_COLOURS[colour - 1];
        if (b->options->locations && coin(b)) {
            drawn.location = vecenv_integers(b->rng, 0, NUM_LOCATIONS);
        }
        if (!can_be_found(maze, drawn)) continue;
        maze->names_the_key |= drawn.type == KEY && colour && drawn.colour == maze->locked_colour;
        return drawn;
    }
    reject(b);
}

static void draw_task(Maze *maze) {
    const Verb verb = draw_from(maze->b, maze->b->options->verbs);
    const int first = verb == OPEN_DOOR ? DOOR : BOX;
    const int last = verb == TAKE || verb == PUT_NEXT ? KEY : DOOR;
    Task *task = ask(maze->b, verb, draw_description(maze, first, last));
    if (verb == PUT_NEXT) task->landmark = draw_description(maze, BOX, DOOR);
}

static void draw_stage(Maze *maze, Form form) {
    draw_task(maze);
    if (form == TWO_TASKS) draw_task(maze);
}

static void draw_instruction(Maze *maze) {
    Builder *b = maze->b;
    const Form form = draw_from(b, b->options->forms);
    if (form != TWO_STAGES) {
        draw_stage(maze, form);
        return;
    }
    draw_stage(maze, coin(b) ? ONE_TASK : TWO_TASKS);
    begin_second_stage(b);
    draw_stage(maze, coin(b) ? ONE_TASK : TWO_TASKS);
    b->instruction->second_comes_first = !coin(b);
}

static void synthetic(Builder *b) {
    Maze maze = {b, NOWHERE, ANY, false};
    if (vecenv_uniform(b->rng, 0, 1) < b->options->locked_room_prob) lock_a_room(&maze);
    connect_all(&b->grid);
    add_distractors(b, ANY_ROOM, b->options->count, false);
    add_agent_elsewhere(b, maze.locked_room);
    if (!b->options->unblocking) require_reachable(b);
    draw_instruction(&maze);
    if (b->options->unblocking && maze.names_the_key) reject(b);
}

static const char *check_synthetic(const Game *game) {
    const Options *options = &game->options;
    if (!is_list(options->verbs, NUM_VERBS) || !is_list(options->forms, NUM_FORMS)) {
        return "action_kinds and instr_kinds must each have at least one kind";
    }
    return options->locked_room_prob > 0 ? check_several_rooms(game) : NULL;
}

const BabyLevel SYNTHETIC_LEVELS[] = {{"LevelGen", 1, 1, synthetic, check_synthetic}, {0}};
