"""What the process and Ray backends share: their worker, and the encoding of its messages."""

import bdb
import contextlib
import gc
import os
import pickle
import random
import sys
import termios
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from errno import EIO, ENOTTY
from typing import Any, NoReturn

import numpy as np

from vecenv.adapters.arguments import own_factory
from vecenv.backends import shipping
from vecenv.backends.inheritance import Inheritance
from vecenv.backends.protocol import Answer, Command, Failure, Message
from vecenv.backends.worker import Worker
from vecenv.errors import CallError, InputError
from vecenv.rows.pickling import become_worker, dumps
from vecenv.rows.plan import Plan

_INFOS, _PICKLED = b"i", b"p"  # a reply's first byte
_PARENT = 0  # as a process in `address_of`, where a worker is its index plus 1
# Added to `timeout` for each env's construction, since imports alone can take seconds.
STARTUP_SECONDS = 5.0
# A worker that is to close has this long to finish its request, and is then sent a signal.
FINISH_SECONDS = 2.0
SIGNAL_SECONDS = 1.0  # to react to that signal, before it is killed


class Stop(BaseException):
    """Raised by a signal, so that it unwinds a stuck env and the others are still closed."""


class RemoteBackend:
    remote = True

    def __init__(self, timeout: float | None, same_machine: bool) -> None:
        self.timeout = timeout
        self.pauses = Pauses(timeout)
        self.shipper = shipping.Shipper()
        self.inheritance = Inheritance.of_this_process(same_machine)

    def build_command(self, factories: Sequence[Callable[[], Any]]) -> Command:
        packed = self.shipper.pack_factories(factories)
        return Command("unpack_and_build", (self.inheritance, packed, self.shipper.registry))

    @contextlib.contextmanager
    def allowing(self, seconds: float) -> Iterator[None]:
        """Meanwhile, a worker has this much longer than `timeout` to answer."""
        timeout = self.timeout
        self.timeout = None if timeout is None else timeout + seconds
        try:
            yield
        finally:
            self.timeout = timeout

    def serialize(self, command: Command, lasting: bool = False) -> Command:
        try:
            return Command("deserialize_and_run", (self.shipper.dumps(command, lasting),))
        except Exception as error:
            raise InputError(f"{command.method}: an argument cannot be pickled: {error}") from error


class Pauses:
    """The times when the parent was not watching its workers, as while the job was suspended.

    A gap between two looks counts towards `timeout` for no more than a tenth of it.
    """

    def __init__(self, timeout: float | None) -> None:
        self.counted = max(0.1, (timeout or 0) / 10)  # the seconds of a gap that do count
        self.last_look = 0.0
        self.gaps: deque[tuple[float, float]] = deque(maxlen=64)

    def note(self, now: float) -> None:
        """Record that the parent is looking at its workers."""
        if now - self.last_look > self.counted:
            self.gaps.append((self.last_look, now))
        self.last_look = now

    def since(self, start: float) -> float:
        """The seconds since `start` that do not count."""
        return sum(max(0.0, end - max(begin, start) - self.counted) for begin, end in self.gaps)


class RemoteWorker(Worker):
    """The parts of a worker that only make sense in a process of its own."""

    # The envs that the factories brought along, by their id in the parent.
    inherited: dict[int, Any]

    def is_envs_fault(self, error: BaseException) -> bool:
        return not isinstance(error, Stop | SystemExit)  # Ctrl-C does not reach a worker

    def remedy(self, error: BaseException) -> str:
        terminal = isinstance(error, bdb.BdbQuit | EOFError | termios.error) or (
            isinstance(error, OSError) and error.errno in (EIO, ENOTTY)
        )
        advice = "If it needs the terminal, as a debugger does, use backend='serial' (--vec serial)"
        return f". A worker has no input. {advice}" if terminal else ""

    def deserialize_and_run(self, serialized: bytes) -> Message | None:
        try:
            command = pickle.loads(serialized)
        except Exception as error:
            return Failure(InputError(f"a worker could not load the arguments: {error!r}"))
        return self.run([command])

    def unpack_and_build(
        self, inheritance: Inheritance, packed: bytes, registry: Sequence[bytes]
    ) -> Message | None:
        inheritance.adopt()
        become_worker()
        # Ray sets this to a debugger of its own, which would wait for a connection.
        if os.environ.get("PYTHONBREAKPOINT", "").partition(".")[0] in ("", "ray"):
            sys.breakpointhook = _refuse_breakpoint
        self.current_env[0] = 0
        factories, self.inherited = shipping.unpack_factories(packed)
        shipping.install_registry(registry)
        if self.settings.drop_in and len(factories) > 1:
            factories = [own_factory(factory) for factory in factories]
        answer = self.build(factories)
        gc.freeze()  # what has been imported and built stays, so gc need not scan it
        return answer

    def address_of(self, env: object) -> tuple[int, int]:
        for address, instance in self.inherited.items():
            if instance is env:
                return _PARENT, address
        return self.index + 1, id(env)

    def reset(
        self, seeds: Mapping[int, int | None], options: Mapping[int, dict[str, Any]]
    ) -> bytes | None:
        given = [(env, seed) for env, seed in seeds.items() if seed is not None]
        # The global generators are shared, so a reset of only some envs leaves them alone.
        if given and len(seeds) == len(self.envs):
            words = np.random.SeedSequence(given[0]).generate_state(3).tolist()
            np.random.seed(words[0])
            random.seed(words[1])
            if torch := sys.modules.get("torch"):
                torch.manual_seed(words[2])
        return super().reset(seeds, options)


def _refuse_breakpoint(*_: Any, **__: Any) -> NoReturn:
    raise bdb.BdbQuit("breakpoint()")


def exit_now(error: BaseException) -> NoReturn:
    """End the process as `error` would, but without waiting for the threads that envs started."""
    code = error.code if isinstance(error, SystemExit) else 1
    try:
        if not isinstance(error, SystemExit):
            traceback.print_exception(error)
        elif not isinstance(code, int | None):
            print(code, file=sys.stderr)
        sys.stdout.flush()
    finally:
        os._exit(code % 256 if isinstance(code, int) else int(code is not None))


def warn_unclosed(envs: Sequence[int], close_timeout: float) -> None:
    if envs:
        warnings.warn(
            f"envs {list(envs)} were killed before they had closed, so what they save may be "
            f"lost: a worker was stuck, or a close took over close_timeout={close_timeout:g}",
            RuntimeWarning,
            stacklevel=2,
        )


def encode(message: Message) -> bytes:
    if isinstance(message, bytes):
        return _INFOS + message
    try:
        return _PICKLED + dumps(message)
    except Exception as error:
        assert isinstance(message, Answer)
        failure = CallError(f"the result cannot be pickled, so it cannot leave its worker: {error}")
        return _PICKLED + dumps(Failure(failure))


def decode(data: bytes, worker: int) -> Message:
    if data[:1] == _INFOS:
        return data[1:]
    try:
        return pickle.loads(data[1:])  # type: ignore[no-any-return]
    except Exception as error:
        return Failure(CallError(f"worker {worker}'s result cannot be loaded here: {error!r}"))


def worker_name(plan: Plan, worker: int) -> str:
    envs = plan.envs_of(worker)
    if len(envs) == 1:
        return f"worker {worker} (env {envs[0]})"
    return f"worker {worker} (envs {envs[0]} to {envs[-1]})"


def import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]
