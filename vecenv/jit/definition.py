"""Reads and checks what a JitEnv's class declares. Both of its forms are built from this."""

import dis
import functools
import inspect
import types
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from vecenv.adapters.ports import agent_names
from vecenv.errors import InputError, suggest
from vecenv.rows.layout import Layout
from vecenv.rows.masks import KEY, mask_in_observation
from vecenv.rows.spaces import mask_size
from vecenv.validation import as_numbers, cast, describe, require_shape

# The arguments of the methods that the engine calls.
_ONE_AGENT = {
    "reset": ("self", "rng"),
    "step": ("self", "action", "rng"),
    "observe": ("self", "obs"),
    "action_mask": ("self", "mask"),
}
_GAME = {
    "reset": ("self", "rng"),
    "step": ("self", "actions", "rewards", "rng"),
    "observe": ("self", "agent", "obs"),
    "action_mask": ("self", "agent", "mask"),
    "is_alive": ("self", "agent"),
    "whose_turn": ("self",),
}
_REQUIRED = ("reset", "step", "observe")
_FILLED_IN = ("obs", "rewards", "mask")
# Names that other libraries give to those methods. Left as they are, they would never be called.
_NEAR_MISSES = {
    **dict.fromkeys(("action_masks", "legal_actions_mask"), "action_mask"),
    **dict.fromkeys(("current_player", "agent_selection"), "whose_turn"),
}
_DTYPES = frozenset(
    map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8"])
)
_EXAMPLE = "np.dtype([('x', 'f8'), ('seen', '?', (5, 5))])"


