#include "rows/rows.h"

int pin_rows(PyObject *source, Rows *rows, RowPins *pins) {
#define PIN(type, name, length)                                                                    \
    if (pin_attr(source, #name, &pins->name) < 0) return -1;                                       \
    rows->name = pins->name.buf;
    ROW_FIELDS(PIN)

    if (!(rows->count = pins->mask.len)) {
        PyErr_SetString(PyExc_ValueError, "there are no rows");
        return -1;
    }
    rows->obs_bytes = pins->obs.len / rows->count;
    rows->action_bytes = pins->actions.len / rows->count;
    rows->mask_size = pins->action_mask.len / rows->count;

#define CHECK_SIZE(type, name, length)                                                             \
    if ((size_t)pins->name.len != (length) * sizeof(type)) {                                       \
        PyErr_SetString(PyExc_ValueError, "the rows' " #name " has the wrong size");               \
        return -1;                                                                                 \
    }
    ROW_FIELDS(CHECK_SIZE)
    return 0;
}

void unpin_rows(RowPins *pins) {
#define UNPIN(type, name, length) PyBuffer_Release(&pins->name);
    ROW_FIELDS(UNPIN)
}
