"""Pickling between the parent and its workers, for classes that have no importable name.

cloudpickle sends such a class by value, and loading it overwrites the class that is already there:
its attributes, and its methods' globals. Here a process fills a class in only once, and results
name the parent's classes by a key.
"""

import io
import linecache
import marshal
import os
import pickle
import types
import uuid
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle

_KEYS: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_CLASSES: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """What the parent sends with. `classes` went by value, and must outlive the workers."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.classes: list[type] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):
            # cloudpickle may blank the file's name. A notebook's cell has no file to read.
            name = value.co_filename
            lines = None if os.path.exists(name) else linecache.getlines(name)
            return _load_code, (marshal.dumps(value), lines)
        reduced = super().reducer_override(value)
        # A class that goes by value reduces to six items, the last of which fills it in.
        if isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) == 6:
            return self.reduce_class(value, reduced)
        return reduced

    def reduce_class(self, kind: type, by_value: tuple[Any, ...]) -> Any:
        self.classes.append(kind)
        return _filled_once(by_value, _key_of(kind))


class _ResultPickler(Pickler):
    """In a worker, a class with no key was made there, so the parent needs it by value."""

    in_worker = False

    def reduce_class(self, kind: type, by_value: tuple[Any, ...]) -> Any:
        if self.in_worker and kind not in _KEYS:
            return _filled_once(by_value, uuid.uuid4().hex)
        return _class_of, (_key_of(kind),)


def become_worker() -> None:
    """From now on, this process's results are loaded in another."""
    _ResultPickler.in_worker = True


def dumps(value: Any) -> bytes:
    """An info or a call's result, for the parent."""
    try:
        return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception:
        _ResultPickler(file := io.BytesIO()).dump(value)
        return file.getvalue()


def _key_of(kind: type) -> str:
    key = _KEYS.setdefault(kind, uuid.uuid4().hex)
    _CLASSES[key] = kind
    return key


def _class_of(key: str) -> type:
    return _CLASSES[key]


def _filled_once(by_value: tuple[Any, ...], key: str) -> tuple[Any, ...]:
    """cloudpickle's reduction of a class, changed to leave a class that is known as it is."""
    make, arguments, state, _, _, fill = by_value
    return make, arguments, (key, fill, state), None, None, _fill_if_new


def _fill_if_new(kind: type, parts: tuple[str, Callable[[type, Any], object], Any]) -> None:
    key, fill, state = parts
    if kind not in _KEYS:
        fill(kind, state)
        _KEYS[kind], _CLASSES[key] = key, kind


def _load_code(data: bytes, lines: list[str] | None) -> types.CodeType:
    code: types.CodeType = marshal.loads(data)
    if lines:
        linecache.cache[code.co_filename] = (len(lines), None, lines, code.co_filename)
    return code
