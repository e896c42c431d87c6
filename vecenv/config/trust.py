"""What a checkpoint or a config file may name as its env.

Building an env calls the factory with the file's `env_kwargs`. So a file may not name the functions
that every user has installed, among which are some that run any command.
"""

import functools
import importlib.metadata
import importlib.util
import os
import re
import sys
import sysconfig
from pathlib import Path
from typing import NoReturn

import gymnasium

from vecenv.adapters.factories import Registered, resolve
from vecenv.errors import InputError

# What installing vecenv brings, with the extras that are no envs; and what every venv has.
DISTRIBUTIONS = (
    *("cloudpickle", "gymnasium", "minigrid", "msgspec", "numpy", "pillow", "psutil", "rich"),
    *("tomli-w", "torch", "optuna", "ray", "stable-baselines3", "tensorboard", "pip", "setuptools"),
)
_WITH_ENVS = ("gymnasium", "minigrid")


def check_named_env(env: str, file: str | os.PathLike[str]) -> None:
    """Refuse a factory that `file` may not name, and say what else it is about to import."""
    module, colon, _ = env.rpartition(":")
    if not colon or env.startswith("<"):
        return

    def refuse() -> NoReturn:
        raise InputError(
            f"{file} names {env!r} as its env, but a file may not name a factory from the standard "
            "library or from vecenv's dependencies. If you trust it, name the env yourself, with "
            "--env or env="
        )

    package, *inner = module.split(".")
    if "__main__" in inner or (package not in _WITH_ENVS and _is_everyones(package)):
        refuse()
    if package not in _WITH_ENVS:
        print(f"importing {module!r} for the env {env!r}, which {file} names", file=sys.stderr)
    # A module's names include what it has imported, so the factory's own origin counts too.
    factory = resolve(env)
    if isinstance(factory, Registered) or _is_env_class(factory):
        return
    origin = module if type(factory) is functools.partial else getattr(factory, "__module__", None)
    if package in _WITH_ENVS or not origin or _is_everyones(origin.partition(".")[0]):
        refuse()


def _is_env_class(factory: object) -> bool:
    is_env = isinstance(factory, type) and issubclass(factory, gymnasium.Env)
    return is_env and not issubclass(factory, gymnasium.Wrapper)  # type: ignore[arg-type]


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
