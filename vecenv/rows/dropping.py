"""Finds the observation keys that `drop_keys` names."""

import itertools
import time
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gymnasium import spaces

from vecenv.errors import InputError, suggest
from vecenv.rows.spaces import Path, Space, children, label

# How long to look for a key that the space does not declare.
_MOST_SAMPLES, _MOST_SECONDS = 2000, 3.0


@dataclass(frozen=True)
class Dotted:
    """A key as the command line writes it, where a dot joins two keys or is part of one."""

    text: str

    def readings(self, space: Space) -> list[Path]:
        """The paths that it may mean, the most deeply nested first. Last keys need not exist."""
        return list(_readings(self.text, space))


def _readings(text: str, space: Space) -> Iterator[Path]:
    parts = children(space) or {}
    for key, part in parts.items():
        if text.startswith(f"{key}."):
            rest = text.removeprefix(f"{key}.")
            yield from ((key, *path) for path in _readings(rest, part))
    if isinstance(space, spaces.Dict):
        # "3" stands for the key 3, unless the space has the key "3" as well.
        lookalikes = [key for key in parts if str(key) == text]
        yield (lookalikes[0],) if lookalikes and text not in parts else (text,)


def declares(space: Space, path: Path) -> bool:
    inner = _part_at(space, path[:-1])
    return isinstance(inner, spaces.Dict) and path[-1] in inner.spaces


def declared_paths(keys: Sequence[str], space: Space) -> list[Path]:
    """The path of each dotted key that the space has."""
    paths = []
    for key in keys:
        if declared := [path for path in Dotted(key).readings(space) if declares(space, path)]:
            paths.append(declared[0])
    return paths


def undeclared_paths(keys: Sequence[str], space: Space) -> list[Path]:
    """Where dotted keys may lie that were dropped from what is now `space`."""
    readings = (path for key in keys for path in Dotted(key).readings(space))
    return [path for path in readings if not declares(space, path)]


def paths_to_drop(
    keys: Sequence[Path], observation_spaces: Sequence[Space], samples: Iterator[Any]
) -> tuple[Path, ...]:
    """A path for each key. One that no space has must turn up in `samples`, or is a mistake."""
    paths: list[Path] = []
    declared_keys: set[Path] = set()
    missing: dict[Path, tuple[Space, list[Path]]] = {}  # a space without it, and what it may mean
    for key, space in itertools.product(keys, observation_spaces):
        candidates = _candidates(key, space)
        if declared := [path for path in candidates if declares(space, path)]:
            paths.append(declared[0])
            declared_keys.add(key)
        else:
            missing[key] = (space, candidates)
    missing = {key: entry for key, entry in missing.items() if key not in declared_keys}

    # Only a Dict's value can hold a key that its space lacks.
    parents = (_part_at(space, candidates[0][:-1]) for space, candidates in missing.values())
    if any(isinstance(parent, spaces.Dict) for parent in parents):
        for obs in _a_few(samples):
            for key, (_, candidates) in list(missing.items()):
                if held := [path for path in candidates if _holds(obs, path)]:
                    paths.append(held[0])
                    del missing[key]
            if not missing:
                break
    if missing:
        space, candidates = next(iter(missing.values()))
        raise InputError(_no_such_key(space, candidates[0]))
    return tuple(dict.fromkeys(paths))


def _candidates(key: Path, space: Space) -> list[Path]:
    """The paths that an entry of `drop_keys` may mean. There is always at least one."""
    if isinstance(dotted := key[0], Dotted):
        return dotted.readings(space) or [(dotted.text,)]
    return [key]


def _a_few(samples: Iterator[Any]) -> Iterable[Any]:
    deadline = None  # counted from the first sample, for which an env has to be built
    try:
        for obs in itertools.islice(samples, _MOST_SAMPLES):
            yield obs
            deadline = deadline or time.monotonic() + _MOST_SECONDS
            if time.monotonic() > deadline:
                return
    except Exception:
        return  # an env may well refuse random actions


def _part_at(space: Space | None, path: Path) -> Space | None:
    for key in path:
        space = None if space is None else (children(space) or {}).get(key)
    return space


def _holds(obs: Any, path: Path) -> bool:
    try:
        for key in path[:-1]:
            obs = obs[key]
    except (LookupError, TypeError):
        return False
    return isinstance(obs, Mapping) and path[-1] in obs


def _no_such_key(space: Space, path: Path) -> str:
    depth = max(n for n in range(len(path)) if _part_at(space, path[:n]) is not None)
    inner = _part_at(space, path[:depth])
    keys: list[Hashable] = list(inner.spaces) if isinstance(inner, spaces.Dict) else []
    return (
        f"drop_keys: {label('observation', path[:depth])} has no key {path[depth]!r} "
        f"(its keys are {keys}).{suggest(path[depth], keys)}"
    )
