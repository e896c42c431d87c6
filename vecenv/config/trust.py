"""What a checkpoint or a config file may name as its env, its wrappers or its network's parts.

Each is called with arguments from the file, and many installed functions write a file or run a
command when given the right arguments. So unless the user trusts a file, it may name only:

- the user's own code;
- the code of a package that depends on an env library, unless vecenv itself depends on it;
- any other package's env, wrapper or layer classes.
"""

import contextlib
import functools
import importlib
import os
import re
import sys
import warnings
from collections.abc import Callable, Collection, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

from vecenv.adapters.factories import Registered, attribute_at, imported, resolve
from vecenv.config import packages, wrappers
from vecenv.config.names import PARTS, env_list, is_imported
from vecenv.config.packages import ENV_LIBRARIES
from vecenv.config.search import search_space
from vecenv.config.settings import Config
from vecenv.errors import InputError

# What installing vecenv brings, with the extras that are not envs; and what every venv has.
DISTRIBUTIONS = (
    *("cloudpickle", "gymnasium", "minigrid", "msgspec", "numpy", "pillow", "psutil", "rich"),
    *("tomli-w", "torch", "optuna", "ray", "stable-baselines3", "tensorboard", "pip", "setuptools"),
    *("opencv-python-headless", "imageio-ffmpeg", "onnx", "onnxscript", "wandb"),
    *("matplotlib", "minari", "h5py"),
)
ONLY_IN_TRAINING = ("eval_env", "extra_loss", "search")  # an agent builds nothing that they name
_WRITE_FILES = ("RecordVideo", "RecordVideoV0", "Monitor")  # wherever their arguments say
_ACT_WHEN_IMPORTED = {"antigravity", "this"}
_WRAPPER_CLASSES = {"Wrapper", "VectorWrapper", "VectorEnvWrapper"}  # Gymnasium's base classes
_MODULE_AND_NAME = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w./-]*")


def _bases_from(package: str, factory: object) -> set[str]:
    """The names of the classes of `package` that `factory` is, or derives from."""
    bases = factory.__mro__ if isinstance(factory, type) else ()
    return {base.__name__ for base in bases if base.__module__.startswith(f"{package}.")}


def _is_env(factory: object) -> bool:
    if isinstance(factory, Registered):
        return True
    bases = _bases_from("gymnasium", factory)
    return bool(bases & {"Env", "VectorEnv"}) and not bases & _WRAPPER_CLASSES


def _is_wrapper(factory: object) -> bool:
    return bool(_bases_from("gymnasium", factory) & _WRAPPER_CLASSES)


def _is_layer(factory: object) -> bool:
    # Beyond its layers, torch has modules that load and run code.
    module = getattr(factory, "__module__", None) or ""
    is_torchs_other = module.startswith("torch.") and not module.startswith("torch.nn.modules.")
    return "Module" in _bases_from("torch", factory) and not is_torchs_other


class _Role(NamedTuple):
    """What a name stands for: an env, a wrapper or a part of the network."""

    fits: Callable[[object], bool]  # whether a factory is a class of that kind
    providers: tuple[str, ...]  # those of vecenv's dependencies that have such classes
    libraries: tuple[str, ...]  # a package that defines such a class imports one of these


_ENV = _Role(_is_env, ("gymnasium", "minigrid"), ENV_LIBRARIES)
_WRAPPER = _Role(_is_wrapper, (*_ENV.providers, "stable_baselines3"), ENV_LIBRARIES)
_PART = _Role(_is_layer, ("torch", "stable_baselines3"), (*ENV_LIBRARIES, "torch"))
_ARGUMENT = _Role(
    lambda factory: _is_env(factory) or _is_wrapper(factory) or _is_layer(factory),
    (*_WRAPPER.providers, *_PART.providers),
    ENV_LIBRARIES,
)


def check_names(
    config: Config, file: str | os.PathLike[str], own: Collection[str], trust: bool = False
) -> None:
    """Refuse what `file` may not name, and say what else it is about to import.

    `own` are the settings that the user gave, rather than the file. With `trust`, the file may
    name anything.
    """
    if trust:
        return
    for setting, name, role in _names(config, own):
        module = name.rpartition(":")[0]
        package = module.partition(".")[0]
        may_import = _may_import(module, role)
        if may_import and package not in role.providers:
            print(
                f"importing {module!r} for the {setting} {name!r}, which {file} names",
                file=sys.stderr,
            )
        if not may_import or not _may_call(name, setting, role):
            raise InputError(
                f"{file} names {name!r} {'in' if role is _ARGUMENT else 'as'} its {setting}, but a "
                "file may not name anything other than an env, a wrapper, a layer, your own code "
                "or that of an env package. If you trust the file, add --trust or trust=True, or "
                f"give the {setting} yourself, with --{setting.replace('_', '-')} or {setting}="
            )


def needing_trust(config: Config, passed: Collection[str]) -> list[str]:
    """The names that `check_names` will refuse in this run's own files.

    The settings in `passed` were given as objects, so their names need not be importable.
    """
    return [
        name
        for setting, name, role in _names(config, passed)
        if not (_may_import(name.rpartition(":")[0], role) and _may_call(name, setting, role))
    ]


