"""Stands in for Gymnasium's AsyncVectorEnv and SyncVectorEnv."""

import copy
import multiprocessing
import warnings
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any, TypeVar

import gymnasium
import numpy as np
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from numpy.typing import NDArray

from vecenv.adapters import attributes
from vecenv.adapters.base import Autoreset, DropIn
from vecenv.adapters.factories import Factory
from vecenv.compat.common import Driver
from vecenv.engine.make import CLOSE_TIMEOUT
from vecenv.engine.pool import DeadlineError
from vecenv.errors import InputError, StateError, also_instance_of
from vecenv.machine import usable_cores
from vecenv.rows.batch import Batch
from vecenv.rows.spaces import Space, children
from vecenv.validation import describe, require_int

try:
    from gymnasium.vector import AutoresetMode, VectorEnv
    from gymnasium.vector.utils import (
        batch_differing_spaces,
        batch_space,
        concatenate,
        create_empty_array,
        iterate,
    )
except ImportError:
    raise ImportError(
        f"GymnasiumVectorEnv needs Gymnasium 1.1 or later, and this is {gymnasium.__version__}: "
        "pip install 'gymnasium>=1.1'. vecenv.make works with this version"
    ) from None

Infos = dict[str, Any]
Seed = int | Sequence[int | None] | None
_Result = TypeVar("_Result")


class _DefaultTrue(int):
    """The default of `shared_memory`. It reads as True, but does not refuse a custom space.

    Code that was written for SyncVectorEnv may have such a space, and never passes this argument.
    """

    def __repr__(self) -> str:
        return "True"


_DEFAULT_TRUE: Any = _DefaultTrue(1)


