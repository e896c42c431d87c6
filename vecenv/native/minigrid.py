"""Farama's MiniGrid. Each class is named after its original; csrc/envs/minigrid.h is its state."""

from typing import Any, ClassVar

import numpy as np

from vecenv.errors import InputError
from vecenv.native.base import Shipped

_CELLS_AT = 64
_DRAWING = ("highlight", "tile_size", "agent_pov")


class _MiniGrid(Shipped):
    symbol = "vecenv_minigrid"
    keywords: ClassVar[tuple[str, ...]] = ("size", "max_steps", *_DRAWING)

    def _port_parameters(self, original: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        level = LEVELS.index(type(self))
        common = {"level": level, "size": original.width, "max_steps": original.max_steps}
        return common | self._level_parameters(original)

    def _level_parameters(self, original: Any) -> dict[str, Any]:
        return {}

    def _constant_leaves(self, original: Any) -> dict[str, Any]:
        return {"mission": original.mission}

    def _copy_state_to(self, original: Any) -> None:
        from minigrid.core.grid import Grid
        from minigrid.core.world_object import WorldObj

        size = original.width
        place, original.agent_dir = self.state[:8].view(np.int32).tolist()
        original.agent_pos = (place % size, place // size)
        original.carrying = WorldObj.decode(*self.state[8:11].tolist())
        cells = self.state[_CELLS_AT : _CELLS_AT + 4 * size * size].reshape(size, size, 4)
        original.grid, _ = Grid.decode(cells.swapaxes(0, 1)[..., :3])


class Empty(_MiniGrid):
    keywords = (*_MiniGrid.keywords, "agent_start_pos", "agent_start_dir")

    def _level_parameters(self, original: Any) -> dict[str, Any]:
        if original.agent_start_pos is None:
            return {}
        x, y = original.agent_start_pos
        return {"start_x": x, "start_y": y, "start_direction": original.agent_start_dir}


class LavaGap(_MiniGrid):
    pass


class DoorKey(_MiniGrid):
    pass


class Crossing(_MiniGrid):
    keywords = (*_MiniGrid.keywords, "num_crossings", "obstacle_type")

    def _level_parameters(self, original: Any) -> dict[str, Any]:
        from minigrid.core.world_object import Lava, Wall

        if original.obstacle_type not in (Lava, Wall):
            raise InputError("the native port's obstacle_type can only be lava or wall")
        return {"crossings": original.num_crossings, "walled": original.obstacle_type is Wall}


class FourRooms(_MiniGrid):
    keywords = ("max_steps", *_DRAWING)


class Memory(_MiniGrid):
    keywords = (*_MiniGrid.keywords, "random_length")

    def _level_parameters(self, original: Any) -> dict[str, Any]:
        return {"random_length": bool(original.random_length)}


LEVELS: tuple[type[Shipped], ...] = (Empty, LavaGap, DoorKey, Crossing, FourRooms, Memory)
