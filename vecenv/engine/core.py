"""The engine behind a VecEnv: it checks arguments and the order of calls, and owns its workers.

`Engine` is also the inner interface, on which the drop-ins, the tools and the trainer are built.
"""

import contextlib
import enum
import itertools
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from vecenv.adapters import attributes
from vecenv.adapters.native import NativeAdapter
from vecenv.backends.protocol import Backend, Command
from vecenv.backends.serial import Serial
from vecenv.engine.action_writer import action_writers
from vecenv.engine.batches import Workers
from vecenv.engine.pool import DeadlineError, Pool, Reset
from vecenv.engine.snapshots import Snapshots
from vecenv.errors import CallError, InputError, StateError, WorkerError
from vecenv.rows.batch import Batch
from vecenv.rows.recycling import keep_spare_memory
from vecenv.rows.spec import EnvKind, SpaceSpec
from vecenv.validation import describe, require_int


class State(enum.Enum):
    """Where the engine is in the order of calls.

        NEW ── reset ──▶ IN_FLIGHT ── recv ──▶ DELIVERED ── send or reset ──▶ IN_FLIGHT

    It is INTERRUPTED during each call, and stays so if Ctrl-C ends one; a full reset recovers.
    FAILED follows a WorkerError, and FORKED is the state of a child process's copy.
    """

    NEW = enum.auto()
    IN_FLIGHT = enum.auto()
    DELIVERED = enum.auto()
    INTERRUPTED = enum.auto()
    FAILED = enum.auto()
    CLOSED = enum.auto()
    FORKED = enum.auto()


# For send and recv: looking a member up on its enum is slow in Python 3.11.
_IN_FLIGHT, _DELIVERED, _INTERRUPTED = State.IN_FLIGHT, State.DELIVERED, State.INTERRUPTED

_ADVICE = {
    State.NEW: "the envs have not been reset: call reset() or async_reset() first",
    State.IN_FLIGHT: "a batch is on its way: call recv() first",
    State.DELIVERED: "the last batch has had no actions: call send(actions) first",
    State.INTERRUPTED: "an earlier call was interrupted: call reset() to go on, or close()",
    State.FAILED: "the engine has failed: call close(), and make() a new one",
    State.CLOSED: "the engine is closed: make() a new one",
    State.FORKED: (
        "the engine belongs to the process that made it: make() a new one in this process"
    ),
}


