"""The base class of envs that Numba compiles."""

import functools
import importlib.util
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from vecenv.adapters.ports import PortEnv, PortInstance, agent_names
from vecenv.errors import InputError, StateError, suggest
from vecenv.jit.definition import Definition, parameter_value
from vecenv.jit.fields import Fields, no_such_field, of_record
from vecenv.rows.spaces import Space

_EACH_ENVS_OWN = ("_given", "_fields", "_port_instance")  # attributes that are not compiled in


class JitEnv(PortEnv):
    """An env that is written for one instance in plain Python, and steps at the speed of C.

    The subclass is a factory, for `make`, `train` and `--env module:Class`. It needs Numba. Set the
    first three attributes and write three methods, in which `self` has the state's fields and the
    parameters, and `rng` is a NumPy Generator:

    - `reset(self, rng)` begins an episode.
    - `step(self, action, rng)` returns the reward and whether the episode has terminated.
    - `observe(self, obs)` fills in `obs`, which starts as zeros.
    - `action_mask(self, mask)`, if there is one, sets the illegal choices to False.

    With `agents`, an agent is its index among those, and the methods are:

    - `step(self, actions, rewards, rng)`, which fills in `rewards` and returns whether the game has
      ended.
    - `observe(self, agent, obs)` and `action_mask(self, agent, mask)`.
    - `is_alive(self, agent)`, if agents can die before the game ends.
    - `whose_turn(self)`, if a step is one agent's move.

    These may call the class's other methods, and plain functions. `render` is ordinary Python.

    Args:
        render_mode: For the subclass's `render`.
        parameters: Values for some of the class's `parameters`, or for `max_episode_steps`.

    Attributes:
        observation_space: One agent's.
        action_space: One agent's.
        state: A NumPy dtype with a field for each thing that changes. It starts as zeros.
        parameters: The default of each number or array that `env_kwargs` and `set_attr` can set.
        infos: The fields that an episode's last info holds.
        max_episode_steps: An episode, or a game, is truncated after this many steps.
        agents: The names of a game's agents.
        metadata: As in Gymnasium: `render_fps` is the rate of a video.

    Raises:
        InputError: A parameter is not the class's, or its value does not fit the default's type.
    """

    observation_space: Space
    action_space: Space
    state: np.dtype[Any]
    parameters: Mapping[str, Any] = {}
    infos: Sequence[str] = ()
    max_episode_steps: int | None = None
    agents: Sequence[Hashable] = ()
    metadata: Mapping[str, Any] = {}
    render_mode: str | None = None

    _given: Mapping[str, NDArray[Any]] = {}  # the parameters that were given a value
    _fields: Fields | None = None  # once it has a state

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "render") and "render_modes" not in cls.metadata:
            cls.metadata = {"render_modes": ["rgb_array"], "render_fps": 10, **cls.metadata}

    def __init__(self, *, render_mode: str | None = None, **parameters: Any) -> None:
        if render_mode is not None:
            self.render_mode = render_mode
        if "max_episode_steps" in parameters:
            self.max_episode_steps = parameters.pop("max_episode_steps")
        for name, value in parameters.items():
            if name not in self.parameters:
                known = ", ".join(self.parameters) or "none"
                raise InputError(
                    f"{type(self).__name__} has no parameter {name!r}."
                    f"{suggest(name, self.parameters)} It has: {known}"
                )
            setattr(self, name, value)

    @classmethod
    def as_python(cls, *args: Any, **kwargs: Any) -> Any:
        """Build an ordinary env that runs the same methods uncompiled. It needs no Numba.

        It is for a debugger, for wrappers and for other libraries. One seed gives both forms the
        same episodes. Its `jit_env` is the instance of this class, with the state's fields.

        Args:
            args: For a subclass's own `__init__`.
            kwargs: Those of the class.

        Returns:
            A Gymnasium env. With `agents` it is a PettingZoo env: AEC if there is a `whose_turn`,
            and otherwise parallel.
        """
        return _python_form(cls(*args, **kwargs))

    def __getattr__(self, name: str) -> Any:
        """Python comes here for a name that neither the class nor the instance has."""
        if self._fields is not None:
            return self._fields[name]
        if name in self.parameters:
            value = self._given[name] if name in self._given else self.parameters[name]
            return np.array(value) if np.ndim(value) else np.array(value).item()
        state = getattr(type(self), "state", None)
        if name in (getattr(state, "names", None) or ()):
            raise StateError(f"the field {name!r} exists from the first reset on, not in __init__")
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        fields = self._fields
        if name in self.parameters:
            value = parameter_value(name, self.parameters[name], value)
            if fields is None:
                super().__setattr__("_given", {**self._given, name: value})
            else:
                fields[name] = value
        elif fields is None or (name.startswith("_") and name not in fields):
            super().__setattr__(name, value)
        elif name in fields:
            fields[name] = value
        else:
            is_constant = hasattr(type(self), name) or name in vars(self)
            raise AttributeError(no_such_field("self", name, fields, is_constant))

    @functools.cached_property
    def _port_instance(self) -> PortInstance:  # type: ignore[override]
        """Not made in `__init__`, after which a subclass's own may still set its attributes."""
        return _JitInstance(self)


