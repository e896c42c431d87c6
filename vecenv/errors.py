"""What vecenv raises. Each error is a VecEnvError and the built-in that fits it."""

import difflib
from collections.abc import Iterable


class VecEnvError(Exception):
    """The base of every error that vecenv raises."""


class WorkerError(VecEnvError, RuntimeError):
    """An env raised or returned a wrong value, or its worker died or timed out.

    `env_index` is the env at fault, or None if that is not known. The engine can only be closed.
    """

    def __init__(self, message: str, env_index: int | None = None) -> None:
        super().__init__(message)
        self.env_index = env_index


class WorkerTimeoutError(WorkerError, TimeoutError):
    """A worker took longer than `timeout`."""


class InputError(VecEnvError, ValueError):
    """An argument, a space, an action or a file that cannot be used."""


class StateError(VecEnvError, RuntimeError):
    """A call out of order."""


class CallError(VecEnvError, RuntimeError):
    """`call`, `get_attr`, `set_attr` or `render` failed in an env. The engine is still usable."""


class MissingAttributeError(CallError, AttributeError):
    """No layer of an env has the attribute."""


def suggest(word: object, known: Iterable[object]) -> str:
    """A sentence that offers the near matches of `word`, led by a space; empty without any."""
    names = {str(name).lower(): str(name) for name in known}
    typed = str(word).lower()
    close = difflib.get_close_matches(typed, names, n=3)
    close = close or [name for name in names if len(typed) > 2 and typed in name][:3]
    return f" Did you mean {' or '.join(repr(names[name]) for name in close)}?" if close else ""
