"""The `wrappers` setting. An entry is "module:Name", or a table of `name` and keyword arguments."""

from collections.abc import Mapping, Sequence
from typing import Any

from vecenv.adapters.factories import Wrapper, imported
from vecenv.config import names
from vecenv.errors import InputError

Entry = str | dict[str, Any]


def as_entries(given: Any) -> tuple[Entry, ...]:
    """The form in which they are saved. A class or function becomes its name."""
    if isinstance(given, str) or not isinstance(given, Sequence):
        raise InputError(f"wrappers must be a list, got {given!r}")
    return tuple(
        {**entry, "name": _checked_name(entry.get("name"), entry)}
        if isinstance(entry, Mapping)
        else _checked_name(entry, entry)
        for entry in given
    )


def _checked_name(name: Any, entry: Any) -> str:
    if callable(name):
        if names.is_unnamed(found := names.name_of(name)):
            raise InputError(
                f"the wrapper {name!r} cannot be imported, so it cannot be saved with the run: "
                "define it in a module, or apply it in the env's factory"
            )
        return found
    if not isinstance(name, str) or not all(name.partition(":")):
        raise InputError(
            'a wrapper must be "module:Name", or a table such as {name = "module:Name", '
            f"keyword = 1}}, got {entry!r}"
        )
    return name


def name_of(entry: Entry) -> str:
    return entry if isinstance(entry, str) else str(entry["name"])


def arguments_of(entry: Entry) -> dict[str, Any]:
    return {} if isinstance(entry, str) else {k: v for k, v in entry.items() if k != "name"}


def load(entry: Entry) -> Wrapper:
    return imported(name_of(entry), "wrapper"), arguments_of(entry)
