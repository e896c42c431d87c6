"""Envs written in C against include/vecenv.h. The loop itself is csrc/step/native.c."""

import functools
import math
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecenv import _C
from vecenv.adapters.base import Adapter, Binding
from vecenv.errors import InputError, StateError, suggest
from vecenv.machine import usable_memory
from vecenv.rows.layout import Layout
from vecenv.rows.masks import KEY, mask_in_observation
from vecenv.rows.nodes import Leaf
from vecenv.rows.spaces import Space
from vecenv.validation import require_int

_STATE_ALIGNMENT = 64
_NO_LIMIT = 2**63 - 1
_NUMBERS = (int, float, np.bool_, numbers.Real)  # the last is slow to check

_Place = tuple[NDArray[np.uint8], int]  # some rows, and a leaf's offset in each


def get_include() -> str:
    """Find the C header that ports are built against.

    Returns:
        The folder that holds vecenv.h, for a C compiler's -I.
    """
    return str(Path(__file__).parents[1] / "include")


class _Port(NamedTuple):
    handle: object
    state_bytes: int
    observations: list[tuple[str, str, int]]  # key, dtype, bytes
    actions: list[tuple[str, str, int]]
    parameters: list[tuple[str, float]]
    options: list[tuple[str, float]]


@functools.cache
def _load(library: str, symbol: str) -> _Port:
    try:
        return _Port(*_C.load_port(library, symbol))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load the port {symbol!r} from {library}: {error}") from None


def _values(
    kind: str, known: Sequence[tuple[str, float]], given: Mapping[str, Any]
) -> NDArray[np.float64]:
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


@dataclass
class PortInstance:
    """What the adapter knows of one NativeEnv."""

    port: _Port
    parameters: NDArray[np.float64]
    time_limit: int
    is_thread_safe: bool
    # For a shipped port whose observation depends on its parameters: from the leaves that a row
    # keeps to those that the port is to write, by the port's keys. It is told each one's size in
    # the parameter KEY_bytes, and leaves alone those of size 0.
    choose_leaves: Callable[[Sequence[Leaf]], Mapping[str, Leaf]] | None = None
    state: NDArray[np.uint8] | None = None  # once it is in an engine
    generator: np.random.BitGenerator | None = None  # once it has been reset


class NativeEnv:
    """One env of a port written in C. Return it from a factory, as you would any env.

    Args:
        library: The path of a shared library.
        symbol: The name of a `vecenv_port` in it.
        observation_space: Its leaves must be those that the port declares.
        action_space: Likewise.
        parameters: Values for some of the port's parameters.
        max_episode_steps: The engine truncates an episode after this many steps.
        thread_safe: The port writes to no static or global variable, so the trainer may step
            different envs on several threads at once. Otherwise those threads take turns.

    Raises:
        InputError: The library or the symbol cannot be loaded, or a parameter is not the port's.
    """

    def __init__(
        self,
        library: str | os.PathLike[str],
        symbol: str,
        observation_space: Space,
        action_space: Space,
        *,
        parameters: Mapping[str, float] | None = None,
        max_episode_steps: int | None = None,
        thread_safe: bool = False,
    ) -> None:
        self.observation_space = observation_space
        self.action_space = action_space
        port = _load(os.path.abspath(library), symbol)
        limit = _NO_LIMIT if max_episode_steps is None else max_episode_steps
        self._port_instance = PortInstance(
            port,
            _values("parameter", port.parameters, parameters or {}),
            require_int("max_episode_steps", limit, high=_NO_LIMIT),
            thread_safe,
        )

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

    def __setattr__(self, name: str, value: Any) -> None:
        # In an engine, the C code would never see the change.
        instance = None if name.startswith("_") else getattr(self, "_port_instance", None)
        if instance and instance.state is not None:
            raise AttributeError(f"cannot set {name!r} on a native env: pass it in env_kwargs")
        super().__setattr__(name, value)


def instance_of(env: NativeEnv) -> PortInstance:
    """A function, so that this is not among a NativeEnv's public names."""
    return env._port_instance  # noqa: SLF001


