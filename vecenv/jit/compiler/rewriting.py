"""Rewrites one of the user's functions, in Numba's intermediate form, before its types are known.

- Each expression whose value constants.py knows is replaced by that value.
- `self.helper(x)` becomes `helper(self, x)`, and `self.x = value` becomes `self["x"] = value`.
- Indexing, storing and some operators get the calls of indexing.py and checks.py.
- NumPy that Numba lacks is replaced by the functions of extras.py.
"""

import itertools
import operator
from typing import Any

import numpy as np
from numba.core import ir, ir_utils

from vecenv.jit.compiler import checks, extras, indexing
from vecenv.jit.compiler.constants import Constants, operation_of
from vecenv.jit.compiler.unset_locals import check_unset_locals, variables_read_by
from vecenv.jit.sources import is_library

_INNER_FUNCTION = (
    "a lambda or an inner function can be called, but not passed on. Move it to the top of the file"
)
# These give a number of their array's dtype, so it is widened like one that an index reads.
_REDUCTIONS = ("min", "max", "sum", "amin", "amax", "ptp", "mean", "item")


def rewrite(function_ir: Any, constants: Constants) -> None:
    blocks = function_ir.blocks
    # `constants` remembers the old expressions by their ids, so they must outlive this loop.
    bodies = {
        label: [new for old in block.body for new in _rewritten(old, constants)]
        for label, block in blocks.items()
    }
    for label, body in bodies.items():
        blocks[label].body = body
    _drop_unused_constants(blocks)
    for block in blocks.values():
        for inner in block.find_exprs("make_function"):  # it would be compiled without checks
            raise constants.error(inner, _INNER_FUNCTION)
    check_unset_locals(blocks)
    function_ir._definitions = ir_utils.build_definitions(blocks)  # noqa: SLF001


def _rewritten(statement: Any, constants: Constants) -> list[Any]:
    if not isinstance(statement, ir.Assign | ir.SetAttr | ir.SetItem):
        return [statement]
    return _Rewriter(statement, constants).statements()


