"""MiniGrid's levels: the keywords of each original, and the port's parameters that follow."""

from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium

from vecenv.errors import InputError

Parameters = dict[str, Any]


class Level(NamedTuple):
    name: str  # in csrc/envs/minigrid/ or csrc/envs/babyai/
    keywords: tuple[str, ...] = ()  # beside those that all have
    parameters: Callable[[Any], Parameters] = lambda _: {}  # from the original


def _place(name: str, position: Any) -> Parameters:
    if position is None:
        return {}
    x, y = position
    if (x, y) == (-1, -1):  # which the port would take for a random place
        raise InputError(f"the {name} must be inside the walls")
    return {f"{name}_x": x, f"{name}_y": y}


def _start(env: Any) -> Parameters:
    place = _place("start", env.agent_start_pos)
    if not place:
        return {}  # a random place, and so a random direction
    return place | {"start_direction": env.agent_start_dir}


def _barrier(env: Any) -> Parameters:
    from minigrid.core.world_object import Lava, Wall

    if env.obstacle_type not in (Lava, Wall):
        raise InputError("the native port's obstacle_type can only be lava or wall")
    return {"object_type": env.obstacle_type().encode()[0]}


def _four_rooms(env: Any) -> Parameters:
    start, goal = env._agent_default_pos, env._goal_default_pos  # noqa: SLF001
    return _place("start", start) | _place("goal", goal)


def _objects(env: Any) -> Parameters:
    return {"count": env.numObjs}


def _checked_objects(env: Any) -> Parameters:
    """MiniGrid 3.4 changed these levels' rules for every id, and named the change v1."""
    return _objects(env) | {"checks_object": "MiniGrid-PutNear-6x6-N2-v1" in gymnasium.registry}


def _multi_room(env: Any) -> Parameters:
    return {"count": env.minNumRooms, "most_rooms": env.maxNumRooms, "room_size": env.maxRoomSize}


def _rooms(env: Any) -> Parameters:
    return {"room_size": env.room_size}


def object_type(env: Any) -> Parameters:
    from minigrid.core.constants import OBJECT_TO_IDX

    return {"object_type": OBJECT_TO_IDX.get(env.obj_type, 0)}


def _maze(env: Any) -> Parameters:
    return _rooms(env) | {"key_in_box": bool(env.key_in_box), "blocked": bool(env.blocked)}


def _full_maze(env: Any) -> Parameters:
    return _maze(env) | _place("start", env.agent_room) | {"count": env.num_quarters}


_START = ("agent_start_pos", "agent_start_dir")
_OBJECTS = ("size", "numObjs")
_MAZE = ("key_in_box", "blocked")
_FULL_MAZE = (*_MAZE, "agent_room", "num_quarters", "num_rooms_visited")
_SEE_THROUGH = "see_through_walls"  # the other levels choose it themselves

_BY_CLASS = {
    "BlockedUnlockPickupEnv": Level("BlockedUnlockPickup", (), _rooms),
    "CrossingEnv": Level(
        "Crossing",
        ("size", "num_crossings", "obstacle_type"),
        lambda env: _barrier(env) | {"count": env.num_crossings},
    ),
    "DistShiftEnv": Level(
        "DistShift",
        ("width", "height", "strip2_row", *_START),
        lambda env: _start(env) | {"lava_row": env.strip2_row},
    ),
    "DoorKeyEnv": Level("DoorKey", ("size", _SEE_THROUGH)),
    "DynamicObstaclesEnv": Level(
        "DynamicObstacles",
        ("size", "n_obstacles", *_START),
        lambda env: _start(env) | {"count": env.n_obstacles},
    ),
    "EmptyEnv": Level("Empty", ("size", *_START), _start),
    "FetchEnv": Level("Fetch", _OBJECTS, _objects),
    "FourRoomsEnv": Level("FourRooms", ("agent_pos", "goal_pos", _SEE_THROUGH), _four_rooms),
    "GoToDoorEnv": Level("GoToDoor", ("size",)),
    "GoToObjectEnv": Level("GoToObject", _OBJECTS, _checked_objects),
    "KeyCorridorEnv": Level(
        "KeyCorridor",
        ("room_size", "num_rows", "num_cols", "obj_type"),
        lambda env: _rooms(env) | object_type(env),
    ),
    "LavaGapEnv": Level("LavaGap", ("size", "obstacle_type"), _barrier),
    "LockedRoomEnv": Level("LockedRoom", ("size", _SEE_THROUGH)),
    "MazeEnv": Level("Maze", ("size", "obstacle_type"), _barrier),
    "MemoryEnv": Level(
        "Memory", ("size", "random_length"), lambda env: {"random_length": bool(env.random_length)}
    ),
    "MultiRoomEnv": Level(
        "MultiRoom",
        ("minNumRooms", "maxNumRooms", "maxRoomSize", "width", "height", _SEE_THROUGH),
        _multi_room,
    ),
    "ObstructedMaze_1Dlhb": Level("ObstructedMazeOneDoor", _MAZE, _maze),
    "ObstructedMaze_Full": Level("ObstructedMazeFull", _FULL_MAZE, _full_maze),
    "ObstructedMaze_Full_V1": Level("ObstructedMazeFullV1", _FULL_MAZE, _full_maze),
    "PlaygroundEnv": Level("Playground", (_SEE_THROUGH,)),
    "PutNearEnv": Level("PutNear", _OBJECTS, _checked_objects),
    "RedBlueDoorEnv": Level("RedBlueDoors", ("size", _SEE_THROUGH)),
    "UnlockEnv": Level("Unlock", (), _rooms),
    "UnlockPickupEnv": Level("UnlockPickup", (), _rooms),
}
LEVELS = {f"minigrid.envs:{name}": level for name, level in _BY_CLASS.items()}  # by entry point