class Engine:
    """VecEnv documents the methods that it shares with this."""

    def __init__(self, pool: Pool, spec: SpaceSpec, is_native: bool) -> None:
        self.spec = spec  # an env's agents, spaces and their layouts
        self.is_native = is_native  # its envs are C ports or JitEnvs
        self.plan = pool.plan
        self.pool = pool
        self.state = State.NEW
        block, drop_in = pool.block, pool.backend.settings.drop_in is not None
        self.write_actions, self.c_writer = action_writers(
            spec, block.rows, block.rows_per_worker, drop_in
        )
        self._workers: Workers = ()  # those of the last batch
        self._snapshots: Snapshots | None = None
        self._failure: WorkerError | None = None
        self._free_spare_memory = keep_spare_memory(self, block.rows)
        self._finalizer = weakref.finalize(self, _close_backend, pool.backend, os.getpid())
        if pool.backend.remote:
            _WITH_REMOTE_WORKERS.add(self)

    def async_reset(self, seed: Any = None, options: Any = None, env_ids: Any = None) -> None:
        allowed = [State.IN_FLIGHT, State.DELIVERED]
        if env_ids is None:
            allowed += [State.NEW, State.INTERRUPTED]
        if self.state not in allowed:
            raise self.refusal("reset" if env_ids is None else "reset(env_ids=...)")
        chosen = _envs_to_reset(env_ids, self.plan.num_envs)
        members = self.spec.agents_per_env if self.spec.kind is EnvKind.VECTOR else 1
        resets = self.pool.prepare_reset(
            _seeds_by_env(seed, chosen, members), _options_by_env(options, chosen)
        )
        with self._guard(then=State.IN_FLIGHT):
            self.pool.reset(resets)

    def skip_reset(self) -> None:
        """Let new envs be stepped as their factories left them."""
        with self._guard(then=State.IN_FLIGHT):
            self.pool.reset(dict.fromkeys(self.pool.all_workers, Reset({}, Command("skip_reset"))))
        self.recv()

    def send(self, actions: Any) -> None:
        if self.state is not _DELIVERED:
            raise self.refusal("send or step")
        if exchange := self.pool.exchange:  # C checks, writes and sends them, or declines
            self.state = _INTERRUPTED
            if exchange.send(self.c_writer, actions, self._workers):
                self.state = _IN_FLIGHT
                return
            self.state = _DELIVERED
        self.write_actions(actions, self._workers)
        self.state = _INTERRUPTED
        self.pool.step(self._workers)
        self.state = _IN_FLIGHT

    def recv(self) -> Batch:
        if self.state is not _IN_FLIGHT:
            raise self.refusal("recv")
        # _guard, written out: a context manager would cost as much as the rest of a cheap step.
        self.state = _INTERRUPTED
        try:
            batch, self._workers = self.pool.recv()
        except WorkerError as error:
            self._fail(error)
            raise
        self.state = _DELIVERED
        return batch

    def wait_for_batch(self, seconds: float) -> None:
        """Wait until a batch is ready, or raise DeadlineError with the batch still on its way."""
        if self.state is State.IN_FLIGHT:
            with self._guard(then=State.IN_FLIGHT):
                arrived = self.pool.wait_for_batch(seconds)
            if not arrived:
                raise DeadlineError(seconds)

    def wait_for_all(self) -> None:
        """Wait until no worker is busy. Their results are kept for `recv`."""
        with self._guard(then=self.state):
            self.pool.wait_for_all()

    def apply(
        self,
        function: Callable[..., Any],
        arguments: Mapping[int, tuple[Any, ...]],
        seconds: float | None = None,
    ) -> tuple[Any, ...]:
        """`function(env, *arguments[i])` for each env i that has an entry, in the envs' order.

        After `seconds` it raises DeadlineError, and the engine then needs a reset.
        """
        if self.state not in (State.NEW, State.IN_FLIGHT, State.DELIVERED):
            raise self.refusal(function.__name__)
        lasting = function in (attributes.set_attr, attributes.set_in_layer)
        commands = [
            self.pool.backend.serialize(Command("apply", (function, share)), lasting)
            for share in self.plan.shares(arguments)
        ]
        with self._asking_workers():
            answers = self.pool.call(commands, seconds)
        if function is attributes.set_attr and arguments:
            name, _ = next(iter(arguments.values()))
            self.pool.remember_attribute(name, commands)
        return tuple(result for answer in answers for result in answer)

    def snapshot(self) -> dict[str, Any]:
        self._require_native("snapshot")
        if self.state is not State.DELIVERED:
            raise self.refusal("snapshot")
        with self._asking_workers():
            return self._get_snapshots().take(self._workers)

    def async_restore(self, snapshot: Any) -> None:
        """`recv` then gives the batch that was the last when the snapshot was taken."""
        self._require_native("restore")
        if self.state not in (State.NEW, State.IN_FLIGHT, State.DELIVERED, State.INTERRUPTED):
            raise self.refusal("restore")
        with self._asking_workers():
            restore = self._get_snapshots().prepare_restore(snapshot)
        with self._guard(then=State.IN_FLIGHT):
            self.pool.restore(restore)

    def _require_native(self, call: str) -> None:
        if not self.is_native:
            raise InputError(
                f"{call} needs native envs or a JitEnv, as only their state is known. "
                "Make the envs with native=True, if they have a port"
            )

    def _get_snapshots(self) -> Snapshots:
        self._snapshots = self._snapshots or Snapshots(self.pool)
        return self._snapshots

    def native_envs(self) -> NativeAdapter | None:
        """The envs' adapter, if they are native and one worker in this process has them all.

        Whoever holds the last batch may then step them in the block, in place of `send` and `recv`.
        """
        backend = self.pool.backend
        if not isinstance(backend, Serial) or len(backend.workers) > 1:
            return None
        adapter = backend.workers[0].adapter
        return adapter if isinstance(adapter, NativeAdapter) else None

    def close(self) -> None:
        self.state = State.CLOSED
        for name in ("pool", "write_actions", "c_writer", "_snapshots"):  # these hold the block
            vars(self).pop(name, None)
        self._free_spare_memory()
        self._finalizer()

    def refusal(self, call: str) -> Exception:
        """The error for a call that the present state does not allow."""
        message = f"{call}: {_ADVICE[self.state]}"
        if self.state is State.FAILED and self._failure:
            return WorkerError(f"{message}. Earlier, {self._failure}", self._failure.env_index)
        return StateError(message)

    @contextlib.contextmanager
    def _guard(self, then: State) -> Iterator[None]:
        """The state is INTERRUPTED until the work ends, and `then` if it ends without an error."""
        self.state = State.INTERRUPTED
        try:
            yield
        except WorkerError as error:
            self._fail(error)
            raise
        self.state = then

    @contextlib.contextmanager
    def _asking_workers(self) -> Iterator[None]:
        """Around a question for idle workers. If it is refused, the engine stays as it was."""
        state = self.state
        try:
            with self._guard(then=state):
                self.pool.wait_for_all()
                yield
        except (CallError, InputError):
            self.state = state
            raise

    def _fail(self, error: WorkerError) -> None:
        self.state = State.FAILED
        # Not the error itself, whose traceback would keep this engine from being collected.
        self._failure = WorkerError(str(error).partition("\n")[0], error.env_index)