def is_jit_class(factory: object) -> TypeGuard[type[JitEnv]]:
    return isinstance(factory, type) and issubclass(factory, JitEnv)


def give_state(env: JitEnv, definition: Definition, memory: NDArray[np.uint8]) -> None:
    """From now on the env's fields are views of `memory`, which is zeroed."""
    record = memory[: definition.record.itemsize].view(definition.record)
    for name, value in (definition.defaults | dict(env._given)).items():  # noqa: SLF001
        record[name] = value
    env._fields = of_record("self", record)


def build_uncompiled(factory: Callable[..., Any], /, **kwargs: Any) -> Any:
    """The factory's env. If that is a JitEnv, its Python form."""
    env = factory(**kwargs)
    return _python_form(env) if isinstance(env, JitEnv) else env


def _python_form(env: JitEnv) -> Any:
    definition = Definition(env)
    give_state(env, definition, np.zeros(definition.record.itemsize, np.uint8))
    if not definition.agents:
        from vecenv.jit.python_env import PythonEnv

        return PythonEnv(env, definition)
    if importlib.util.find_spec("pettingzoo") is None:
        raise InputError("as_python needs a package for an env with agents: pip install pettingzoo")
    from vecenv.jit.python_games import ParallelGame, TurnBasedGame

    return (TurnBasedGame if definition.takes_turns else ParallelGame)(env, definition)


class _JitInstance(PortInstance):
    compiles = True
    may_hold_addresses = False

    def __init__(self, env: JitEnv) -> None:
        self.env = weakref.ref(env)  # a cycle would keep a closed engine's block
        super().__init__(
            agents=agent_names(env.agents),
            takes_turns=hasattr(type(env), "whose_turn"),
            max_episode_steps=env.max_episode_steps,
            is_thread_safe=True,
            parameters=np.zeros(0),  # a JitEnv keeps them in its state
        )
        self.definition: Definition

    def load(self, first: PortInstance) -> None:
        env = self.env()
        assert env is not None
        if first is not self and isinstance(first, _JitInstance) and _are_alike(env, first.env()):
            self.definition, self.port = first.definition, first.port
            return
        self.definition = Definition(env)
        if importlib.util.find_spec("numba") is None:
            raise InputError(
                f"{type(env).__name__} is a JitEnv, which needs a package: pip install numba"
            )
        from vecenv.jit.port import port_of

        self.port = port_of(env, self.definition)
        self.info_dtypes = self.definition.info_dtypes
        if self.port is not first.port:
            raise InputError(
                "the JitEnvs of one worker must have the same class and constants. "
                "Declare what differs between them in `parameters`"
            )

    def attach(self, state: NDArray[np.uint8]) -> None:
        env = self.env()
        assert env is not None
        give_state(env, self.definition, state)
        self.first_parameters = state[self.definition.parameter_bytes].tobytes()

    def settings(self) -> bytes:
        return self.first_parameters


def _are_alike(env: JitEnv, other: JitEnv | None) -> bool:
    """Whether they surely compile to the same code."""
    ours, theirs = (
        {name: value for name, value in vars(x).items() if name not in _EACH_ENVS_OWN}
        for x in (env, other)
    )
    same_names = type(env) is type(other) and ours.keys() == theirs.keys()
    return same_names and all(ours[name] is theirs[name] for name in ours)
