"""Questions about Gymnasium spaces: which are supported, how two differ, how to pad them."""

import reprlib
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from vecenv.errors import InputError

Space: TypeAlias = spaces.Space[Any]
Path: TypeAlias = tuple[Hashable, ...]

MAX_DEPTH = 32
MAX_MASK_SIZE = 65_536
MAX_ITEMS = 64  # the default of `max_items`
ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def label(role: str, path: Path) -> str:
    """How an error names a part of a value: `observation['a'][0]`."""
    return role + "".join(f"[{key!r}]" for key in path)


def drop_keys_for(path: Path) -> str:
    """The argument of `make` that leaves this part of an observation out, for an error message."""
    key = path[0] if len(path) == 1 else path
    return f"drop_keys=[{key!r}]"


def children(space: Space) -> dict[Hashable, Space] | None:
    """A Dict's or Tuple's parts in order, by key or index; None for any other space."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces.items())
    if isinstance(space, spaces.Tuple):
        return dict(enumerate(space.spaces))
    return None


def is_one_of(space: Space) -> bool:
    return isinstance(space, getattr(spaces, "OneOf", ()))  # Gymnasium 0.29 has none


def contents(space: Any) -> dict[Hashable, Space] | None:
    """The spaces inside a Sequence, a Graph or a OneOf; None for any other space."""
    if isinstance(space, spaces.Sequence):
        return {"items": space.feature_space}
    if isinstance(space, spaces.Graph):
        edges: Any = {} if space.edge_space is None else {"edges": space.edge_space}
        return {"nodes": space.node_space, **edges}
    return dict(enumerate(space.spaces)) if is_one_of(space) else None


def is_text(space: Space) -> bool:
    return isinstance(space, spaces.Space) and space.dtype is not None and space.dtype.kind == "U"


def select(space: Space, role: str, dropped: Sequence[Path] = (), path: Path = ()) -> Space:
    """`space` without the `dropped` keys. Refuses what cannot be laid out in a row."""
    if len(path) > MAX_DEPTH:
        raise InputError(f"the {role} space is nested more than {MAX_DEPTH} deep; flatten it")
    if role == "observation" and (inside := contents(space)):
        for key, part in inside.items():
            select(part, role, (), (*path, key))
        return space
    parts = children(space)
    if parts is None:
        if not isinstance(space, ARRAY_SPACES) and not is_text(space):
            raise InputError(_unsupported(space, role, path))
        return space
    kept = [
        (key, select(part, role, dropped, (*path, key)))
        for key, part in parts.items()
        if (*path, key) not in dropped
    ]
    if isinstance(space, spaces.Dict):
        return spaces.Dict(kept)  # type: ignore[arg-type]
    return spaces.Tuple(part for _, part in kept)


def _unsupported(space: object, role: str, path: Path) -> str:
    kind = type(space)
    if kind.__module__.startswith("gym."):
        remedy = "It is from the old `gym` package: port the env to Gymnasium, or wrap it (Shimmy)"
    elif role == "observation" and path:
        remedy = f"Leave it out with {drop_keys_for(path)}, or convert it in a wrapper"
    else:
        remedy = "Convert it in a wrapper"
    return (
        f"{label(role, path)} has the space {kind.__name__}, which is not supported. {remedy}. "
        "Supported: Box, Discrete, MultiDiscrete, MultiBinary, Text, Dict and Tuple; and in "
        "observations Sequence, Graph and OneOf"
    )


def difference(
    a: Space, b: Space, role: str, path: Path = (), names: tuple[str, str] = ("one", "the other")
) -> str | None:
    """Where two supported spaces first differ, in words; None if one row layout serves both."""
    parts_a, parts_b = contents(a) or children(a), contents(b) or children(b)
    if parts_a is None or parts_b is None or _container(a) != _container(b):
        if parts_a is None and parts_b is None and _same_leaf(a, b):
            return None
        return f"{label(role, path)} is {a} in {names[0]} and {b} in {names[1]}"
    if parts_a.keys() != parts_b.keys():
        return (
            f"{label(role, path)} has the keys {reprlib.repr(list(parts_a))} in {names[0]} "
            f"and {reprlib.repr(list(parts_b))} in {names[1]}"
        )
    for key, part in parts_a.items():
        if found := difference(part, parts_b[key], role, (*path, key), names):
            return found
    return None


def _container(space: Space) -> tuple[bool, ...]:
    """What tells apart the kinds of space that hold others."""
    kinds = (isinstance(space, kind) for kind in (spaces.Dict, spaces.Sequence, spaces.Graph))
    return (*kinds, is_one_of(space), getattr(space, "stack", False))


def _same_leaf(a: Space, b: Space) -> bool:
    if is_text(a) and is_text(b):
        return text_width(a, 0) == text_width(b, 0)
    if isinstance(a, spaces.Box) and isinstance(b, spaces.Box):
        # Box's own == allows a tolerance, and is slow on images.
        return (
            a.dtype == b.dtype and np.array_equal(a.low, b.low) and np.array_equal(a.high, b.high)
        )
    if isinstance(a, spaces.MultiBinary) and isinstance(b, spaces.MultiBinary):
        return a.shape == b.shape  # its own == tells 3 from (3,)
    return a.shape == b.shape and a.dtype == b.dtype and a == b


def text_width(space: Space, default: int) -> int:
    """The bytes that any string of `space` fits in, or `default` if it states no length."""
    if not isinstance(space, spaces.Text):
        return default
    return max(1, space.max_length * max((len(c.encode()) for c in space.character_set), default=1))


def pad(agents: dict[Any, Space], role: str) -> Space:
    """One space that holds every agent's: Boxes grow to the largest, Discretes to the most."""
    (name, space), *others = agents.items()
    for other_name, other in others:
        differs = difference(space, other, role)
        if differs is None:
            continue
        padded = _pad_pair(space, other)
        if padded is None:
            raise InputError(
                f"agents {name!r} and {other_name!r} have spaces that cannot share a row: "
                f"{differs}. Only Boxes of one dtype and rank, or Discretes of one start, are "
                "padded. Make the others equal in a wrapper, or train them apart with --teams"
            )
        space = padded
    return space


