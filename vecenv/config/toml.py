"""Writes Python values as TOML, and reads them back exactly.

TOML has no tuples, no None, and only strings as keys. Each of those is written as a table with one
special key:

    (4, 5)      {__tuple__ = [4, 5]}
    None        {__none__ = true}
    {1: "a"}    {__dict__ = [[1, "a"]]}
"""

from typing import Any

import tomli_w

from vecenv.errors import InputError

_TUPLE, _NONE, _DICT = _SPECIAL_KEYS = ("__tuple__", "__none__", "__dict__")


def inline(value: Any) -> str:
    """`value` as TOML on one line. tomli_w would spread it over several, and reorder its keys."""
    if value is None:
        return f"{{{_NONE} = true}}"
    if isinstance(value, tuple):
        return f"{{{_TUPLE} = {inline(list(value))}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(inline, value))}]"
    if not isinstance(value, dict):
        return tomli_w.dumps({"x": value}).removeprefix("x = ").removesuffix("\n")
    if any(not isinstance(key, str) or key in _SPECIAL_KEYS for key in value):
        return f"{{{_DICT} = {inline([list(pair) for pair in value.items()])}}}"
    entries = (f"{_key(key)} = {inline(item)}" for key, item in value.items())
    return f"{{{', '.join(entries)}}}"


def _key(key: str) -> str:
    return key if key.isascii() and key.isidentifier() else inline(key)


def decoded(value: Any) -> Any:
    """The Python value that a value from `tomllib` stands for."""
    if isinstance(value, list):
        return [decoded(item) for item in value]
    if not isinstance(value, dict):
        return value
    if not any(key in _SPECIAL_KEYS for key in value):
        return {key: decoded(item) for key, item in value.items()}
    match list(value.items()):
        case [("__none__", True)]:
            return None
        case [("__tuple__", list(items))]:
            return tuple(decoded(items))
        case [("__dict__", list(pairs))]:
            try:
                return dict(decoded(pairs))
            except (TypeError, ValueError):
                pass
    raise InputError(
        f"cannot read {value}: write a tuple as {inline((4, 5))}, None as {inline(None)}, and a "
        f"dict whose keys are not strings as {inline({1: 'a'})}"
    )
