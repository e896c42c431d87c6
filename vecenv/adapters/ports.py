"""Ports: envs behind include/vecenv.h. `NativeEnv` loads one that is written in C."""

import hashlib
import math
import numbers
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecenv import _C
from vecenv.errors import InputError, StateError, suggest
from vecenv.rows.nodes import Leaf
from vecenv.rows.spaces import Space
from vecenv.validation import describe, require_int

ANY = 2**64 - 1  # VECENV_ANY
_NO_LIMIT = 2**63 - 1
_NUMBERS = (int, float, np.bool_, numbers.Real)  # the last is slow to check

Spaces = Space | dict[Any, Space]  # every agent's, or each one's by its name


def get_include() -> str:
    """Find the C header that ports are built against.

    Returns:
        The folder that holds vecenv.h, for a C compiler's -I.
    """
    return str(Path(__file__).parents[1] / "include")


class Port(NamedTuple):
    """A vecenv_port. All but its first two fields come from `_C.load_port`."""

    name: str
    build: str  # a digest of its code
    handle: object
    state_bytes: int
    observations: list[tuple[str, str, int]]  # key, dtype, bytes
    actions: list[tuple[str, str, int]]
    parameters: list[tuple[str, float]]
    options: list[tuple[str, float]]
    infos: list[str]
    agents: int
    takes_turns: bool
    can_set: bool


class PortError(ValueError):
    """What a port has said is wrong. The worker adds which env it was."""


_LOADED: dict[tuple[str, str], Port] = {}


def _load(library: str, symbol: str) -> Port:
    """The same object each time, even for threads that ask at once."""
    if port := _LOADED.get((library, symbol)):
        return port
    try:
        described = _C.load_port(library, symbol)
        build = hashlib.sha256(Path(library).read_bytes()).hexdigest()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the port {symbol!r} from {library}: {error}") from None
    return _LOADED.setdefault((library, symbol), Port(symbol, build, *described))


def setting_values(
    kind: str, known: Sequence[tuple[str, float]], given: Mapping[str, Any]
) -> NDArray[np.float64]:
    """A port's parameters or options, with `given` in place of their defaults."""
    if not given:
        return np.array([default for _, default in known], np.float64)
    values = dict(known)
    for name, value in given.items():
        if name not in values:
            raise InputError(
                f"the port has no {kind} {name!r}.{suggest(name, values)} "
                f"It has: {', '.join(values) or 'none'}"
            )
        if not isinstance(value, _NUMBERS) or not math.isfinite(value):
            raise InputError(f"the {kind} {name!r} must be a finite number, got {value!r}")
        values[name] = float(value)
    return np.array(list(values.values()), np.float64)


def agent_names(agents: Any) -> tuple[Hashable, ...]:
    is_list = isinstance(agents, list | tuple) and all(isinstance(x, Hashable) for x in agents)
    if not is_list or None in agents or len(set(agents)) != len(agents):
        raise InputError(
            f"agents must name each agent once, as ('red', 'blue') does, got {describe(agents)}"
        )
    return tuple(agents)


class PortInstance:
    """What the adapter knows of one env of a port. jit/env.py has a subclass for a JitEnv."""

    port: Port
    info_dtypes: Sequence[np.dtype[Any]] = ()  # of the port's infos, if they are not all floats
    compiles = False  # when it is loaded, which may take a while
    may_hold_addresses = True  # in its state
    # For a shipped port whose observation depends on its parameters. This function takes the leaves
    # that a row keeps, and returns those that the port is to write, by the port's keys. The port is
    # told each one's size in the parameter KEY_bytes, and skips a leaf of size 0.
    choose_leaves: Callable[[Sequence[Leaf]], Mapping[str, Leaf]] | None = None

    def __init__(
        self,
        agents: tuple[Hashable, ...],
        takes_turns: bool,
        max_episode_steps: int | None,
        is_thread_safe: bool,
        parameters: NDArray[np.float64],
    ) -> None:
        self.agents, self.takes_turns, self.is_thread_safe = agents, takes_turns, is_thread_safe
        limit = _NO_LIMIT if max_episode_steps is None else max_episode_steps
        self.time_limit = require_int("max_episode_steps", limit, high=_NO_LIMIT)
        self.parameters = parameters
        # Once it is in an engine:
        self.state: NDArray[np.uint8] | None = None
        self.give_parameters: Callable[[NDArray[np.float64]], None] | None = None
        self.generator: np.random.BitGenerator | None = None  # once it has been reset

    def load(self, first: "PortInstance") -> None:
        """Set `port`, if it is built only in an engine. `first` is the worker's first env."""

    def attach(self, state: NDArray[np.uint8]) -> None:
        """Keep a view of this env's state, after the port's `init` has filled it."""
        self.state = np.asarray(state.data.toreadonly())

    def settings(self) -> bytes:
        """What it was built with. A snapshot fits only an env that was built in the same way."""
        return self.parameters.tobytes()


