/* The rules that all levels share: turning, moving, carrying, doors and boxes. */
#include "world.h"

static void toggle(Cell *cell, Cell carried) {
    if (cell->type == BOX) {
        *cell = cell->holds_key ? object(KEY, cell->key_colour) : NOTHING;
    } else if (cell->type == DOOR) {
        if (cell->state == LOCKED && !same_kind(carried, object(KEY, cell->colour))) return;
        *cell = door(cell->colour, cell->state == OPEN ? CLOSED : OPEN);
    }
}

Outcome act(World *world, int action, vecenv_rng *rng) {
    (void)rng;
    Point front = front_of(world);
    Cell *cell = cell_at(world, front);
    bool portable = cell->type >= KEY && cell->type <= BOX;
    switch (action) {
    case LEFT: world->direction = (world->direction + 3) & 3; break;
    case RIGHT: world->direction = (world->direction + 1) & 3; break;
    case FORWARD:
        if (!cell->opaque && !portable) world->agent = front;
        return cell->type == GOAL ? WON : cell->type == LAVA ? LOST : PLAYING;
    case PICK_UP:
        if (portable && world->carried.type == EMPTY) {
            world->carried = *cell;
            *cell = NOTHING;
        }
        break;
    case DROP:
        if (cell->type == EMPTY) {
            *cell = world->carried;
            world->carried = NOTHING;
        }
        break;
    case TOGGLE: toggle(cell, world->carried); break;
    }
    return PLAYING;
}
