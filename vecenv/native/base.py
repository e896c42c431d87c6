"""What the shipped ports have in common: each keeps one instance of its Python original.

That instance supplies the spaces and the defaults, so they cannot drift apart, and draws frames.
"""

import copy
import functools
import pickle
from typing import Any, ClassVar

from vecenv import _C
from vecenv.adapters.factories import Registered
from vecenv.adapters.native import NativeEnv, instance_of
from vecenv.errors import InputError, suggest


@functools.lru_cache(maxsize=64)
def _original(factory: Registered, pickled_kwargs: bytes) -> Any:
    """Building one takes far longer than all else, so equal envs share it."""
    return factory(**pickle.loads(pickled_kwargs))


class Shipped(NativeEnv):
    symbol: ClassVar[str]
    keywords: ClassVar[tuple[str, ...]]  # of the original, which the port honours

    def __init__(self, factory: Registered, /, **kwargs: Any) -> None:
        known = (*self.keywords, "max_episode_steps", "render_mode")
        for name in kwargs:
            if name not in known:
                raise InputError(
                    f"the native port of {factory.spec.id} has no keyword {name!r}."
                    f"{suggest(name, known)} It has: {', '.join(known)}"
                )
        if kwargs.get("render_mode") not in (None, "rgb_array"):
            raise InputError("a native port's render_mode can only be 'rgb_array'")
        wrapped = _original(factory, pickle.dumps(kwargs))
        self._original = original = wrapped.unwrapped
        self.spec, self.metadata = wrapped.spec, original.metadata
        self.render_mode = original.render_mode
        super().__init__(
            _C.__file__,
            self.symbol,
            original.observation_space,
            original.action_space,
            parameters=self._port_parameters(original, factory.spec.kwargs | kwargs),
            max_episode_steps=wrapped.spec.max_episode_steps,
        )
        instance_of(self).constants = self._constant_leaves(original)

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        original = copy.copy(self._original)
        self._copy_state_to(original)
        return original.render()

    def _port_parameters(self, original: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The port's parameters for an original that was made with `kwargs`."""
        raise NotImplementedError

    def _constant_leaves(self, original: Any) -> dict[str, Any]:
        """The parts of the observation that never change, and that the port does not write."""
        return {}

    def _copy_state_to(self, original: Any) -> None:
        """Give the original this env's state."""
        raise NotImplementedError
