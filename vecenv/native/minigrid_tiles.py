"""The tiles of RGBImgPartialObsWrapper. MiniGrid draws each once, and pixels.c copies them."""

import functools

import numpy as np

from vecenv import _C
from vecenv.errors import InputError

_MAX_TILE_SIZE = 64  # as in csrc/envs/minigrid/world.h
_TYPES, _COLOURS, _STATES = 10, 6, 3  # of a cell, as in the observation's ids
_UNSEEN = 0
_FACING_UP = 3


@functools.cache
def load_tiles(size: int) -> None:
    """Give the C the tiles that a level can show. Each takes some milliseconds to draw."""
    from minigrid.core import world_object as things
    from minigrid.core.constants import COLOR_NAMES, OBJECT_TO_IDX
    from minigrid.core.grid import Grid

    if not 1 <= size <= _MAX_TILE_SIZE:
        raise InputError(f"a native port's tile_size is from 1 to {_MAX_TILE_SIZE}, got {size}")
    portable = [kind(x) for kind in (things.Key, things.Ball, things.Box) for x in COLOR_NAMES]
    states = ((True, False), (False, False), (False, True))  # whether it is open, and locked
    doors = [things.Door(colour, *state) for colour in COLOR_NAMES for state in states]
    fixed = [things.Wall(), things.Goal(), things.Lava(), *doors]  # type: ignore[no-untyped-call]

    # The first axis says whether the agent stands there. Its cell shows what it carries.
    tiles = np.zeros((2, _TYPES, _COLOURS, _STATES, size, size, 3), np.uint8)
    tiles[0, _UNSEEN] = Grid.render_tile(None, highlight=False, tile_size=size)
    for has_agent, shown in enumerate([(None, *portable, *fixed), (None, *portable)]):
        for thing in shown:
            ids = thing.encode() if thing else (OBJECT_TO_IDX["empty"], 0, 0)
            direction = _FACING_UP if has_agent else None
            tiles[has_agent][ids] = Grid.render_tile(
                thing, direction, highlight=True, tile_size=size
            )
    _C.minigrid_tiles(size, tiles.tobytes())
