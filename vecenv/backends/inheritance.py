"""What a worker takes over from the parent's interpreter, beside its environment and flags."""

import logging
import multiprocessing
import sys
import traceback
from dataclasses import dataclass
from typing import NamedTuple, Self

from vecenv.errors import InputError

# The modules that this process's ancestors were importing when they started their workers.
_importing_above: set[str] = set()


class _Handler(NamedTuple):
    """One of the root logger's: to a file if `path` is given, or else to a standard stream."""

    path: str | None
    stream: str
    level: int
    formatter: logging.Formatter | None


@dataclass(frozen=True)
class Inheritance:
    argv: list[str]
    authkey: bytes | None  # which a multiprocessing.Manager asks of its proxies
    log_levels: dict[str, int]
    logging_disabled_up_to: int
    handlers: list[_Handler]
    importing: set[str]

    @classmethod
    def of_this_process(cls, same_machine: bool) -> Self:
        root = logging.getLogger()
        loggers = (root, *root.manager.loggerDict.copy().values())
        handlers = map(_described, root.handlers)
        return cls(
            list(sys.argv),
            bytes(multiprocessing.current_process().authkey) if same_machine else None,
            {
                logger.name: logger.level
                for logger in loggers
                if isinstance(logger, logging.Logger) and (logger.level or logger is root)
            },
            root.manager.disable,
            [handler for handler in handlers if handler and (same_machine or not handler.path)],
            _modules_being_imported(),
        )

    def adopt(self) -> None:
        sys.argv = self.argv
        _importing_above.update(self.importing)
        if self.authkey:
            multiprocessing.current_process().authkey = self.authkey
        for name, level in self.log_levels.items():
            logging.getLogger(name).setLevel(level)
        logging.disable(self.logging_disabled_up_to)
        for path, stream, level, formatter in self.handlers:
            handler = (
                logging.FileHandler(path, encoding="utf-8", delay=True)
                if path
                else logging.StreamHandler(getattr(sys, stream))
            )
            handler.setLevel(level)
            handler.setFormatter(formatter)
            logging.getLogger().addHandler(handler)
        if logging.lastResort:
            logging.lastResort.setLevel(logging.NOTSET)  # it stands in for any other handler


def _modules_being_imported() -> set[str]:
    """Here or in an ancestor. One that is in both would start workers without end."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    specs = (x.f_globals.get("__spec__") for x in frames if x.f_code.co_name == "<module>")
    script = getattr(sys.modules["__main__"], "__spec__", None)
    here = {spec.name for spec in specs if spec and spec is not script}
    if repeated := here & _importing_above:
        raise InputError(
            f"importing the module {min(repeated)} starts workers, and each of them imports it "
            'again. In that module, put the code that does so under `if __name__ == "__main__":`'
        )
    return here | _importing_above


def _described(handler: logging.Handler) -> _Handler | None:
    formatter = handler.formatter if type(handler.formatter) is logging.Formatter else None
    if type(handler) is logging.FileHandler:
        return _Handler(handler.baseFilename, "", handler.level, formatter)
    if type(handler) is logging.StreamHandler:
        stream = "stdout" if handler.stream is sys.stdout else "stderr"
        return _Handler(None, stream, handler.level, formatter)
    return None
