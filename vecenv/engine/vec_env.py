"""The public face of the engine: checks arguments and the order of calls, and owns its end."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from vecenv.adapters import attributes
from vecenv.backends.protocol import Backend, Command
from vecenv.engine.action_writer import action_writer
from vecenv.engine.pool import Pool, ask
from vecenv.errors import CallError, InputError, StateError, WaitTimeoutError, WorkerError
from vecenv.rows.batch import Batch
from vecenv.rows.block import Buffers
from vecenv.rows.spaces import Space
from vecenv.rows.spec import SpaceSpec
from vecenv.validation import describe, require_int

Options = Mapping[str, Any] | None

# An engine's state is what it tells a call that is not allowed in it.
_NEW = "the envs have not been reset: call reset() or async_reset() first"
_IN_FLIGHT = "a batch is on its way: call recv() first"
_DELIVERED = "the last batch has had no actions: call send(actions) first"
_INTERRUPTED = "an earlier call was interrupted: call reset() to go on, or close()"
_FAILED = "the engine has failed: call close(), and make() a new one"
_CLOSED = "the engine is closed: make() a new one"
_FORKED = "the engine belongs to the process that made it: make() a new one in this process"


class VecEnv:
    """Many envs stepped as one. Made by `vecenv.make`; use it from one thread at a time."""

    num_envs: int
    num_workers: int
    num_agents: int
    """All the rows."""
    agents_per_worker: int
    agents_per_batch: int
    single_observation_space: Space
    """One agent's, less `drop_keys`."""
    single_action_space: Space

    def __init__(self, pool: Pool, spec: SpaceSpec, buffers: Buffers) -> None:
        plan, per_env = pool.plan, spec.agents_per_env
        self.num_envs = plan.num_envs
        self.num_workers = plan.num_workers
        self.num_agents = plan.num_envs * per_env
        self.agents_per_worker = plan.envs_per_worker * per_env
        self.agents_per_batch = plan.batch_size * per_env
        self.single_observation_space = spec.observation_space
        self.single_action_space = spec.action_space
        self._spec = spec
        self._pool = pool
        self._buffers = buffers
        self._write_actions = action_writer(spec, pool.rows, self.agents_per_worker)
        self._workers: tuple[int, ...] = ()  # those of the last batch
        self._state = _NEW
        self._failure: WorkerError | None = None
        self._finalizer = weakref.finalize(self, _close_backend, pool.backend, os.getpid())
        if pool.backend.remote:
            _WITH_REMOTE_WORKERS.add(self)

    @property
    def buffers(self) -> Buffers:
        """The shared block: `buffers.obs` has the shape (workers, agents_per_worker, *obs)."""
        if self._state is _CLOSED:
            raise self._refusal("buffers")
        return self._buffers

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: Options | Sequence[Options] = None,
        env_ids: Sequence[int] | None = None,
    ) -> Batch:
        """`async_reset`, then `recv`."""
        self.async_reset(seed=seed, options=options, env_ids=env_ids)
        return self.recv()

    def async_reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: Options | Sequence[Options] = None,
        env_ids: Sequence[int] | None = None,
    ) -> None:
        """Start to reset every env, or those in `env_ids`, once any steps in flight are done.

        Env i gets `seed + i`. A list of seeds, or of options, has an entry for each env that is
        reset. The other envs keep their observations, and act next in the batches that follow.
        """
        allowed = (_IN_FLIGHT, _DELIVERED) + ((_NEW, _INTERRUPTED) if env_ids is None else ())
        if self._state not in allowed:
            raise self._refusal("reset" if env_ids is None else "reset(env_ids=...)")
        chosen = self._chosen(env_ids)
        shares = self._pool.plan_reset(_seeds(seed, chosen), _options(options, chosen))
        with self._guard():
            self._pool.reset(shares)
        self._state = _IN_FLIGHT

    def step(self, actions: Any) -> Batch:
        """`send`, then `recv`."""
        self.send(actions)
        return self.recv()

    def send(self, actions: Any) -> None:
        """Start a step for the rows of the last batch, and return at once."""
        if self._state is not _DELIVERED:
            raise self._refusal("send or step")
        self._write_actions(actions, self._workers)
        self._state = _INTERRUPTED
        self._pool.step(self._workers)
        self._state = _IN_FLIGHT

    def recv(self) -> Batch:
        """Wait for the first `batch_size` envs that are ready."""
        if self._state is not _IN_FLIGHT:
            raise self._refusal("recv")
        # _guard, written out: a context manager would cost as much as the rest of a cheap step.
        self._state = _INTERRUPTED
        try:
            batch, self._workers = self._pool.recv()
        except WorkerError as error:
            self._fail(error)
            raise
        self._state = _DELIVERED
        return batch

    def unpack(self, obs: NDArray[Any]) -> Any:
        """Views of `obs` nested like the space, without copying. Strings come as UTF-8 bytes."""
        return self._spec.obs.unpack(obs)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Call a method of every env; an attribute that is not callable is just read."""
        attributes.require_callable_name(_named(name))
        return self._apply(
            attributes.call, dict.fromkeys(range(self.num_envs), (name, args, kwargs))
        )

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """Read an attribute of every env, from whichever wrapper has it."""
        return self._apply(
            attributes.get_attr, dict.fromkeys(range(self.num_envs), (_named(name),))
        )

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute where it is. A list or tuple gives one value for each env."""
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise InputError(
                f"set_attr({name!r}) got {len(values)} values for {self.num_envs} envs. "
                "To give every env the same list, pass [value] * num_envs"
            )
        self._apply(attributes.set_attr, {i: (_named(name), x) for i, x in enumerate(values)})

    def render(self) -> tuple[Any, ...]:
        """What each env's `render` returns."""
        return self.call("render")

    def close(self) -> None:
        """Close every env and end the workers. Views of the block stay readable."""
        self._state = _CLOSED
        for holds_the_block in ("_pool", "_buffers", "_write_actions"):
            vars(self).pop(holds_the_block, None)
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"VecEnv(num_envs={self.num_envs}, num_workers={self.num_workers})"

    def _apply(
        self,
        function: Callable[..., Any],
        arguments: Mapping[int, tuple[Any, ...]],
        seconds: float | None = None,
    ) -> tuple[Any, ...]:
        """`function(env, *arguments[its number])` for the envs that have an entry, in order."""
        state = self._state
        if state not in (_NEW, _IN_FLIGHT, _DELIVERED):
            raise self._refusal(function.__name__)
        pool = self._pool
        serialized = [
            pool.backend.serialize(Command("apply", (function, share)))
            for share in pool.plan.shares(arguments)
        ]
        try:
            with self._guard():
                pool.settle()
                answers = ask(
                    pool.backend, [[command] for command in serialized], pool.restarts, seconds
                )
        except (CallError, InputError):
            self._state = state
            raise
        self._state = state
        if pool.restarts and function is attributes.set_attr:
            pool.restarts.note_attribute(arguments[0][0], serialized)
        return tuple(result for answer in answers for result in answer)

    def _await_batch(self, seconds: float) -> None:
        """Wait until `recv` need not, or raise WaitTimeoutError with the batch still on its way."""
        if self._state is _IN_FLIGHT:
            with self._guard():
                arrived = self._pool.await_batch(seconds)
            self._state = _IN_FLIGHT
            if not arrived:
                raise WaitTimeoutError(f"the envs have not answered after {seconds:g} s")

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        """Around work that must not stop half way. The caller sets the state that follows it."""
        self._state = _INTERRUPTED
        try:
            yield
        except WorkerError as error:
            self._fail(error)
            raise

    def _fail(self, error: WorkerError) -> None:
        self._state = _FAILED
        # Not the error itself, whose traceback would keep this engine from being collected.
        self._failure = WorkerError(str(error).partition("\n")[0], error.env_index)

    def _refusal(self, what: str) -> Exception:
        if self._state is _FAILED and self._failure:
            return WorkerError(
                f"{what}: {_FAILED}. Earlier, {self._failure}", self._failure.env_index
            )
        return StateError(f"{what}: {self._state}")

    def _chosen(self, env_ids: Any) -> list[int]:
        if env_ids is None:
            return list(range(self.num_envs))
        if np.ndim(env_ids) != 1:
            raise InputError(f"env_ids must be a list of env numbers, got {describe(env_ids)}")
        chosen = [require_int("each of env_ids", env, 0, self.num_envs - 1) for env in env_ids]
        if len(set(chosen)) != len(chosen):
            raise InputError(f"env_ids names an env twice: {chosen}")
        return chosen


