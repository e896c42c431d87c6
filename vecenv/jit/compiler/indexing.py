"""The intrinsics that rewriting.py puts around each `container[index]`.

Numba's own checks cover only plain integer indices. With an array of indices, a mask or `flat`, a
mistake would write into another env's state.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from numba.core import cgutils, types
from numba.extending import intrinsic

from vecenv.jit.compiler.checks import (
    NUMBERS,
    converting,
    described,
    of_one_type,
    raise_if,
    shape_of,
)
from vecenv.jit.compiler.messages import mistake

_OUT_OF_BOUNDS = "index {} is out of bounds for an axis of size {}"


@intrinsic
def check_index(_typing: Any, container: Any, index: Any) -> Any:
    parts = list(index) if isinstance(index, types.BaseTuple) else [index]
    if isinstance(container, types.Array):
        if any(isinstance(getattr(part, "dtype", part), types.Float) for part in parts):
            raise mistake("an index must be an integer, but this is a float: use // or int(...)")
        if sum(map(_axes_taken, parts)) > container.ndim:
            raise mistake(f"there are too many indices for {described(container)}")
    elif isinstance(container, NUMBERS):
        raise mistake(f"{described(container)} cannot be indexed: it is one number")

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        values = [args[1]]
        if isinstance(index, types.BaseTuple):
            values = cgutils.unpack_tuple(builder, args[1], len(parts))
        if isinstance(container, types.Array):
            shape = shape_of(context, builder, container, args[0])
            for part, value, axis in zip(
                parts, values, _first_axes(parts, len(shape)), strict=True
            ):
                _check_part(context, builder, part, value, shape[axis:])
        elif isinstance(container, types.NumpyFlatType) and isinstance(index, types.Integer):
            size = context.get_function(len, types.intp(container))(builder, args[:1])
            at = context.cast(builder, args[1], index, types.intp)
            is_outside = builder.icmp_unsigned(">=", at, size)  # Numba's `flat` does not wrap
            raise_if(context, builder, is_outside, IndexError, _OUT_OF_BOUNDS, (at, size))
        return context.get_dummy_value()

    return types.none(container, index), generate


def _is_mask(part: Any) -> bool:
    return isinstance(part, types.Array) and isinstance(part.dtype, types.Boolean)


def _axes_taken(part: Any) -> int:
    if isinstance(part, types.NoneType | types.EllipsisType | types.UnicodeType):
        return 0
    return part.ndim if _is_mask(part) else 1


def _first_axes(parts: Sequence[Any], ndim: int) -> Iterator[int]:
    """The axis at which each part of an index starts. `...` takes the axes that are left out."""
    axis, left_out = 0, ndim - sum(map(_axes_taken, parts))
    for part in parts:
        yield axis
        axis += left_out if isinstance(part, types.EllipsisType) else _axes_taken(part)


def _check_part(context: Any, builder: Any, part: Any, value: Any, sizes: Sequence[Any]) -> None:
    if isinstance(part, types.Integer):
        at, size = context.cast(builder, value, part, types.intp), sizes[0]
        lowest = builder.neg(size) if part.signed else size.type(0)
        is_outside = builder.or_(
            builder.icmp_signed("<", at, lowest), builder.icmp_signed(">=", at, size)
        )
        raise_if(context, builder, is_outside, IndexError, _OUT_OF_BOUNDS, (at, size))
    elif _is_mask(part):
        for given, size in zip(shape_of(context, builder, part, value), sizes, strict=False):
            message = "a mask of size {} does not match an axis of size {}"
            is_wrong = builder.icmp_signed("!=", given, size)
            raise_if(context, builder, is_wrong, IndexError, message, (given, size))
    elif isinstance(part, types.Array) and isinstance(part.dtype, types.Integer):
        signature = types.intp(part, types.intp)
        at = context.compile_internal(builder, _first_outside, signature, [value, sizes[0]])
        is_outside = builder.icmp_signed("!=", at, at.type(-1))
        raise_if(context, builder, is_outside, IndexError, _OUT_OF_BOUNDS, (at, sizes[0]))


def _first_outside(indices: Any, size: int) -> int:
    """The first index that is out of bounds, or -1 if there is none.

    Only on an empty axis can -1 itself be out of bounds, so there it gives 0.
    """
    for index in indices.flat:
        if not -size <= index < size:
            return int(index) if size else 0
    return -1


# Numba takes a mask only if it has one axis, so for `grid[grid > 0]` both are flattened.


def _is_whole_mask(container: Any, index: Any) -> bool:
    if not (isinstance(index, types.Array) and index.dtype == types.boolean and index.ndim > 1):
        return False
    if getattr(container, "ndim", None) != index.ndim or container.layout != "C":
        raise mistake(
            "a mask with several axes works only on a whole array of its shape. Write a loop"
        )
    return True


def _applying(function: Any, given: Any, result: Any) -> Any:
    """The code of an intrinsic that returns `function` of its first argument."""
    return lambda context, builder, _, args: context.compile_internal(
        builder, function, result(given), args[:1]
    )


@intrinsic
def usable_container(_typing: Any, container: Any, index: Any) -> Any:
    """The container, in a form that Numba can index.

    An array under a mask of several axes is flattened. A tuple's numbers get one type, which Numba
    needs if the index can vary.
    """
    if not _is_whole_mask(container, index):
        wanted = of_one_type(container)
        return wanted(container, index), converting(container, wanted, 0)
    flat = container.copy(ndim=1)
    return flat(container, index), _applying(
        lambda array: array.reshape(array.size), container, flat
    )


@intrinsic
def usable_index(_typing: Any, index: Any, container: Any) -> Any:
    """The index, in a form that Numba takes.

    A mask of several axes is flattened. A bool can choose from a tuple or a list, as in Python.
    """
    if _is_whole_mask(container, index):
        flat = types.boolean[::1]
        return flat(index, container), _applying(lambda mask: mask.flatten(), index, flat)
    is_sequence = isinstance(container, types.BaseTuple | types.List)
    wanted = types.int64 if is_sequence and isinstance(index, types.Boolean) else index
    return wanted(index, container), converting(index, wanted, 0)
