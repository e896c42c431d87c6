"""Finds all that a JitEnv's compiled methods can read, and digests it.

Compiled code is kept under that digest, so no edit to a method, a helper or a constant can leave it
stale. This must find at least what compiler/rewriting.py follows. It may find more: from an object,
it takes every attribute whose name occurs in any of the functions.
"""

import dis
import enum
import hashlib
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from vecenv.jit.definition import Definition

_LIBRARIES = {"numpy", "numba", "scipy", *sys.stdlib_module_names} - {"__main__"}
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, np.dtype, type(...))
_OPAQUE = ("numba", "ctypes", "cffi", "_cffi_backend")  # their objects hold code that is not seen
_DEEPEST = 8  # attributes of attributes


def python_function(value: Any) -> types.FunctionType | None:
    """The user's own function, if `value` is one. It may be under `numba.njit`."""
    if type(value).__name__ == "CPUDispatcher":
        value = value.py_func
    return value if isinstance(value, types.FunctionType) and not is_library(value) else None


def is_library(value: Any) -> bool:
    """Whether this is a module, class or function that only Numba can give a meaning."""
    if isinstance(value, np.ufunc):
        return True
    if isinstance(value, types.ModuleType):
        module = value
    elif inspect.isclass(value) or inspect.isroutine(value) or _package_of(type(value)) == "numpy":
        if not callable(value) or inspect.ismethod(value):
            return False
        module = sys.modules.get(getattr(value, "__module__", None) or "builtins")  # type: ignore[assignment]
    else:
        return False
    package = getattr(module, "__name__", "").partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _LIBRARIES
    # A user's file may have the name of a standard module.
    return (getattr(module, "__file__", None) or sys.base_prefix).startswith(
        (sys.base_prefix, sys.base_exec_prefix)
    )


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    """It and those of its comprehensions and inner functions."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


class Sources:
    """Attributes:
    functions: The methods and helpers, in an order that is the same in every process.
    digest: Of their code, of the constants that they read, and of the env's layout.
    is_complete: False if something was met whose contents the digest does not cover.
    """

    def __init__(self, env: Any, definition: Definition) -> None:
        self.functions: list[types.FunctionType] = []
        self.is_complete = True
        self._names: set[str] = set(definition.methods)
        self._objects: list[tuple[Any, int]] = []  # whose attributes may be read, with their depth
        self._hash = hashlib.sha256()
        leaves = (*definition.obs.leaves, *definition.actions.leaves)
        layout = [(x.name, x.dtype.str, x.shape) for x in leaves], definition.record.descr
        self._write(definition.name, layout, len(definition.agents), definition.infos)
        self._write(definition.choices)

        # Each class by itself, since `super()` reaches what a subclass hides.
        fields = {*(definition.record.names or ()), "parameters"}
        self._own = [vars(env), *(vars(x) for x in type(env).__mro__ if _package_of(x) != "vecenv")]
        self._own[-1] = {x: getattr(env, x) for x in ("agents", "max_episode_steps", "render_mode")}
        taken: set[tuple[int, str]] = set()
        while True:
            count = len(taken)
            for place, table in enumerate(self._own):
                for name in sorted(self._names.intersection(table) - fields):
                    if (-place - 1, name) not in taken:
                        taken.add((-place - 1, name))
                        self._write(place, name, self._described(table[name], 0))
            for place, (owner, depth) in enumerate(self._objects):  # which grows meanwhile
                for name in sorted(self._names):
                    if (place, name) not in taken:
                        taken.add((place, name))
                        self._write(place, name, self._attribute(owner, name, depth))
            if len(taken) == count:
                break
        self.digest = self._hash.hexdigest()
        del self._own, self._objects  # so that it does not keep the env

    def _write(self, *parts: Any) -> None:
        self._hash.update(ascii(parts).encode())

    def _attribute(self, owner: Any, name: str, depth: int) -> Any:
        try:
            value = getattr(owner, name)
        except Exception:
            return "absent"
        return self._described(value, depth + 1)

    def _described(self, value: Any, depth: int) -> Any:
        """Plain data that differs if the value does, and holds no address."""
        kind = type(value).__qualname__
        if isinstance(value, enum.Enum):
            return kind, value.name, self._described(value.value, depth)
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            contents = hashlib.sha256(value.tobytes()).hexdigest()
            return kind, repr(value.dtype), value.shape, contents
        if isinstance(value, _PLAIN):
            return repr(value)
        if depth > _DEEPEST:
            self.is_complete = False
            return kind
        if isinstance(value, tuple | list):
            items = [self._described(item, depth + 1) for item in value]
            return kind, getattr(value, "_fields", None), items
        if isinstance(value, dict):
            return kind, self._described(list(value.items()), depth)
        if isinstance(value, set | frozenset):
            return kind, sorted(ascii(self._described(item, depth + 1)) for item in value)
        if isinstance(value, staticmethod | classmethod):
            return kind, self._described(value.__func__, depth)
        if isinstance(value, property):
            return kind, self._described(value.fget, depth)
        if function := python_function(value):
            return self._place_of(function)
        name = getattr(value, "__qualname__", None) or getattr(value, "__name__", kind)
        if is_library(value) or inspect.isroutine(value):
            return getattr(value, "__module__", None), name
        if _package_of(type(value)) in _OPAQUE and not hasattr(value, "bitwidth"):
            self.is_complete = False
            return kind
        if not any(value is known for known, _ in self._objects):
            self._objects.append((value, depth))
        place = next(at for at, (known, _) in enumerate(self._objects) if known is value)
        members = getattr(value, "_fields", None), getattr(value, "_field_defaults", None)
        return place, str(name), self._described(members, depth) if inspect.isclass(value) else None

    def _place_of(self, function: types.FunctionType) -> int:
        if function in self.functions:
            return self.functions.index(function)
        self.functions.append(function)
        place, first_line = len(self.functions) - 1, function.__code__.co_firstlineno
        for code in _codes(function.__code__):
            self._names.update(code.co_names)
            constants = [x for x in code.co_consts if not isinstance(x, types.CodeType)]
            lines = [(start, line and line - first_line) for start, _, line in code.co_lines()]
            arguments = code.co_argcount, code.co_kwonlyargcount, code.co_flags, code.co_varnames
            self._write(
                place, code.co_code, code.co_names, arguments, code.co_exceptiontable, lines
            )
            self._write(self._described(constants, 0))
            for instruction in dis.get_instructions(code):
                name = instruction.argval
                if instruction.opname == "LOAD_GLOBAL" and name in function.__globals__:
                    self._write(name, self._described(function.__globals__[name], 0))
        cells = [_contents(cell) for cell in function.__closure__ or ()]
        self._write(self._described((cells, function.__defaults__, function.__kwdefaults__), 0))
        return place


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it has not been set yet
        return None
