/* Putting an instruction together, finding the things that it names, and saying it. */
#include "babyai.h"

#include <string.h>

Task *ask(Builder *b, Verb verb, Description target) {
    Instruction *instruction = b->instruction;
    Task *task = &instruction->tasks[instruction->count++];
    *task = (Task){.verb = verb, .target = target};
    return task;
}

void ask_put_next(Builder *b, Description target, Description landmark) {
    ask(b, PUT_NEXT, target)->landmark = landmark;
}

void begin_second_stage(Builder *b) {
    b->instruction->second_stage = b->instruction->count;
}

bool is_inside(Area area, Point at) {
    return at.x >= area.x && at.x < area.x + area.width && at.y >= area.y &&
           at.y < area.y + area.height;
}

/* A location is only ever in the agent's own room, walls included. */
static bool is_at(const World *world, int location, Point at) {
    static const int turns[NUM_LOCATIONS] = {
        [IN_FRONT] = 0, [ON_THE_RIGHT] = 1, [BEHIND] = 2, [ON_THE_LEFT] = 3};
    const Point agent = world->agent;
    const int size = world->keywords.room_size, pitch = size - 1;
    const Area room = {agent.x / pitch * pitch, agent.y / pitch * pitch, size, size};
    const Point heading = towards((Point){0, 0}, (world->direction + turns[location]) & 3);
    return is_inside(room, at) && (at.x - agent.x) * heading.x + (at.y - agent.y) * heading.y > 0;
}

/* As in the original, "a grey object" fits the walls too. */
int find_matches(const World *world, Description wanted, Point places[MAX_SIDE * MAX_SIDE]) {
    int count = 0;
    for (int y = 0; y < world->height; y++) {
        const Cell *row = &world->cells[index_of(world, 0, y)];
        for (int x = 0; x < world->width; x++) {
            if (wanted.type == ANY ? row[x].type == EMPTY : row[x].type != wanted.type) continue;
            if (wanted.colour != ANY && row[x].colour != wanted.colour) continue;
            if (wanted.location != ANY && !is_at(world, wanted.location, (Point){x, y})) continue;
            places[count++] = (Point){x, y};
        }
    }
    return count;
}

/* Each of these writes at `end`, and gives the new end. */

static char *say(char *end, const char *words) {
    const size_t length = strlen(words);
    memcpy(end, words, length + 1);
    return end + length;
}

static char *mark_and_describe(Game *game, char *end, Description wanted, Marks mark) {
    static const char *const locations[NUM_LOCATIONS] = {" on your left", " on your right",
                                                         " in front of you", " behind you"};
    Point places[MAX_SIDE * MAX_SIDE];
    const int count = find_matches(&game->world, wanted, places);
    for (int k = 0; k < count; k++) {
        game->marks[index_of(&game->world, places[k].x, places[k].y)] |= mark;
    }
    const Cell kind = object(wanted.type, wanted.colour);
    end = say(end, count > 1 ? "a " : "the ");
    if (wanted.colour != ANY) end = say(say(end, colour_name(kind)), " ");
    end = say(end, wanted.type == ANY ? "object" : type_name(kind));
    return wanted.location == ANY ? end : say(end, locations[wanted.location]);
}

void mark_and_say(Game *game) {
    static const char *const verbs[NUM_VERBS] = {"go to ", "pick up ", "open ", "put "};
    const Instruction *instruction = &game->instruction;
    memset(game->marks, 0, num_cells(game));
    char *end = game->text;
    for (int k = 0; k < instruction->count; k++) {
        const Task *task = &instruction->tasks[k];
        if (k && k == instruction->second_stage) {
            end = say(end, instruction->second_comes_first ? " after you " : ", then ");
        } else if (k) {
            end = say(end, " and ");
        }
        end = mark_and_describe(game, say(end, verbs[task->verb]), task->target, target_mark(k));
        if (task->verb == PUT_NEXT) {
            end = mark_and_describe(game, say(end, " next to "), task->landmark, landmark_mark(k));
        }
    }
}