def _pad_pair(a: Space, b: Space) -> Space | None:
    if isinstance(a, spaces.Discrete) and isinstance(b, spaces.Discrete):
        return (a if a.n > b.n else b) if (a.start, a.dtype) == (b.start, b.dtype) else None
    if not (isinstance(a, spaces.Box) and isinstance(b, spaces.Box)):
        return None
    if a.dtype != b.dtype or len(a.shape) != len(b.shape):
        return None
    shape = tuple(map(max, a.shape, b.shape))

    def grown(bound: Any) -> Any:
        extra = [(0, full - own) for full, own in zip(shape, bound.shape, strict=True)]
        return np.pad(bound, extra) if shape else bound

    low, high = np.minimum(grown(a.low), grown(b.low)), np.maximum(grown(a.high), grown(b.high))
    return spaces.Box(low, high, shape, low.dtype.type)


def discrete_range(space: Space) -> tuple[Any, Any] | None:
    """The lowest and highest value of each entry of a discrete space, as int64; else None."""
    if isinstance(space, spaces.MultiBinary):
        start, count = np.zeros(space.shape), np.full(space.shape, 2)
    elif isinstance(space, spaces.Discrete):
        start, count = np.asarray(space.start), np.asarray(space.n)
    elif isinstance(space, spaces.MultiDiscrete):
        start, count = space.start, space.nvec
    else:
        return None
    low = start.astype(np.int64)
    return low, low + count.astype(np.int64) - 1


def choice_counts(space: Space) -> list[NDArray[np.int64]]:
    """For each discrete leaf of an action space, in order, how many choices each entry has."""
    if (parts := children(space)) is not None:
        return [counts for part in parts.values() for counts in choice_counts(part)]
    if (bounds := discrete_range(space)) is None:
        return []
    low, high = bounds
    return [np.ravel(high - low + 1)]


def mask_size(action_space: Space) -> int:
    """The width of this space's action mask; 0 if it cannot have one."""
    choices = sum(counts.sum(dtype=np.float64) for counts in choice_counts(action_space))
    return int(choices) if choices <= MAX_MASK_SIZE else 0
