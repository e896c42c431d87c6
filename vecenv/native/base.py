"""What the shipped ports have in common: each keeps one instance of its Python original.

That instance supplies the spaces and the defaults, so they cannot drift apart, and draws frames.
"""

import copy
import functools
import importlib.metadata
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from vecenv import _C
from vecenv.adapters.factories import Factory
from vecenv.adapters.ports import NativeEnv, instance_of, setting_values
from vecenv.errors import InputError, suggest

# For wrappers that no port reproduces, what comes closest.
_NEAREST = {
    "TimeLimit": "put max_episode_steps in env_kwargs",
    "FilterObservation": "use drop_keys",
    **dict.fromkeys(
        ("NormalizeObservation", "NormalizeReward", "RecordEpisodeStatistics"),
        "remove it, as the trainer does the same",
    ),
    "ClipReward": "use --reward-clip",
    "RecordVideo": "use --mode eval --video",
}


@dataclass
class _Original:
    env: Any
    parameters: NDArray[np.float64] | None = None  # the port's, once an env has worked them out


@functools.lru_cache(maxsize=64)
def _shared_original(factory: Factory, pickled_kwargs: bytes) -> _Original:
    """Building one takes far longer than all else, so equal envs share it, and its parameters."""
    return _Original(factory(**pickle.loads(pickled_kwargs)))


@functools.cache
def installed_version(package: str) -> tuple[int, ...]:
    """Its major and minor number."""
    return tuple(map(int, importlib.metadata.version(package).split(".")[:2]))


def name_of(wrapper: Any) -> str:
    return getattr(wrapper, "__name__", repr(wrapper))


class Shipped(NativeEnv):
    """A port that is built into `vecenv._C`, and stands in for a Python env."""

    symbol: ClassVar[str]  # of its vecenv_port
    fields: ClassVar[str]  # the symbol of its state's StateFields
    keywords: ClassVar[tuple[str, ...]]  # of the original, which the port honours
    common_keywords: ClassVar[tuple[str, ...]] = ("max_episode_steps", "render_mode")

    def __init__(self, factory: Factory, spec: Any, /, **kwargs: Any) -> None:
        """`factory` builds the env that `spec` registers, with any wrappers."""
        known = (*self.keywords_of(spec), *self.common_keywords)
        for name in kwargs:
            if name not in known:
                raise InputError(
                    f"the native port of {spec.id} has no keyword {name!r}."
                    f"{suggest(name, known)} It has: {', '.join(known)}"
                )
        if kwargs.get("render_mode") not in (None, "rgb_array"):
            raise InputError("a native port's render_mode can only be 'rgb_array'")
        shared = _shared_original(factory, pickle.dumps(kwargs))
        env = shared.env
        self._original = original = env.unwrapped
        self.metadata, self.render_mode = original.metadata, original.render_mode
        super().__init__(_C.__file__, self.symbol, thread_safe=True, **self._arguments(env))
        instance = instance_of(self)
        if shared.parameters is None:
            given = self._port_parameters(env, spec.kwargs | kwargs)
            shared.parameters = setting_values("parameter", instance.port.parameters, given)
        instance.parameters = shared.parameters
        instance.may_hold_addresses = False

    def _arguments(self, env: Any) -> dict[str, Any]:
        """Those of NativeEnv that follow from the original's interface, here Gymnasium's."""
        self.spec = env.spec
        return {
            "observation_space": env.observation_space,
            "action_space": env.action_space,
            "max_episode_steps": env.spec.max_episode_steps,
        }

    @classmethod
    def keywords_of(cls, spec: Any) -> tuple[str, ...]:
        return cls.keywords

    @classmethod
    def refusal_of(cls, wrappers: Sequence[Any]) -> str | None:
        """Why the port cannot stand in for these wrappers, with what to do instead."""
        if not wrappers:
            return None
        name = name_of(wrappers[0])
        return f"cannot run {name} in C: {_NEAREST.get(name, 'remove it')}"

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        original = copy.copy(self._original)
        self._copy_state_to(original)
        return original.render()

    def _read_state(self, *names: str) -> NDArray[Any]:
        """A copy of these fields of the C state, one after another."""
        fields = {
            name: self.state[offset : offset + size].view(dtype)
            for name, dtype, offset, size in _C.state_fields(_C.__file__, self.fields)
        }
        return np.concatenate([fields[name] for name in names])

    def _port_parameters(self, env: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The port's parameters for an original, in its wrappers, that was made with `kwargs`."""
        raise NotImplementedError

    def _copy_state_to(self, original: Any) -> None:
        """Give the original this env's state."""
        raise NotImplementedError
