"""What is installed, and where a package comes from, which is found without importing it."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import json
import re
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from vecenv.errors import InputError

# Each is imported, and installed, by this name.
ENV_LIBRARIES = ("gymnasium", "gym", "pettingzoo", "dm_env", "ale_py", "minigrid", "vecenv")


def location(package: str) -> Path | None:
    """The folder of a top-level package, or the file of a top-level module."""
    try:
        spec = importlib.util.find_spec(package)
    except (ImportError, ValueError):  # such as a module that was made at run time
        return None
    if spec is None:
        return None
    folders = list(spec.submodule_search_locations or ())
    found = folders[0] if folders else spec.origin
    return Path(found) if found else None


def is_standard(package: str) -> bool:
    """Whether it is part of the standard library."""
    if package in sys.stdlib_module_names:
        return True
    # The list of names leaves out the standard library's own tests.
    if (found := location(package)) is None or _is_in_site_packages(found):
        return False
    return Path(sysconfig.get_path("stdlib")) in found.parents[:2]


def is_users_own(package: str) -> bool:
    """Whether it was never installed, or was installed from a folder on this machine."""
    if (found := location(package)) is None:
        return True
    if installed := _installed_as(found):
        return any(map(_is_from_a_folder, installed))
    return not _is_in_site_packages(found)


def requires_env_library(package: str) -> bool:
    """Whether it is an env library, or installing it brings one."""
    found = location(package)
    brought = _with_requirements(_installed_as(found) if found else ())
    return not brought.keys().isdisjoint(ENV_LIBRARIES)


@functools.cache
def installed_with(distributions: tuple[str, ...]) -> frozenset[str]:
    """The top-level packages of these distributions, and of all that they require."""
    direct = (x for name in distributions for x in importlib.metadata.distributions(name=name))
    packages = set[str]()
    for name, found in _with_requirements(direct).items():
        if found:
            listed = found.read_text("RECORD") or found.read_text("top_level.txt") or name
            packages.update(re.findall(r"^\w+", listed, re.MULTILINE))
    return frozenset(packages - {"test", "tests", "examples", "docs"})  # some ship these by mistake


def source_imports(path: Path, libraries: Collection[str]) -> bool:
    """Whether this Python file, or any in this folder, imports one of `libraries`."""
    statement = re.compile(rf"^[ \t]*(import|from) ({'|'.join(libraries)})\b".encode(), re.M)
    files = path.rglob("*.py") if path.is_dir() else [path]
    return any(file.is_file() and statement.search(file.read_bytes()) for file in files)


@contextlib.contextmanager
def needing_torch() -> Iterator[None]:
    """vecenv is installed without torch on Intel Macs, and by those who want only the engine."""
    try:
        yield
    except ImportError as error:
        absent = isinstance(error, ModuleNotFoundError) and error.name == "torch"
        if not absent and not re.search("No module named 'torch'|'torch' is not a", str(error)):
            raise
        raise InputError(
            f"training, evaluating and exporting need a package: pip install torch ({error})"
        ) from None


def _is_in_site_packages(path: Path) -> bool:
    return "site-packages" in path.parts or "dist-packages" in path.parts


def _installed_as(path: Path) -> list[importlib.metadata.Distribution]:
    """The distributions that installed this folder or file."""
    listed = re.compile(rf"^{re.escape(path.name)}[/,]", re.M)
    beside = importlib.metadata.distributions(path=[str(path.parent)])
    return [found for found in beside if listed.search(found.read_text("RECORD") or "")]


def _is_from_a_folder(distribution: importlib.metadata.Distribution) -> bool:
    if (distribution.read_text("INSTALLER") or "").strip() == "conda":
        return False  # conda's packages name the folder in which they were built
    return "dir_info" in json.loads(distribution.read_text("direct_url.json") or "{}")


def _with_requirements(
    distributions: Iterable[importlib.metadata.Distribution],
) -> dict[str, importlib.metadata.Distribution | None]:
    """These and all that they require, by name. One that is not installed is None."""
    found: dict[str, importlib.metadata.Distribution | None] = {
        _normalised(distribution.name or ""): distribution for distribution in distributions
    }
    waiting = [distribution for distribution in found.values() if distribution]
    while waiting:
        for line in waiting.pop().requires or ():
            name = _normalised(re.split(r"[^\w.-]", line)[0])
            if "extra ==" in line or name in found:
                continue
            found[name] = next(iter(importlib.metadata.distributions(name=name)), None)
            if required := found[name]:
                waiting.append(required)
    return found


def _normalised(name: str) -> str:
    return re.sub(r"[-.]", "_", name.lower())
