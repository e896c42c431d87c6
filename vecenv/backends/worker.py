"""A worker: some envs, their adapter and their slice of the block. Every backend runs this."""

import contextlib
import copy
import inspect
import sys
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecenv.adapters import adapter_for, attributes
from vecenv.adapters.agents import AgentsAdapter
from vecenv.adapters.arguments import own_copy
from vecenv.adapters.base import Adapter, Binding
from vecenv.adapters.drop_in import DropInAdapter
from vecenv.adapters.gymnasium import GymnasiumAdapter
from vecenv.adapters.native import NativeAdapter
from vecenv.adapters.ports import PortEnv, PortError, instance_of
from vecenv.adapters.states import STATE_KEY, state_space_of
from vecenv.backends.env_stream import EnvStream
from vecenv.backends.protocol import Answer, Command, Failure, Message, Settings
from vecenv.errors import (
    CallError,
    InputError,
    MissingAttributeError,
    VecEnvError,
    WorkerError,
    also_instance_of,
)
from vecenv.rows.block import Block, block_bytes
from vecenv.rows.dropping import paths_to_drop
from vecenv.rows.infos import info_writer
from vecenv.rows.spaces import Path
from vecenv.rows.spec import SpaceSpec, build_spec


class _SpacesDifferError(InputError):
    """Gymnasium raises a RuntimeError for this."""


class Built(NamedTuple):
    """What a worker reports once it has built its envs."""

    spec: SpaceSpec
    adapter_name: str
    addresses: dict[tuple[int, int], int]  # (process, id) -> env, to find an instance used twice
    compiles: bool  # binding it may compile a JitEnv, which takes a while


def shared_instance(other_env: int) -> str:
    return (
        f"its factory returned the same instance as that of env {other_env}. Build a new env in "
        "each call: `lambda: MyEnv()`, not `lambda: env`"
    )


