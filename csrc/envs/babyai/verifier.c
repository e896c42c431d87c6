/* Whether the agent has done what the instruction asks. */
#include "babyai.h"

#include <string.h>

static int index_at(const Game *game, Point at) {
    return index_of(&game->world, at.x, at.y);
}

/* Those of the four cells beside this one. */
static Marks marks_beside(const Game *game, int index) {
    const Marks *marks = game->marks;
    const int row = game->world.width + 1;
    return marks[index - 1] | marks[index + 1] | marks[index - row] | marks[index + row];
}

bool is_too_easy(const Game *game) {
    for (int k = 0; k < game->instruction.count; k++) {
        if (game->instruction.tasks[k].verb != PUT_NEXT) continue;
        for (int index = 0; index < num_cells(game); index++) {
            if (!(game->marks[index] & target_mark(k))) continue;
            const Marks near = game->marks[index] | marks_beside(game, index);
            if (near & landmark_mark(k)) return true;
        }
    }
    return false;
}

/* Earlier in time, whichever is said first. */
static bool is_in_earlier_stage(const Instruction *instruction, int task) {
    if (!instruction->second_stage) return true;
    return (task >= instruction->second_stage) == instruction->second_comes_first;
}

/* The agent begins with the one object that the first task would have it move. */
static void hand_over_target(Game *game) {
    for (int index = 0; index < num_cells(game); index++) {
        if (!(game->marks[index] & target_mark(0))) continue;
        game->world.carried = game->world.cells[index];
        game->world.cells[index] = NOTHING;
        game->carried_marks = game->marks[index];
        game->marks[index] = 0;
    }
}

void start_verifier(Game *game) {
    Instruction *instruction = &game->instruction;
    World *world = &game->world;
    memcpy(game->known_marks, game->marks, num_cells(game));
    game->carried_marks = 0;
    if (game->options.starts_carrying) hand_over_target(game);
    int journeys = 0;
    for (int k = 0; k < instruction->count; k++) {
        instruction->tasks[k].saw_last_step = is_in_earlier_stage(instruction, k);
        journeys += instruction->tasks[k].verb == PUT_NEXT ? 2 : 1;
    }
    if (game->options.has_fixed_limit) return;
    const int size = game->options.room_size;
    const int rooms = (world->width - 1) / (size - 1) * ((world->height - 1) / (size - 1));
    world->max_steps = journeys * rooms * size * size;
}

/* What one step did. */
typedef struct {
    int action;
    int front; /* the index of the cell that the agent now faces */
    bool took, dropped;
} Event;

static Outcome verify_task(const Game *game, int k, Event event) {
    const Task *task = &game->instruction.tasks[k];
    const Cell faced = game->world.cells[event.front];
    const bool faces_target = game->marks[event.front] & target_mark(k);
    switch (task->verb) {
    case GO_TO: return game->known_marks[event.front] & target_mark(k) ? WON : PLAYING;
    case TAKE: {
        if (event.action != PICK_UP || game->world.carried.type == EMPTY) return PLAYING;
        /* A task that did not see the last step takes the agent's hands to have been empty. */
        const bool took = event.took || !task->saw_last_step;
        if (took && game->carried_marks & target_mark(k)) return WON;
        return task->is_strict ? LOST : PLAYING;
    }
    case OPEN_DOOR:
        if (event.action != TOGGLE || faced.type != DOOR) return PLAYING;
        if (faces_target && faced.state == OPEN) return WON;
        return task->is_strict ? LOST : PLAYING;
    default:
        if (!event.dropped || !task->saw_last_step || !faces_target) return PLAYING;
        return marks_beside(game, event.front) & landmark_mark(k) ? WON : PLAYING;
    }
}

static Outcome verify_stage(Game *game, bool earlier, Event event) {
    Outcome outcome = WON;
    for (int k = 0; k < game->instruction.count; k++) {
        Task *task = &game->instruction.tasks[k];
        if (task->is_done || is_in_earlier_stage(&game->instruction, k) != earlier) continue;
        const Outcome result = verify_task(game, k, event);
        task->saw_last_step = true;
        task->is_done = result == WON;
        if (result != WON) outcome = result;
    }
    return outcome;
}

/* The step that ends the earlier stage may end the later one too, but cannot lose it. */
static Outcome verify(Game *game, Event event) {
    Instruction *instruction = &game->instruction;
    if (instruction->is_halfway) return verify_stage(game, false, event);
    const Outcome outcome = verify_stage(game, true, event);
    if (outcome != WON) return outcome;
    instruction->is_halfway = true;
    return verify_stage(game, false, event) == WON ? WON : PLAYING;
}

Outcome act_and_verify(Game *game, int action) {
    World *world = &game->world;
    const bool was_carrying = world->carried.type != EMPTY;
    const bool faced_box = cell_at(world, front_of(world))->type == BOX;
    act(world, action, NULL);
    const bool is_carrying = world->carried.type != EMPTY;
    const Event event = {.action = action,
                         .front = index_at(game, front_of(world)),
                         .took = is_carrying && !was_carrying,
                         .dropped = was_carrying && !is_carrying};
    Marks *in_front = &game->marks[event.front];
    if (event.took) {
        game->carried_marks = *in_front;
        *in_front = 0;
    }
    if (event.dropped) {
        *in_front = game->carried_marks;
        game->carried_marks = 0;
    }
    if (action == TOGGLE && faced_box) *in_front = 0;
    if (action == DROP) memcpy(game->known_marks, game->marks, num_cells(game));
    return verify(game, event);
}