@functools.cache
def widened(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type in which a parameter or an action of this dtype reaches the methods."""
    return np.dtype({"b": np.bool_, "f": np.float64}.get(dtype.kind, np.int64))


def parameter_value(name: str, default: Any, value: Any) -> NDArray[Any]:
    """`value`, in the type and the shape of the parameter's `default`."""
    label = f"the parameter {name!r}"
    like, array = as_numbers(default, label), as_numbers(value, label)
    require_shape(array, like.shape, label)
    if like.dtype.kind == "b" and not np.isin(array, (0, 1)).all():
        raise InputError(f"{label} must be True or False, as its default is, got {value!r}")
    try:
        return cast(array, widened(like.dtype), label)
    except InputError:
        raise InputError(
            f"{label} must be a whole number, as its default is, got {value!r}. "
            "To allow fractions, write the default as a float"
        ) from None


def location_of(function: Any, line: int | None = None) -> str:
    """As a traceback gives it."""
    code = function.__code__
    return f'File "{code.co_filename}", line {line or code.co_firstlineno}, in {code.co_name}'


class Definition:
    """The layouts of an env's spaces and state, and its methods. Alike envs share one."""

    def __init__(self, env: Any) -> None:
        self.name = type(env).__name__
        try:
            self._read(env)
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from None

    def _read(self, env: Any) -> None:
        self.agents = agent_names(env.agents)
        self.obs = _layout(env, "observation")
        self.actions = _layout(env, "action")
        self.choices = mask_size(self.actions.space)  # the length of an action mask

        self.defaults = _parameters(env.parameters)
        state = _state_fields(env)
        parameters = [(name, x.dtype, x.shape) for name, x in self.defaults.items()]
        _require_free_names(env, [name for name, _, _ in state + parameters])
        self.record = np.dtype(state + parameters, align=True)
        # The parameters come last in the record.
        offsets = [self.record.fields[name][1] for name in self.defaults]  # type: ignore[index]
        end = self.record.itemsize
        self.parameter_bytes = slice(min(offsets, default=end), end)

        self.methods = _methods(type(env), _GAME if self.agents else _ONE_AGENT)
        self.takes_turns = "whose_turn" in self.methods
        if "action_mask" in self.methods and not self.choices:
            raise InputError(f"it has an action_mask, but {self.actions.space} has no choices")
        if "action_mask" in self.methods and mask_in_observation(self.obs.space, self.choices):
            raise InputError(f"it has both an action_mask method and the key {KEY!r}: keep one")

        self.infos = [env.infos] if isinstance(env.infos, str) else list(env.infos)
        self.info_dtypes = [widened(self._info_dtype(name).base) for name in self.infos]

    def _info_dtype(self, name: str) -> np.dtype[Any]:
        if name not in (known := self.record.names or ()):
            raise InputError(f"infos names {name!r}, which is no field.{suggest(name, known)}")
        dtype = self.record[name]
        if dtype.shape and not (self.agents and dtype.shape == (len(self.agents),)):
            each = ", or one for each agent" if self.agents else ""
            raise InputError(
                f"infos names {name!r}, of shape {dtype.shape}: it must be one number{each}"
            )
        return dtype


def _layout(env: Any, role: str) -> Layout:
    space = getattr(env, f"{role}_space", None)
    if not isinstance(space, spaces.Space):
        raise InputError(
            f"{role}_space must be one Gymnasium space for all agents, got {describe(space)}"
        )
    layout = Layout(space, role, text_bytes=1)
    for leaf in layout.leaves:
        if layout.varies or leaf.dtype not in _DTYPES:
            raise InputError(
                f"its {role} space is {space}, but compiled code has no text, no float16 and "
                "nothing that varies in size. Use Box, Discrete, MultiDiscrete, MultiBinary, Dict "
                "and Tuple"
            )
    return layout


def _parameters(given: Any) -> dict[str, NDArray[Any]]:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        raise InputError(f"parameters must be a dict of defaults by name, got {describe(given)}")
    return {name: parameter_value(name, default, default) for name, default in given.items()}


def _state_fields(env: Any) -> list[tuple[str, np.dtype[Any], tuple[int, ...]]]:
    given: Any = getattr(env, "state", None)
    dtype: Any
    try:
        dtype = np.dtype(given)
    except (TypeError, ValueError):
        dtype = None
    if dtype is None or dtype.names is None:
        raise InputError(
            f"state must be a dtype with a field for each thing that changes, such as {_EXAMPLE}, "
            f"got {describe(given)}"
        )
    for name in dtype.names:
        if dtype[name].base not in _DTYPES:
            raise InputError(
                f"the field {name!r} is of type {dtype[name].base}, but a field holds bools, "
                "integers, 'f4' or 'f8'. For a list of things, use an array of fixed shape for "
                "each of their parts, and a count"
            )
    return [(name, dtype[name].base, dtype[name].shape) for name in dtype.names]


def _require_free_names(env: Any, names: list[str]) -> None:
    for name in names:
        if names.count(name) > 1:
            raise InputError(f"{name!r} is both a field of the state and a parameter")
        if hasattr(type(env), name):
            raise InputError(f"{name!r} is both a field and an attribute of the class: rename one")
        if name in vars(env):
            raise InputError(f"__init__ sets the field {name!r}: set it in reset")


def _methods(kind: type, expected: Mapping[str, tuple[str, ...]]) -> dict[str, types.FunctionType]:
    for name in _GAME.keys() - expected.keys():
        if hasattr(kind, name):
            raise InputError(f"it has {name}, which is for a game, but no agents")
    methods = {}
    for name, arguments in expected.items():
        wanted = f"def {name}({', '.join(arguments)})"
        function = inspect.getattr_static(kind, name, None)
        function = getattr(function, "py_func", function)  # under numba.njit
        if function is None and name not in _REQUIRED:
            continue
        if not isinstance(function, types.FunctionType):
            raise InputError(f"it needs the method `{wanted}`")
        if not _takes(function, arguments):
            wants_noise = name == "observe" and "rng" in function.__code__.co_varnames
            hint = ". Draw any noise in reset and step, into a field" if wants_noise else ""
            raise InputError(f"{name} must be `{wanted}`{hint}\n  {location_of(function)}")
        _require_filling_in(function, arguments)
        methods[name] = function
    for name, meant in _NEAR_MISSES.items():
        if callable(getattr(kind, name, None)) and meant in expected and meant not in methods:
            wanted = f"def {meant}({', '.join(expected[meant])})"
            raise InputError(f"the engine would never call {name}: write `{wanted}`")
    return methods


def _takes(function: types.FunctionType, arguments: tuple[str, ...]) -> bool:
    signature = inspect.signature(function)
    try:
        signature.bind(*arguments)
    except TypeError:
        return False
    return "seed" not in signature.parameters  # Gymnasium's reset would take `rng` as its seed


def _require_filling_in(function: types.FunctionType, arguments: tuple[str, ...]) -> None:
    """Refuse `obs = ...` before any other use of `obs`: the real observation would stay zeros."""
    names = function.__code__.co_varnames
    unread = {name for name, role in zip(names, arguments, strict=False) if role in _FILLED_IN}
    for instruction in dis.get_instructions(function):
        if "FAST" not in instruction.opname and "DEREF" not in instruction.opname:
            continue
        # From Python 3.13 on, one instruction may name two variables.
        used = (
            instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        )
        if instruction.opname.startswith("STORE") and used[0] in unread:
            location = location_of(function, instruction.positions and instruction.positions.lineno)
            raise InputError(
                f"`{used[0]} = ...` makes a new variable, which the engine never sees. "
                f"Fill in the one that was given: `{used[0]}[:] = ...`\n  {location}"
            )
        unread -= set(used)
