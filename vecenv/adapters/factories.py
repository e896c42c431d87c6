"""Turns the `env` argument of `make` into one factory for each env."""

import contextlib
import functools
import importlib
import importlib.util
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium

from vecenv.adapters.arguments import own_copy
from vecenv.adapters.ports import PortEnv
from vecenv.errors import InputError, suggest
from vecenv.rows.plan import MAX_ENVS
from vecenv.validation import require_int

Factory = Callable[..., Any]
Wrapper = tuple[Callable[..., Any], dict[str, Any]]  # with its keyword arguments

# Packages whose ids are registered only once they are imported: prefix -> (module, pip name).
_REGISTERED_BY_IMPORT = {
    "MiniGrid-": ("minigrid", "minigrid"),
    "BabyAI-": ("minigrid", "minigrid"),
    "ALE/": ("ale_py", "ale-py"),
    "popgym-": ("popgym", "popgym"),
    "MinAtar/": ("minatar.gym", "minatar"),
}
_REGISTERED_BY_CALL = {"minatar.gym": "register_envs"}  # where importing the module is not enough


class Registered:
    """The factory of an env in Gymnasium's registry."""

    def __init__(self, spec: Any) -> None:
        self.spec = spec

    def __call__(self, **kwargs: Any) -> Any:
        # Gymnasium's checker looks only at the first step, and costs a call on all of them.
        return gymnasium.make(self.spec, **{"disable_env_checker": True} | kwargs)


class Wrapped:
    """A factory that wraps another factory's env. The first wrapper is the innermost."""

    def __init__(self, factory: Factory, wrappers: Sequence[Wrapper]) -> None:
        self.factory, self.wrappers = factory, wrappers

    def __call__(self, /, **kwargs: Any) -> Any:
        env = self.factory(**kwargs)
        if isinstance(env, PortEnv) and hasattr(env, "as_python"):
            raise InputError(
                f"{type(env).__name__} is a JitEnv, whose compiled steps no wrapper can reach. Put "
                f"the wrapper's work in its methods, or wrap {type(env).__name__}.as_python"
            )
        for wrapper, arguments in self.wrappers:
            if (env := wrapper(env, **own_copy(arguments))) is None:
                raise InputError(f"the wrapper {wrapper!r} returned None: it must return the env")
        return env


def with_wrappers(factory: Factory, wrappers: Any) -> Factory:
    """`wrappers` is the argument of `make`."""
    if not isinstance(wrappers, list | tuple) or not all(map(callable, wrappers)):
        raise InputError(f"wrappers must be a list of classes or functions, got {wrappers!r}")
    pairs: list[Wrapper] = []
    for wrapper in wrappers:
        if type(wrapper) is functools.partial and not wrapper.args:
            pairs.append((wrapper.func, wrapper.keywords))
        else:
            pairs.append((wrapper, {}))
    return Wrapped(factory, pairs) if pairs else factory


def env_factories(
    env: Any, num_envs: int | None, env_kwargs: Any, resolver: Callable[[Any], Factory]
) -> list[Callable[[], Any]]:
    if num_envs is not None:
        num_envs = require_int("num_envs", num_envs, high=MAX_ENVS)
    if isinstance(env, list | tuple):
        if num_envs not in (None, len(env)):
            raise InputError(f"num_envs={num_envs}, but the list has {len(env)} factories")
        require_int("the number of factories", len(env), high=MAX_ENVS)
        factories = [resolver(entry) for entry in env]
    else:
        factories = [resolver(env)] * (num_envs or 1)
    if env_kwargs is None:
        return factories
    each = env_kwargs if isinstance(env_kwargs, list | tuple) else [env_kwargs] * len(factories)
    if len(each) != len(factories):
        raise InputError(f"env_kwargs has {len(each)} entries for {len(factories)} envs")
    for kwargs in each:
        if not isinstance(kwargs, Mapping) or not all(isinstance(key, str) for key in kwargs):
            raise InputError(f"env_kwargs must be a dict with str keys, or one an env: {kwargs!r}")
    return [
        functools.partial(_build, factory, dict(kwargs))
        for factory, kwargs in zip(factories, each, strict=True)
    ]


