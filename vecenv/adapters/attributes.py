"""Reading, writing and calling an attribute of an env through its wrappers."""

import inspect
from collections.abc import Callable
from typing import Any

from vecenv.errors import InputError, MissingAttributeError, suggest

_ABSENT = object()


def _stored(layer: Any, name: str) -> Any:
    """An attribute that is stored, not computed or forwarded.

    Reading `__dict__` would do, but makes CPython build one, which slows the env and costs memory.
    """
    if hasattr(type(layer), name) and inspect.isdatadescriptor(getattr(type(layer), name)):
        return _ABSENT
    try:
        return object.__getattribute__(layer, name)
    except AttributeError:
        return _ABSENT


def layers(env: Any) -> list[Any]:
    """The env and what it wraps, outermost first."""
    found = [env]
    while True:
        inner = _stored(found[-1], "env")
        if inner is _ABSENT:
            inner = _stored(found[-1], "aec_env")
        if not hasattr(inner, "step") or any(inner is layer for layer in found):
            return found
        found.append(inner)


def owner(env: Any, name: str) -> Any:
    """The outermost layer that has `name` itself, not by forwarding; None if none has."""
    for layer in layers(env):
        in_class = any(name in vars(kind) for kind in type(layer).__mro__)
        if in_class or _stored(layer, name) is not _ABSENT:
            return layer
    return None


def get_attr(env: Any, name: str) -> Any:
    if (layer := owner(env, name)) is not None:
        return getattr(layer, name)
    try:
        return getattr(layers(env)[-1], name)  # it may have a __getattr__
    except AttributeError:
        known = {key for layer in layers(env) for key in dir(layer)}
        raise MissingAttributeError(f"no attribute {name!r}.{suggest(name, known)}") from None


def set_attr(env: Any, name: str, value: Any) -> None:
    """Set the attribute where it is. A new one goes on the innermost env, whose code can see it."""
    layer = owner(env, name)
    setattr(layers(env)[-1] if layer is None else layer, name, value)


def read_in_layer(env: Any, depth: int, name: str) -> tuple[str, Any]:
    """What the attribute is: ("layer", its depth), ("method", None) or ("value", itself)."""
    value = get_attr(layers(env)[depth], name)
    for its_depth, layer in enumerate(layers(env)):
        if value is layer:
            return "layer", its_depth
    return ("method", None) if inspect.isroutine(value) else ("value", value)


def call_in_layer(
    env: Any, depth: int, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """`call`, from the wrapper at `depth` inwards."""
    return call(layers(env)[depth], name, args, kwargs)


def set_in_layer(env: Any, depth: int, name: str, value: Any) -> None:
    """`set_attr`, from the wrapper at `depth` inwards."""
    set_attr(layers(env)[depth], name, value)


def has_attr(env: Any, name: str) -> bool:
    return owner(env, name) is not None or hasattr(layers(env)[-1], name)


def call(env: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    found = get_attr(env, name)
    return found(*args, **kwargs) if callable(found) or args or kwargs else found


def require_callable_name(name: str) -> None:
    if name in ("reset", "step", "close"):
        raise InputError(f"calling {name!r} on the envs would bypass the engine: use envs.{name}()")


def is_wrapped(env: Any, name: tuple[str, str]) -> bool:
    """Whether a wrapper derives from the class with this module and qualified name."""
    kinds = (kind for layer in layers(env)[:-1] for kind in type(layer).__mro__)
    return any((kind.__module__, kind.__qualname__) == name for kind in kinds)


def mask_method(env: Any) -> Callable[[], Any] | None:
    layer = owner(env, "action_masks")
    method = None if layer is None else layer.action_masks
    return method if callable(method) else None
