"""Finds which expressions of a user's function have a value that is known before it runs.

Examples are a global, `self.SIZE`, `config.speed`, `COSTS["wall"]`, `self.helper` and
`super().step`. rewriting.py puts those values in their place. jit/sources.py must digest all that
this file can reach, or the cache would miss an edit to it.
"""

import enum
import inspect
import random
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba.core import ir, ir_utils

from vecenv.jit.compiler import messages
from vecenv.jit.compiler.super_opcodes import SUPER_PREFIX
from vecenv.jit.sources import is_library, python_function

_ABSENT = object()
_USE_RNG = (
    "this draws from a global generator, which no seed and no snapshot reaches. "
    "Use the `rng` that reset and step are given, as in rng.integers(0, 4) or rng.random()"
)
_REWRITTEN_ASSERT = (
    "pytest has rewritten this assert into code that Numba cannot compile. Write `if ...: raise`, "
    "or move the env out of the test's file"
)
# An attribute of one of these, such as `TABLE.shape`, is left for Numba to compile.
_PLAIN_DATA = (
    *(int, float, complex, str, bytes, tuple, list, dict),
    *(np.ndarray, np.generic, np.dtype, enum.Enum),
)


class Known(NamedTuple):
    """The value of an expression. If it is a method, a call of it gets `self` first."""

    value: Any
    takes_self: bool = False


class _Parents(NamedTuple):
    """What `super()` gives."""

    classes: tuple[type, ...]


class Constants:
    """The constants that one function reads.

    Attributes:
        self_variable: The variable that holds `self`, or None if the function is not a method.
    """

    def __init__(
        self,
        function_ir: Any,
        function: types.FunctionType,
        env: Any,
        compiled: Callable[[types.FunctionType], Any],
    ) -> None:
        """`compiled` gives the Numba function that stands for one of the user's."""
        self._function, self._env, self._compiled = function, env, compiled
        self._definitions = ir_utils.build_definitions(function_ir.blocks)
        self._known: dict[int, Known | None] = {}  # by the id of an expression in `_definitions`
        is_method = any(_defines(kind, function) for kind in type(env).__mro__)
        self.self_variable = _first_argument(function_ir) if is_method else None

    def define(self, variable: Any, expression: Any) -> None:
        """Take note of an assignment that the function did not have at first."""
        self._definitions[variable.name].append(expression)

    def source_of(self, value: Any) -> Any:
        """The expression that a variable comes from, through any copies. None if it has several."""
        sources, seen, waiting = [], set(), [value]
        while waiting:
            each = waiting.pop()
            if not isinstance(each, ir.Var):
                sources.append(each)
            elif each.name not in seen:
                seen.add(each.name)
                waiting += self._definitions[each.name]
        return sources[0] if len(sources) == 1 else None

    def value_of(self, value: Any) -> Known | None:
        """Of a variable or an expression. None if only running the function would tell."""
        source = self.source_of(value)
        if id(source) not in self._known:
            self._known[id(source)] = None  # in a loop, an expression may lead back to itself
            self._known[id(source)] = self._evaluate(source)
        return self._known[id(source)]

    def for_numba(self, value: Any, source: Any) -> Any:
        """A constant in a form that Numba can hold. An error names the line of `source`."""
        if function := python_function(value):
            if not getattr(value, "_can_compile", True):
                raise self.error(
                    source, f"leave out the signature that {function.__name__} has in njit"
                )
            return self._compiled(function)
        if _draws_globally(value):
            raise self.error(source, _USE_RNG)
        if inspect.ismethod(value) or isinstance(value, classmethod):
            raise self.error(
                source,
                f"compiled code cannot call {value.__func__.__qualname__}. It can call plain "
                "functions and the env's own methods",
            )
        if isinstance(value, enum.IntEnum):
            return int(value)
        if type(value) is np.ndarray:
            return value.copy()  # or Numba would read a large one in place, and see later edits
        if type(value) in (list, tuple):
            return tuple(self.for_numba(item, source) for item in value)
        if isinstance(value, tuple) and hasattr(value, "_make"):  # a named tuple
            return value._make(self.for_numba(item, source) for item in value)
        return value

    def error(self, source: Any, text: str) -> Exception:
        return messages.at(self._function, source.loc.line, text)

    def _evaluate(self, source: Any) -> Known | None:
        if isinstance(source, ir.Global) and source.name == "@pytest_ar":
            raise self.error(source, _REWRITTEN_ASSERT)
        if isinstance(source, ir.Global) and source.name.startswith(SUPER_PREFIX):
            return self._inherited(self._parents(), source.name.removeprefix(SUPER_PREFIX), source)
        if isinstance(source, ir.Global | ir.FreeVar | ir.Const):
            return None if source.value is ir.UNDEFINED else Known(source.value)
        operation = operation_of(source)
        if operation == "getattr":
            return self._attribute(source)
        if operation == "getitem":
            table = self.value_of(source.value)
            if table and isinstance(table.value, dict):
                return self._entry(table.value, source)
        if operation == "call":
            called = self.value_of(source.func)
            if called and called.value is super:
                return Known(self._parents())
        return None

    def _entry(self, table: dict[Any, Any], getitem: Any) -> Known | None:
        if not (key := self.value_of(getitem.index)):
            if table and set(table) == set(range(len(table))):
                return None  # rewriting.py reads such a dict as a tuple
            raise self.error(
                getitem,
                "a dict can be read only with a constant key, unless its keys are 0, 1, 2 and so "
                "on. Use a tuple or an array",
            )
        if key.value not in table:
            raise self.error(getitem, f"the dict has no key {key.value!r}")
        return Known(table[key.value])

    def _attribute(self, source: Any) -> Known | None:
        name = source.attr
        if self.self_variable is not None and _is_first_argument(self.source_of(source.value)):
            return self._attribute_of_self(name, source)
        owner = self.value_of(source.value)
        if not owner or owner.takes_self:
            return None
        if isinstance(owner.value, _Parents):
            return self._inherited(owner.value, name, source)
        if owner.value is np and name == "random":
            raise self.error(source, _USE_RNG)
        if isinstance(owner.value, _PLAIN_DATA) or is_library(owner.value):
            return None
        if (value := getattr(owner.value, name, _ABSENT)) is _ABSENT:
            owners_name = getattr(owner.value, "__name__", None) or type(owner.value).__name__
            raise self.error(source, f"{owners_name} has no attribute {name!r}")
        return Known(value)

    def _attribute_of_self(self, name: str, source: Any) -> Known | None:
        """None for a field of the state or a parameter, since those change."""
        if name in ("state", "parameters"):
            raise self.error(source, f"each field of `{name}` is an attribute: write self.NAME")
        if name in vars(self._env):
            return Known(vars(self._env)[name])
        return _class_attribute(type(self._env).__mro__, name)

    def _parents(self) -> _Parents:
        order = type(self._env).__mro__
        owner = next(kind for kind in order if _defines(kind, self._function))
        return _Parents(order[order.index(owner) + 1 :])

    def _inherited(self, parents: _Parents, name: str, source: Any) -> Known:
        if found := _class_attribute(parents.classes, name):
            return found
        raise self.error(source, f"no parent class has {name}")


