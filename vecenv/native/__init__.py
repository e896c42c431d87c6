"""The ports that ship with vecenv. Their C is in csrc/envs/."""

import functools
import sys
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from vecenv.adapters.factories import Factory, Registered, Wrapped, resolve
from vecenv.adapters.ports import PortEnv
from vecenv.errors import InputError, suggest
from vecenv.native import classic, games
from vecenv.native.babyai import BabyAI
from vecenv.native.base import Shipped
from vecenv.native.minigrid import MiniGrid

_CLASSIC = "gymnasium.envs.classic_control"
# By the name of the original's class, so that every id registered for it has the port.
_PORTS: dict[str, type[Shipped]] = {
    f"{_CLASSIC}.acrobot:AcrobotEnv": classic.Acrobot,
    f"{_CLASSIC}.cartpole:CartPoleEnv": classic.CartPole,
    f"{_CLASSIC}.continuous_mountain_car:Continuous_MountainCarEnv": classic.MountainCarContinuous,
    f"{_CLASSIC}.mountain_car:MountainCarEnv": classic.MountainCar,
    f"{_CLASSIC}.pendulum:PendulumEnv": classic.Pendulum,
    **dict.fromkeys(MiniGrid.levels, MiniGrid),
    **dict.fromkeys(BabyAI.levels, BabyAI),
}


def _port_class(spec: Any) -> type[Shipped] | None:
    """The port of a registered env, unless its spec has a wrapper or an unknown keyword."""
    port = _PORTS.get(spec.entry_point) if isinstance(spec.entry_point, str) else None
    if port is None or spec.additional_wrappers:
        return None
    return port if set(spec.kwargs) <= set(port.keywords_of(spec)) else None


def _find_port(factory: Factory) -> tuple[Any, type[Shipped] | None]:
    """The spec of what an unwrapped factory builds, if that is known, and its port."""
    if isinstance(factory, Registered):
        return factory.spec, _port_class(factory.spec)
    for name, port in games.PORTS.items():
        module, _, function = name.partition(":")
        if getattr(sys.modules.get(module), function, None) is factory:
            return EnvSpec(port.title, name), port
    return None, None


def has_port(factory: Factory) -> bool:
    inner, wrappers = _unwrap(factory)
    _, port = _find_port(inner)
    return port is not None and not port.refusal_of(wrappers)


def ported_ids() -> list[str]:
    resolve("MiniGrid-Empty-5x5-v0")  # registers them all
    return sorted(name for name, spec in gymnasium.registry.items() if _port_class(spec))


def port_of(factory: Factory) -> Factory:
    """The factory of the port that stands in for an env and its wrappers."""
    if isinstance(factory, type) and issubclass(factory, PortEnv):
        return factory  # it is native already
    inner, wrappers = _unwrap(factory)
    spec, port = _find_port(inner)
    if spec is None:
        problem = "native needs the id of an env, not a factory; give any wrappers as `wrappers`."
    elif port is None:
        problem = f"{spec.id} has no native port.{suggest(spec.id, ported_ids())}"
    elif refusal := port.refusal_of(wrappers):
        raise InputError(f"the native port of {spec.id} {refusal}, or leave out --native")
    else:
        return functools.partial(port, factory, spec)
    others = ", ".join(
        name for name in ported_ids() if not name.startswith(("MiniGrid-", "BabyAI-"))
    )
    raise InputError(
        f"{problem} There are ports of {others}, each MiniGrid- id but WFC's, each BabyAI- id, "
        f"and the factories {', '.join(games.PORTS)}"
    )


def _unwrap(factory: Factory) -> tuple[Factory, list[Any]]:
    """The innermost factory, and the wrappers around it from the inside out."""
    if not isinstance(factory, Wrapped):
        return factory, []
    inner, wrappers = _unwrap(factory.factory)
    return inner, [*wrappers, *(wrapper for wrapper, _ in factory.wrappers)]