class PortEnv:
    """What NativeEnv and JitEnv have in common."""

    observation_space: Any
    action_space: Any
    _port_instance: PortInstance


def instance_of(env: PortEnv) -> PortInstance:
    """A function, so that this is not among an env's public names."""
    try:
        return env._port_instance  # noqa: SLF001
    except AttributeError:
        name = type(env).__name__
        raise InputError(f"{name}.__init__ must end by calling super().__init__") from None


class NativeEnv(PortEnv):
    """One env of a port written in C. Return it from a factory, as you would any env.

    If the port has a `set` function, `get_attr` and `set_attr` read and change its parameters.

    Args:
        library: The path of a shared library.
        symbol: The name of a `vecenv_port` in it.
        observation_space: Its leaves must be those that the port declares. In a game it is each
            agent's, or a dict with a space for each name in `agents`.
        action_space: Likewise.
        parameters: Values for some of the port's parameters.
        max_episode_steps: The engine truncates an episode, or a game, after this many steps.
        thread_safe: The port writes to no static or global variable, so the trainer may step
            different envs on several threads at once. Otherwise those threads take turns.
        agents: The names of a game's agents. By default they are agent_0, agent_1 and so on.

    Raises:
        InputError: The library or the symbol cannot be loaded, a parameter is not the port's, or
            the port has another number of agents.
    """

    def __init__(
        self,
        library: str | os.PathLike[str],
        symbol: str,
        observation_space: Spaces,
        action_space: Spaces,
        *,
        parameters: Mapping[str, float] | None = None,
        max_episode_steps: int | None = None,
        thread_safe: bool = False,
        agents: Sequence[Hashable] | None = None,
    ) -> None:
        self.observation_space = observation_space
        self.action_space = action_space
        port = _load(os.path.abspath(library), symbol)
        values = setting_values("parameter", port.parameters, parameters or {})
        names = _agents_of(port, agents)
        instance = PortInstance(names, port.takes_turns, max_episode_steps, thread_safe, values)
        instance.port = port
        self._port_instance = instance

    @property
    def state(self) -> NDArray[np.uint8]:
        """The bytes of the env's C state, read-only: for a subclass's `render`.

        Raises:
            StateError: The env has not been reset.
        """
        instance = self._port_instance
        if instance.state is None or instance.generator is None:
            raise StateError("a native env has no state until it has been reset")
        return instance.state

    def __getattr__(self, name: str) -> Any:
        instance = vars(self).get("_port_instance")
        if instance and instance.port.can_set and name in (known := _parameters_of(instance)):
            return known[name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        instance = vars(self).get("_port_instance")
        if not (instance and instance.give_parameters) or name.startswith("_"):
            return super().__setattr__(name, value)
        if not instance.port.can_set:  # so the C code would never see the change
            raise AttributeError(f"cannot set {name!r} on a native env: pass it in env_kwargs")
        known = list(_parameters_of(instance).items())
        values = setting_values("parameter", known, {name: value})
        instance.give_parameters(values)
        instance.parameters[:] = values
        vars(self).pop(name, None)  # a subclass's own copy would hide the new value
        return None


def _parameters_of(instance: PortInstance) -> dict[str, float]:
    names = (name for name, _ in instance.port.parameters)
    return dict(zip(names, instance.parameters.tolist(), strict=True))


def _agents_of(port: Port, given: Sequence[Hashable] | None) -> tuple[Hashable, ...]:
    if given is None and port.agents != ANY:
        return tuple(f"agent_{agent}" for agent in range(port.agents))
    names = () if given is None else agent_names(given)
    if port.agents == ANY and not names:
        raise InputError(f"the port {port.name!r} takes any number of agents: name them in agents=")
    if port.agents not in (ANY, len(names)):
        has = f"{port.agents} agents" if port.agents else "no named agents"
        raise InputError(f"the port {port.name!r} has {has}, but agents names {len(names)}")
    return names