def _names(config: Config, own: Collection[str]) -> Iterator[tuple[str, str, _Role]]:
    """Each `module:name` in the settings other than `own`, with its setting and its role."""
    for setting in ("env", "eval_env"):
        if setting not in own and (env := getattr(config, setting)) is not None:
            for name in dict.fromkeys(env_list(env) or [env]):
                if is_imported(name) and not _is_make_vec(name, config.env_kwargs):
                    yield setting, name, _ENV
    if "search" not in own:
        yield from _searched_names(config)
    if "env_kwargs" not in own:
        for name in _names_among(config.env_kwargs):
            yield "env_kwargs", name, _ARGUMENT
    if "wrappers" not in own:
        for entry in config.wrappers:
            yield "wrappers", wrappers.name_of(entry), _WRAPPER
            for name in _names_among(wrappers.arguments_of(entry)):
                yield "wrappers", name, _ARGUMENT
    for setting in PARTS:
        if setting not in own and is_imported(name := getattr(config, setting)):
            yield setting, name, _PART


def _searched_names(config: Config) -> Iterator[tuple[str, str, _Role]]:
    """Those among a sweep's choices. Each is checked as if its setting had that value."""
    space = search_space(config.search, fields(config))
    for setting in space.keys() & {"env", "eval_env", "env_kwargs", "wrappers", *PARTS}:
        for choice in space[setting]:
            trial = config.updated({setting: choice, "search": {}})
            yield from _names(trial, vars(config).keys() - {setting})


def _is_make_vec(name: str, kwargs: dict[str, Any]) -> bool:
    """`gymnasium.make_vec` only builds a registered env, if its id names no module to import."""
    is_plain_id = isinstance(kwargs.get("id"), str) and ":" not in kwargs["id"]
    return name == "gymnasium:make_vec" and is_plain_id


def _names_among(arguments: object) -> Iterator[str]:
    """An env may pass an argument on as an id or an entry point, as Shimmy does its `env_id`."""
    if isinstance(arguments, dict):
        arguments = list(arguments.items())
    if isinstance(arguments, list | tuple):
        for item in arguments:
            yield from _names_among(item)
    elif isinstance(arguments, str) and _is_a_name(arguments):
        yield arguments


def _is_a_name(text: str) -> bool:
    """Whether this argument, which may be mere text with a colon, could make an env load code."""
    if not _MODULE_AND_NAME.fullmatch(text):
        return False
    module, _, name = text.partition(":")
    if module in sys.stdlib_module_names - _ACT_WHEN_IMPORTED:
        with contextlib.suppress(ImportError), warnings.catch_warnings(action="ignore"):
            importlib.import_module(module)  # so that the answer is the same in every process
    if module in sys.modules:
        return callable(attribute_at(sys.modules[module], name))
    package = module.partition(".")[0]
    if packages.location(package) is None:
        return False
    # To look inside would run the user's script, if the text happens to start with its name.
    return _comes_with_vecenv(package) or not packages.is_users_own(package)


def _may_import(module: str, role: _Role) -> bool:
    """Importing runs a module, so one that can hold nothing of this role is refused unseen."""
    package, *inner = module.split(".")
    if "__main__" in inner:
        return False
    if package in role.providers or _is_fully_allowed(package):
        return True
    found = packages.location(package)
    if found is None or _comes_with_vecenv(package):
        return False
    return packages.source_imports(found, role.libraries)


def _may_call(name: str, setting: str, role: _Role) -> bool:
    try:
        is_env = role in (_ENV, _ARGUMENT)
        factory = resolve(name) if is_env else imported(name, setting.removesuffix("s"))
    except InputError:
        if role is _ARGUMENT:
            return True  # it names nothing, so it is text
        raise
    module, _, inner = name.rpartition(":")
    # A module's names include what it has imported, so the factory's own origin counts too.
    is_partial = type(factory) is functools.partial and "." not in inner
    origin = module if is_partial else getattr(factory, "__module__", None) or ""
    package = origin.partition(".")[0]
    if getattr(factory, "__name__", None) in _WRITE_FILES:
        return not _comes_with_vecenv(package) and packages.is_users_own(package)
    if role.fits(factory) or (origin in sys.modules and _is_fully_allowed(package)):
        return True
    # A package may use an env library without declaring it.
    source = getattr(sys.modules.get(origin), "__file__", None)
    if source is None or _comes_with_vecenv(package):
        return False
    return packages.source_imports(Path(source), ENV_LIBRARIES)


def _is_fully_allowed(package: str) -> bool:
    """Whether a file may name any of this package's own classes and functions."""
    if _comes_with_vecenv(package):
        return False
    return packages.is_users_own(package) or packages.requires_env_library(package)


def _comes_with_vecenv(package: str) -> bool:
    """Whether every user of vecenv has it: the standard library, vecenv and its dependencies."""
    if package in ("", "vecenv", "__main__") or packages.is_standard(package):
        return True
    return package in packages.installed_with(DISTRIBUTIONS)
