"""Rewrites one of the user's functions, in Numba's form, before its types are known.

- What is known now becomes a constant: globals, `self.SIZE`, `config.speed`, `COSTS["wall"]`.
- `self.helper(x)` becomes `helper(self, x)`, and every plain function is compiled in turn.
- Each index gets the calls of checks.py.
"""

import dis
import enum
import inspect
import itertools
import operator
import random
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numba.core import ir, ir_utils

from vecenv.jit.compiler import checks, extras, messages
from vecenv.jit.compiler.unset_locals import check_unset_locals, variables_read_by
from vecenv.jit.sources import is_library, python_function

_ABSENT = object()
_INHERITED = "super()."
_USE_RNG = (
    "this draws from a global generator, which no seed and no snapshot reaches. "
    "Use the `rng` that reset and step are given, as in rng.integers(0, 4) or rng.random()"
)
_REWRITTEN_ASSERT = (
    "pytest has rewritten this assert into code that Numba cannot compile. Write `if ...: raise`, "
    "or move the env out of the test's file"
)
_INNER_FUNCTION = (
    "a lambda or an inner function can be called, but not passed on. Move it to the top of the file"
)
# Their result has the dtype of the array that they are given.
_REDUCTIONS = ("min", "max", "sum", "amin", "amax", "ptp", "mean", "item")
# Numba gives these their attributes itself.
_VALUES = (int, float, complex, str, bytes, tuple, np.ndarray, np.generic, np.dtype, enum.Enum)


class Known(NamedTuple):
    """A variable's one value. If it is a method, a call of it gets `self` first."""

    value: Any
    takes_self: bool = False


class _Parents(NamedTuple):
    """What `super()` gives."""

    classes: tuple[type, ...]


def without_super_opcodes(code: types.CodeType) -> types.CodeType:
    """From Python 3.12 on, `super().step` has an opcode that Numba lacks.

    It becomes the reading of a global that is named "super().step", which a Rewriter resolves.
    """
    data, names = bytearray(code.co_code), list(code.co_names)
    start = end = 0  # of the instruction that last loaded `super`
    for this, following in itertools.pairwise(dis.get_instructions(code)):
        if (this.opname, this.argval) == ("LOAD_GLOBAL", "super"):
            start, end = this.offset, following.offset
        elif this.opname == "LOAD_SUPER_ATTR" and this.arg is not None and len(names) < 128:
            is_called = this.arg & 1
            data[start + 1] = len(names) << 1 | is_called
            names.append(_INHERITED + this.argval)
            data[end : following.offset] = bytes([dis.opmap["NOP"], 0]) * (
                (following.offset - end) // 2
            )
    return code.replace(co_code=bytes(data), co_names=tuple(names))


