"""Finds all that a JitEnv's compiled methods can read, and digests it.

Compiled code is kept under that digest, so no edit to a method, a helper or a constant can leave it
stale. This must find at least what compiler/constants.py follows. It may find more: from an object,
it takes every attribute whose name occurs in any of the functions.
"""

import dis
import enum
import hashlib
import inspect
import itertools
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from vecenv.jit.definition import Definition

_LIBRARIES = {"numpy", "numba", "scipy", *sys.stdlib_module_names} - {"__main__"}
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, slice, np.dtype, type(...))
_OPAQUE = ("numba", "ctypes", "cffi", "_cffi_backend")  # their objects hold code that is not seen
_MOST_DEPTH = 8  # of items within items, or of attributes of attributes
_HAVE_DEFAULTS = ("agents", "infos", "max_episode_steps", "metadata", "render_mode")  # in JitEnv

_Entry = tuple[int, str]  # the index of a table or an object, and a name in it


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


def _tables_of(env: Any) -> list[Mapping[str, Any]]:
    """Where `self.NAME` may come from. Each class has its own, as `super()` reaches any of them."""
    with_defaults = {name: getattr(env, name) for name in _HAVE_DEFAULTS}
    classes = [
        kind for kind in type(env).__mro__ if _package_of(kind) not in ("vecenv", "builtins")
    ]
    return [vars(env), with_defaults, *map(vars, classes)]


class Sources:
    """What an env's compiled code is made from.

    Attributes:
        functions: The methods and helpers, in an order that is the same in every process.
        build: A digest of their code, of the constants that they read, and of the env's layout.
        digest: It also covers their lines' numbers, which compiled code holds for its errors.
        opaque: The objects that were met whose contents no digest covers.
    """

    def __init__(self, env: Any, definition: Definition) -> None:
        self.functions: list[types.FunctionType] = []
        self.opaque: list[Any] = []
        self._names: set[str] = set(definition.methods)  # that any function may read from an object
        self._objects: list[tuple[Any, int]] = []  # whose attributes may be read, with their depth
        self._hash, self._lines = hashlib.sha256(), hashlib.sha256()
        leaves = (*definition.obs.leaves, *definition.actions.leaves)
        layout = [(x.name, x.dtype.str, x.shape) for x in leaves], definition.record.descr
        self._write(definition.name, layout, len(definition.agents), definition.infos)
        self._write(definition.choices)

        # An attribute may be a function, which brings more names and more objects.
        tables, own_done, others_done = _tables_of(env), set[_Entry](), set[_Entry]()
        found = True
        while found:
            own = self._write_own(tables, own_done)
            others = self._write_others(others_done)
            found = own + others > 0
        self.build = self._hash.hexdigest()
        self.digest = hashlib.sha256(self._hash.digest() + self._lines.digest()).hexdigest()
        del self._objects

    def _write_own(self, tables: list[Mapping[str, Any]], done: set[_Entry]) -> int:
        """The env's attributes that are not yet `done`. Returns how many there were."""
        new = [
            (index, name)
            for index, table in enumerate(tables)
            for name in sorted(self._names.intersection(table))
            if (index, name) not in done
        ]
        for index, name in new:
            self._write("self", index, name, self._described(tables[index][name], 0))
        done.update(new)
        return len(new)

    def _write_others(self, done: set[_Entry]) -> int:
        """Likewise for the attributes of modules, classes and other objects."""
        entries = itertools.product(range(len(self._objects)), sorted(self._names))
        new = [entry for entry in entries if entry not in done]
        for index, name in new:
            owner, depth = self._objects[index]
            self._write(index, name, self._attribute(owner, name, depth))
        done.update(new)
        return len(new)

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
        if depth > _MOST_DEPTH:
            self.opaque.append(value)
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
            return self._add_function(function)
        name = getattr(value, "__qualname__", None) or getattr(value, "__name__", kind)
        if is_library(value) or inspect.isroutine(value):
            return getattr(value, "__module__", None), name
        if _package_of(type(value)) in _OPAQUE:
            if hasattr(value, "bitwidth"):  # such as numba.int64
                return repr(value)
            self.opaque.append(value)
            return kind
        # Any other object stands for its place in `_objects`. `_write_others` reads its attributes.
        if not any(value is known for known, _ in self._objects):
            self._objects.append((value, depth))
        index = next(at for at, (known, _) in enumerate(self._objects) if known is value)
        members = getattr(value, "_fields", None), getattr(value, "_field_defaults", None)
        return index, str(name), self._described(members, depth) if inspect.isclass(value) else None

    def _add_function(self, function: types.FunctionType) -> int:
        """Digest its code and all that it reads, unless that is done. Returns its index."""
        if function in self.functions:
            return self.functions.index(function)
        self.functions.append(function)
        index, first_line = len(self.functions) - 1, function.__code__.co_firstlineno
        for code in _codes(function.__code__):
            self._names.update(code.co_names)
            constants = [x for x in code.co_consts if not isinstance(x, types.CodeType)]
            if {"getattr", "hasattr"} & set(code.co_names):
                self._names.update(x for x in constants if isinstance(x, str))
            lines = [(start, line and line - first_line) for start, _, line in code.co_lines()]
            self._lines.update(ascii(lines).encode())
            arguments = code.co_argcount, code.co_kwonlyargcount, code.co_flags, code.co_varnames
            self._write(index, code.co_code, code.co_names, arguments, code.co_exceptiontable)
            self._write(self._described(constants, 0))
            for instruction in dis.get_instructions(code):
                name = instruction.argval
                is_global = instruction.opname == "LOAD_GLOBAL" and name in function.__globals__
                if is_global and name.isidentifier():  # pytest adds its own modules to an assert
                    self._write(name, self._described(function.__globals__[name], 0))
        cells = [_contents(cell) for cell in function.__closure__ or ()]
        self._write(self._described((cells, function.__defaults__, function.__kwdefaults__), 0))
        return index


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it has not been set yet
        return None
