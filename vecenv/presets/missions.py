"""How the minigrid family treats an env's mission: it is read only where it varies."""

import math
from collections.abc import Sequence
from typing import Any

from vecenv.adapters.factories import Registered, resolve
from vecenv.config import wrappers
from vecenv.config.names import is_imported
from vecenv.errors import InputError
from vecenv.native.minigrid import VIEW_WRAPPERS, longest_mission
from vecenv.native.minigrid_levels import LEVELS
from vecenv.presets.tasks import PRESETS


def mission_settings(env: str, entries: Sequence[wrappers.Entry]) -> dict[str, Any]:
    """Drop a constant mission, and make another's field no wider than it needs.

    Nothing that a file names is imported here. So for any env but MiniGrid's own, or inside other
    wrappers than those that change the view, the mission stays as it is.
    """
    name = PRESETS[env].env if env in PRESETS else env.removeprefix("minigrid:")
    views = [f"minigrid.wrappers:{view}" for view in VIEW_WRAPPERS]
    if any(wrappers.name_of(entry) not in views for entry in entries):
        return {"drop_keys": ()}
    if is_imported(name) or not name.startswith("MiniGrid-"):
        return {}
    try:
        factory = resolve(name)
    except InputError:
        return {}  # starting the envs reports it
    if not isinstance(factory, Registered) or factory.spec.entry_point not in LEVELS:
        return {}
    space = factory().observation_space["mission"]
    if math.prod(map(len, space.ordered_placeholders or ())) == 1:
        return {"drop_keys": ("mission",)}
    return {"drop_keys": (), "text_bytes": len(longest_mission(space))}
