"""Gives each env its own copy of an argument, as a process for each would, and shares the rest."""

import copy
import ctypes
import functools
import io
import mmap
import pickle
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes})
_CODE = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.ModuleType)


def own_copy(value: Any) -> Any:
    """A deep copy, but for code, envs, what is read-only or shared, and what cannot be copied."""
    if type(value) in _IMMUTABLE:
        return value
    is_container = type(value) in (tuple, list, dict)
    if is_container and all(map(_is_flat, _items(value))):
        return _by_item(value, copy.copy)  # the usual arguments of a call: pickle costs far more
    try:
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.dump(value)
        return _Unpickler(io.BytesIO(file.getvalue()), pickler.kept).load()
    except RecursionError:
        return value
    except Exception:
        return _by_item(value, own_copy) if is_container else value


def _is_flat(value: Any) -> bool:
    """Whether a shallow copy of it is as good as a deep one."""
    if type(value) in (tuple, dict):
        return all(type(item) in _IMMUTABLE for item in _items(value))
    return type(value) in _IMMUTABLE


def _items(container: Any) -> Any:
    return container.values() if type(container) is dict else container


def _by_item(container: Any, copier: Callable[[Any], Any]) -> Any:
    if type(container) is dict:
        return {key: copier(item) for key, item in container.items()}
    return type(container)(map(copier, container))


def own_factory(factory: Callable[[], Any]) -> Callable[[], Any]:
    """A factory with its own copy of what it holds. A function's globals are not its own."""
    if type(factory) is functools.partial:
        args, keywords = own_copy((factory.args, factory.keywords))
        return functools.partial(own_factory(factory.func), *args, **keywords)
    if type(factory) is not types.FunctionType:
        return own_copy(factory)  # type: ignore[no-any-return]
    try:
        held = [cell.cell_contents for cell in factory.__closure__ or ()]
    except ValueError:  # a variable that has not been assigned yet
        return factory
    held, defaults, keywords = own_copy((held, factory.__defaults__, factory.__kwdefaults__))
    cells = tuple(map(types.CellType, held))
    copied = types.FunctionType(factory.__code__, factory.__globals__, None, defaults, cells)
    copied.__kwdefaults__ = keywords
    return copied


def is_env(value: Any) -> bool:
    kind = type(value)
    can_step = hasattr(kind, "step") and hasattr(kind, "reset")
    return can_step and any("observation_space" in name for name in dir(value))


def shared_owner(value: Any) -> Any:
    """What owns the mapped or shared memory that an array or tensor lies in; else None.

    For a map of NumPy's own making, this is the np.memmap that opened the file.
    """
    torch = sys.modules.get("torch")
    while value is not None:
        if isinstance(value, np.memmap) and isinstance(value.base, mmap.mmap):
            return value
        if isinstance(value, np.ndarray):
            value = value.base
        elif isinstance(value, memoryview):
            value = value.obj
        elif torch and isinstance(value, torch.Tensor):
            dense = value.is_cpu and value.layout is torch.strided
            return value if dense and value.is_shared() else None
        else:
            # multiprocessing's RawArray and RawValue are ctypes objects that borrow their memory.
            raw = isinstance(value, ctypes.Array | ctypes.Structure | ctypes._SimpleCData)  # noqa: SLF001
            borrowed = raw and not value._b_needsfree_
            return value if borrowed or isinstance(value, mmap.mmap) else None
    return None


def _is_kept(value: Any) -> bool:
    """Whether every env gets this very object, and not a copy."""
    return (
        isinstance(value, _CODE)
        or type(value) is object  # a sentinel
        or (isinstance(value, np.ndarray) and not value.flags.writeable)
        or any(kind.__module__.startswith("multiprocessing.") for kind in type(value).__mro__)
        or shared_owner(value) is not None
        or is_env(value)
    )


class _Pickler(pickle.Pickler):
    """Pickle rather than deepcopy, which has no hook for leaving a nested object as it is."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.kept: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if value is _kept_object or not _is_kept(value):
            return NotImplemented
        self.kept.append(value)
        return _kept_object, (len(self.kept) - 1,)


def _kept_object(index: int) -> Any:
    """Only a name in the pickle: _Unpickler replaces it with a lookup in the pickler's list."""
    raise AssertionError("never called")


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, kept: list[Any]) -> None:
        super().__init__(file)
        self.kept = kept

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _kept_object.__name__):
            return self.kept.__getitem__
        return super().find_class(module, name)
