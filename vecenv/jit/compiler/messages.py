"""Words an error of Numba's for someone who has not used Numba: where it is, and what to write."""

import re
import types
from typing import Any

from numba.core import errors

from vecenv.errors import InputError
from vecenv.jit.errors import source_at

_OURS = re.compile(r"«(.*?)»", re.DOTALL)
_TRY_PYTHON = "To see whether it works as plain Python, step the class's as_python()"

# What Numba says, and what we say. The first that matches is used.
_REWORDED = (
    (r"NameError: name '(\w+)' is not defined", "the name {0} is not defined"),
    (
        r"Use of unsupported NumPy function 'numpy\.([\w.]+)'",
        "Numba cannot compile np.{0}, or not with these arguments. Write it as a loop",
    ),
    (
        r"Unknown attribute '(\w+)' of type Module\(<module '([\w.]+)'",
        "Numba cannot compile {1}.{0}. Use NumPy, math or a loop",
    ),
    (
        r"Unknown attribute '(\w+)' of type NumPyRandomGenerator",
        "Numba's rng has no {0}. It has integers, random, uniform, normal, choice, shuffle, "
        "permutation and most distributions",
    ),
    (
        r"Unknown attribute '(append|pop|remove|extend)' of type array",
        "an array has a fixed size, and so no {0}. Keep a count of the entries that are in use",
    ),
    (
        r"Unknown attribute '(\w+)' of type (?:Uni)?Tuple",
        "a tuple has no {0}, and a constant list is a tuple here. Copy it with np.array",
    ),
    (r"Unknown attribute '(\w+)' of type (.*)", "a value of type {1} has no attribute {0} here"),
    (
        r"Untyped global name '(\w+)'",
        "compiled code cannot use {0}. It can use numbers, tuples, arrays and plain functions",
    ),
    (
        r"Cannot unify (.*?) and (.*?) for '([^.']*)",
        "{2} is {0} in one place and {1} in another, but a variable must keep one type. "
        "Use two names",
    ),
    (
        r"Can't unify return type",
        "it returns values of different types. Every `return` must give the same kinds of value",
    ),
    (
        r"Cannot infer the type of variable|Failed to infer|imprecise type",
        "Numba cannot tell what this empty list or dict will hold. Use an array",
    ),
    (
        r"setitem\(readonly array|Cannot modify readonly array",
        "this array is a constant. Declare what changes in the class's `state`",
    ),
    (
        r"Invalid use of \w+ with parameters|^Invalid use of (?:float|int|bool)",
        "this is a number, and cannot be called",
    ),
    (
        r"unsupported opcode \(STORE_GLOBAL\)",
        "a global cannot change. Declare what changes in the class's `state`",
    ),
    (r"unsupported opcode \(IMPORT", "compiled code cannot import. Import at the top of the file"),
    (
        r"context manager|The 'with'",
        "compiled code cannot use `with`, or open files. Read data at the top of the file",
    ),
    (
        r"The use of yield in a closure",
        "Numba cannot compile a generator expression. Write a list in [brackets], or a loop",
    ),
    (
        r"cannot be determined, operation: unknown operation",
        "Numba has lost track of a value, as it can after `:=`. Assign on a line of its own",
    ),
    (
        r">>> tuple\(array",
        "an array cannot become a tuple. Index with its entries, as in grid[place[0], place[1]]",
    ),
    (
        r"found for signature:\s+>>> (.*)",
        "Numba cannot compile {0}. Check those types, or write it as a loop over numbers",
    ),
)


class CompileError(InputError):
    """Numba lets it through unchanged, from however deep among the helpers it comes."""


def mistake(text: str) -> Exception:
    """For typing code to raise. Numba buries it among its own lines, where `reworded` finds it."""
    return errors.TypingError(f"«{text}»")


def at(function: types.FunctionType, line: int | None, text: str) -> CompileError:
    return CompileError(f"{text}\n{source_at(function, line or function.__code__.co_firstlineno)}")


def reworded(function: types.FunctionType, error: Exception) -> CompileError:
    text, file = str(error), function.__code__.co_filename
    place: Any = getattr(error, "loc", None)
    line = place.line if getattr(place, "filename", None) == file else None
    if line is None and (found := re.search(rf"{re.escape(file)} \((\d+)", text)):
        line = int(found[1])
    if found := _OURS.search(text):
        return at(function, line, found[1])
    text = re.sub(r"#[0-9a-f]{16,}", "", text)  # the build, in the names of our types
    for pattern, wording in _REWORDED:
        if found := re.search(pattern, text, re.MULTILINE):
            return at(function, line, wording.format(*found.groups()))
    reasons = [x.strip() for x in text.splitlines() if x.strip() and not x.startswith("Failed in ")]
    reason = reasons[0] if reasons else type(error).__name__
    return at(function, line, f"Numba cannot compile this: {reason.rstrip('.')}. {_TRY_PYTHON}")
