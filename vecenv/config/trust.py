"""What a checkpoint or a config file may name as its env, its wrappers or its network's parts.

Each is called with arguments from the file. So a file may not name the functions that every user
has installed, among which are some that run any command.
"""

import functools
import importlib.metadata
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Collection
from pathlib import Path

import gymnasium

from vecenv.adapters.factories import Registered, imported, resolve
from vecenv.config import wrappers
from vecenv.config.names import PARTS, is_imported
from vecenv.config.settings import Config
from vecenv.errors import InputError

# What installing vecenv brings, with the extras that are no envs; and what every venv has.
DISTRIBUTIONS = (
    *("cloudpickle", "gymnasium", "minigrid", "msgspec", "numpy", "pillow", "psutil", "rich"),
    *("tomli-w", "torch", "optuna", "ray", "stable-baselines3", "tensorboard", "pip", "setuptools"),
    *("opencv-python-headless", "imageio-ffmpeg", "onnx", "onnxscript", "wandb"),
)
_WITH_ENVS = ("gymnasium", "minigrid")
_WITH_WRAPPERS = (*_WITH_ENVS, "stable_baselines3")
_WRITE_FILES = ("RecordVideo", "RecordVideoV0", "Monitor")  # wherever their arguments say


def check_names(
    config: Config, file: str | os.PathLike[str], own: Collection[str], trust: bool = False
) -> None:
    """Refuse what `file` may not name, and say what else it is about to import.

    `own` are the settings that the user gave, rather than the file. With `trust`, the file may
    name anything.
    """
    if trust:
        return
    if "env" not in own and is_imported(config.env):
        _check(config.env, "env", file, resolve, _WITH_ENVS, _is_env)
    for entry in () if "wrappers" in own else config.wrappers:
        load = functools.partial(imported, what="wrapper")
        _check(wrappers.name_of(entry), "wrappers", file, load, _WITH_WRAPPERS, _is_wrapper)
    for setting in PARTS:
        if setting not in own and is_imported(name := getattr(config, setting)):
            load = functools.partial(imported, what=setting)
            _check(name, setting, file, load, ("torch",), _is_layer)


def _check(
    name: str,
    setting: str,
    file: str | os.PathLike[str],
    load: Callable[[str], object],
    providers: tuple[str, ...],
    is_harmless: Callable[[object], bool],
) -> None:
    """`providers` are the dependencies from which what `is_harmless` may come."""
    refusal = InputError(
        f"{file} names {name!r} as its {setting}, but a file may not name a factory from the "
        "standard library or from vecenv's dependencies. If you trust it, name the "
        f"{setting} yourself, with --{setting.replace('_', '-')} or {setting}="
    )
    module = name.rpartition(":")[0]
    package, *inner = module.split(".")
    if "__main__" in inner or (package not in providers and _is_everyones(package)):
        raise refusal
    if package not in providers:
        print(
            f"importing {module!r} for the {setting} {name!r}, which {file} names", file=sys.stderr
        )
    # A module's names include what it has imported, so the factory's own origin counts too.
    factory = load(name)
    if is_harmless(factory):
        return
    origin = module if type(factory) is functools.partial else getattr(factory, "__module__", None)
    if package in providers or not origin or _is_everyones(origin.partition(".")[0]):
        raise refusal


def _is_env(factory: object) -> bool:
    if not isinstance(factory, type):
        return isinstance(factory, Registered)
    return issubclass(factory, gymnasium.Env) and not issubclass(factory, gymnasium.Wrapper)


def _is_wrapper(factory: object) -> bool:
    if not isinstance(factory, type) or factory.__name__ in _WRITE_FILES:
        return False
    return issubclass(factory, gymnasium.Wrapper)


def _is_layer(factory: object) -> bool:
    return isinstance(factory, type) and factory.__module__.startswith("torch.nn.modules.")


def _is_everyones(package: str) -> bool:
    if not package or package in ("vecenv", "__main__", *sys.stdlib_module_names):
        return True
    if package in _dependency_packages():
        return True
    spec = None if package in sys.modules else importlib.util.find_spec(package)
    origin = spec.origin if spec else getattr(sys.modules.get(package), "__file__", None)
    # The list of names leaves out the standard library's own tests.
    stdlib = Path(sysconfig.get_path("stdlib"))
    folders = Path(origin or "").parents[:2]
    return stdlib in folders and folders[0].name not in ("site-packages", "dist-packages")


@functools.cache
def _dependency_packages() -> frozenset[str]:
    """The top-level packages of `DISTRIBUTIONS`, and of all that they require."""
    packages, seen, waiting = set[str](), set[str](), list(DISTRIBUTIONS)
    while waiting:
        if (name := waiting.pop().lower()) in seen:
            continue
        seen.add(name)
        for found in importlib.metadata.distributions(name=name):
            needs = (line for line in found.requires or () if "extra ==" not in line)
            waiting += [re.split(r"[^\w.-]", line)[0] for line in needs]
            listed = found.read_text("RECORD") or found.read_text("top_level.txt") or name
            packages.update(re.findall(r"^\w+", listed, re.MULTILINE))
    return frozenset(packages - {"test", "tests", "examples", "docs"})  # some ship these by mistake