class Rewriter:
    def __init__(
        self,
        function_ir: Any,
        function: types.FunctionType,
        env: Any,
        compiled: Callable[[types.FunctionType], Any],
    ) -> None:
        """`compiled` gives the Numba function that stands for one of the user's."""
        self.ir, self.function, self.env, self.compiled = function_ir, function, env, compiled
        self.definitions = ir_utils.build_definitions(function_ir.blocks)
        self.known: dict[int, Known | None] = {}  # by the id of an expression in `definitions`
        self.self_variable = None
        if function in _methods_of(type(env)):
            assignments = (
                x for block in function_ir.blocks.values() for x in block.find_insts(ir.Assign)
            )
            arguments = (
                x for x in assignments if isinstance(x.value, ir.Arg) and x.value.index == 0
            )
            self.self_variable = next((x.target for x in arguments), None)

    def rewrite(self) -> None:
        blocks = self.ir.blocks.values()
        bodies = [[new for old in block.body for new in self._rewritten(old)] for block in blocks]
        for block, body in zip(blocks, bodies, strict=True):
            block.body = body
        self._drop_unused_constants()
        for block in blocks:
            for inner in block.find_exprs("make_function"):  # it would be compiled without checks
                raise self._error(inner, _INNER_FUNCTION)
        check_unset_locals(self.ir.blocks)
        self.ir._definitions = ir_utils.build_definitions(self.ir.blocks)  # noqa: SLF001

    # What is known

    def _source(self, value: Any) -> Any:
        """The one expression that a variable comes from, through any copies; or None."""
        sources, seen, waiting = [], set(), [value]
        while waiting:
            if not isinstance(each := waiting.pop(), ir.Var):
                sources.append(each)
            elif each.name not in seen:
                seen.add(each.name)
                waiting += self.definitions[each.name]
        return sources[0] if len(sources) == 1 else None

    def _is_self(self, variable: Any) -> bool:
        source = self._source(variable)
        return self.self_variable is not None and isinstance(source, ir.Arg) and source.index == 0

    def _value_of(self, value: Any) -> Known | None:
        source = self._source(value)
        if id(source) not in self.known:
            self.known[id(source)] = None  # in a loop, an expression may lead back to itself
            self.known[id(source)] = self._evaluate(source)
        return self.known[id(source)]

    def _evaluate(self, source: Any) -> Known | None:
        if isinstance(source, ir.Global) and source.name == "@pytest_ar":
            raise self._error(source, _REWRITTEN_ASSERT)
        if isinstance(source, ir.Global) and source.name.startswith(_INHERITED):
            return self._inherited(self._parents(), source.name.removeprefix(_INHERITED), source)
        if isinstance(source, ir.Global | ir.FreeVar | ir.Const):
            return None if source.value is ir.UNDEFINED else Known(source.value)
        operation = _operation(source)
        if operation == "getattr":
            return self._attribute(source)
        if operation == "getitem" and (table := self._value_of(source.value)):
            return self._entry(table.value, source) if isinstance(table.value, dict) else None
        if (
            operation == "call"
            and (called := self._value_of(source.func))
            and called.value is super
        ):
            return Known(self._parents())
        return None

    def _parents(self) -> _Parents:
        order = type(self.env).__mro__
        owner = next(kind for kind in order if self.function in _methods_of(kind, own=True))
        return _Parents(order[order.index(owner) + 1 :])

    def _inherited(self, parents: _Parents, name: str, source: Any) -> Known:
        if found := self._class_attribute(parents.classes, name):
            return found
        raise self._error(source, f"no parent class has {name}")

    def _entry(self, table: dict[Any, Any], source: Any) -> Known | None:
        if not (key := self._value_of(source.index)):
            if _is_numbered(table):
                return None  # `_indexed` makes it a tuple
            raise self._error(
                source,
                "a dict can be read only with a constant key, unless its keys are 0, 1, 2 and so "
                "on. Use a tuple or an array",
            )
        if key.value not in table:
            raise self._error(source, f"the dict has no key {key.value!r}")
        return Known(table[key.value])

    def _attribute(self, source: Any) -> Known | None:
        name = source.attr
        if self._is_self(source.value):
            if name in ("state", "parameters"):
                raise self._error(
                    source, f"each field of `{name}` is an attribute: write self.NAME"
                )
            if name in vars(self.env):
                return Known(vars(self.env)[name])
            return self._class_attribute(type(self.env).__mro__, name)
        if not (owner := self._value_of(source.value)) or owner.takes_self:
            return None
        if isinstance(owner.value, _Parents):
            return self._inherited(owner.value, name, source)
        if isinstance(owner.value, (*_VALUES, list, dict)):
            return None
        if owner.value is np and name == "random":
            raise self._error(source, _USE_RNG)
        if is_library(owner.value):
            return None
        if (value := getattr(owner.value, name, _ABSENT)) is _ABSENT:
            raise self._error(source, f"{_name_of(owner.value)} has no attribute {name!r}")
        return Known(value)

    def _class_attribute(self, classes: tuple[type, ...], name: str) -> Known | None:
        value = next((vars(kind)[name] for kind in classes if name in vars(kind)), _ABSENT)
        if isinstance(value, staticmethod):
            return Known(value.__func__)
        takes_self = isinstance(value, property) or python_function(value) is not None
        return None if value is _ABSENT else Known(value, takes_self)

    def _error(self, source: Any, text: str) -> Exception:
        return messages.at(self.function, source.loc.line, text)

    def _for_numba(self, value: Any, source: Any) -> Any:
        """A constant in a form that Numba can hold."""
        if function := python_function(value):
            if not getattr(value, "_can_compile", True):
                raise self._error(
                    source, f"leave out the signature that {function.__name__} has in njit"
                )
            return self.compiled(function)
        if _draws_globally(value):
            raise self._error(source, _USE_RNG)
        if inspect.ismethod(value) or isinstance(value, classmethod):
            raise self._error(
                source,
                f"compiled code cannot call {value.__func__.__qualname__}. It can call plain "
                "functions and the env's own methods",
            )
        if isinstance(value, enum.IntEnum):
            return int(value)
        if type(value) is np.ndarray:
            return value.copy()  # as it is now: a large one would otherwise be read in place
        if type(value) in (list, tuple):
            return tuple(self._for_numba(item, source) for item in value)
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(self._for_numba(item, source) for item in value)
        return value

    # The new statements

    def _rewritten(self, statement: Any) -> Iterator[Any]:
        self.new: list[Any] = []
        self.location = statement.loc
        if isinstance(statement, ir.SetAttr):
            self.scope = statement.target.scope
            name = self._assign(constant := ir.Const(statement.attr, self.location))
            self.definitions[name.name].append(constant)
            statement = ir.SetItem(statement.target, name, statement.value, self.location)
        if isinstance(statement, ir.SetItem):
            self.scope = statement.target.scope
            container, index = self._checked(statement.target, statement.index)
            if _operation(self._source(statement.value)) == "inplace_binop":
                self._assign(self._call(checks.check_whole, container, statement.value))
            stored = self._assign(self._call(checks.storable, container, statement.value))
            statement = ir.SetItem(container, index, stored, self.location)
        elif isinstance(statement, ir.Assign):
            self.scope = statement.target.scope
            statement = ir.Assign(
                self._expression(statement.value), statement.target, self.location
            )
        yield from self.new
        yield statement

    def _expression(self, value: Any) -> Any:
        if not isinstance(value, ir.Var | ir.Const) and (known := self._value_of(value)):
            if isinstance(known.value, property):
                return self._call(self._for_numba(known.value.fget, value), self.self_variable)
            name = _attribute_name(value) or ("this" if _operation(value) else value.name)
            return ir.Global(name, self._for_numba(known.value, value), self.location)
        operation = _operation(value)
        if operation == "call":
            call, name = self._rewritten_call(value), self._library_name(value.func)
            return self._call(checks.widen, self._assign(call)) if name in _REDUCTIONS else call
        if operation == "getitem":
            value = ir.Expr.getitem(
                *self._checked(self._indexed(value), value.index), self.location
            )
        if operation in ("getitem", "static_getitem", "pair_first"):
            return self._call(checks.widen, self._assign(value))
        if operation == "inplace_binop":
            self._assign(self._call(checks.check_in_place, value.lhs, value.rhs))
            operand = self._assign(self._call(checks.unaliased, value.lhs, value.rhs))
            value = ir.Expr.inplace_binop(
                value.fn, value.immutable_fn, value.lhs, operand, self.location
            )
        if operation in ("binop", "inplace_binop") and value.fn in (operator.pow, operator.ipow):
            self._assign(self._call(checks.check_power, value.lhs, value.rhs))
        if operation == "unary" and value.fn is operator.invert:
            self._assign(self._call(checks.check_invert, value.value))
        return value

    def _rewritten_call(self, call: Any) -> Any:
        function, arguments, source = call.func, list(call.args), self._source(call.func)
        known = self._value_of(function)
        method = None if known else _attribute_name(source)
        numpys = known.value if known else self._from_numpy(source)
        if isinstance(numpys, np.ufunc):
            outputs = [*arguments[numpys.nin :], *(x for name, x in call.kws if name == "out")]
            for output, operand in itertools.product(outputs, arguments[: numpys.nin]):
                self._assign(self._call(checks.check_in_place, output, operand))
        if known and known.takes_self:
            arguments.insert(0, self.self_variable)
        elif known and any(known.value is x for x in (float, abs, round)):
            arguments = [self._assign(self._call(checks.bool_as_int, x)) for x in arguments]
        elif numpys is np.clip and len(arguments) == 3 and not call.kws:
            function = self._assign(ir.Global("clip", extras.clip, self.location))
        elif method == "integers":
            arguments = self._both_bounds(arguments, dict(call.kws))
        elif method == "choice":
            function = self._assign(ir.Global("choice", extras.choice, self.location))
            arguments.insert(0, source.value)
        return ir.Expr.call(
            function, arguments, call.kws, self.location, call.vararg, call.varkwarg
        )

    def _both_bounds(self, arguments: list[Any], keywords: dict[str, Any]) -> list[Any]:
        """For `rng.integers`. Numba needs both, and would draw from an empty range."""
        if len(arguments) == 1 and "high" not in keywords:
            arguments = [self._assign(ir.Const(0, self.location)), *arguments]
        bounds = keywords | dict(zip(("low", "high"), arguments, strict=False))
        if {"low", "high"} <= bounds.keys() and "endpoint" not in keywords:
            self._assign(self._call(checks.check_range, bounds["low"], bounds["high"]))
        return arguments

    def _from_numpy(self, source: Any) -> Any:
        """The value of an expression such as `np.add`, or None."""
        name = _attribute_name(source)
        owner = self._value_of(source.value) if name else None
        return getattr(np, name, None) if name and owner and owner.value is np else None

    def _library_name(self, function: Any) -> str | None:
        """The name of a function that is not the user's, or of an array's method."""
        if known := self._value_of(function):
            return getattr(known.value, "__name__", None) if is_library(known.value) else None
        return _attribute_name(self._source(function))

    def _indexed(self, getitem: Any) -> Any:
        """What it reads from. A dict whose keys are 0, 1, 2 and so on is read as a tuple."""
        table = self._value_of(getitem.value)
        if not (table and isinstance(table.value, dict)):
            return getitem.value
        entries = self._for_numba([table.value[key] for key in range(len(table.value))], getitem)
        return self._assign(ir.Global("entries", entries, self.location))

    def _checked(self, container: Any, index: Any) -> tuple[Any, Any]:
        """What to write in place of `container[index]`."""
        self._assign(self._call(checks.check_index, container, index))
        source = self._source(index)
        called = self._value_of(source.func) if _operation(source) == "call" else None
        is_slice = called is not None and called.value is slice
        if is_slice or self._value_of(index) or _operation(source) == "build_tuple":
            return container, index  # Numba must still see that it is a constant, where it is one
        return (
            self._assign(self._call(extras.usable_container, container, index)),
            self._assign(self._call(extras.usable_index, index, container)),
        )

    def _assign(self, value: Any) -> Any:
        variable = self.scope.redefine("$vecenv", self.location)
        self.new.append(ir.Assign(value, variable, self.location))
        return variable

    def _call(self, function: Any, *arguments: Any) -> Any:
        called = self._assign(ir.Global("check", function, self.location))
        return ir.Expr.call(called, arguments, (), self.location)

    def _drop_unused_constants(self) -> None:
        """Numba would refuse a `config` that is only there for `config.speed`."""
        while True:
            statements = [x for block in self.ir.blocks.values() for x in block.body]
            used = {variable.name for x in statements for variable in variables_read_by(x)}
            unused = {id(x) for x in statements if _has_no_effect(x) and x.target.name not in used}
            if not unused:
                return
            for block in self.ir.blocks.values():
                block.body = [x for x in block.body if id(x) not in unused]


def _is_numbered(table: dict[Any, Any]) -> bool:
    return bool(table) and set(table) == set(range(len(table)))


def _operation(value: Any) -> str | None:
    return value.op if isinstance(value, ir.Expr) else None


def _attribute_name(value: Any) -> str | None:
    return value.attr if _operation(value) == "getattr" else None


def _has_no_effect(statement: Any) -> bool:
    if not isinstance(statement, ir.Assign):
        return False
    value = statement.value
    is_replaced = _attribute_name(value) == "choice" or _operation(value) == "make_function"
    return is_replaced or isinstance(statement.value, ir.Global | ir.FreeVar | ir.Var)


def _methods_of(kind: type, own: bool = False) -> list[types.FunctionType | None]:
    members = [x for base in ([kind] if own else kind.__mro__) for x in vars(base).values()]
    return [python_function(x.fget if isinstance(x, property) else x) for x in members]


def _draws_globally(value: Any) -> bool:
    generators = random.Random | np.random.RandomState | np.random.Generator
    is_module = value is random or value is np.random
    return is_module or any(
        isinstance(x, generators) for x in (value, getattr(value, "__self__", 0))
    )


def _name_of(value: Any) -> str:
    return str(getattr(value, "__name__", None) or type(value).__name__)
