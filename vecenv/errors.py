"""vecenv's error classes. Each is a VecEnvError and the built-in that fits it."""

import difflib
import functools
import sys
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar


class VecEnvError(Exception):
    """The base of all of vecenv's own error classes."""


class WorkerError(VecEnvError, RuntimeError):
    """An env raised or returned a wrong value, or its worker died or timed out.

    The engine can then only be closed.

    Attributes:
        env_index: The env at fault, or None if that is not known.
    """

    def __init__(self, message: str, env_index: int | None = None) -> None:
        super().__init__(message)
        self.env_index = env_index


class WorkerTimeoutError(WorkerError, TimeoutError):
    """A worker took longer than `timeout`."""


class RankError(VecEnvError, RuntimeError):
    """Another rank of a torchrun job failed, died or did not join. The message names it."""


class InputError(VecEnvError, ValueError):
    """An argument, a space, an action or a file that cannot be used."""


class StateError(VecEnvError, RuntimeError):
    """A call out of order."""


class CallError(VecEnvError, RuntimeError):
    """`call`, `get_attr`, `set_attr` or `render` failed in an env. The engine is still usable."""


class MissingAttributeError(CallError, AttributeError):
    """No layer of an env has the attribute."""


class MismatchError(VecEnvError, AssertionError):
    """`check_port` found a difference between a port and its original.

    Attributes:
        seed: That of the env in which they differ; None if their spaces do.
        step: The first step at which they differ, where 0 is the reset; or None, as above.
        field: What differs, such as "rewards", "obs['image']" or "spaces".
    """

    def __init__(self, message: str, seed: int | None, step: int | None, field: str) -> None:
        super().__init__(message)
        self.seed, self.step, self.field = seed, step, field


class ObservationError(InputError):
    """An agent was given an observation that is not finite, or a category outside its space.

    Attributes:
        row: Its position in the batch.
    """

    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row


class NotFiniteError(VecEnvError, FloatingPointError):
    """Training stopped, because an env or the loss gave a value that cannot be learnt from."""


_Error = TypeVar("_Error", bound=VecEnvError)


def also_instance_of(error: _Error, kind: type[BaseException]) -> _Error:
    """A copy of `error` that `except kind` catches too, even once it has been pickled.

    A process that has not imported `kind` gets the nearest of its base classes instead.
    """
    class_names = [(base.__module__, base.__qualname__) for base in kind.__mro__]
    return _combined_error(type(error), class_names, error.args, vars(error))


def _combined_error(
    own: type[_Error], class_names: Sequence[tuple[str, str]], args: tuple[Any, ...], state: Any
) -> _Error:
    """An instance of `own`, and of the first named class that is loaded and can be a base."""
    error = None
    for module, name in class_names:
        try:
            other = functools.reduce(getattr, name.split("."), sys.modules[module])
            if isinstance(other, type) and not issubclass(other, VecEnvError):
                error = _subclass_of_both(own, other)()
                break
        except (AttributeError, KeyError, TypeError):
            continue
    assert error is not None, "every error is a BaseException"
    error.args = args
    vars(error).update(state, _recipe=(own, class_names))
    return error


@functools.cache
def _subclass_of_both(own: type, other: type) -> Any:
    def reduce(error: Any) -> tuple[Any, ...]:
        return _combined_error, (*vars(error)["_recipe"], error.args, vars(error))

    members = {
        "__module__": own.__module__,
        "__init__": lambda _: None,  # the other class's __init__ may need any arguments
        "__str__": Exception.__str__,
        "__reduce__": reduce,
    }
    bases = (own,) if issubclass(own, other) else (own, other)
    return type(own.__name__, bases, members)


def suggest(word: object, known: Iterable[object]) -> str:
    """A sentence that offers the near matches of `word`, led by a space; empty without any."""
    names = {str(name).lower(): str(name) for name in known}
    typed = str(word).lower()
    close = difflib.get_close_matches(typed, names, n=3)
    close = close or [name for name in names if len(typed) > 2 and typed in name][:3]
    return f" Did you mean {' or '.join(repr(names[name]) for name in close)}?" if close else ""


def printable(value: object) -> str:
    """Its text, without the control characters that a terminal would obey."""
    return "".join(c if c.isprintable() else "?" for c in str(value))
