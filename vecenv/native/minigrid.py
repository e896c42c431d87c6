"""Farama's MiniGrid, with the wrappers that change what its agent sees."""

import functools
import importlib.metadata
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import gymnasium

from vecenv import _C
from vecenv.adapters.factories import Factory
from vecenv.adapters.ports import instance_of
from vecenv.errors import InputError
from vecenv.native.base import Shipped, installed_version, name_of
from vecenv.native.minigrid_levels import LEVELS, Level
from vecenv.native.minigrid_tiles import load_tiles
from vecenv.rows.nodes import Leaf

_NEWEST_CHECKED = (3, 4)  # of MiniGrid. The dev extra in pyproject.toml has the same limit.
_COMMON = ("max_steps", "agent_view_size", "highlight", "tile_size", "screen_size", "agent_pov")
_PIXELS = "RGBImgPartialObsWrapper"
VIEW_WRAPPERS = ("FullyObsWrapper", "ViewSizeWrapper", _PIXELS)
_ARRAYS = ("ImgObsWrapper", "FlatObsWrapper")  # they leave a lone array, so they come last
# For wrappers that the port does not reproduce, what comes closest.
_NEAREST = {
    "RGBImgObsWrapper": f"FullyObsWrapper shows the same cells as ids, and {_PIXELS} the view",
    "SymbolicObsWrapper": "FullyObsWrapper shows the same cells",
    "OneHotPartialObsWrapper": "remove it, as the trainer reads each cell's ids as categories",
    "DictObservationSpaceWrapper": "remove it, as the trainer reads the mission's words",
    "FlattenObservation": "use FlatObsWrapper",
    "ReseedWrapper": "pass seeds to reset",
    **dict.fromkeys(("ActionBonus", "PositionBonus", "StateBonus"), "use --exploration-bonus"),
}


def longest_mission(space: Any) -> str:
    """The longest text that a MissionSpace can give."""
    words = (max(options, key=len) for options in space.ordered_placeholders or ())
    return str(space.mission_func(*words))


def _wrapper_name(wrapper: Any) -> str | None:
    """Its name if it is one of MiniGrid's own, and so not a subclass that may differ."""
    return name_of(wrapper) if getattr(wrapper, "__module__", "") == "minigrid.wrappers" else None


def _layers(env: Any) -> Iterator[Any]:
    """Its wrappers, from the inside out."""
    if isinstance(env, gymnasium.Wrapper):
        yield from _layers(env.env)
        yield env


@functools.cache
def _warn_if_unchecked() -> None:
    """A new MiniGrid may change a level's rules, which the port would not follow."""
    if installed_version("minigrid") > _NEWEST_CHECKED:
        version = importlib.metadata.version("minigrid")
        warnings.warn(
            f"the native ports have not been checked against minigrid {version}. To see that a "
            "level's rules are still the same, run vecenv.check_port on its id",
            stacklevel=1,
        )


class MiniGrid(Shipped):
    symbol, fields = "vecenv_minigrid", "vecenv_minigrid_fields"
    levels: ClassVar[dict[str, Level]] = LEVELS  # by entry point
    level_names: ClassVar[list[str]] = _C.minigrid_levels()

    def __init__(self, factory: Factory, spec: Any, /, **kwargs: Any) -> None:
        _warn_if_unchecked()
        self._level = self.levels[spec.entry_point]
        super().__init__(factory, spec, **kwargs)
        mission = longest_mission(self._original.observation_space["mission"])
        instance_of(self).choose_leaves = _leaf_chooser(mission)

    @classmethod
    def keywords_of(cls, spec: Any) -> tuple[str, ...]:
        return (*cls.levels[spec.entry_point].keywords, *_COMMON)

    @classmethod
    def refusal_of(cls, wrappers: Sequence[Any]) -> str | None:
        # MiniGrid's versions differ in what the pixel wrapper draws after another view.
        views = [name for name in map(_wrapper_name, wrappers) if name in VIEW_WRAPPERS]
        if _PIXELS in views and len(views) > 1:
            resized = "ViewSizeWrapper" in views
            advice = "put agent_view_size in env_kwargs" if resized else "remove the other"
            return f"needs {_PIXELS} to be the only view: {advice}"
        ported = (*VIEW_WRAPPERS, *_ARRAYS)
        for place, wrapper in enumerate(wrappers):
            name, later = name_of(wrapper), wrappers[place + 1 :]
            if _wrapper_name(wrapper) not in ported:
                if name in _NEAREST:
                    reason = f"cannot run {name} in C: {_NEAREST[name]}"
                else:
                    reason = str(super().refusal_of([wrapper]))
                return f"has the wrappers {', '.join(ported)}. It {reason}"
            if name in _ARRAYS and later:
                misplaced = f"needs {name} to be the last wrapper: move it there"
                return cls.refusal_of(later[:1]) or misplaced
        return None

    def _port_parameters(self, env: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        original = env.unwrapped
        parameters = {
            "level": self.level_names.index(self._level.name),
            "width": original.width,
            "height": original.height,
            "max_steps": original.max_steps,
            "see_through": bool(original.see_through_walls),
            "view_size": original.agent_view_size,
        }
        for layer in _layers(env):
            match _wrapper_name(type(layer)):
                case "FullyObsWrapper":
                    parameters["view_size"] = 0
                case "ViewSizeWrapper":
                    parameters["view_size"] = layer.agent_view_size
                case "RGBImgPartialObsWrapper":
                    load_tiles(layer.tile_size)
                    parameters["tile_size"] = layer.tile_size
                case "FlatObsWrapper":
                    parameters["letters"] = _letters(layer)
        return parameters | self._level.parameters(original)

    def _copy_state_to(self, original: Any) -> None:
        from minigrid.core.grid import Grid
        from minigrid.core.world_object import WorldObj

        original.agent_pos = tuple(self._read_state("agent").tolist())
        original.agent_dir = self._read_state("direction").item()
        original.carrying = WorldObj.decode(*self._read_state("carried")[:3].tolist())
        # A border of wall lies above the first row and to the left of each. A Cell has 4 bytes.
        rows, columns = original.height + 1, original.width + 1
        cells = self._read_state("cells")[: rows * columns * 4].reshape(rows, columns, 4)
        original.grid, _ = Grid.decode(cells[1:, 1:, :3].swapaxes(0, 1))


def _letters(flat: Any) -> int:
    needed = len(longest_mission(flat.unwrapped.observation_space["mission"]))
    if flat.maxStrLen < needed:
        raise InputError(f"FlatObsWrapper's maxStrLen must be at least {needed} for this mission")
    return int(flat.maxStrLen)


@functools.cache
def _leaf_chooser(longest: str) -> Any:
    """The same object for equal missions, so that the adapter calls it only once."""
    return functools.partial(_choose_leaves, longest)


def _choose_leaves(longest: str, leaves: Sequence[Leaf]) -> dict[str, Leaf]:
    chosen = {leaf.key or "image": leaf for leaf in leaves}
    if "mission" in chosen:
        chosen["mission"].conform(longest)  # refuses a field that is too narrow
    return chosen
