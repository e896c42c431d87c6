"""The ports that ship with vecenv. Their C is in csrc/envs/."""

import functools
from typing import Any

import gymnasium

from vecenv.adapters.factories import Factory, Registered, resolve
from vecenv.errors import InputError, suggest
from vecenv.native import classic
from vecenv.native.base import Shipped
from vecenv.native.minigrid import LEVELS

_CLASSIC = "gymnasium.envs.classic_control"
# By the name of the original's class, so that every id registered for it has the port.
_PORTS: dict[str, type[Shipped]] = {
    f"{_CLASSIC}.acrobot:AcrobotEnv": classic.Acrobot,
    f"{_CLASSIC}.cartpole:CartPoleEnv": classic.CartPole,
    f"{_CLASSIC}.continuous_mountain_car:Continuous_MountainCarEnv": classic.MountainCarContinuous,
    f"{_CLASSIC}.mountain_car:MountainCarEnv": classic.MountainCar,
    f"{_CLASSIC}.pendulum:PendulumEnv": classic.Pendulum,
    **{f"minigrid.envs:{level.__name__}Env": level for level in LEVELS},
}


def _port_class(spec: Any) -> type[Shipped] | None:
    port = _PORTS.get(spec.entry_point) if isinstance(spec.entry_point, str) else None
    plain = port and not spec.additional_wrappers and set(spec.kwargs) <= set(port.keywords)
    return port if plain else None


def has_port(factory: Factory) -> bool:
    return isinstance(factory, Registered) and _port_class(factory.spec) is not None


def ported_ids() -> list[str]:
    resolve("MiniGrid-Empty-5x5-v0")  # registers them all
    return sorted(name for name, spec in gymnasium.registry.items() if _port_class(spec))


def port_of(factory: Factory) -> Factory:
    """The factory of the port that stands in for a registered env."""
    if isinstance(factory, Registered) and (port := _port_class(factory.spec)):
        return functools.partial(port, factory)
    ids = ported_ids()
    problem = (
        f"{factory.spec.id} has no native port.{suggest(factory.spec.id, ids)}"
        if isinstance(factory, Registered)
        else "native needs the id of an env, not a factory."
    )
    raise InputError(f"{problem} There are ports of: {', '.join(ids)}")