class NativeAdapter(Adapter):
    def __init__(self, envs: Sequence[Any], binding: Binding) -> None:
        super().__init__(envs, binding)
        self.instances = instances = [instance_of(env) for env in envs]
        count, self.port = len(envs), instances[0].port
        self.is_thread_safe = all(instance.is_thread_safe for instance in instances)
        self.obs = self.rows.obs_bytes()
        self.mask_leaf, self.mask_is_float = -1, False  # which of the port's leaves is the mask
        observed = self._chosen_leaves() if instances[0].choose_leaves else self._declared_leaves()
        actions = {leaf.key: (self.rows.actions, leaf) for leaf in self.spec.actions.leaves}
        self.default_options = _values("option", self.port.options, {})
        states = _states(count, self.port.state_bytes)
        self.stepper = _C.NativeStepper(
            self.port.handle,
            self.rows,
            states,
            (*observed, *_match("action", self.port.actions, actions)),
            np.array([instance.time_limit for instance in instances], np.int64),
            self.default_options,
            (self.mask_leaf, self.mask_is_float),
        )
        known: dict[Any, NDArray[np.float64]] = {}  # most engines' envs are all alike
        for index, instance in enumerate(instances):
            self.current_env[0] = index
            if instance.port is not self.port:
                raise InputError("the native envs of an engine must all come from one port")
            try:
                if (key := (instance.choose_leaves, instance.parameters.tobytes())) not in known:
                    known[key] = self._parameters(instance)
                self.stepper.init(index, known[key])
            except ValueError as error:
                raise InputError(str(error)) from None
            instance.state = np.asarray(states[index, : self.port.state_bytes].data.toreadonly())

    def _declared_leaves(self) -> list[_Place]:
        """The port writes every leaf. Those of `drop_keys` go to rows that nobody reads."""
        full_obs = Layout(self.envs[0].observation_space, "observation", self.spec.text_bytes)
        aside = np.zeros((len(self.obs), full_obs.nbytes if self.spec.drop_keys else 0), np.uint8)
        places = {leaf.key: (aside, leaf) for leaf in full_obs.leaves}
        places |= {leaf.key: (self.obs, leaf) for leaf in self.spec.obs.leaves}
        observed = list(_match("observation", self.port.observations, places))
        if KEY in places and mask_in_observation(full_obs.space, self.spec.mask_size):
            keys = [key for key, _, _ in self.port.observations]
            self.mask_leaf, self.mask_is_float = keys.index(KEY), places[KEY][1].dtype.kind == "f"
        return observed

    def _chosen_leaves(self) -> list[_Place]:
        choose = self.instances[0].choose_leaves
        assert choose
        offsets = {key: leaf.offset for key, leaf in choose(self.spec.obs.leaves).items()}
        return [(self.obs, offsets.get(key, 0)) for key, _, _ in self.port.observations]

    def _parameters(self, instance: PortInstance) -> NDArray[np.float64]:
        if not instance.choose_leaves:
            return instance.parameters
        chosen = instance.choose_leaves(self.spec.obs.leaves)
        sizes = {f"{key}_bytes": leaf.nbytes for key, leaf in chosen.items()}
        given = zip(self.port.parameters, instance.parameters.tolist(), strict=True)
        return np.array([sizes.get(name, value) for (name, _), value in given], np.float64)

    @staticmethod
    def spaces(env: Any) -> tuple[dict[Any, tuple[Space, Space]], int]:
        return {None: (env.observation_space, env.action_space)}, 1

    def reset(self, index: int, kwargs: dict[str, Any]) -> None:
        instance = self.instances[index]
        given = kwargs.get("options")
        options = _values("option", self.port.options, given) if given else self.default_options
        if "seed" in kwargs or instance.generator is None:
            instance.generator = np.random.PCG64(kwargs.get("seed"))  # as Gymnasium seeds
        self.stepper.reset(index, instance.generator, options)

    def step(self) -> None:
        self.current_env[0] = 0  # the port steps them all at once
        self.stepper.step()


def _states(count: int, state_bytes: int) -> NDArray[np.uint8]:
    stride = max(1, math.ceil(state_bytes / _STATE_ALIGNMENT)) * _STATE_ALIGNMENT
    if count * stride > usable_memory():
        raise InputError(f"{count:,} states of {state_bytes:,} bytes do not fit in memory")
    memory = np.zeros(count * stride + _STATE_ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _STATE_ALIGNMENT
    return memory[start : start + count * stride].reshape(count, stride)


def _match(
    role: str, declared: Sequence[tuple[str, str, int]], places: Mapping[str, Any]
) -> Iterator[_Place]:
    """The rows and offset of each leaf that the port declares, once the space is seen to agree."""
    found = [(key, str(leaf.dtype), leaf.nbytes) for key, (_, leaf) in places.items()]
    if sorted(found) != sorted(declared):
        raise InputError(
            f"the port's {role} leaves, as (key, dtype, bytes), are {list(declared)}, "
            f"but those of the {role} space are {found}"
        )
    for key, _, _ in declared:
        rows, leaf = places[key]
        yield rows, leaf.offset
