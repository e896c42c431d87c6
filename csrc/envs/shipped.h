/* What vecenv's own ports tell vecenv/native/, beyond the public interface. */
#ifndef VECENV_SHIPPED_H
#define VECENV_SHIPPED_H

#include <stdbool.h>
#include <vecenv.h>

/* A part of a port's state that Python reads by name, to draw a frame. A port exports a
 * list of them, which ends with a zeroed entry. */
typedef struct {
    const char *name, *dtype;
    size_t offset, bytes;
} StateField;

#define STATE_FIELD(State, name, dtype)                                                            \
    {#name, dtype, offsetof(State, name), sizeof((State *)0)->name}

/* The name of the level that the parameter `level` chooses, or NULL past the last. */
const char *minigrid_level_name(size_t level);
const char *babyai_level_name(size_t level);
/* The bytes of all the tiles of one size, or 0 if that size is out of range. */
size_t minigrid_tiles_bytes(long size);
/* Keep a copy for good, unless there is one. Call it with the GIL. False if memory is short. */
bool keep_minigrid_tiles(long size, const uint8_t *tiles);

#endif
