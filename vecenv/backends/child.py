"""A worker process: the worker, plus a loop that waits."""

import os
import pickle
import random
import signal
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from vecenv import _C
from vecenv.backends import mailbox, shipping
from vecenv.backends.protocol import Answer, Failure, Mail, Order, Settings
from vecenv.backends.worker import Worker, dumps
from vecenv.errors import CallError, InputError

INFOS, PICKLED = b"i", b"p"  # a reply's first byte
STARTING = -1  # a worker's current env before it has begun to build any
_CACHE_LINE = 64


@dataclass(frozen=True)
class Wiring:
    """What a worker process is started with. Its first five fields are descriptors."""

    control: int
    block: int
    mailbox: int
    bell: int
    parent_bell: int
    index: int
    parent_pid: int
    spin_ns: int
    cores: int
    crowded: bool

    @property
    def descriptors(self) -> tuple[int, ...]:
        return self.control, self.block, self.mailbox, self.bell, self.parent_bell


def control_bytes(num_workers: int) -> int:
    return _C.control_bytes(num_workers) + num_workers * _CACHE_LINE


def current_env(control: NDArray[np.uint8], worker: int) -> NDArray[np.int64]:
    """Where a worker says which env it is in, so that the parent can name one that hangs."""
    start = len(control) - (worker + 1) * _CACHE_LINE
    return control[start : start + 8].view(np.int64)


class _Terminated(BaseException):
    """SIGTERM, raised so that it unwinds a stuck env and the others are still closed."""


class _ProcessWorker(Worker):
    """The parts of a worker that only make sense in a process of its own."""

    def thaw(self, frozen: bytes) -> Mail | None:
        try:
            order = pickle.loads(frozen)
        except Exception as error:
            return Failure(InputError(f"a worker could not load the arguments: {error!r}"))
        return self.run([order])

    def unpack_and_build(self, factories: bytes, registry: Sequence[bytes]) -> Mail | None:
        # Importing an env's package registers again what the parent has sent.
        warnings.filterwarnings("ignore", message=".*Overriding environment")
        self.current_env[0] = 0
        built, self.inherited = shipping.unpack_factories(factories)
        shipping.install_registry(registry)
        return self.build(built)

    def identify(self, env: object) -> tuple[int, int]:
        for address, instance in self.inherited.items():
            if instance is env:
                return os.getppid(), address
        return super().identify(env)

    def reset(
        self, seeds: Mapping[int, int | None], options: dict[str, Any] | None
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


def main(*arguments: int) -> None:
    wiring = Wiring(*arguments)  # type: ignore[arg-type]
    _C.start_watchdog(wiring.parent_pid)
    for fd in wiring.descriptors:
        os.set_inheritable(fd, False)
    control = _C.map_file(wiring.control)
    spoke = _C.Spoke(
        control,
        wiring.index,
        wiring.bell,
        wiring.parent_bell,
        wiring.spin_ns,
        wiring.cores,
        wiring.crowded,
    )
    if (length := spoke.wait()) < 0:
        return
    settings: Settings
    settings, orders = pickle.loads(mailbox.read(wiring.mailbox, length))
    worker = _ProcessWorker(
        wiring.index,
        settings,
        lambda: _C.map_file(wiring.block),
        current_env(control, wiring.index),
    )
    pid = os.getpid()
    signal.signal(signal.SIGTERM, _terminate)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    terminated = False
    try:
        _serve(worker, spoke, wiring.mailbox, orders)
    except _Terminated:
        terminated = True
    finally:
        if os.getpid() == pid:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            worker.close()
    if os.getppid() != wiring.parent_pid:
        os.killpg(pid, signal.SIGKILL)  # nobody else is left to end the envs' children
    if terminated:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


def _serve(worker: Worker, spoke: _C.Spoke, box: int, orders: Sequence[Order]) -> None:
    wait, reply, step = spoke.wait, spoke.reply, worker.step
    mail = worker.run(orders)
    while True:
        if mail is None:
            reply(0, False)
        else:
            reply(mailbox.write(box, _encode(mail)), type(mail) is Failure)
        length = wait()
        if length < 0:
            return
        mail = worker.run(pickle.loads(mailbox.read(box, length))[1]) if length else step()


def _encode(mail: Mail) -> bytes:
    if isinstance(mail, bytes):
        return INFOS + mail
    try:
        return PICKLED + dumps(mail)
    except Exception as error:
        assert isinstance(mail, Answer)
        failure = CallError(f"the result cannot be pickled, so it cannot leave its worker: {error}")
        return PICKLED + dumps(Failure(failure))


def _terminate(*_: object) -> NoReturn:
    raise _Terminated
