"""The adapter of C ports and of JitEnvs. The step loop itself is csrc/step/native.c."""

import functools
import hashlib
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecenv import _C
from vecenv.adapters.base import Adapter, Binding
from vecenv.adapters.port_leaves import PortLeaves
from vecenv.adapters.ports import PortError, PortInstance, instance_of, setting_values
from vecenv.errors import InputError
from vecenv.machine import usable_memory
from vecenv.rows.layout import round_up
from vecenv.rows.spaces import Space
from vecenv.rows.spec import Agents, EnvKind

_STATE_ALIGNMENT = 64
_GENERATOR_BYTES = 16 + 16 + 4 + 4  # PCG64's state, inc, has_uint32 and uinteger


class Identity(NamedTuple):
    """What an env must share with the one that a snapshot was taken of."""

    name: str
    build: str
    settings: str


class NativeAdapter(Adapter):
    def __init__(self, envs: Sequence[Any], binding: Binding) -> None:
        super().__init__(envs, binding)
        self.instances = instances = [instance_of(env) for env in envs]
        first, count, agents = instances[0], len(envs), self.spec.agents_per_env
        for index, instance in enumerate(instances):
            self.current_env[0] = index
            instance.load(first)
            if instance.port is not first.port:
                raise InputError("the native envs of an engine must all come from one port")
        self.current_env[0] = 0
        self.port = port = first.port
        self.is_thread_safe = all(instance.is_thread_safe for instance in instances)
        leaves = PortLeaves(first, list(self.spaces(envs[0])[0].values()), self.spec, self.rows)
        self.default_options = setting_values("option", port.options, {})
        self.states = _allocate_states(count, port.state_bytes)
        game_steps, turns = np.zeros((2, count), np.uint64)
        self.info_values = np.zeros((count * agents, len(port.infos)))
        self.stepper = _C.NativeStepper(
            port.handle,
            self.rows,
            agents,
            leaves.places,
            (self.states, game_steps, turns, self.info_values),
            np.array([instance.time_limit for instance in instances], np.int64),
            self.default_options,
            (leaves.choices, leaves.mask_leaf, leaves.mask_is_float),
        )
        parameters = np.array([instance.parameters for instance in instances])
        self._init_envs(parameters)
        self.settings = [x.settings() + x.time_limit.to_bytes(8, "little") for x in instances]
        self.owner = uuid.uuid4().hex  # names this adapter, as a state may point into its memory
        # With the generators and the rows, this is all that there is to an env.
        per_env = (self.states, parameters, game_steps, turns, self.info_values, leaves.aside)
        self.env_bytes = [x.reshape(count, -1).view(np.uint8) for x in per_env if x.size]
        self.delivers_infos = bool(port.infos) and binding.wants_final_infos

    def _init_envs(self, parameters: NDArray[np.float64]) -> None:
        known: dict[Any, NDArray[np.float64]] = {}  # most engines' envs are all alike
        for index, instance in enumerate(self.instances):
            self.current_env[0] = index
            if (key := (instance.choose_leaves, instance.parameters.tobytes())) not in known:
                known[key] = self._with_leaf_sizes(instance)
            try:
                self.stepper.init(index, known[key])
            except ValueError as error:
                raise InputError(error.args[0]) from None
            instance.parameters = parameters[index]
            instance.give_parameters = functools.partial(_set_parameters, self.stepper, index)
            instance.attach(self.states[index, : self.port.state_bytes])

    def _with_leaf_sizes(self, instance: PortInstance) -> NDArray[np.float64]:
        """The env's parameters, with the sizes of any leaves that its `choose_leaves` picks."""
        if not instance.choose_leaves:
            return instance.parameters
        chosen = instance.choose_leaves(self.spec.obs.leaves)
        sizes = {f"{key}_bytes": leaf.nbytes for key, leaf in chosen.items()}
        given = zip(self.port.parameters, instance.parameters.tolist(), strict=True)
        return np.array([sizes.get(name, value) for (name, _), value in given], np.float64)

    @staticmethod
    def spaces(env: Any) -> tuple[Agents, int]:
        obs, action, names = env.observation_space, env.action_space, instance_of(env).agents
        if not names:
            return {None: (obs, action)}, 1
        return {name: (_space_of(obs, name), _space_of(action, name)) for name in names}, len(names)

    @classmethod
    def kind_of(cls, env: Any) -> EnvKind:
        return EnvKind.TURN_BASED if instance_of(env).takes_turns else EnvKind.SIMULTANEOUS

    def reset(self, index: int, kwargs: dict[str, Any]) -> None:
        options = self.default_options
        if given := kwargs.get("options"):
            options = setting_values("option", self.port.options, given)
        generator = self.instances[index].generator
        if "seed" in kwargs or generator is None:
            self._use_generator(index, np.random.PCG64(kwargs.get("seed")))  # as Gymnasium seeds
        try:
            self.stepper.reset(index, options)
        except ValueError as error:
            raise PortError(error.args[0]) from None

    def _use_generator(self, index: int, generator: np.random.BitGenerator) -> None:
        try:
            self.stepper.use_generator(index, generator)
        except ValueError as error:
            raise PortError(error.args[0]) from None
        self.instances[index].generator = generator

    def step(self) -> None:
        self.current_env[0] = 0  # the port steps them all at once
        try:
            self.stepper.step()
        except ValueError as error:
            text, env = error.args
            self.current_env[0] = env or 0
            unknown = env is None and len(self.envs) > 1
            raise PortError(
                f"{text} (in this env or another of its worker's)" if unknown else text
            ) from None
        if self.delivers_infos:
            self.add_final_infos()

    def add_final_infos(self) -> None:
        """Deliver the port's infos for the rows that are done."""
        ended = np.flatnonzero(self.rows.terminated | self.rows.truncated)
        if not (len(ended) and self.delivers_infos):
            return
        columns = list(self.info_values[ended].T)
        for place, dtype in enumerate(self.instances[0].info_dtypes):
            columns[place] = columns[place].astype(dtype)
        for row, *values in zip(ended.tolist(), *(x.tolist() for x in columns), strict=True):
            self.infos.add(row, dict(zip(self.port.infos, values, strict=True)), True)

    # Snapshots. engine/snapshots.py has the parent's side.

    def identities(self) -> list[Identity]:
        port, groups = self.port, self.spec.groups
        leaves = [
            (leaf.key, leaf.dtype.str, leaf.shape)
            for group in groups
            for leaf in (*group.spec.obs.leaves, *group.spec.actions.leaves)
        ]
        shared = repr((leaves, [group.slots for group in groups])).encode()
        digests = {own: hashlib.sha256(shared + own).hexdigest() for own in set(self.settings)}
        build = f"{port.build} {port.state_bytes}"
        return [Identity(port.name, build, digests[own]) for own in self.settings]

    def holds_addresses(self) -> bool:
        if not self.instances[0].may_hold_addresses:
            return False
        return _C.holds_addresses(np.unique(self.states.view(np.uint64)))

    def save(self) -> list[bytes]:
        """Each env's bytes, without its rows."""
        joined = np.concatenate(self.env_bytes, axis=1)
        return [
            row.tobytes() + _generator_bytes(instance.generator)
            for row, instance in zip(joined, self.instances, strict=True)
        ]

    def load(self, saved: Sequence[bytes]) -> None:
        """The reverse of `save`."""
        joined = np.frombuffer(b"".join(saved), np.uint8).reshape(len(saved), -1)
        start = 0
        for array in self.env_bytes:
            array[:] = joined[:, start : start + array.shape[1]]
            start += array.shape[1]
        for index, own in enumerate(saved):
            generator = self.instances[index].generator or np.random.PCG64(0)
            generator.state = _generator_state(own[-_GENERATOR_BYTES:])
            self._use_generator(index, generator)


