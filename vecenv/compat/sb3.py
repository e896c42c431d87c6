"""Stands in for Stable-Baselines3's SubprocVecEnv and DummyVecEnv."""

import multiprocessing
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecenv.adapters import attributes
from vecenv.adapters.base import Autoreset, DropIn
from vecenv.adapters.factories import Factory
from vecenv.compat.common import Driver
from vecenv.engine.make import CLOSE_TIMEOUT
from vecenv.errors import InputError
from vecenv.rows.nodes import Branch, Leaf
from vecenv.rows.spaces import Space, children
from vecenv.validation import describe, require_int

try:
    from stable_baselines3.common.vec_env import VecEnv
except ModuleNotFoundError as error:
    raise ImportError(
        f"SB3VecEnv needs a package: pip install stable-baselines3 ({error})"
    ) from None

Indices = int | Iterable[int] | None


class SB3VecEnv(VecEnv):
    """A Stable-Baselines3 `VecEnv` that takes the arguments of `SubprocVecEnv`.

    A method's `indices` are an env's number, several, or None for all. A failure inside an env's
    attribute or method raises CallError.

    Args:
        env_fns: A factory for each env.
        start_method: Has no effect: workers are always fresh interpreters.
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
        start_method: str | None = None,
        *,
        backend: str = "multiprocessing",
        num_workers: int | None = None,
        timeout: float | None = None,
        text_bytes: int = 256,
        close_timeout: float = CLOSE_TIMEOUT,
    ) -> None:
        multiprocessing.get_context(start_method)  # refuses an unknown one
        self._driver = driver = Driver(
            env_fns,
            DropIn(Autoreset.SAME_STEP, reset_keywords=("seed",), same_bounds=False),
            backend=backend,
            num_workers=num_workers,
            timeout=timeout,
            text_bytes=text_bytes,
            close_timeout=close_timeout,
        )
        self._envs, self._engine = driver.envs, driver.engine
        self.envs, self.closed = driver.views(), False
        super().__init__(driver.envs.num_envs, driver.observation_space, driver.action_space)
        self.metadata = self.metadata | dict(driver.first_attribute("metadata", {}))

    def reset(self) -> Any:
        """Reset every env, with any seeds and options that were set, and fill `reset_infos`.

        Returns:
            The observations, (num_envs, *shape) for each leaf.
        """
        options = [given or None for given in self._options]
        self._engine.async_reset(self._seeds, options)
        batch, _ = self._driver.recv()
        self.reset_infos = [batch.infos.get(env, {}) for env in range(self.num_envs)]
        self._reset_seeds()
        self._reset_options()
        return self._observations(batch.obs)

    def step_async(self, actions: Any) -> None:
        """Start a step.

        Args:
            actions: One for each env: (num_envs, *shape), or a list of dicts or of tuples.

        Raises:
            InputError: An action has the wrong shape or value. No env has moved.
        """
        if self._driver.direct:
            self._engine.send(actions)
            return
        self._driver.skip_reset_if_new()
        if not self._driver.action_fits:
            self._driver.send_each(list(actions))
            return
        root, count = self._engine.spec.actions.root, self.num_envs
        if isinstance(root, Branch) and not isinstance(actions, Mapping):
            if not isinstance(actions, Sequence | np.ndarray) or len(actions) != count:
                raise InputError(
                    f"expected an action for each of {count} envs, got {describe(actions)}"
                )
            actions = _by_leaf(root, actions)
        self._driver.send(actions)

    def step_wait(self) -> tuple[Any, NDArray[Any], NDArray[Any], list[dict[str, Any]]]:
        """Wait for the step. An env that ends is reset in it.

        Returns:
            The observations; the float32 rewards and the dones, each (num_envs,); and an info for
            each env, with "terminal_observation" where it is done.
        """
        batch, rewards = self._driver.recv()
        infos: list[dict[str, Any]] = [{"TimeLimit.truncated": False} for _ in range(self.num_envs)]
        for env, ending in batch.final_infos.items():
            self.reset_infos[env] = batch.infos.pop(env, {})
            infos[env] = ending["final_info"] | {
                "TimeLimit.truncated": not batch.terminated[env],
                "terminal_observation": ending["final_obs"],
            }
        for env, info in batch.infos.items():
            infos[env] = info | infos[env]
        obs = self._observations(batch.obs)
        return obs, rewards.astype(np.float32), batch.terminated | batch.truncated, infos

    def close(self) -> None:
        """Close every env and end the workers."""
        self._envs.close()
        self.closed = True

    def get_images(self) -> Sequence[NDArray[Any] | None]:
        """Each env's frame; or, with a warning, Nones unless `render_mode` is "rgb_array"."""
        if self.render_mode != "rgb_array":
            warnings.warn(
                f"images need render_mode='rgb_array', not {self.render_mode!r}", stacklevel=2
            )
            return [None] * self.num_envs
        return list(self._envs.render())

    def has_attr(self, attr_name: str) -> bool:
        """Whether every env, or one of its wrappers, has the attribute."""
        return all(self._apply(attributes.has_attr, None, attr_name))

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        """The attribute of each env in `indices`, from the outermost wrapper that has it."""
        return self._apply(attributes.get_attr, indices, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        """Set the attribute of each env in `indices`, on the wrapper that has it."""
        self._apply(attributes.set_attr, indices, attr_name, value)

    def env_method(
        self, method_name: str, *method_args: Any, indices: Indices = None, **method_kwargs: Any
    ) -> list[Any]:
        """Call the method of each env in `indices`, and return the list of their results."""
        attributes.require_callable_name(method_name)
        return self._apply(attributes.call, indices, method_name, method_args, method_kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        """For each env in `indices`, whether one of its wrappers is a `wrapper_class`."""
        # By name: sending SB3's Monitor class would make each worker import torch.
        name = (wrapper_class.__module__, wrapper_class.__qualname__)
        return self._apply(attributes.is_wrapped, indices, name)

    def _observations(self, rows: NDArray[Any]) -> Any:
        if self._driver.obs_fits:
            return self._driver.observations(rows, copy=True)
        return _stacked(self.observation_space, self._driver.raw_obs)

    def _apply(self, function: Callable[..., Any], indices: Indices, *args: Any) -> list[Any]:
        count = self.num_envs
        listed = [indices] if isinstance(indices, np.integer) else self._get_indices(indices)
        chosen = [require_int("each of indices", env, -count, count - 1) % count for env in listed]
        each = dict.fromkeys(sorted(chosen), args)
        results = dict(zip(each, self._engine.apply(function, each), strict=True))
        return [results[env] for env in chosen]


def _by_leaf(node: Leaf | Branch, each: Iterable[Any]) -> Any:
    """From a value for each env to the space's nesting of lists."""
    if isinstance(node, Leaf):
        return list(each)
    conformed = [node.conform(value) for value in each]
    parts = {key: _by_leaf(part, (x[key] for x in conformed)) for key, part in node.parts.items()}
    return parts if node.is_dict else tuple(parts.values())


def _stacked(space: Space, each: Sequence[Any]) -> Any:
    if (parts := children(space)) is not None:
        stacked = {key: _stacked(part, [obs[key] for obs in each]) for key, part in parts.items()}
        return stacked if isinstance(each[0], Mapping) else tuple(stacked.values())
    try:
        return np.stack(each)
    except ValueError:  # they differ in size
        return np.fromiter(each, object)
