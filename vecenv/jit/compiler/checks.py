"""Calls that rewriting.py adds, so that compiled code computes and fails as Python does.

Most are Numba intrinsics. An intrinsic is called while compiling, with the types of its arguments.
It returns its signature, and a function `generate` that writes its machine code. So a `mistake` is
raised while compiling, and `raise_if` writes a check that is made while running.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils, imputils, types
from numba.extending import intrinsic
from numba.np import arrayobj

from vecenv.jit.compiler.messages import mistake
from vecenv.jit.fields import NOT_WHOLE

NUMBERS = types.Number | types.Boolean


def call_back(builder: Any, symbol: str, *numbers: Any) -> None:
    """Call a function of jit/errors.py."""
    signature = ir.FunctionType(ir.VoidType(), [cgutils.intp_t] * len(numbers))
    function = cgutils.get_or_insert_function(builder.module, signature, symbol)
    function.attributes.add("cold")
    builder.call(function, numbers)


def raise_if(
    context: Any,
    builder: Any,
    is_wrong: Any,
    error: type,
    message: str,
    numbers: Sequence[Any] = (),
) -> None:
    """`numbers` are the two that stand for `{}` in the message."""
    with builder.if_then(is_wrong, likely=False):
        if numbers:
            call_back(builder, "vecenv_note_numbers", *numbers)
        context.call_conv.return_user_exc(builder, error, (message,))


def described(kind: Any) -> str:
    """A Numba type in words, for a message."""
    if isinstance(kind, types.Array):
        return f"an array with {kind.ndim} {'axis' if kind.ndim == 1 else 'axes'}"
    if isinstance(kind, types.BaseTuple):
        return f"({', '.join(map(described, kind))})"
    if isinstance(kind, types.Optional):
        return f"sometimes None and sometimes {described(kind.type)}"
    words = {types.List: "a list", types.Float: "a float", types.Integer: "an int"}
    words |= {types.Boolean: "a bool", types.NoneType: "None", types.UnicodeType: "text"}
    found = (word for base, word in words.items() if isinstance(types.unliteral(kind), base))
    return next(found, f"a value of type {kind}")


def widened_type(kind: Any) -> Any:
    if isinstance(kind, types.Integer) and kind.bitwidth < 64:
        return types.int64
    return types.float64 if kind == types.float32 else kind


def converting(given: Any, wanted: Any, argument: int) -> Callable[..., Any]:
    """The code of an intrinsic that returns one of its arguments, as the type `wanted`."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        value = context.cast(builder, args[argument], given, wanted)
        return imputils.impl_ret_borrowed(context, builder, wanted, value)

    return generate


@intrinsic
def widen(_typing: Any, value: Any) -> Any:
    """A number that was read from an array, as Python's int or float would hold it."""
    return widened_type(value)(value), converting(value, widened_type(value), 0)


@intrinsic
def bool_as_int(_typing: Any, value: Any) -> Any:
    """For functions such as `float`, which take a bool in Python but not in Numba."""
    wanted = types.int64 if isinstance(value, types.Boolean) else value
    return wanted(value), converting(value, wanted, 0)


def of_one_type(kind: Any) -> Any:
    """A tuple of ints and floats as one of floats. Any other type stays as it is."""
    if not (
        isinstance(kind, types.Tuple) and kind.types and all(isinstance(x, NUMBERS) for x in kind)
    ):
        return kind
    has_floats = any(isinstance(x, types.Float) for x in kind)
    return types.UniTuple(types.float64 if has_floats else types.int64, len(kind))


@intrinsic
def storable(_typing: Any, container: Any, value: Any) -> Any:
    """`value`, once it is known to fit, and in a form that Numba can store."""
    if (uniform := of_one_type(value)) != value:
        return uniform(container, value), converting(value, uniform, 1)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if isinstance(container, types.Array):
            require_room(context, builder, container.dtype, value, args[1], "the array")
        return converting(value, value, 1)(context, builder, signature, args)

    return value(container, value), generate


def require_room(context: Any, builder: Any, item: Any, given: Any, value: Any, name: str) -> None:
    """NumPy refuses a Python int that its dtype cannot hold."""
    if not (isinstance(item, types.Integer) and given == types.int64 and item.bitwidth < 64):
        return
    kept = context.cast(builder, context.cast(builder, value, given, item), item, given)
    message = f"{{}} does not fit in {name}, whose dtype is {item}"
    is_changed = builder.icmp_signed("!=", kept, value)
    raise_if(context, builder, is_changed, OverflowError, message, (value, value))


