"""`make`: from its arguments to a running engine."""

import contextlib
import importlib.util
import math
import numbers
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from vecenv.adapters.base import DropIn
from vecenv.adapters.factories import Factory, env_factories, resolve, with_wrappers
from vecenv.adapters.native import NativeAdapter
from vecenv.backends.process.backend import Multiprocessing
from vecenv.backends.protocol import Backend, Command, Settings
from vecenv.backends.remote import RemoteBackend
from vecenv.backends.serial import Serial
from vecenv.backends.worker import Built, shared_instance
from vecenv.engine.core import Engine
from vecenv.engine.pool import Pool, ProcessPool, ask
from vecenv.engine.restarts import RestartingPool
from vecenv.engine.vec_env import VecEnv
from vecenv.errors import InputError, suggest
from vecenv.machine import usable_cores, usable_memory
from vecenv.native import port_of
from vecenv.rows.infos import Summarise
from vecenv.rows.plan import Plan, split
from vecenv.rows.spaces import MAX_ITEMS
from vecenv.validation import describe, require_int

BACKENDS = ("multiprocessing", "serial", "ray")
MAX_TEXT_BYTES = 1 << 24
CLOSE_TIMEOUT = 60
_COMPILE_SECONDS = 300  # on top of `timeout`, for a JitEnv
_LARGEST_MAX_ITEMS = 1 << 20
PROCESS_BYTES = 20 << 20  # the least that an interpreter with NumPy and Gymnasium keeps to itself


def make(
    env: str | Factory | Sequence[str | Factory],
    num_envs: int | None = None,
    *,
    backend: str = "multiprocessing",
    num_workers: int | None = None,
    batch_size: int | None = None,
    env_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    drop_keys: Iterable[Hashable] = (),
    text_bytes: int = 256,
    info_keys: Iterable[Hashable] | None = None,
    copy: bool = True,
    timeout: float | None = None,
    max_restarts: int = 0,
    native: bool = False,
    close_timeout: float = CLOSE_TIMEOUT,
    max_items: int = MAX_ITEMS,
    wrappers: Sequence[Callable[..., Any]] = (),
) -> VecEnv:
    """Start an engine. Close it when done, or use it in a `with` statement.

    Args:
        env: A Gymnasium id, "module:name", a factory, or a list of those, one for each env. A
            factory may return a PettingZoo env or a vector env, which has a row for each agent or
            member.
        num_envs: How many envs; by default the list's length, or 1.
        backend: "multiprocessing", "serial" or "ray".
        num_workers: At most this many. By default fitted to the cores and to `batch_size`.
        batch_size: Envs in each batch. Fewer than `num_envs` makes a first-ready pool.
        env_kwargs: Keyword arguments for the factory: one dict, or one for each env. Each env gets
            its own copy of the values.
        drop_keys: Observation keys to leave out; a nested one as a tuple path.
        text_bytes: The width of a string whose space states no length.
        info_keys: Deliver only these keys of each info. None delivers all.
        copy: False returns views of the block, valid until the next send, step or reset.
        timeout: Seconds that a worker may take to answer. The serial backend refuses it.
        max_restarts: How many dead or timed-out workers to replace, in all.
        native: Run the C port of this id in place of the Python env.
        close_timeout: Seconds that each env's `close` may take before its worker is killed.
        max_items: The most items of a Sequence observation, and the most nodes and the most edges
            of a Graph. More is an error.
        wrappers: Applied to each env in order; `functools.partial` gives one keywords. A native
            port takes only those that it reproduces.

    Returns:
        The engine, with its envs built but not yet reset.

    Raises:
        InputError: An argument or a space cannot be used, or the envs' spaces differ.
        WorkerError: An env's constructor raised, or a worker died while starting.
    """
    engine = start(
        _factories_of(env, num_envs, env_kwargs, native, wrappers),
        backend=backend,
        num_workers=num_workers,
        batch_size=batch_size,
        drop_keys=drop_keys,
        text_bytes=text_bytes,
        info_keys=info_keys,
        copy=copy,
        timeout=timeout,
        max_restarts=max_restarts,
        close_timeout=close_timeout,
        max_items=max_items,
    )
    return VecEnv(engine)


def make_with(env: Any, arguments: Mapping[str, Any]) -> VecEnv:
    """`make`, with any arguments of `start` too. All those that `start` needs must be given."""
    rest = dict(arguments)
    factories = _factories_of(env, rest.pop("num_envs"), rest.pop("env_kwargs"), rest.pop("native"))
    return VecEnv(start(factories, **rest))


def _factories_of(
    env: Any, num_envs: int | None, env_kwargs: Any, native: bool, wrappers: Any = ()
) -> list[Callable[[], Any]]:
    """One factory for each env, from these arguments of `make`."""

    def resolver(entry: Any) -> Factory:
        factory = with_wrappers(resolve(entry), wrappers)
        return port_of(factory) if native else factory

    return env_factories(env, num_envs, env_kwargs, resolver)