def _build(factory: Factory, kwargs: dict[str, Any]) -> Any:
    return factory(**own_copy(kwargs))


def resolve(env: Any) -> Factory:
    """The factory that an id, a `module:name` or a callable stands for."""
    if isinstance(env, str):
        return _resolve_name(env)
    if isinstance(env, gymnasium.envs.registration.EnvSpec):
        return Registered(env)
    if isinstance(env, PortEnv) or (
        not isinstance(env, type) and hasattr(env, "step") and hasattr(env, "reset")
    ):
        raise InputError(
            f"env is an instance of {type(env).__name__}, but each env must be built afresh. "
            "Pass its id, its class, or a factory such as `lambda: MyEnv()`"
        )
    if not callable(env):
        raise InputError(f"env must be an id, 'module:name', a factory or a list, got {env!r}")
    return env  # type: ignore[no-any-return]


def _resolve_name(text: str) -> Factory:
    module_name, _, name = text.rpartition(":")
    module = _import(module_name, text) if module_name else None
    _register_by_prefix(name, text)
    if name in gymnasium.registry:
        return Registered(gymnasium.registry[name])
    # A module's own class comes before an id without its version, which may be anybody's.
    attribute = None if module is None else attribute_at(module, name)
    if callable(attribute):
        return resolve(attribute)
    if attribute is None and not _find_spec(name) and importlib.util.find_spec("ale_py"):
        with contextlib.suppress(InputError):
            _import("ale_py", text)  # its older ids, such as PongNoFrameskip-v4, have no prefix
    if spec := _find_spec(name):
        return Registered(spec)
    if module is None:
        raise InputError(f"no env is registered as {name!r}.{suggest(name, gymnasium.registry)}")
    if attribute is not None:
        return resolve(attribute)
    raise InputError(
        f"{name!r} is neither a registered id nor an attribute of the module {module_name!r}."
        + suggest(name, [*dir(module), *gymnasium.registry])
    )


def _register_by_prefix(name: str, text: str) -> None:
    """Have a known package register its ids, if `name` is like them and is not yet registered."""
    for prefix, (module_name, package) in _REGISTERED_BY_IMPORT.items():
        if name.startswith(prefix) and _find_spec(name) is None:
            module = _import(module_name, text, f" Install it with: pip install {package}")
            function = _REGISTERED_BY_CALL.get(module_name)
            if function and not any(known.startswith(prefix) for known in gymnasium.registry):
                getattr(module, function)()


def imported(name: str, what: str) -> Callable[..., Any]:
    """The class or function that `module:name` stands for. `what` is its role, for errors."""
    module_name, _, inner = name.rpartition(":")
    module = _import(module_name, name, what=what)
    if not callable(found := attribute_at(module, inner)):
        raise InputError(
            f"{what} {name!r}: the module has no such class or function."
            + suggest(inner, dir(module))
        )
    return found  # type: ignore[no-any-return]


def attribute_at(module: object, name: str) -> Any:
    """The attribute with this dotted name, or None."""
    try:
        return operator.attrgetter(name)(module)
    except AttributeError:
        return None


def _find_spec(name: str) -> Any:
    """The spec of an id; without a version, that of its latest."""
    if name in gymnasium.registry:
        return gymnasium.registry[name]
    versions = [
        spec for key, spec in gymnasium.registry.items() if key == f"{name}-v{spec.version}"
    ]
    return max(versions, key=lambda spec: spec.version or 0, default=None)


def _import(module: str, name: str, remedy: str = "", what: str = "env") -> Any:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    try:
        return importlib.import_module(module)
    except Exception as error:
        raise InputError(
            f"{what} {name!r} needs the module {module!r}, but importing it raised "
            f"{type(error).__name__}: {error}.{remedy}"
        ) from error
