"""Finds the wrappers of an env that normalise by statistics which they gather as it runs."""

from collections.abc import Iterator
from typing import Any

from vecenv.adapters.attributes import layers, owner

# The attributes in which Gymnasium, Gym, SB3, Baselines and their copies keep the statistics.
_STATISTICS = {
    "observations": ("obs_rms", "ob_rms"),
    "rewards": ("return_rms", "ret_rms", "reward_rms", "rew_rms"),
}
# Attributes that stop the statistics from changing, or from being used, when they are False.
_SWITCHES = {
    "observations": ("update_running_mean", "training", "norm_obs"),
    "rewards": ("update_running_mean", "training", "norm_reward"),
}


def normalizing_wrappers(env: Any) -> list[tuple[str, str]]:
    """The name of each such wrapper's class, and "observations" or "rewards"."""
    return [
        (type(layer).__name__, what)
        for layer in _all_layers(env, seen=set())
        for what, names in _STATISTICS.items()
        if any(_own(layer, name) is not None for name in names)
        and not any(_own(layer, switch) is False for switch in _SWITCHES[what])
    ]


def _all_layers(env: Any, seen: set[int]) -> Iterator[Any]:
    """With the layers inside an SB3 vector wrapper, and those of a vector env's members."""
    if id(env) in seen:
        return
    seen.add(id(env))
    yield from (found := layers(env))
    members = _own(found[-1], "envs")
    if (inner := _own(found[-1], "venv")) is not None:
        yield from _all_layers(inner, seen)
    elif isinstance(members, list | tuple):
        for member in members:
            yield from _all_layers(member, seen)


def _own(layer: Any, name: str) -> Any:
    """An attribute of this very layer, which does not come from one that it wraps."""
    return getattr(layer, name, None) if owner(layer, name) is layer else None
