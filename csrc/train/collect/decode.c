/* From the policy's actions to the env's: the twin of model/decoding.py. */
#include "collect.h"

static void write_choice(const Column *column, int64_t choice, char *row) {
    choice += column->low;
    if (column->type == NPY_INT64) {
        memcpy(row + column->offset, &choice, sizeof choice);
    } else {
        convert_numbers((const char *)&choice, NPY_INT64, row + column->offset, column->type, 1);
    }
}

static void write_number(const Column *column, const Bounds *bounds, float number, char *row) {
    double value = bounds->centre + bounds->radius * number;
    value = value < bounds->low ? bounds->low : value;
    value = value > bounds->high ? bounds->high : value;
    if (!PyTypeNum_ISFLOAT(column->type)) value = rint(value);
    convert_numbers((const char *)&value, NPY_DOUBLE, row + column->offset, column->type, 1);
}

bool decode_actions(const Collector *c, const RowTile *tile, char *actions) {
    const Size discrete = c->net->num_discrete, continuous = c->net->num_continuous;
    const Decisions *decisions = &tile->turn.decisions;
    for (Size at = 0; at < tile->count; at++) {
        char *row = actions + at * c->action_bytes;
        for (Size k = 0; k < discrete; k++) {
            write_choice(&c->columns[k], decisions->discrete[at * discrete + k], row);
        }
        const Size slot = c->slots > 1 ? (tile->first + at) % c->slots : 0;
        for (Size d = 0; d < continuous; d++) {
            const float number = decisions->continuous[at * continuous + d];
            if (!isfinite(number)) return false;
            write_number(&c->columns[discrete + d], &c->bounds[slot * continuous + d], number, row);
        }
    }
    return true;
}
