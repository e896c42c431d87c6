"""The compiled twin of jit/fields.py: a Numba type for named arrays at known places in memory."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, errors, types
from numba.core.typing import templates
from numba.extending import lower_builtin, lower_getattr_generic, models, register_model

from vecenv.jit.compiler import checks
from vecenv.jit.compiler.messages import mistake
from vecenv.jit.fields import no_such_field


class Slot(NamedTuple):
    """An array, or with no `shape` a number, at `offset` from one of a view's addresses."""

    address: int
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class View(types.Type):
    """The type of `self`, or of a Dict or Tuple observation or action. Its parts have names.

    At run time a view is an array of `addresses` addresses, from which its Slots are offset.
    Numba takes types of one name to be the same, so `build` keeps apart those of different envs.
    """

    def __init__(
        self,
        label: str,
        parts: Mapping[Any, "Slot | View"],
        addresses: int,
        build: str,
        constants: Sequence[str] = (),
    ) -> None:
        """`constants` are the class's own attributes, if this is the type of `self`."""
        self.label, self.parts, self.addresses, self.constants = label, parts, addresses, constants
        super().__init__(f"{label}#{build}")

    def part(self, key: Any) -> "Slot | View":
        if key in self.parts:
            return self.parts[key]
        if key in self.constants:
            raise mistake(f"only a method can use self.{key}: make this function a method")
        raise mistake(no_such_field(self.label, key, self.parts))


@register_model(View)
class _ViewModel(models.PrimitiveModel):
    def __init__(self, manager: Any, view: View) -> None:
        super().__init__(manager, view, ir.ArrayType(cgutils.intp_t, view.addresses))


def type_of(part: Slot | View) -> Any:
    """Of what reading it gives."""
    if isinstance(part, View):
        return part
    item = numba.from_dtype(part.dtype)
    return types.Array(item, len(part.shape), "C") if part.shape else checks.widened_type(item)


def pointer_to(context: Any, builder: Any, slot: Slot, addresses: Any) -> Any:
    address = builder.add(
        builder.extract_value(addresses, slot.address), cgutils.intp_t(slot.offset)
    )
    item = context.get_data_type(numba.from_dtype(slot.dtype))
    return builder.inttoptr(address, item.as_pointer())


def read(context: Any, builder: Any, part: Slot | View, addresses: Any) -> Any:
    if isinstance(part, View):
        return addresses
    pointer, item = pointer_to(context, builder, part, addresses), numba.from_dtype(part.dtype)
    if not part.shape:
        return context.cast(
            builder, context.unpack_value(builder, item, pointer), item, type_of(part)
        )
    # The shape is a constant, so that most checks of an index cost nothing.
    size, array = part.dtype.itemsize, context.make_array(type_of(part))(context, builder)
    strides = [size * math.prod(part.shape[axis + 1 :]) for axis in range(len(part.shape))]
    context.populate_array(
        array,
        data=pointer,
        shape=list(map(cgutils.intp_t, part.shape)),
        strides=list(map(cgutils.intp_t, strides)),
        itemsize=cgutils.intp_t(size),
        meminfo=None,
    )
    return array._getvalue()  # noqa: SLF001


def _key(view: View, index: Any) -> Any:
    if not isinstance(index, types.Literal):
        example = f"{view.label}[{next(iter(view.parts), 0)!r}]"
        raise mistake(f"a part of {view.label} must be named by a constant, as in {example}")
    return index.literal_value


@templates.infer_getattr
class _Attribute(templates.AttributeTemplate):
    key = View

    def generic_resolve(self, view: View, name: str) -> Any:
        return type_of(view.part(name))


@lower_getattr_generic(View)
def _lower_attribute(context: Any, builder: Any, view: View, addresses: Any, name: str) -> Any:
    return read(context, builder, view.part(name), addresses)


@templates.infer_global(operator.getitem)
class _GetItem(templates.AbstractTemplate):
    prefer_literal = True

    def generic(self, args: Any, _keywords: Any) -> Any:
        view, index = args
        return type_of(view.part(_key(view, index)))(*args) if isinstance(view, View) else None


@lower_builtin(operator.getitem, View, types.Literal)
def _lower_getitem(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    view, index = signature.args
    return read(context, builder, view.part(index.literal_value), args[0])


@templates.infer_global(operator.setitem)
class _SetItem(templates.AbstractTemplate):
    """rewriting.py turns `self.x = value` into this too."""

    prefer_literal = True

    def generic(self, args: Any, _keywords: Any) -> Any:
        view, index, value = args
        if not isinstance(view, View):
            return None
        key = _key(view, index)
        if key in view.constants:
            raise mistake(no_such_field(view.label, key, view.parts, is_constant=True))
        part, name = view.part(key), f"{view.label}.{key}"
        if isinstance(part, View):
            raise mistake(f"{name} has fields of its own: set each of those")
        if not part.shape and not isinstance(value, checks.NUMBERS):
            raise mistake(
                f"{name} holds one number, but is given {checks.described(value)}. For an array, "
                f"declare its shape, as in ({key!r}, 'f8', (2,))"
            )
        if part.shape and not _can_fill(self.context, type_of(part), value):
            raise mistake(
                f"{name} has the shape {part.shape}, but is given {checks.described(value)}"
            )
        return types.none(view, index, types.unliteral(value))


def _can_fill(typing: Any, array: Any, value: Any) -> bool:
    """Whether `array[:] = value` compiles."""
    if isinstance(value, types.BaseTuple | types.List) and not isinstance(
        getattr(value, "dtype", None), checks.NUMBERS
    ):
        return False
    try:
        return typing.resolve_setitem(array, types.slice2_type, value) is not None
    except errors.NumbaError:
        return False


@lower_builtin(operator.setitem, View, types.Literal, types.Any)
def _lower_setitem(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    (view, index, given), (addresses, _, value) = signature.args, args
    slot = view.part(index.literal_value)
    if slot.shape:
        array = read(context, builder, slot, addresses)
        with builder.if_then(builder.not_(_is_same(context, builder, slot, array, given, value))):
            context.compile_internal(
                builder, _fill, types.none(type_of(slot), given), [array, value]
            )
        return context.get_dummy_value()
    item, name = numba.from_dtype(slot.dtype), f"{view.label}.{index.literal_value}"
    if isinstance(item, types.Integer) and isinstance(given, types.Float):
        value, given = checks.as_whole(context, builder, given, value, name), types.int64
    checks.require_room(context, builder, item, given, value, name)
    pointer = pointer_to(context, builder, slot, addresses)
    context.pack_value(builder, item, context.cast(builder, value, given, item), pointer)
    return context.get_dummy_value()


def _is_same(context: Any, builder: Any, slot: Slot, array: Any, given: Any, value: Any) -> Any:
    """Whether `value` is the field itself, as after `self.position += velocity`."""
    if given != type_of(slot):
        return cgutils.false_bit
    ours, theirs = (context.make_array(given)(context, builder, x) for x in (array, value))
    same = builder.icmp_unsigned("==", ours.data, theirs.data)
    for axis, size in enumerate(slot.shape):
        length = builder.extract_value(theirs.shape, axis)
        same = builder.and_(same, builder.icmp_signed("==", length, cgutils.intp_t(size)))
    return same


def _fill(array: Any, value: Any) -> None:
    array[:] = value
