"""How a run saves a class or function: as `module:name`, or as `<...>` if that cannot find it."""

import inspect
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vecenv.adapters.factories import attribute_at
from vecenv.errors import InputError

BUILT_IN_CORES = ("lstm", "gru", "lru")  # train/model/cores/ has each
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
    if inspect.ismethod(thing) and isinstance(owner := thing.__self__, type):
        # A class method, such as a JitEnv's as_python, may be inherited.
        module, name = owner.__module__, f"{owner.__qualname__}.{thing.__name__}"
    found = attribute_at(sys.modules.get(module), name)
    return f"{module}:{name}" if found == thing else f"<{name} in {module}>"


def is_unnamed(name: str | None) -> bool:
    return name is not None and name.startswith("<")


def is_imported(name: str | None) -> bool:
    return name is not None and ":" in name and not is_unnamed(name)


def name_of_env(env: object) -> str:
    """The `env` setting for this argument of `train`. A list is named by its entries, as JSON."""
    if isinstance(env, str):
        return env
    if isinstance(env, list | tuple) and env:
        entries = [entry if isinstance(entry, str) else name_of(entry) for entry in env]
        if not any(map(is_unnamed, entries)):
            return json.dumps(entries, ensure_ascii=False)
    return name_of(env)


def env_list(env: str) -> list[str]:
    """The entries of an `env` setting that is a list, and none for any other."""
    if not env.startswith("["):
        return []
    try:
        entries = json.loads(env)
    except (ValueError, RecursionError):
        return []
    return entries if all(isinstance(entry, str) for entry in entries) else []


def as_env(given: Any, setting: str = "env") -> str:
    """Checks the `env` setting, and gives a list its one spelling."""
    if isinstance(given, str):
        return name_of_env(env_list(given) or str(given))
    if isinstance(given, list | tuple) and given and all(isinstance(x, str) for x in given):
        return name_of_env(given)
    raise InputError(f"{setting} must be a string, or a list of strings, got {given!r}")


def split_parts(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings with a name for each part that is an object, and those objects."""
    objects = {
        name: settings[name] for name in PARTS if not isinstance(settings.get(name), str | None)
    }
    for name, part in objects.items():
        if not callable(part):
            raise InputError(f"{name} must be an nn.Module, a function or a name, got {part!r}")
    return {**settings, **{name: name_of(part) for name, part in objects.items()}}, objects