def start(
    factories: Sequence[Callable[[], Any]],
    *,
    backend: str,
    num_workers: int | None,
    text_bytes: int,
    copy: bool,
    timeout: float | None,
    batch_size: int | None = None,
    drop_keys: Iterable[Hashable] = (),
    info_keys: Iterable[Hashable] | None = None,
    max_restarts: int = 0,
    close_timeout: float = CLOSE_TIMEOUT,
    max_items: int = MAX_ITEMS,
    teams: Sequence[str] = (),
    summarise: Summarise | None = None,
    drop_in: DropIn | None = None,
    meanwhile: Callable[[], object] | None = None,
) -> Engine:
    """`make`, from one factory for each env to the inner interface.

    `meanwhile` is called while the workers start and build their envs.
    """
    if backend not in BACKENDS:
        raise InputError(
            f"backend must be one of {BACKENDS}, got {backend!r}.{suggest(backend, BACKENDS)}"
        )
    _check_timeout(timeout, backend)
    max_restarts = require_int("max_restarts", max_restarts, 0)
    paths = (key if isinstance(key, tuple) else (key,) for key in _keys("drop_keys", drop_keys))
    plan_for = partial(split, len(factories), num_workers, batch_size)
    settings = Settings(
        plan=plan_for(usable_cores()),
        drop_keys=tuple(dict.fromkeys(paths)),
        text_bytes=require_int("text_bytes", text_bytes, high=MAX_TEXT_BYTES),
        info_keys=None if info_keys is None else _keys("info_keys", info_keys),
        summarise=summarise,
        drop_in=drop_in,
        close_timeout=_seconds("close_timeout", close_timeout),
        max_items=require_int("max_items", max_items, high=_LARGEST_MAX_ITEMS),
        teams=tuple(teams),
    )
    runner: Backend
    if backend == "serial":
        runner = Serial(settings)
    elif backend == "multiprocessing":
        _check_process_count(settings.plan, chosen=num_workers is not None)
        runner = Multiprocessing(settings, timeout)
    else:
        if importlib.util.find_spec("ray") is None:
            raise InputError("backend='ray' needs a package: pip install ray")
        from vecenv.backends.ray.backend import Ray

        runner = Ray(lambda cores: replace(settings, plan=plan_for(cores)), timeout)
    try:
        return _start_workers(runner, factories, copy, max_restarts, meanwhile)
    except BaseException:
        runner.close()
        raise


def _start_workers(
    backend: Backend,
    factories: Sequence[Callable[[], Any]],
    copy: bool,
    max_restarts: int,
    meanwhile: Callable[[], object] | None,
) -> Engine:
    """The parent builds no env: workers report their spaces, and then get the block."""
    plan = backend.settings.plan
    workers = range(plan.num_workers)
    builds = [backend.build_command([factories[env] for env in plan.envs_of(w)]) for w in workers]
    built: list[Built] = ask(backend, [[command] for command in builds], meanwhile=meanwhile)
    _require_distinct(built)
    spec = built[0].spec
    block = backend.allocate(spec)
    bind = backend.serialize(Command("bind", (spec, built[0].adapter_name)))
    with contextlib.ExitStack() as stack:
        if isinstance(backend, RemoteBackend) and any(report.compiles for report in built):
            stack.enter_context(backend.allowing(_COMPILE_SECONDS))
        ask(backend, [[bind]] * plan.num_workers)
    pool: Pool
    if max_restarts and backend.remote:
        setup = [(build, bind) for build in builds]
        pool = RestartingPool(backend, block, copy, setup, max_restarts)
    elif isinstance(backend, Multiprocessing):
        pool = ProcessPool(backend, block, copy)
    else:
        pool = Pool(backend, block, copy)
    return Engine(pool, spec, is_native=built[0].adapter_name == NativeAdapter.__name__)


def _require_distinct(built: Sequence[Built]) -> None:
    seen: dict[tuple[int, int], int] = {}
    for report in built:
        for address, env in report.addresses.items():
            if seen.setdefault(address, env) != env:
                raise InputError(f"env {env}: {shared_instance(seen[address])}")


def _keys(name: str, keys: Any) -> tuple[Hashable, ...]:
    if isinstance(keys, str):
        return (keys,)
    if isinstance(keys, Iterable):
        listed = tuple(keys)
        if all(isinstance(key, Hashable) and key != () for key in listed):
            return listed
    raise InputError(f"{name} must be a list of keys, got {describe(keys)}")


def _check_timeout(timeout: Any, backend: str) -> None:
    if timeout is None:
        return
    _seconds("timeout", timeout, or_else=" or None")
    if backend == "serial":
        raise InputError(
            "timeout needs backend='multiprocessing': the serial backend cannot interrupt an env"
        )


def _seconds(name: str, value: Any, or_else: str = "") -> float:
    if not isinstance(value, numbers.Real) or not 0 < float(value) <= math.inf:
        raise InputError(f"{name} must be a positive number of seconds{or_else}, got {value!r}")
    return float(value)


def _check_process_count(plan: Plan, chosen: bool) -> None:
    """Refuse more processes than fit in memory, and warn of many that the user has not `chosen`.

    A pool's workers must be equal, so sizes with no common factor need a process for each env.
    """
    count, cores = plan.num_workers, usable_cores()
    needed, memory = count * PROCESS_BYTES, usable_memory()
    cost = f"{count:,} worker processes, which take at least {needed / 2**30:,.1f} GiB"
    remedy = "Use fewer workers"
    if not chosen:
        cost = f"num_envs={plan.num_envs} with batch_size={plan.batch_size} needs {cost}"
        remedy = "Choose a batch_size that is a simple fraction of num_envs, such as a half"
    if needed > memory:
        raise InputError(f"{cost}, but there are {memory / 2**30:,.1f} GiB. {remedy}")
    if not chosen and count > max(32, 4 * cores):
        warnings.warn(f"{cost}, on {cores} cores. {remedy}", RuntimeWarning, stacklevel=4)