class _Rewriter:
    """Turns one statement into several. Each `_assign` and `_check` adds one before it."""

    def __init__(self, statement: Any, constants: Constants) -> None:
        self.old, self.constants = statement, constants
        self.scope, self.location = statement.target.scope, statement.loc
        self.before: list[Any] = []

    def statements(self) -> list[Any]:
        old = self.old
        if isinstance(old, ir.Assign):
            last = ir.Assign(self._expression(old.value), old.target, self.location)
        elif isinstance(old, ir.SetItem):
            last = self._store(old.target, old.index, old.value)
        else:
            name = ir.Const(old.attr, self.location)
            index = self._assign(name)
            self.constants.define(index, name)
            last = self._store(old.target, index, old.value)
        return [*self.before, last]

    def _store(self, container: Any, index: Any, value: Any) -> Any:
        """`container[index] = value`"""
        container, index = self._checked_index(container, index)
        if operation_of(self.constants.source_of(value)) == "inplace_binop":
            self._check(checks.check_whole, container, value)
        stored = self._assign(self._call(checks.storable, container, value))
        return ir.SetItem(container, index, stored, self.location)

    def _expression(self, value: Any) -> Any:
        constants, operation = self.constants, operation_of(value)
        if not isinstance(value, ir.Var | ir.Const) and (known := constants.value_of(value)):
            if isinstance(known.value, property):
                getter = constants.for_numba(known.value.fget, value)
                return self._call(getter, constants.self_variable)
            name = _attribute_name(value) or ("this" if operation else value.name)  # for messages
            return ir.Global(name, constants.for_numba(known.value, value), self.location)
        if operation == "call":
            call = self._rewritten_call(value)
            return self._widened(call) if self._is_reduction(value.func) else call
        if operation == "getitem":
            container, index = self._checked_index(self._container_of(value), value.index)
            return self._widened(ir.Expr.getitem(container, index, self.location))
        if operation in ("static_getitem", "pair_first"):  # from `a, b = array`, and from a `for`
            return self._widened(value)
        if operation == "inplace_binop":
            self._check(checks.check_in_place, value.lhs, value.rhs)
            operand = self._assign(self._call(checks.unaliased, value.lhs, value.rhs))
            value = ir.Expr.inplace_binop(
                value.fn, value.immutable_fn, value.lhs, operand, self.location
            )
        if operation in ("binop", "inplace_binop") and value.fn in (operator.pow, operator.ipow):
            self._check(checks.check_power, value.lhs, value.rhs)
        if operation == "unary" and value.fn is operator.invert:
            self._check(checks.check_invert, value.value)
        return value

    def _rewritten_call(self, call: Any) -> Any:
        function, arguments = call.func, list(call.args)
        source, known = self.constants.source_of(function), self.constants.value_of(function)
        method = None if known else _attribute_name(source)
        called = known.value if known else self._numpy_attribute(source)
        if isinstance(called, np.ufunc):  # `np.add(a, b, out=c)` is checked as `c += a` would be
            inputs, outputs = arguments[: called.nin], arguments[called.nin :]
            outputs += [value for name, value in call.kws if name == "out"]
            for output, operand in itertools.product(outputs, inputs):
                self._check(checks.check_in_place, output, operand)
        if known and known.takes_self:
            arguments.insert(0, self.constants.self_variable)
        elif any(called is builtin for builtin in (float, abs, round)):
            arguments = [self._assign(self._call(checks.bool_as_int, x)) for x in arguments]
        elif called is np.clip and len(arguments) == 3 and not call.kws:
            function = self._assign(ir.Global("clip", extras.clip, self.location))
        elif method == "integers":
            arguments = self._both_bounds(arguments, dict(call.kws))
        elif method == "choice":
            function = self._assign(ir.Global("choice", extras.choice, self.location))
            arguments.insert(0, source.value)  # the generator
        return ir.Expr.call(
            function, arguments, call.kws, self.location, call.vararg, call.varkwarg
        )

    def _both_bounds(self, arguments: list[Any], keywords: dict[str, Any]) -> list[Any]:
        """Numba's `rng.integers` needs a low and a high, and does not refuse an empty range."""
        if len(arguments) == 1 and "high" not in keywords:
            arguments = [self._assign(ir.Const(0, self.location)), *arguments]
        bounds = keywords | dict(zip(("low", "high"), arguments, strict=False))
        if {"low", "high"} <= bounds.keys() and "endpoint" not in keywords:
            self._check(checks.check_range, bounds["low"], bounds["high"])
        return arguments

    def _numpy_attribute(self, source: Any) -> Any:
        """The value of an expression such as `np.add`, or None."""
        name = _attribute_name(source)
        if name and (owner := self.constants.value_of(source.value)) and owner.value is np:
            return getattr(np, name, None)
        return None

    def _is_reduction(self, function: Any) -> bool:
        """Such as `min`, `np.min` or `array.min`, but not a user's function of that name."""
        if known := self.constants.value_of(function):
            return is_library(known.value) and getattr(known.value, "__name__", None) in _REDUCTIONS
        return _attribute_name(self.constants.source_of(function)) in _REDUCTIONS

    def _container_of(self, getitem: Any) -> Any:
        """What it reads from. A dict whose keys are 0, 1, 2 and so on is read as a tuple."""
        table = self.constants.value_of(getitem.value)
        if not (table and isinstance(table.value, dict)):
            return getitem.value
        in_order = [table.value[key] for key in range(len(table.value))]
        entries = self.constants.for_numba(in_order, getitem)
        return self._assign(ir.Global("entries", entries, self.location))

    def _checked_index(self, container: Any, index: Any) -> tuple[Any, Any]:
        """Check `container[index]`, and give the container and the index to use in their place."""
        self._check(indexing.check_index, container, index)
        source = self.constants.source_of(index)
        called = self.constants.value_of(source.func) if operation_of(source) == "call" else None
        is_slice = called is not None and called.value is slice
        if is_slice or self.constants.value_of(index) or operation_of(source) == "build_tuple":
            return container, index  # after a call, Numba could not tell that it is a constant
        return (
            self._assign(self._call(indexing.usable_container, container, index)),
            self._assign(self._call(indexing.usable_index, index, container)),
        )

    def _widened(self, expression: Any) -> Any:
        return self._call(checks.widen, self._assign(expression))

    def _check(self, check: Any, *arguments: Any) -> None:
        self._assign(self._call(check, *arguments))

    def _call(self, function: Any, *arguments: Any) -> Any:
        """The expression `function(*arguments)`."""
        called = self._assign(ir.Global("check", function, self.location))
        return ir.Expr.call(called, arguments, (), self.location)

    def _assign(self, expression: Any) -> Any:
        """Evaluate it into a new variable, and give that variable."""
        variable = self.scope.redefine("$vecenv", self.location)
        self.before.append(ir.Assign(expression, variable, self.location))
        return variable


def _attribute_name(value: Any) -> str | None:
    return value.attr if operation_of(value) == "getattr" else None


def _drop_unused_constants(blocks: dict[int, Any]) -> None:
    """Once `config.speed` is a number, nothing reads `config`, which Numba would refuse."""
    while True:
        statements = [x for block in blocks.values() for x in block.body]
        used = {variable.name for x in statements for variable in variables_read_by(x)}
        unused = {id(x) for x in statements if _can_be_dropped(x) and x.target.name not in used}
        if not unused:
            return
        for block in blocks.values():
            block.body = [x for x in block.body if id(x) not in unused]


def _can_be_dropped(statement: Any) -> bool:
    """Whether it does nothing but set a variable."""
    if not isinstance(statement, ir.Assign):
        return False
    value = statement.value
    return (
        isinstance(value, ir.Global | ir.FreeVar | ir.Var)
        or _attribute_name(value) == "choice"  # its call now goes to extras.choice
        or operation_of(value) == "make_function"  # Numba has inlined its calls
    )
