"""The entries of a drop-in's `envs` list, for envs that live in workers."""

from collections.abc import Callable
from typing import Any

from vecenv.adapters import attributes
from vecenv.engine.core import Engine


class EnvView:
    """Reads, sets and calls the attributes of one env, from its wrapper at `depth` inwards."""

    def __init__(self, engine: Engine, env: int, depth: int = 0) -> None:
        vars(self).update(_engine=engine, _env=env, _depth=depth)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_engine" not in vars(self):
            raise AttributeError(name)
        if name == "unwrapped":
            return EnvView(self._engine, self._env, -1)
        kind, value = self._apply(attributes.read_in_layer, name)
        if kind == "layer":
            return EnvView(self._engine, self._env, value)
        return self._method(name) if kind == "method" else value

    def __setattr__(self, name: str, value: Any) -> None:
        self._apply(attributes.set_in_layer, name, value)

    def __repr__(self) -> str:
        return f"<a view of env {self._env}>"

    def _method(self, name: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            attributes.require_callable_name(name)
            return self._apply(attributes.call_in_layer, name, args, kwargs)

        return call

    def _apply(self, function: Callable[..., Any], *args: Any) -> Any:
        return self._engine.apply(function, {self._env: (self._depth, *args)})[0]
