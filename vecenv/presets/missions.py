"""How the minigrid preset treats an env's mission: it is read only where it varies."""

from collections.abc import Sequence
from typing import Any

from vecenv.adapters.factories import Registered, resolve
from vecenv.errors import InputError
from vecenv.native.minigrid import VIEW_WRAPPERS
from vecenv.native.minigrid_levels import LEVELS
from vecenv.presets.tasks import TASKS

# The bytes of the longest mission, for each level whose mission varies. A test compares these with
# the envs' own.
_LONGEST_MISSION = {
    "minigrid.envs:BlockedUnlockPickupEnv": 22,
    "minigrid.envs:FetchEnv": 28,
    "minigrid.envs:GoToDoorEnv": 21,
    "minigrid.envs:GoToObjectEnv": 21,
    "minigrid.envs:KeyCorridorEnv": 23,
    "minigrid.envs:LockedRoomEnv": 82,
    "minigrid.envs:PutNearEnv": 40,
    "minigrid.envs:UnlockPickupEnv": 22,
}
_WITHOUT_KEYS = {"minigrid.wrappers:ImgObsWrapper", "minigrid.wrappers:FlatObsWrapper"}


def leaves_no_keys(wrapper_names: Sequence[str]) -> bool:
    """Whether one of MiniGrid's wrappers turns the observation into one array."""
    return not _WITHOUT_KEYS.isdisjoint(wrapper_names)


def mission_settings(env: str, wrapper_names: Sequence[str]) -> dict[str, Any]:
    """Drop a constant mission, and make a varying one's field no wider than it needs.

    Nothing that a file names may be imported here. So the mission stays as it is in any env but
    MiniGrid's own, and inside any wrappers but those that change the view.
    """
    name = TASKS[env].env if env in TASKS else env.removeprefix("minigrid:")
    if not set(wrapper_names) <= {f"minigrid.wrappers:{view}" for view in VIEW_WRAPPERS}:
        return {"drop_keys": ()}
    if ":" in name or not name.startswith("MiniGrid-"):
        return {}
    try:
        factory = resolve(name)
    except InputError:
        return {}  # starting the envs reports it
    if not isinstance(factory, Registered) or (level := factory.spec.entry_point) not in LEVELS:
        return {}
    if level in _LONGEST_MISSION:
        return {"drop_keys": (), "text_bytes": _LONGEST_MISSION[level]}
    return {"drop_keys": ("mission",)}
