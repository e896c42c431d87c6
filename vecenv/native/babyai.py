"""BabyAI, the levels of the minigrid package that give instructions. It has MiniGrid's wrappers.

Each level is listed with the keywords of its original, and the port's parameters that follow.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from vecenv import _C
from vecenv.adapters.factories import Factory
from vecenv.errors import InputError
from vecenv.native.base import installed_version
from vecenv.native.minigrid import MiniGrid
from vecenv.native.minigrid_levels import Level, Parameters, object_type

LONGEST_MISSION = 321  # bytes, in any level
_OLDEST_PORTED = (3, 3)  # of minigrid, which then mended several levels' rules
_ANY = -1
_MOST_KINDS = 9  # the digits that a parameter has room for


def _count(attribute: str) -> Callable[[Any], Parameters]:
    return lambda env: {"count": getattr(env, attribute)}


def _distractors(count: int) -> Callable[[Any], Parameters]:
    return lambda env: {"count": count if env.distractors else 0}


def _go_to(env: Any) -> Parameters:
    return {"count": env.num_dists, "doors_open": bool(env.doors_open)}


def _debug(env: Any) -> Parameters:
    return {"is_strict": bool(env.debug)}


def _place_among(options: Sequence[str], keyword: str, value: Any) -> int:
    if value not in options:
        raise InputError(f"{keyword} takes {', '.join(options)}, not {value!r}")
    return options.index(value)


def _choice(env: Any, keyword: str, options: Sequence[str]) -> int:
    value = getattr(env, keyword)
    return _ANY if value is None else _place_among(options, keyword, value)


def _open_door(env: Any) -> Parameters:
    return _debug(env) | {"by_location": _choice(env, "select_by", ("color", "loc"))}


def _two_doors(env: Any) -> Parameters:
    from minigrid.core.constants import COLOR_TO_IDX

    return {
        "first_colour": _choice(env, "first_color", list(COLOR_TO_IDX)),
        "second_colour": _choice(env, "second_color", list(COLOR_TO_IDX)),
        "is_strict": bool(env.strict),
    }


def _put_next(env: Any) -> Parameters:
    return {"count": env.objs_per_room, "starts_carrying": bool(env.start_carrying)}


def _as_digits(env: Any, keyword: str, options: Sequence[str]) -> int:
    """A list of kinds as one number, which `draw_from` in synthetic.c reads."""
    kinds = getattr(env, keyword)
    if not isinstance(kinds, list | tuple):
        raise InputError(f"{keyword} must be a list, such as [{options[0]!r}], not {kinds!r}")
    if not 1 <= len(kinds) <= _MOST_KINDS:
        raise InputError(f"the native port's {keyword} takes 1 to {_MOST_KINDS} kinds")
    return sum(10**k * (_place_among(options, keyword, kind) + 1) for k, kind in enumerate(kinds))


def _synthetic(env: Any) -> Parameters:
    return {
        "count": env.num_dists,
        "locked_room_prob": env.locked_room_prob,
        "locations": bool(env.locations),
        "unblocking": bool(env.unblocking),
        "implicit_unlock": bool(env.implicit_unlock),
        "verbs": _as_digits(env, "action_kinds", ("goto", "pickup", "open", "putnext")),
        "forms": _as_digits(env, "instr_kinds", ("action", "and", "seq")),
    }


_SIZE = ("room_size",)
_ROOMS = ("num_rows", "num_cols")
_MAZE = (*_SIZE, *_ROOMS)
_ONE_ROOM = (*_SIZE, "num_dists")
_ACROSS = (*_SIZE, "objs_per_room")
_GRAMMAR = ("locations", "unblocking", "implicit_unlock", "action_kinds", "instr_kinds")


def _generated(*fixed: str) -> Level:
    """A subclass of LevelGen. It sets the `fixed` keywords itself, and takes the others."""
    keywords = (*_MAZE, "num_dists", "locked_room_prob", *_GRAMMAR)
    return Level("LevelGen", tuple(name for name in keywords if name not in fixed), _synthetic)


_NO_UNLOCKING = ("locations", "unblocking", "implicit_unlock")
_NO_LOCKS = ("locked_room_prob", "locations", "unblocking", "action_kinds")

_BY_CLASS = {
    "ActionObjDoor": Level("ActionObjDoor", _ROOMS),
    "BlockedUnlockPickup": Level("BlockedUnlockPickup"),
    "BossLevel": _generated(),
    "BossLevelNoUnlock": _generated("locked_room_prob", "implicit_unlock"),
    "FindObjS5": Level("FindObj", _SIZE),
    "GoTo": Level("GoTo", (*_MAZE, "num_dists", "doors_open"), _go_to),
    "GoToDoor": Level("GoToDoor", _ROOMS),
    "GoToImpUnlock": Level("GoToImpUnlock", _MAZE),
    "GoToLocal": Level("GoTo", _ONE_ROOM, _count("num_dists")),
    "GoToObj": Level("GoToObj", _SIZE),
    "GoToObjDoor": Level("GoToObjDoor", _ROOMS),
    "GoToRedBall": Level("GoToRedBall", _ONE_ROOM, _count("num_dists")),
    "GoToRedBallGrey": Level("GoToRedBallGrey", _ONE_ROOM, _count("num_dists")),
    "GoToRedBallNoDists": Level("GoToRedBall"),
    "GoToRedBlueBall": Level("GoToRedBlueBall", _ONE_ROOM, _count("num_dists")),
    "GoToSeq": _generated(*_NO_LOCKS),
    "KeyCorridor": Level("KeyCorridor", (*_MAZE, "obj_type"), object_type),
    "KeyInBox": Level("KeyInBox", _MAZE),
    "MiniBossLevel": _generated(*_MAZE, "num_dists", "locked_room_prob"),
    "MoveTwoAcross": Level("MoveTwoAcross", _ACROSS, _count("objs_per_room")),
    "OneRoomS8": Level("OneRoom", _SIZE),
    "Open": Level("Open", _MAZE),
    "OpenDoor": Level("OpenDoor", (*_MAZE, "debug", "select_by"), _open_door),
    "OpenDoorsOrder": Level(
        "OpenDoorsOrder",
        (*_ROOMS, "num_doors", "debug"),
        lambda env: _debug(env) | {"count": env.num_doors},
    ),
    "OpenRedDoor": Level("OpenRedDoor"),
    "OpenTwoDoors": Level(
        "OpenTwoDoors", (*_ROOMS, "first_color", "second_color", "strict"), _two_doors
    ),
    "Pickup": Level("Pickup", _MAZE),
    "PickupAbove": Level("PickupAbove", _ROOMS),
    "PickupDist": Level("PickupDist", ("debug",), _debug),
    "PickupLoc": _generated(*_NO_LOCKS, *_ROOMS, "num_dists", "instr_kinds"),
    "PutNext": Level("PutNext", (*_ACROSS, "start_carrying"), _put_next),
    "PutNextLocal": Level("PutNextLocal", (*_SIZE, "num_objs"), _count("num_objs")),
    "Synth": _generated(*_NO_UNLOCKING, "instr_kinds"),
    "SynthLoc": _generated(*_NO_UNLOCKING, "instr_kinds"),
    "SynthSeq": _generated(*_NO_UNLOCKING),
    "UnblockPickup": Level("UnblockPickup", _MAZE),
    "Unlock": Level("Unlock", _MAZE),
    "UnlockLocal": Level("UnlockLocal", (*_MAZE, "distractors"), _distractors(3)),
    "UnlockPickup": Level("UnlockPickup", ("distractors",), _distractors(4)),
    "UnlockToUnlock": Level("UnlockToUnlock"),
}


class BabyAI(MiniGrid):
    symbol = "vecenv_babyai"
    levels: ClassVar = {f"minigrid.envs.babyai:{name}": x for name, x in _BY_CLASS.items()}
    level_names: ClassVar = _C.babyai_levels()

    def __init__(self, factory: Factory, spec: Any, /, **kwargs: Any) -> None:
        from minigrid.envs.babyai.core import verifier

        if installed_version("minigrid") < _OLDEST_PORTED:
            raise InputError(
                "the native BabyAI has the rules of minigrid 3.3 and later: run "
                "`pip install --upgrade minigrid`, or leave out --native"
            )
        if verifier.use_done_actions:
            raise InputError(
                "the native BabyAI has no done action: unset BABYAI_DONE_ACTIONS, or leave out "
                "--native"
            )
        super().__init__(factory, spec, **kwargs)

    def _port_parameters(self, env: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        original = env.unwrapped
        parameters = super()._port_parameters(env, kwargs)
        if not original.fixed_max_steps:
            del parameters["max_steps"]  # each instruction has its own
        own = {"room_size": original.room_size, "has_fixed_limit": original.fixed_max_steps}
        return parameters | own