def operation_of(value: Any) -> str | None:
    """Such as "call" or "getattr". None for a variable, an argument, a global or a literal."""
    return value.op if isinstance(value, ir.Expr) else None


def _is_first_argument(value: Any) -> bool:
    return isinstance(value, ir.Arg) and value.index == 0


def _first_argument(function_ir: Any) -> Any:
    for block in function_ir.blocks.values():
        for assignment in block.find_insts(ir.Assign):
            if _is_first_argument(assignment.value):
                return assignment.target
    return None


def _defines(kind: type, function: types.FunctionType) -> bool:
    """Whether it is a method or a property of this class itself, and not only of a parent."""
    members = (x.fget if isinstance(x, property) else x for x in vars(kind).values())
    return any(python_function(member) is function for member in members)


def _class_attribute(classes: Sequence[type], name: str) -> Known | None:
    """From the first of `classes` that has it."""
    value = next((vars(kind)[name] for kind in classes if name in vars(kind)), _ABSENT)
    if value is _ABSENT:
        return None
    if isinstance(value, staticmethod):
        return Known(value.__func__)
    takes_self = isinstance(value, property) or python_function(value) is not None
    return Known(value, takes_self)


def _draws_globally(value: Any) -> bool:
    """Whether it is a module of random numbers, a generator, or a generator's method."""
    if value is random or value is np.random:
        return True
    generators = random.Random | np.random.RandomState | np.random.Generator
    return isinstance(value, generators) or isinstance(getattr(value, "__self__", None), generators)
