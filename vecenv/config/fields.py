"""The types and limits that settings are declared with, and the check of a value against them."""

import copy
import dataclasses
import functools
import math
import numbers
import os
import re
import sys
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np

from vecenv.errors import InputError, suggest


class Limit(NamedTuple):
    """What a setting's value must be, beyond its type."""

    holds: Callable[[Any], object]
    description: str  # completes "... must be"
    edge: float | None = None  # the last value that is allowed


def at_most(limit: float) -> Limit:
    shown = limit if limit < 10**18 else float(limit)
    return Limit(lambda x: x <= limit, f"at most {shown}", limit)


def at_least(limit: float) -> Limit:
    return Limit(lambda x: x >= limit, f"at least {limit}", limit)


_FINITE = Limit(math.isfinite, "a number", sys.float_info.max)
_ABOVE_ZERO = Limit(lambda x: x > 0, "above 0")
_ZERO_OR_MORE = Limit(lambda x: x >= 0, "0 or more")
_DEVICE_NAME = re.compile(r"auto|cpu|mps|cuda(:[0-9]{1,3})?")

Count = Annotated[int, _ABOVE_ZERO]
NonNegativeInt = Annotated[int, _ZERO_OR_MORE]
Positive = Annotated[float, _FINITE, _ABOVE_ZERO]
NonNegative = Annotated[float, _FINITE, _ZERO_OR_MORE]
Finite = Annotated[float, _FINITE]
Fraction = Annotated[NonNegative, at_most(1)]
Device = Annotated[str, Limit(_DEVICE_NAME.fullmatch, "auto, cpu, cuda, cuda:N or mps")]

_TYPE_NAMES = {
    int: "a whole number",
    float: "a number",
    bool: "true or false",
    str: "a string",
    tuple: "a list of strings",
    dict: "a table",
}


def setting(default: Any, help_text: str, convert: Callable[[Any], Any] | None = None) -> Any:
    """A dataclass field with a line of help. Each instance gets its own copy of the default.

    `convert` checks a value in place of the field's annotation.
    """
    return dataclasses.field(
        default_factory=lambda: copy.copy(default), metadata={"help": help_text, "convert": convert}
    )


class FieldType(NamedTuple):
    """A field's annotation, taken apart."""

    base: Any  # such as int or tuple[str, ...]
    optional: bool
    limits: tuple[Limit, ...]

    @property
    def origin(self) -> Any:
        return typing.get_origin(self.base) or self.base

    @property
    def choices(self) -> tuple[str, ...]:
        return typing.get_args(self.base) if self.origin is Literal else ()

    @property
    def description(self) -> str:
        return f"one of {self.choices}" if self.choices else _TYPE_NAMES[self.origin]


@functools.cache
def field_type(field: dataclasses.Field[Any]) -> FieldType:
    optional = type(None) in typing.get_args(field.type)
    annotation = typing.get_args(field.type)[0] if optional else field.type
    if typing.get_origin(annotation) is not Annotated:
        return FieldType(annotation, optional, ())
    base, *limits = typing.get_args(annotation)
    return FieldType(base, optional, tuple(limits))


def validate(field: dataclasses.Field[Any], value: Any) -> Any:
    """`value` in the field's type, or an InputError that says what the field must be."""
    try:
        return _validated(field, value)
    except RecursionError:
        raise InputError(f"{field.name} is nested too deeply, or holds itself") from None


def require_utf8(name: str, text: str | os.PathLike[str]) -> None:
    """A file's name may hold bytes that are not UTF-8. Those can be neither printed nor saved."""
    try:
        os.fspath(text).encode()
    except UnicodeEncodeError:
        raise InputError(f"{name} must be valid UTF-8, got {os.fspath(text)!a}") from None


def _validated(field: dataclasses.Field[Any], value: Any) -> Any:
    name, kind = field.name, field_type(field)
    if convert := field.metadata["convert"]:
        return _in_builtin_types(name, convert(value))
    if value is None and kind.optional:
        return None
    if kind.origin is dict and isinstance(value, Mapping):
        return _in_builtin_types(name, dict(value))
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, numbers.Real) and not isinstance(value, int):
        value = float(value)
    if kind.base is int and isinstance(value, float) and value.is_integer():
        value = int(value)  # as in total_timesteps = 1e6
    for text in value if isinstance(value, list | tuple) else [value]:
        if isinstance(text, str):
            require_utf8(name, text)
    try:
        converted = msgspec.convert(value, kind.base)
    except msgspec.ValidationError:
        hint = f".{suggest(value, kind.choices)}" if kind.choices else ""
        raise InputError(f"{name} must be {kind.description}, got {value!r}{hint}") from None
    for limit in kind.limits:
        if not limit.holds(converted):
            raise InputError(f"{name} must be {limit.description}, got {value!r}")
    return converted


def _in_builtin_types(name: str, value: Any) -> Any:
    """`value` in the built-in types that a checkpoint can hold and still load weights-only."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) is dict:
        return {
            _in_builtin_types(name, key): _in_builtin_types(name, item)
            for key, item in value.items()
        }
    if type(value) in (list, tuple):
        return type(value)(_in_builtin_types(name, item) for item in value)
    if type(value) is str:
        require_utf8(name, value)
    if value is None or type(value) in (str, int, float, bool):
        return value
    raise InputError(f"{name} cannot hold a {type(value).__name__}: pass that value in a factory")