def _envs_to_reset(env_ids: Any, num_envs: int) -> list[int]:
    if env_ids is None:
        return list(range(num_envs))
    if np.ndim(env_ids) != 1:
        raise InputError(f"env_ids must be a list of env numbers, got {describe(env_ids)}")
    chosen = [require_int("each of env_ids", env, 0, num_envs - 1) for env in env_ids]
    if len(set(chosen)) != len(chosen):
        raise InputError(f"env_ids names an env twice: {chosen}")
    return chosen


def _seeds_by_env(seed: Any, envs: Sequence[int], members: int) -> dict[int, int | None]:
    """A vector env seeds its `members` with consecutive numbers."""
    if seed is None:
        return dict.fromkeys(envs)
    if np.ndim(seed) == 0:
        base = require_int("seed", seed, 0)
        return {env: base + env * members for env in envs}
    if len(seed) != len(envs):
        raise InputError(f"seed has {len(seed)} entries, but {len(envs)} envs are to be reset")
    seeds = [None if entry is None else require_int("seed", entry, 0) for entry in seed]
    for low, high in itertools.pairwise(sorted({entry for entry in seeds if entry is not None})):
        if high - low < members:
            raise InputError(
                f"with the seeds {low} and {high}, members of two vector envs would share a seed: "
                f"each has {members}, so keep their seeds that far apart, or pass one number"
            )
    return dict(zip(envs, seeds, strict=True))


def _options_by_env(options: Any, envs: Sequence[int]) -> dict[int, dict[str, Any]]:
    each = options if isinstance(options, list | tuple) else [options] * len(envs)
    if len(each) != len(envs) or not all(x is None or isinstance(x, Mapping) for x in each):
        raise InputError(
            f"options must be a dict, or a list of {len(envs)} of them, got {describe(options)}"
        )
    return {env: dict(given) for env, given in zip(envs, each, strict=True) if given is not None}


def _close_backend(backend: Backend, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        backend.close()


def _mark_forked() -> None:
    for engine in _WITH_REMOTE_WORKERS:
        engine.state = State.FORKED


# A forked copy of an engine would give commands to its parent's workers.
_WITH_REMOTE_WORKERS: weakref.WeakSet[Engine] = weakref.WeakSet()
os.register_at_fork(after_in_child=_mark_forked)
