"""What the process and Ray backends share: their worker, and the encoding of its messages."""

import gc
import os
import pickle
import random
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import cloudpickle
import numpy as np

from vecenv.backends import shipping
from vecenv.backends.protocol import Answer, Command, Failure, Message
from vecenv.backends.worker import Worker
from vecenv.errors import CallError, InputError
from vecenv.rows.infos import dumps
from vecenv.rows.plan import Plan

_INFOS, _PICKLED = b"i", b"p"  # a reply's first byte
_PARENT = 0
# Added to `timeout` for each env's construction, since imports alone can take seconds.
STARTUP_SECONDS = 5.0
# How long a worker has to close its envs when asked, and then when sent SIGTERM.
GRACE_SECONDS = (2.0, 1.0)


class RemoteBackend:
    remote = True

    @cached_property
    def registry(self) -> list[bytes]:
        return shipping.pack_registry()

    def build_command(self, factories: Sequence[Callable[[], Any]]) -> Command:
        return Command("unpack_and_build", (shipping.pack_factories(factories), self.registry))

    def serialize(self, command: Command) -> Command:
        try:
            return Command("deserialize_and_run", (cloudpickle.dumps(command),))
        except Exception as error:
            raise InputError(f"{command.method}: an argument cannot be pickled: {error}") from error


class RemoteWorker(Worker):
    """The parts of a worker that only make sense in a process of its own."""

    def deserialize_and_run(self, serialized: bytes) -> Message | None:
        try:
            command = pickle.loads(serialized)
        except Exception as error:
            return Failure(InputError(f"a worker could not load the arguments: {error!r}"))
        return self.run([command])

    def unpack_and_build(self, factories: bytes, registry: Sequence[bytes]) -> Message | None:
        # Importing an env's package registers again what the parent has sent.
        warnings.filterwarnings("ignore", message=".*Overriding environment")
        self.current_env[0] = 0
        built, self.inherited = shipping.unpack_factories(factories)
        shipping.install_registry(registry)
        answer = self.build(built)
        gc.freeze()  # what has been imported and built stays, so the collector need not scan it
        return answer

    def identify(self, env: object) -> tuple[int, int]:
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
    return f"worker {worker} (env{f's {envs[0]} to' if len(envs) > 1 else ''} {envs[-1]})"


def import_path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path]
