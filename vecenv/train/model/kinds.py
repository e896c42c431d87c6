"""Chooses how each leaf of an observation is read: as a vector, a grid, an image and so on."""

import math
from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from vecenv.config.settings import Config
from vecenv.errors import InputError, suggest
from vecenv.rows.layout import Layout
from vecenv.rows.nodes import Leaf, TextLeaf
from vecenv.rows.spaces import Path
from vecenv.rows.variable import structure_of
from vecenv.train.model.features import (
    BOARDS,
    MAX_CATEGORIES,
    MIN_IMAGE_SIDE,
    STRUCTURE,
    axes_of,
    has_stack_last,
    holds_cell_ids,
    id_range,
    leaf_key,
    one_item,
)

MIN_BOARD_SIDE = 5


def _fitting_kinds(leaf: Leaf) -> list[str]:
    """The kinds that can read this leaf, the likeliest first."""
    if isinstance(leaf, TextLeaf):
        return ["text"]
    is_stack = len(leaf.shape) == 4  # of frames with three axes, which are read as one would be
    frame = leaf.shape[1:] if is_stack else leaf.shape
    if has_stack_last(leaf.shape):
        frame = (*leaf.shape[:2], 1)
    ids = _kinds_of_ids(leaf, frame)
    boards = _ordered(frame, *BOARDS) if len(frame) in (2, 3) and leaf.nbytes else []
    if len(frame) == 2:
        boards = boards[:1]  # there are no channels to order
    if isinstance(leaf.space, spaces.Discrete | spaces.MultiDiscrete):
        return [*ids, *boards, "vector"]
    if not isinstance(leaf.space, spaces.Box) or not boards:
        return ["vector", *boards, *ids]
    images = _ordered(frame, "image-chw", "image-hwc")
    large = min(frame[1:] if images[0] == "image-chw" else frame[:2]) >= MIN_IMAGE_SIDE
    # Pixels fill their dtype's range. A smaller range means ids, however large the grid.
    if "grid" in ids and (not large or leaf.space.high.max() < 255):
        return [*ids, *boards, *images, "vector"]
    return [*images, *boards, *ids, "vector"] if large else ["vector", *boards, *images, *ids]


def _kinds_of_ids(leaf: Leaf, frame: tuple[int, ...]) -> list[str]:
    """The kinds that can read this leaf's values as ids, the likeliest first."""
    if leaf.dtype.kind == "f" or not leaf.nbytes:
        return []
    kinds = []
    if len(frame) >= 2 and holds_cell_ids(leaf):
        if len(leaf.shape) == 4:
            kinds = [*_ordered(frame, "grid-chw", "grid-stack"), "grid"]
        elif len(frame) == 3:
            kinds = _ordered(frame, "grid-chw", "grid")
        else:
            kinds = ["grid"]
    low, high = id_range(leaf)
    if (high - low + 1).sum(dtype=np.float64) <= MAX_CATEGORIES:
        kinds.append("category")
    return kinds


def _ordered(frame: tuple[int, ...], channels_first: str, channels_last: str) -> list[str]:
    """The two kinds, the likelier first."""
    if len(frame) == 3 and _has_channels_first(*frame):
        return [channels_first, channels_last]
    return [channels_last, channels_first]


def _has_channels_first(first: int, middle: int, last: int) -> bool:
    """A guess from a frame's shape. Height and width are usually equal, or alike in size."""
    if middle in (first, last):
        return first != middle
    if min(first, last) <= 4:
        return first < last
    return abs(math.log(first / middle)) > abs(math.log(last / middle))


def _suits_a_board(leaf: Leaf) -> bool:
    """Whether it is planes of 0s and 1s. There convolutions learn sooner than a grid does.

    Where cells hold ids, as in MiniGrid, they do not: see docs/reference/benchmarks.md.
    """
    boards = [kind for kind in _fitting_kinds(leaf) if kind in BOARDS]
    if not boards or len(leaf.shape) < 3 or not holds_cell_ids(leaf):
        return False
    low, high = id_range(leaf)
    _, rows, columns, _ = axes_of(leaf.shape, channels_first=boards[0] == "board-chw")
    return bool(np.max(high - low) <= 1) and MIN_BOARD_SIDE <= min(rows, columns) < MIN_IMAGE_SIDE


def keys_of_planes(layout: Layout, config: Config) -> list[str]:
    """The keys for which `convolve_boards` decides between a board and a grid."""
    keys = (leaf_key(leaf) for leaf in layout.leaves if _suits_a_board(one_item(leaf)))
    return [key for key in keys if key not in config.encoders]


def choose_kinds(layouts: Sequence[Layout], config: Config) -> dict[str, str]:
    """How each leaf is read, by its key."""
    structure = set[Path]().union(*(structure_of(layout.root) for layout in layouts))
    leaves = [leaf for layout in layouts for leaf in layout.leaves]
    fitting = {
        leaf_key(leaf): [STRUCTURE] if leaf.path in structure else _fitting_kinds(one_item(leaf))
        for leaf in leaves
    }
    if len(fitting) != len(leaves):
        raise InputError(f"two observation keys read the same when joined by dots: {list(fitting)}")
    chosen = {key: kinds[0] for key, kinds in fitting.items()}
    planes = [key for layout in layouts for key in keys_of_planes(layout, config)]
    boards = dict.fromkeys(planes if config.convolve_boards else (), "board")
    for key, kind in (boards | config.encoders).items():
        if key not in fitting:
            raise InputError(
                f"encoders: no key {key!r} among {list(fitting)}.{suggest(key, fitting)}"
            )
        if kind in ("board", "image"):  # with its channels where they are likelier to be
            kind = next((x for x in fitting[key] if x.startswith(kind)), kind)
        if kind not in fitting[key]:
            raise InputError(
                f"encoders: {key!r} can be read as one of {fitting[key]}, not {kind!r}"
            )
        chosen[key] = kind
    return chosen