class Worker:
    def __init__(
        self,
        index: int,
        settings: Settings,
        open_block: Callable[[], NDArray[np.uint8]],
        current_env: NDArray[np.int64],
    ) -> None:
        self.index = index
        self.settings = settings
        self.open_block = open_block
        self.current_env = current_env
        self.env_ids = settings.plan.envs_of(index)
        self.envs: list[Any] = []
        self.streams: defaultdict[int, EnvStream] = defaultdict(EnvStream)  # by index in `envs`
        self.infos = info_writer(settings.info_keys, settings.summarise)
        self.adapter_class: type[Adapter]
        self.adapter: Adapter

    def step(self) -> Message | None:
        try:
            self.adapter.step()
        except BaseException as error:
            return self._failure("step", error)
        return self.infos.take()

    def run(self, commands: Sequence[Command]) -> Message | None:
        """The last command's reply. The infos of several resets are joined."""
        message: Message | None = None
        for method, args in commands:
            infos = message if isinstance(message, bytes) else b""
            try:
                message = getattr(self, method)(*args)
            except BaseException as error:
                doing = args[0].__name__ if method == "apply" else method  # the applied function
                message = self._failure(doing, error)
            if isinstance(message, Failure):
                break
            if infos and not isinstance(message, Answer):
                message = infos + (message if isinstance(message, bytes) else b"")
        return message

    def close(self) -> None:
        while self.envs:
            self.close_next()

    def close_next(self) -> None:
        vars(self).pop("adapter", None)
        env = self.envs.pop(0)
        try:
            if hasattr(env, "close"):
                env.close()
        except BaseException as error:
            if not self.is_envs_fault(error):
                raise
            warnings.warn(f"closing {type(env).__name__} raised {error!r}", stacklevel=2)

    def is_envs_fault(self, error: BaseException) -> bool:
        """In the user's own process, another BaseException may come from a signal's handler."""
        cancelled = getattr(sys.modules.get("asyncio"), "CancelledError", Exception)
        return isinstance(error, (Exception, cancelled))

    def remedy(self, error: BaseException) -> str:
        """Advice to add to the message of an env's error."""
        return ""

    def address_of(self, env: object) -> tuple[int, int]:
        """A number for the process that made the env, and the env's `id` there."""
        return 0, id(env)

    # The commands.

    def build(self, factories: Sequence[Callable[[], Any]]) -> Answer:
        addresses: dict[tuple[int, int], int] = {}
        dropped: tuple[Path, ...] = ()
        for index, factory in enumerate(factories):
            self.current_env[0] = index
            env = factory()
            address = self.address_of(attributes.layers(env)[-1])
            if address in addresses:
                raise InputError(shared_instance(addresses[address]))
            addresses[address] = self.env_ids[index]
            self.envs.append(env)
            adapter_class = self._adapter_class_for(env)
            if index and adapter_class is self.adapter_class and _share_spaces(env, self.envs[0]):
                continue
            agents, count = adapter_class.spaces(env)
            if index == 0 and self.settings.drop_keys:
                spaces = [observation for observation, _ in agents.values()]
                with contextlib.closing(_sample_observations(adapter_class, factory)) as samples:
                    dropped = paths_to_drop(self.settings.drop_keys, spaces, samples)
            spec = build_spec(
                agents,
                count,
                dropped,
                self.settings.text_bytes,
                self.settings.max_items,
                adapter_class.kind_of(env),
                self.settings.teams,
            )
            if index == 0:
                block_bytes(spec, self.settings.plan)  # refuse before building the rest
                self.adapter_class = adapter_class
                # A copy, so that the user's sampling never draws from an env's own spaces.
                self.spec = copy.deepcopy(spec)
            self._require_same(spec, adapter_class.__name__, self.env_ids[0])
        wants_state = STATE_KEY in (self.settings.info_keys or ())
        if wants_state and self.index == 0 and issubclass(self.adapter_class, AgentsAdapter):
            self.current_env[0] = 0
            self.spec = replace(self.spec, state_space=state_space_of(factories[0]))
        compiles = self.adapter_class is NativeAdapter and instance_of(self.envs[0]).compiles
        return Answer(Built(self.spec, self.adapter_class.__name__, addresses, compiles))

    def bind(self, spec: SpaceSpec, adapter_name: str) -> None:
        """Take this worker's rows of the block. The arguments are what worker 0 reported."""
        self.current_env[0] = 0
        self._require_same(spec, adapter_name, 0)
        self.spec = spec  # env 0's order of Dict keys holds for all
        self.rows = Block(self.open_block(), spec, self.settings.plan).rows_of(self.index)
        binding = Binding(
            spec=spec,
            rows=self.rows,
            infos=self.infos,
            info_keys=self.settings.info_keys,
            wants_final_infos=bool(self.settings.summarise) or self.settings.info_keys != (),
            first_env=self.env_ids[0],
            current_env=self.current_env,
            drop_in=self.settings.drop_in,
        )
        self.adapter = self.adapter_class(self.envs, binding)

    def reset(
        self, seeds: Mapping[int, int | None], options: Mapping[int, dict[str, Any]]
    ) -> bytes | None:
        """Reset the envs in `seeds`, which are numbered among all the engine's."""
        self.infos.take()  # what an interrupted step left
        rows = np.repeat([env_id in seeds for env_id in self.env_ids], self.spec.agents_per_env)
        self.rows.clear_outcomes(rows)
        self.rows.action_mask[rows] = True
        for env_id, seed in seeds.items():
            self.current_env[0] = index = env_id - self.env_ids[0]
            if seed is not None:
                self.streams[index].restart(seed)
            given = {"seed": seed, "options": own_copy(options.get(env_id))}
            self.adapter.reset(index, {k: v for k, v in given.items() if v is not None})
        return self.infos.take()

    def skip_reset(self) -> None:
        """Let envs be stepped that the engine has not reset, as their factories may have."""
        self.rows.mask[:] = True

    def apply(self, function: Callable[..., Any], arguments: Mapping[int, Sequence[Any]]) -> Answer:
        """Call `function(env, *arguments[its number])` for the envs that have an entry."""
        results = []
        for env_id, args in arguments.items():
            self.current_env[0] = index = env_id - self.env_ids[0]
            results.append(function(self.envs[index], *own_copy(tuple(args))))
        return Answer(results)

    def identities(self) -> Answer:
        return Answer(self._native().identities())

    def owner(self) -> Answer:
        return Answer(self._native().owner)

    def save_envs(self) -> Answer:
        return Answer((self._native().save(), self._native().holds_addresses()))

    def restore(self, states: Sequence[bytes], rows: Mapping[str, bytes]) -> bytes | None:
        """Without `rows`, the envs must be reset next."""
        self.infos.take()  # what an interrupted step left
        self._native().load(states)
        for name, data in rows.items():
            field = getattr(self.rows, name)
            field[...] = np.frombuffer(data, field.dtype).reshape(field.shape)
        if rows:
            self._native().add_final_infos()
        return self.infos.take()

    def _native(self) -> NativeAdapter:
        assert isinstance(self.adapter, NativeAdapter)
        return self.adapter

    def _adapter_class_for(self, env: Any) -> type[Adapter]:
        adapter_class = adapter_for(env)
        if not self.settings.drop_in:
            return adapter_class
        if adapter_class is not GymnasiumAdapter:
            raise InputError(f"{type(env).__name__} is not a Gymnasium env: use vecenv.make")
        return DropInAdapter

    def _require_same(self, spec: SpaceSpec, adapter_name: str, other_env: int) -> None:
        if adapter_name != self.adapter_class.__name__:
            raise InputError(f"it is not the same kind of env as env {other_env}")
        drop_in = self.settings.drop_in
        if differs := self.spec.difference(spec, bounds=drop_in is None or drop_in.same_bounds):
            remedy = "Make them equal in a wrapper, or use an engine for each"
            if drop_in and not self.spec.difference(spec, bounds=False):
                remedy = "Only their bounds differ, which observation_mode='different' allows"
            raise _SpacesDifferError(
                f"its spaces differ from those of env {other_env}: {differs}. {remedy}"
            )

    def _failure(self, method: str, error: BaseException) -> Failure:
        if not self.is_envs_fault(error):
            raise error
        made = self._user_error(method, error)
        # Gymnasium and SB3 let an env's own exception through, so a drop-in's is of that type too.
        kind = RuntimeError if isinstance(error, _SpacesDifferError) else type(error)
        return Failure(also_instance_of(made, kind) if self.settings.drop_in else made)

    def _user_error(self, method: str, error: BaseException) -> VecEnvError:
        """The error for the user. It keeps the original's text, which may not survive pickling."""
        env = self.env_ids[0] + int(self.current_env[0])
        doing = "construction" if method.endswith(("build", "bind")) else method
        if isinstance(error, InputError) and doing == "construction":
            return InputError(f"env {env}: {error}")
        if isinstance(error, MissingAttributeError):
            return MissingAttributeError(f"env {env} has {error}")
        if isinstance(error, InputError):
            message = f"env {env} gave a wrong value in {doing}: {error}"
        elif isinstance(error, PortError):
            message = f"env {env} raised in {doing}: {error}"
        else:
            summary = traceback.format_exception_only(error)[-1].strip() + self.remedy(error)
            trace = "".join(traceback.format_exception(error)).rstrip()
            message = f"env {env} raised in {doing}: {summary}\n\nIn worker {self.index}:\n{trace}"
        fatal = doing in ("construction", "reset", "step", "restore")
        return WorkerError(message, env) if fatal else CallError(message)


def stream_of_calling_env() -> EnvStream | None:
    """The stream of the env whose code made this call, or None if no engine is running the caller.

    A worker calls its envs only from `step` and `run`, so this looks for those on the call stack.
    Having each step record its worker instead would slow down the envs that never ask.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is Worker.step.__code__ or frame.f_code is Worker.run.__code__:
            worker: Worker = frame.f_locals["self"]
            return worker.streams[int(worker.current_env[0])]
        frame = frame.f_back
    return None


def _sample_observations(
    adapter_class: type[Adapter], factory: Callable[[], Any]
) -> Generator[Any, None, None]:
    """From an env of their own, which is built only if they are asked for."""
    env = factory()
    try:
        yield from adapter_class.sample_observations(env)
    finally:
        if hasattr(env, "close"):
            env.close()


def _share_spaces(env: Any, other: Any) -> bool:
    """Whether two native envs have the very same spaces, which then need no comparing."""
    names = ("observation_space", "action_space")
    if not (isinstance(env, PortEnv) and instance_of(env).agents == instance_of(other).agents):
        return False
    return all(getattr(env, name) is getattr(other, name) for name in names)