class GymnasiumVectorEnv(VectorEnv[Any, Any, NDArray[Any]]):
    """A Gymnasium `VectorEnv` that takes the arguments of `AsyncVectorEnv`.

    A call out of order raises Gymnasium's own AlreadyPendingCallError, NoAsyncCallError or
    ClosedEnvironmentError.

    Args:
        env_fns: A factory for each env.
        shared_memory: Passing True refuses a custom observation space, which cannot use it.
        copy: False returns observations as views of the block, valid until the next call.
        context: Has no effect.
        daemon: Has no effect.
        worker: Must be None.
        observation_mode: "same", "different", or the batch's and one env's spaces.
        autoreset_mode: When an env that has ended is reset.
        max_concurrency: At most this many workers.
        backend: As for `vecenv.make`.
        num_workers: Likewise.
        timeout: Likewise.
        text_bytes: Likewise.
        close_timeout: Likewise.

    Raises:
        InputError: An argument or a space cannot be used.
        WorkerError: An env raised or its worker died, here or in any later call. It is also of
            the type that the env raised.
    """

    def __init__(
        self,
        env_fns: Iterable[Factory],
        shared_memory: bool = _DEFAULT_TRUE,
        copy: bool = True,
        context: str | None = None,
        daemon: bool = True,
        worker: None = None,
        observation_mode: str | tuple[Space, Space] = "same",
        autoreset_mode: str | AutoresetMode = AutoresetMode.NEXT_STEP,
        max_concurrency: int | None = None,
        *,
        backend: str = "multiprocessing",
        num_workers: int | None = None,
        timeout: float | None = None,
        text_bytes: int = 256,
        close_timeout: float = CLOSE_TIMEOUT,
    ) -> None:
        if worker is not None:
            raise InputError("worker= cannot be honoured: move its logic into a wrapper of the env")
        if not isinstance(copy, bool | np.bool_):
            raise InputError(f"copy must be True or False, got {copy!r}: pass arguments by name")
        _check_observation_mode(observation_mode)
        multiprocessing.get_context(context)  # refuses an unknown one
        if max_concurrency is not None:
            most = require_int("max_concurrency", max_concurrency)
            num_workers = min(most, num_workers or usable_cores())
        self.copy, self.observation_mode = copy, observation_mode
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self.shared_memory, self.context, self.daemon = bool(shared_memory), context, daemon
        self.worker, self.max_concurrency = worker, max_concurrency
        self._driver = driver = Driver(
            env_fns,
            DropIn(
                Autoreset[self.autoreset_mode.name],
                reset_keywords=("seed", "options"),
                same_bounds=observation_mode == "same",
            ),
            backend=backend,
            num_workers=num_workers,
            timeout=timeout,
            text_bytes=text_bytes,
            close_timeout=close_timeout,
        )
        self._envs = envs = driver.envs
        self._engine = driver.engine
        if shared_memory is True and not driver.obs_fits and _is_custom(driver.observation_space):
            envs.close()
            raise InputError(
                f"the custom space {driver.observation_space} cannot be in shared memory: leave "
                "shared_memory=True out"
            )
        self.env_fns, self.envs = driver.env_fns, driver.views()
        self.num_envs = envs.num_envs
        self._pending: str | None = None
        self._call: tuple[Any, ...] = ()
        self._ended = np.zeros(self.num_envs, np.bool_)  # kept only while autoreset is disabled

        metadata = driver.first_attribute("metadata", {})
        self.metadata = {**metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = driver.first_attribute("render_mode", None)
        self.single_action_space = driver.action_space
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.single_observation_space = driver.observation_space
        if isinstance(observation_mode, tuple):
            self.observation_space, self.single_observation_space = observation_mode
        elif observation_mode == "same":
            self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        else:
            self.observation_space = batch_differing_spaces(envs.get_attr("observation_space"))

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        """Each env's random generator."""
        return self.get_attr("np_random")

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        """The seed of each env's generator."""
        return self.get_attr("np_random_seed")

    def reset(self, *, seed: Seed = None, options: Infos | None = None) -> tuple[Any, Infos]:
        """`reset_async` with these arguments, then `reset_wait`.

        Returns:
            The observations, (num_envs, *shape) for each leaf, and the infos.
        """
        self.reset_async(seed, options)
        return self.reset_wait()

    def reset_async(self, seed: Seed = None, options: Infos | None = None) -> None:
        """Start a reset.

        Args:
            seed: Env i gets `seed + i`; or a list with an entry for each env.
            options: For each env's `reset`. A "reset_mask" in it, (num_envs,) bool, chooses
                the envs, and is removed.
        """
        self._require_idle("reset_async")
        chosen = None
        if options is not None and "reset_mask" in options:
            # Taken out of the caller's dict, as Gymnasium does: its wrappers look for it there.
            chosen = self._envs_in_mask(options.pop("reset_mask"))
            if isinstance(seed, Sequence | np.ndarray):
                if len(seed) != self.num_envs:
                    raise InputError(f"seed has {len(seed)} entries for {self.num_envs} envs")
                seed = [seed[env] for env in chosen]
            chosen = None if len(chosen) == self.num_envs else chosen
        if chosen:
            self._driver.skip_reset_if_new()
        self._engine.async_reset(seed=seed, options=options, env_ids=chosen)
        self._ended[chosen or slice(None)] = False
        self._pending = "reset"

    def reset_wait(self, timeout: float | None = None) -> tuple[Any, Infos]:
        """Wait for the reset.

        Returns:
            The observations and the infos.

        Raises:
            multiprocessing.TimeoutError: `timeout` seconds have passed. Call this again.
        """
        batch, _ = self._receive("reset", timeout)
        return self._observations(batch), self._infos(batch)

    def step(self, actions: Any) -> tuple[Any, NDArray[Any], NDArray[Any], NDArray[Any], Infos]:
        """`step_async` with these actions, then `step_wait`, whose result it returns."""
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Any) -> None:
        """Start a step.

        Args:
            actions: An element of `action_space`: (num_envs, *shape) for each leaf.

        Raises:
            InputError: An action has the wrong shape or value. No env has moved.
            StateError: Autoreset is disabled, and an env that has ended has not been reset.
        """
        self._require_idle("step_async")
        if self.autoreset_mode is AutoresetMode.DISABLED and self._ended.any():
            message = (
                f"envs {np.flatnonzero(self._ended).tolist()} have ended and autoreset is "
                "disabled: call reset(options={'reset_mask': mask}) first"
            )
            raise also_instance_of(StateError(message), AssertionError)
        try:
            if self._driver.direct:
                self._engine.send(actions)
            else:
                self._send(actions)
        except InputError as error:
            if isinstance(actions, Sized) and getattr(actions, "shape", None) != ():
                raise
            raise also_instance_of(error, TypeError) from None
        self._pending = "step"

    def step_wait(
        self, timeout: float | None = None
    ) -> tuple[Any, NDArray[Any], NDArray[Any], NDArray[Any], Infos]:
        """Wait for the step.

        Returns:
            The observations; the rewards, terminations and truncations, each (num_envs,); and
            the infos.

        Raises:
            multiprocessing.TimeoutError: `timeout` seconds have passed. Call this again.
        """
        batch, rewards = self._receive("step", timeout)
        if self.autoreset_mode is AutoresetMode.DISABLED:
            self._ended = batch.terminated | batch.truncated
        outcome = (rewards.copy(), batch.terminated.copy(), batch.truncated.copy())
        return self._observations(batch), *outcome, self._infos(batch)

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`call_async` with these arguments, then `call_wait`, whose result it returns."""
        self.call_async(name, *args, **kwargs)
        return self.call_wait()

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Choose the method that `call_wait` calls on every env, and its arguments."""
        self._require_idle("call_async")
        attributes.require_callable_name(name)
        self._pending, self._call = "call", (name, args, kwargs)

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Make the call. An attribute that is not callable is just read.

        Returns:
            One result for each env.

        Raises:
            multiprocessing.TimeoutError: `timeout` seconds have passed. Reset to go on.
            CallError: An env raised.
        """
        self._require_pending("call")
        self._pending = None
        each = dict.fromkeys(range(self.num_envs), self._call)
        return _in_time("call_wait", lambda: self._engine.apply(attributes.call, each, timeout))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """`call(name)`: one value for each env."""
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set `name` on every env: to one value, or from a list or tuple with one for each."""
        self._require_idle("set_attr")
        self._envs.set_attr(name, values)

    def render(self) -> tuple[Any, ...]:
        """What each env's `render` returns."""
        return self.call("render")

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """End the workers.

        Args:
            timeout: Has no effect: a step in flight is not waited for.
            terminate: Has no effect: the envs are still closed, each within `close_timeout`.
        """
        if hasattr(self, "_envs"):
            self._envs.close()
        if pending := getattr(self, "_pending", None):
            warnings.warn(f"closed without {pending}_wait(), so its result is lost", stacklevel=3)

    def _send(self, actions: Any) -> None:
        self._driver.skip_reset_if_new()
        if self._driver.action_fits:
            self._driver.send(actions)
        else:
            self._driver.send_each(list(iterate(self.action_space, actions)))

    def _receive(self, what: str, timeout: float | None) -> tuple[Batch, NDArray[np.float64]]:
        self._require_pending(what)
        if timeout is not None:
            _in_time(f"{what}_wait", lambda: self._engine.wait_for_batch(timeout))
        self._pending = None
        return self._driver.recv()

    def _observations(self, batch: Batch) -> Any:
        if self._driver.obs_fits:
            return self._driver.observations(batch.obs, self.copy)
        space, each = self.single_observation_space, copy.deepcopy(self._driver.raw_obs)
        empty: Any = create_empty_array(space, self.num_envs, np.zeros)
        return concatenate(space, each, empty)

    def _infos(self, batch: Batch) -> Infos:
        merged: Infos = {}
        if batch.infos or batch.final_infos:
            for env in sorted(batch.infos.keys() | batch.final_infos.keys()):
                for infos in (batch.final_infos, batch.infos):
                    if env in infos:
                        merged = self._add_info(merged, infos[env], env)
        return merged

    def _envs_in_mask(self, mask: Any) -> list[int]:
        name = "options['reset_mask']"
        if not isinstance(mask, np.ndarray) or mask.dtype != np.bool_:
            raise TypeError(f"{name} must be a NumPy array of bool, got {describe(mask)}")
        if mask.shape != (self.num_envs,) or not mask.any():
            raise InputError(f"{name} must have shape ({self.num_envs},) and a True, got {mask}")
        return np.flatnonzero(mask).tolist()

    def _require_idle(self, method: str) -> None:
        self._require_open()
        if self._pending:
            raise AlreadyPendingCallError(
                f"{method}: call {self._pending}_wait() first", self._pending
            )

    def _require_pending(self, what: str) -> None:
        self._require_open()
        if self._pending != what:
            raise NoAsyncCallError(f"{what}_wait: call {what}_async() first", what)

    def _require_open(self) -> None:
        if self.closed:
            raise ClosedEnvironmentError("this GymnasiumVectorEnv is closed: make a new one")


def _check_observation_mode(mode: Any) -> None:
    is_pair = isinstance(mode, tuple) and len(mode) == 2
    if is_pair:
        is_valid = all(isinstance(space, gymnasium.Space) for space in mode)
    else:
        is_valid = mode in ("same", "different")
    if not is_valid:
        error = InputError(
            "observation_mode must be 'same', 'different', or the batch's and one env's "
            f"spaces, got {mode!r}"
        )
        raise also_instance_of(error, TypeError) if is_pair else error


def _is_custom(space: Space) -> bool:
    if (parts := children(space)) is not None:
        return any(map(_is_custom, parts.values()))
    kinds = set(type(space).__mro__) - {gymnasium.Space}
    return not any(kind.__module__.startswith("gymnasium.") for kind in kinds)


def _in_time(method: str, wait: Callable[[], _Result]) -> _Result:
    """`wait()`, with the error that AsyncVectorEnv raises when its `timeout` has passed."""
    try:
        return wait()
    except DeadlineError as error:
        raise multiprocessing.TimeoutError(f"{method}: {error}") from None
