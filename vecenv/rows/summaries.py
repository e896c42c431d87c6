"""The few numbers that the trainer wants from an episode's last info, picked out in the worker."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

KEYS_SEEN = 0  # not a string, so that no info key can be it
_MOST_KEYS = 50


def summary(keys: tuple[str, ...], list_keys: bool, info: Mapping[Any, Any]) -> dict[Any, Any]:
    """Each of `keys` that is there: its number, or else its type's name. Dots lead into dicts.

    With `list_keys`, the info's own keys are under KEYS_SEEN, a line each.
    """
    found: dict[Any, Any] = {}
    for key in keys:
        if (value := _at(info, key)) is not None:
            found[key] = _number(value)
    if list_keys:
        found[KEYS_SEEN] = "\n".join(_names(info))
    return found


def _at(info: Mapping[Any, Any], key: str) -> Any:
    if key in info:
        return info[key]
    outer, dot, inner = key.partition(".")
    return _at(info[outer], inner) if dot and isinstance(info.get(outer), Mapping) else None


def _number(value: Any) -> float | str:
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    return float(value) if isinstance(value, numbers.Real) else type(value).__name__


def _names(info: Mapping[Any, Any]) -> list[str]:
    names: list[str] = []
    for key, value in list(info.items())[:_MOST_KEYS]:
        inner = list(value)[:_MOST_KEYS] if isinstance(value, Mapping) else []
        names += [f"{key}.{name}" for name in inner] or [str(key)]
    return names