def _seeds(seed: Any, envs: Sequence[int]) -> dict[int, int | None]:
    if seed is None:
        return dict.fromkeys(envs)
    if np.ndim(seed) == 0:
        base = require_int("seed", seed, 0)
        return {env: base + env for env in envs}
    if len(seed) != len(envs):
        raise InputError(f"seed has {len(seed)} entries, but {len(envs)} envs are to be reset")
    return {
        e: None if s is None else require_int("seed", s, 0) for e, s in zip(envs, seed, strict=True)
    }


def _options(options: Any, envs: Sequence[int]) -> dict[int, dict[str, Any]]:
    each = options if isinstance(options, list | tuple) else [options] * len(envs)
    if len(each) != len(envs) or not all(x is None or isinstance(x, Mapping) for x in each):
        raise InputError(
            f"options must be a dict, or a list of {len(envs)} of them, got {describe(options)}"
        )
    return {env: dict(given) for env, given in zip(envs, each, strict=True) if given is not None}


def _named(name: Any) -> str:
    if not isinstance(name, str):
        raise InputError(f"the name must be a str, got {describe(name)}")
    return name


def _close_backend(backend: Backend, owner_pid: int) -> None:
    if os.getpid() == owner_pid:
        backend.close()


def _disown() -> None:
    for engine in _WITH_REMOTE_WORKERS:
        engine._state = _FORKED


# A forked copy of an engine would give commands to its parent's workers.
_WITH_REMOTE_WORKERS: weakref.WeakSet[VecEnv] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown)
