"""Turns an exception in compiled code into text with a traceback, which is a port's error.

Compiled code calls these functions only on its way out after an error, from any thread. It finds
them by the names in SYMBOLS.
"""

import collections
import ctypes
import linecache
import threading
import traceback
import types
from collections.abc import Sequence
from typing import Any

from vecenv.jit.definition import location_of

_MOST_FRAMES = 30
# C gets only a message's address, and reads it later, so the message must be kept alive.
_RECENT_MESSAGES: collections.deque[Any] = collections.deque(maxlen=4096)
_Int, _Address = ctypes.c_int64, ctypes.c_void_p

# The functions of each build that is loaded, by its digest.
functions_of: dict[str, Sequence[types.FunctionType]] = {}
# By thread. A `threading.local` would not last from one callback to the next on a thread of C's.
_frames: dict[int, collections.deque[tuple[int, int]]] = collections.defaultdict(
    lambda: collections.deque(maxlen=_MOST_FRAMES)
)
_numbers: dict[int, tuple[int, int]] = {}


def source_at(function: types.FunctionType, line: int) -> str:
    """One entry of a traceback."""
    code = linecache.getline(function.__code__.co_filename, line).strip()
    return f"  {location_of(function, line)}" + (f"\n    {code}" if code else "")


def _note_line(function: int, lines_from_its_first: int) -> None:
    _frames[threading.get_ident()].append((function, lines_from_its_first))


def _note_numbers(first: int, second: int) -> None:
    """For the two `{}` in the message that is about to be raised."""
    _numbers[threading.get_ident()] = first, second


def _describe_error(digest: bytes, kind: int, value: int | None) -> int:
    """From the addresses of an exception's type and value, to the address of its text."""
    error = ctypes.cast(value, ctypes.py_object).value if value else ()
    if not isinstance(error, BaseException):  # before Python 3.12 it may be only the arguments
        arguments = error if isinstance(error, tuple) else (error,)
        error = ctypes.cast(kind, ctypes.py_object).value(*arguments)
    summary = traceback.format_exception_only(error)[-1].strip()
    if numbers := _numbers.pop(threading.get_ident(), None):
        for number in numbers:
            summary = summary.replace("{}", str(number), 1)
    functions, entries = functions_of[digest.decode()], []
    for index, lines in reversed(_frames.pop(threading.get_ident(), ())):
        function = functions[index]
        entries.append(source_at(function, function.__code__.co_firstlineno + lines))
    text = "\n".join([summary, *entries]).encode(errors="backslashreplace")
    _RECENT_MESSAGES.append(buffer := ctypes.create_string_buffer(text))
    return ctypes.addressof(buffer)


SYMBOLS = {
    "vecenv_note_line": ctypes.CFUNCTYPE(None, _Int, _Int)(_note_line),
    "vecenv_note_numbers": ctypes.CFUNCTYPE(None, _Int, _Int)(_note_numbers),
    "vecenv_describe_error": ctypes.CFUNCTYPE(_Address, ctypes.c_char_p, _Address, _Address)(
        _describe_error
    ),
}
