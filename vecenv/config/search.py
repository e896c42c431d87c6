"""The `search` setting: the values that a sweep may give each setting."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from vecenv.config.fields import field_type, validate
from vecenv.errors import InputError, suggest

MAX_CHOICES = 1000


class Range(NamedTuple):
    """Both ends are included. They are ints for a setting that is a whole number."""

    low: float
    high: float
    log: bool = False


Choices = list[Any]


def search_space(
    search: Mapping[str, Any], settings: Sequence[dataclasses.Field[Any]]
) -> dict[str, Range | Choices]:
    """What the table says of each setting, with every value checked as that setting's."""
    by_name = {field.name: field for field in settings if field.name != "search"}
    space = {}
    for name, given in search.items():
        if name not in by_name:
            raise InputError(f"search: there is no setting {name!r}.{suggest(name, by_name)}")
        try:
            space[name] = _values(by_name[name], given)
        except InputError as error:
            raise InputError(f"search: {error}") from None
    return space


def _values(field: dataclasses.Field[Any], given: Any) -> Range | Choices:
    name = field.name
    if isinstance(given, list | tuple) and 0 < len(given) <= MAX_CHOICES:
        choices = [validate(field, choice) for choice in given]
        return [choice for at, choice in enumerate(choices) if choice not in choices[:at]]
    if not isinstance(given, dict) or given.keys() - {"log"} != {"low", "high"}:
        raise InputError(
            f"{name} needs a list of 1 to {MAX_CHOICES:,} choices, or a table of low, high and "
            f"perhaps log, but has {given!r}"
        )
    if field_type(field).base not in (int, float):
        raise InputError(f"{name} is not a number, so give it a list of choices")
    low, high = validate(field, given["low"]), validate(field, given["high"])
    log = given.get("log", False)
    if low is None or high is None or low > high:
        raise InputError(f"{name} needs a low that is at most its high, but has {given!r}")
    if not isinstance(log, bool) or (log and low <= 0):
        raise InputError(
            f"log must be true or false, and needs a low above 0, but {name} has {given!r}"
        )
    return Range(low, high, log)