def _set_parameters(stepper: _C.NativeStepper, index: int, parameters: NDArray[np.float64]) -> None:
    try:
        stepper.set(index, parameters)
    except ValueError as error:
        raise InputError(error.args[0]) from None


def _space_of(spaces: Any, agent: Any) -> Space:
    if not isinstance(spaces, dict):
        return spaces  # type: ignore[no-any-return]
    if agent not in spaces:
        raise InputError(f"the dict of spaces has none for the agent {agent!r}, only {[*spaces]}")
    return spaces[agent]  # type: ignore[no-any-return]


def _allocate_states(count: int, state_bytes: int) -> NDArray[np.uint8]:
    stride = round_up(max(1, state_bytes), _STATE_ALIGNMENT)
    if count * stride > usable_memory():
        raise InputError(f"{count:,} states of {state_bytes:,} bytes do not fit in memory")
    memory = np.zeros(count * stride + _STATE_ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _STATE_ALIGNMENT
    return memory[start : start + count * stride].reshape(count, stride)


def _generator_bytes(generator: np.random.BitGenerator | None) -> bytes:
    if generator is None:
        raise InputError("it has not been reset since its worker was replaced")
    state = generator.state
    saved: bytes = (
        state["state"]["state"].to_bytes(16, "little")
        + state["state"]["inc"].to_bytes(16, "little")
        + state["has_uint32"].to_bytes(4, "little")
        + state["uinteger"].to_bytes(4, "little")
    )
    return saved


def _generator_state(saved: bytes) -> Any:
    parts = (saved[:16], saved[16:32], saved[32:36], saved[36:])
    state, increment, has_half, half = (int.from_bytes(part, "little") for part in parts)
    inner = {"state": state, "inc": increment}
    return {"bit_generator": "PCG64", "state": inner, "has_uint32": has_half, "uinteger": half}
