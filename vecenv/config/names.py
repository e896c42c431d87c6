"""How a run saves a class or function: as `module:name`, or as `<...>` if that cannot find it."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vecenv.adapters.factories import attribute_at
from vecenv.errors import InputError

NETWORK_PARTS = ("core", "encoder")
PARTS = (*NETWORK_PARTS, "extra_loss")


def name_of(thing: object) -> str:
    """A name by which it may be found again; a lambda's or an instance's is only for people."""
    module = getattr(thing, "__module__", None) or type(thing).__module__
    name = getattr(thing, "__qualname__", None) or f"{type(thing).__name__} object"
    if module == "__main__":
        # Importing a script runs it, so it is named in a form that is never imported.
        script = getattr(sys.modules["__main__"], "__file__", module)
        return f"<{name} in {Path(script).name}>"
    found = attribute_at(sys.modules.get(module), name)
    return f"{module}:{name}" if found == thing else f"<{name} in {module}>"


def is_unnamed(name: str | None) -> bool:
    return name is not None and name.startswith("<")


def is_imported(name: str | None) -> bool:
    return name is not None and ":" in name and not is_unnamed(name)


def split_parts(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings with a name for each part that is an object, and those objects."""
    objects = {
        name: settings[name] for name in PARTS if not isinstance(settings.get(name), str | None)
    }
    for name, part in objects.items():
        if not callable(part):
            raise InputError(f"{name} must be an nn.Module, a function or a name, got {part!r}")
    return {**settings, **{name: name_of(part) for name, part in objects.items()}}, objects