@intrinsic
def check_invert(_typing: Any, value: Any) -> Any:
    """Before `~value`."""
    if isinstance(value, types.Boolean):
        raise mistake("~ of a bool is -1 or -2 in Python, and both are true: write `not`")
    return types.none(value), lambda context, *_: context.get_dummy_value()


@intrinsic
def check_in_place(_typing: Any, target: Any, value: Any) -> Any:
    """Before `target += value`, or the like."""
    are_arrays = isinstance(target, types.Array) and isinstance(value, types.Array)
    if are_arrays and value.ndim > target.ndim:
        raise mistake(f"{described(target)} cannot be updated in place with {described(value)}")

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        if are_arrays:
            target_shape = shape_of(context, builder, target, args[0])
            value_shape = shape_of(context, builder, value, args[1])
            for size, given in zip(reversed(target_shape), reversed(value_shape), strict=False):
                differs = builder.icmp_signed("!=", given, size)
                is_wrong = builder.and_(differs, builder.icmp_signed("!=", given, given.type(1)))
                message = "an axis of size {} cannot be broadcast to one of size {}"
                raise_if(context, builder, is_wrong, ValueError, message, (given, size))
        return context.get_dummy_value()

    return types.none(target, value), generate


@intrinsic
def unaliased(_typing: Any, target: Any, value: Any) -> Any:
    """For `target += value`: a copy of `value` if the two overlap, as NumPy makes one."""
    holds_integers = isinstance(getattr(target, "dtype", None), types.Integer)
    if holds_integers and isinstance(getattr(value, "dtype", value), types.Float):
        raise mistake("an array of integers cannot be updated with floats: give it the dtype 'f8'")
    if not (isinstance(target, types.Array) and isinstance(value, types.Array) and value.mutable):
        return value(target, value), converting(value, value, 1)
    result = value if value.layout == "C" else value.copy(layout="A")

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        extents = []
        for kind, given in zip((target, value), args, strict=True):
            array = context.make_array(kind)(context, builder, given)
            shape, strides = (
                cgutils.unpack_tuple(builder, x) for x in (array.shape, array.strides)
            )
            extents += arrayobj.get_array_memory_extents(
                context, builder, kind, array, shape, strides, array.data
            )
        overlaps = arrayobj.extents_may_overlap(context, builder, *extents)
        signature = result(value, types.boolean)
        return context.compile_internal(builder, _copied_if, signature, [args[1], overlaps])

    return result(target, value), generate


def _copied_if(array: Any, is_needed: bool) -> Any:
    return array.copy() if is_needed else array


@intrinsic
def check_range(_typing: Any, low: Any, high: Any) -> Any:
    """Before `rng.integers(low, high)`."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        if isinstance(low, types.Integer) and isinstance(high, types.Integer):
            bounds = [
                context.cast(builder, x, kind, types.int64)
                for x, kind in zip(args, (low, high), strict=True)
            ]
            message = "rng.integers({}, {}) has nothing to choose from"
            raise_if(
                context, builder, builder.icmp_signed(">=", *bounds), ValueError, message, bounds
            )
        return context.get_dummy_value()

    return types.none(low, high), generate


@intrinsic
def check_whole(_typing: Any, container: Any, value: Any) -> Any:
    """After `array[index] += 0.5`, which would change nothing in an array of integers."""
    holds_integers = isinstance(getattr(container, "dtype", None), types.Integer)

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        if holds_integers and isinstance(value, types.Float):
            as_whole(context, builder, value, args[1], "the array")
        return context.get_dummy_value()

    return types.none(container, value), generate


def as_whole(context: Any, builder: Any, given: Any, value: Any, name: str) -> Any:
    """A float as an int64, if it is one."""
    whole = context.cast(builder, value, given, types.int64)
    is_fraction = builder.fcmp_unordered("!=", builder.sitofp(whole, value.type), value)
    raise_if(context, builder, is_fraction, ValueError, NOT_WHOLE.format(name))
    return whole


@intrinsic
def check_power(_typing: Any, base: Any, exponent: Any) -> Any:
    """Before `base ** exponent`."""

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        if isinstance(base, types.Integer) and exponent == types.int64:
            is_negative = builder.icmp_signed("<", args[1], args[1].type(0))
            message = "compiled, an int to a negative power cannot be a float: write 2.0 ** n"
            raise_if(context, builder, is_negative, ValueError, message)
        return context.get_dummy_value()

    return types.none(base, exponent), generate


def shape_of(context: Any, builder: Any, kind: Any, array: Any) -> list[Any]:
    shape = context.make_array(kind)(context, builder, array).shape
    return cgutils.unpack_tuple(builder, shape, kind.ndim)
