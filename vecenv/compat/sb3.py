"""Stands in for Stable-Baselines3's SubprocVecEnv and DummyVecEnv."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecenv.adapters import attributes
from vecenv.adapters.base import Autoreset, DropIn
from vecenv.adapters.factories import Factory
from vecenv.compat.common import observations, start_engine
from vecenv.engine.vec_env import engine_of
from vecenv.validation import require_int

try:
    from stable_baselines3.common.vec_env import VecEnv
except ModuleNotFoundError as error:
    raise ImportError(
        f"SB3VecEnv needs a package: pip install stable-baselines3 ({error})"
    ) from None

Indices = int | Iterable[int] | None


class SB3VecEnv(VecEnv):
    """Takes the arguments of SubprocVecEnv, and `make`'s last four here.

    `start_method` has no effect: workers are always fresh interpreters.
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
    ) -> None:
        self._envs = envs = start_engine(
            env_fns,
            DropIn(Autoreset.SAME_STEP, same_bounds=False),
            backend=backend,
            num_workers=num_workers,
            timeout=timeout,
            text_bytes=text_bytes,
        )
        self._engine = engine_of(envs)
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self) -> Any:
        options = [given or None for given in self._options]
        batch = self._envs.reset(seed=self._seeds, options=options)
        self.reset_infos = [batch.infos.get(env, {}) for env in range(self.num_envs)]
        self._reset_seeds()
        self._reset_options()
        return observations(self._engine.spec.obs, batch.obs, copy=True)

    def step_async(self, actions: Any) -> None:
        self._engine.send(actions)

    def step_wait(self) -> tuple[Any, NDArray[Any], NDArray[Any], list[dict[str, Any]]]:
        batch = self._engine.recv()
        infos: list[dict[str, Any]] = [{"TimeLimit.truncated": False} for _ in range(self.num_envs)]
        for env, ending in batch.final_infos.items():
            self.reset_infos[env] = batch.infos.pop(env, {})
            infos[env] = ending["final_info"] | {
                "TimeLimit.truncated": not batch.terminated[env],
                "terminal_observation": ending["final_obs"],
            }
        for env, info in batch.infos.items():
            infos[env] = info | infos[env]
        obs = observations(self._engine.spec.obs, batch.obs, copy=True)
        return obs, batch.rewards.astype(np.float32), batch.terminated | batch.truncated, infos

    def close(self) -> None:
        self._envs.close()

    def get_images(self) -> Sequence[NDArray[Any] | None]:
        if self.render_mode != "rgb_array":
            warnings.warn(
                f"images need render_mode='rgb_array', not {self.render_mode!r}", stacklevel=2
            )
            return [None] * self.num_envs
        return list(self._envs.render())

    def has_attr(self, attr_name: str) -> bool:
        return all(self._apply(attributes.has_attr, None, attr_name))

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        return self._apply(attributes.get_attr, indices, attr_name)

    def set_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        self._apply(attributes.set_attr, indices, attr_name, value)

    def env_method(
        self, method_name: str, *method_args: Any, indices: Indices = None, **method_kwargs: Any
    ) -> list[Any]:
        attributes.require_callable_name(method_name)
        return self._apply(attributes.call, indices, method_name, method_args, method_kwargs)

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        # By name: sending SB3's Monitor class would make each worker import torch.
        name = (wrapper_class.__module__, wrapper_class.__qualname__)
        return self._apply(attributes.is_wrapped, indices, name)

    def _apply(self, function: Callable[..., Any], indices: Indices, *args: Any) -> list[Any]:
        count = self.num_envs
        listed = [indices] if isinstance(indices, np.integer) else self._get_indices(indices)
        chosen = [require_int("each of indices", env, -count, count - 1) % count for env in listed]
        each = dict.fromkeys(sorted(chosen), args)
        results = dict(zip(each, self._engine.apply(function, each), strict=True))
        return [results[env] for env in chosen]
