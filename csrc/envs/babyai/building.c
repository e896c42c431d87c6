/* The steps that BabyAI's levels are built from, and the loop that draws a level again. */
#include "babyai.h"

/* The original has no such limit, and would try for ever. */
enum { MAX_LEVEL_TRIES = 10000 };

void reject(Builder *b) {
    longjmp(*b->grid.start_again, 1);
}

static bool try_level(Game *game, const BabyLevel *level, Builder *b) {
    jmp_buf start_again;
    clear_world(&game->world);
    begin_room_grid(&b->grid, &game->world, b->rng);
    b->grid.start_again = &start_again;
    b->kinds = 0;
    b->num_things = 0;
    game->instruction = (Instruction){0};
    if (setjmp(start_again)) return false;
    level->build(b);
    mark_and_say(game);
    return !is_too_easy(game);
}

bool build_level(Game *game, const BabyLevel *level, vecenv_rng *rng) {
    Builder b; /* which is too large to clear for every episode */
    b.world = &game->world;
    b.rng = rng;
    b.options = &game->options;
    b.instruction = &game->instruction;
    for (int tries = 0; tries < MAX_LEVEL_TRIES; tries++) {
        if (try_level(game, level, &b)) return true;
    }
    return false;
}

static Point put_in_room(Builder *b, Point room, Cell cell) {
    b->kinds |= kind_bit(cell);
    return add_object(&b->grid, room, cell);
}

static Point room_or_random(Builder *b, Point room) {
    return same_place(room, ANY_ROOM) ? random_room(&b->grid) : room;
}

Cell add_item(Builder *b, Point room, int type, int colour) {
    if (type == ANY) type = KEY + vecenv_integers(b->rng, 0, 3);
    if (colour == ANY) colour = random_colour(b->rng);
    put_in_room(b, room, object(type, colour));
    return object(type, colour);
}

Cell add_door_to(Builder *b, Point room, int side, int colour, int state) {
    while (side == ANY) {
        const int drawn = vecenv_integers(b->rng, 0, 4);
        if (can_add_door(&b->grid, room, drawn)) side = drawn;
    }
    if (colour == ANY) colour = random_colour(b->rng);
    if (state == ANY) state = coin(b) ? LOCKED : CLOSED;
    b->things[b->num_things++] = add_door(&b->grid, room, side, door(colour, state));
    return door(colour, state);
}

void add_distractors(Builder *b, Point room, int count, bool unique) {
    for (int added = 0; added < count;) {
        const int colour = random_colour(b->rng);
        const Cell cell = object(KEY + vecenv_integers(b->rng, 0, 3), colour);
        if (unique && b->kinds & kind_bit(cell)) continue;
        b->things[b->num_things++] = put_in_room(b, room_or_random(b, room), cell);
        added++;
    }
}

void fill_other_rooms(Builder *b, Point locked_room, int count) {
    for (int x = 0; x < b->grid.columns; x++) {
        for (int y = 0; y < b->grid.rows; y++) {
            const Point room = {x, y};
            if (!same_place(room, locked_room)) add_distractors(b, room, count, false);
            b->num_things = 0;
        }
    }
}

void add_key_elsewhere(Builder *b, Point locked_room, int colour) {
    Point room;
    do {
        room = random_room(&b->grid);
    } while (same_place(room, locked_room));
    add_item(b, room, KEY, colour);
}

void add_agent(Builder *b, Point room) {
    place_agent_in_room(&b->grid, room_or_random(b, room));
}

void add_agent_elsewhere(Builder *b, Point locked_room) {
    Point room;
    do {
        room = random_room(&b->grid);
        add_agent(b, room);
    } while (same_place(room, locked_room));
}

Cell draw_thing(Builder *b) {
    const int drawn = vecenv_integers(b->rng, 0, b->num_things--);
    const Cell thing = *cell_at(b->world, b->things[drawn]);
    memmove(b->things + drawn, b->things + drawn + 1, (b->num_things - drawn) * sizeof(Point));
    return thing;
}

/* `rows` has a bit for each cell. These are the cells of row y that are in it, or beside it. */
static uint32_t in_or_beside(const uint32_t *rows, int y) {
    return rows[y] | rows[y] << 1 | rows[y] >> 1 | rows[y - 1] | rows[y + 1];
}

bool all_reachable(World *world) {
    uint32_t passable[MAX_SIDE] = {0}, things[MAX_SIDE] = {0}, reached[MAX_SIDE] = {0};
    const int bottom = world->height - 1;
    for (int y = 1; y < bottom; y++) {
        for (int x = 1; x < world->width - 1; x++) {
            const int type = cell_at(world, (Point){x, y})->type;
            passable[y] |= (uint32_t)(type == EMPTY || type == DOOR) << x;
            things[y] |= (uint32_t)(type >= DOOR) << x;
        }
    }
    reached[world->agent.y] = 1u << world->agent.x;
    for (uint32_t found = 1; found;) {
        found = 0;
        for (int y = 1; y < bottom; y++) {
            const uint32_t added = in_or_beside(reached, y) & passable[y] & ~reached[y];
            reached[y] |= added;
            found |= added;
        }
    }
    for (int y = 1; y < bottom; y++) {
        if (things[y] & ~in_or_beside(reached, y)) return false;
    }
    return true;
}

void require_reachable(Builder *b) {
    if (!all_reachable(b->world)) reject(b);
}

int list_doors(Builder *b, Point places[MAX_DOORS]) {
    int count = 0;
    for (int x = 0; x < b->grid.columns; x++) {
        for (int y = 0; y < b->grid.rows; y++) {
            for (int side = 0; side < 4; side++) {
                const Point place = find_door(&b->grid, (Point){x, y}, side);
                if (place.x >= 0) places[count++] = place;
            }
        }
    }
    return count;
}

const char *check_several_rooms(const Game *game) {
    const World *world = &game->world;
    const int size = game->options.room_size;
    return world->width > size || world->height > size ? NULL
                                                       : "this level needs at least two rooms";
}
