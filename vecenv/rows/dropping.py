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
        yield (text if text in parts else next((k for k in parts if str(k) == text), text),)


def declares(space: Space, path: Path) -> bool:
    inner = _part_at(space, path[:-1])
    return isinstance(inner, spaces.Dict) and path[-1] in inner.spaces


def declared_paths(keys: Sequence[str], space: Space) -> list[Path]:
    """The path of each dotted key that the space has."""
    options = ([x for x in Dotted(key).readings(space) if declares(space, x)] for key in keys)
    return [paths[0] for paths in options if paths]


def undeclared_paths(keys: Sequence[str], space: Space) -> list[Path]:
    """Where dotted keys may lie that were dropped from what is now `space`."""
    readings = (path for key in keys for path in Dotted(key).readings(space))
    return [path for path in readings if not declares(space, path)]


def paths_to_drop(
    keys: Sequence[Path], observation_spaces: Sequence[Space], samples: Iterator[Any]
) -> tuple[Path, ...]:
    """A path for each key. One that no space has must turn up in `samples`, or is a mistake."""
    paths, missing, known = [], {}, set()
    for key, space in itertools.product(keys, observation_spaces):
        dotted = key[0] if isinstance(key[0], Dotted) else None
        options = (dotted.readings(space) or [(dotted.text,)]) if dotted else [key]
        if declared := [path for path in options if declares(space, path)]:
            paths.append(declared[0])
            known.add(key)
        else:
            missing[key] = (space, options)
    missing = {key: entry for key, entry in missing.items() if key not in known}
    if any(isinstance(_part_at(s, p[0][:-1]), spaces.Dict) for s, p in missing.values()):
        for obs in _a_few(samples):
            for key, (_, options) in list(missing.items()):
                if held := [path for path in options if _holds(obs, path)]:
                    paths.append(held[0])
                    del missing[key]
            if not missing:
                break
    for space, options in missing.values():
        raise InputError(_no_such_key(space, options[0]))
    return tuple(dict.fromkeys(paths))


def _a_few(samples: Iterator[Any]) -> Iterable[Any]:
    deadline = None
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
