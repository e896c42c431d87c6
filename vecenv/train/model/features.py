"""From the values of one leaf of the observation to one of the network's inputs.

The collector stores these inputs rather than the rows. An update thus sees exactly what the policy
saw, however far the running statistics have moved since, and images stay uint8.
"""

import functools
import math
import zlib
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import nn

from vecenv import _C
from vecenv.errors import ObservationError
from vecenv.rows.nodes import Leaf, TextLeaf
from vecenv.rows.spaces import discrete_range
from vecenv.train.model.segments import Flags, Indices

MIN_IMAGE_SIDE = 32
MAX_GRID_IDS = 256
MAX_CATEGORIES = 1 << 20
VOCABULARY = 2048
MAX_WORDS = 64
STRUCTURE = "structure"  # the kind of a length, an index or a Graph's links, which are passed on
LARGEST_NUMBER = 2.0**400  # past this, a variance could overflow; normalize.c refuses it too
CONSTANT_BELOW = 1e-14  # a variance that is no more than the rounding of a float32 near 1
_GRIDS = ("grid", "grid-chw", "grid-stack")
BOARDS = ("board-chw", "board-hwc")

Array = TypeVar("Array", NDArray[Any], torch.Tensor)


def first_row(wrong: NDArray[np.bool_]) -> int:
    """The first row in which any entry is `wrong`."""
    return int(np.argwhere(wrong)[0, 0])


def leaf_key(leaf: Leaf) -> str:
    return leaf.key or "obs"


class Feature:
    """Passes a leaf on as it is: an image, a board of numbers, or what a user's encoder reads.

    Each feature is called with the leaf's values in some rows, and with which of those are live.
    `ids` are the rows' numbers if a normaliser is to learn from the values, and otherwise None.
    """

    def __init__(self, leaf: Leaf, kind: str) -> None:
        self.leaf = leaf
        self.kind = kind

    def __call__(self, values: NDArray[Any], live: Flags, ids: Indices | None) -> NDArray[Any]:
        if isinstance(self.leaf, TextLeaf):
            return values.copy().view(np.uint8).reshape(len(values), -1)
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise self.not_finite(values)
        return values.copy()

    def not_finite(self, values: NDArray[Any]) -> ObservationError:
        wrong = ~(np.abs(values, dtype=np.float64) < LARGEST_NUMBER)
        return ObservationError(f"{self.leaf.name} holds {values[wrong][0]}", first_row(wrong))


class Normalizer(nn.Module):
    """The running mean and variance of a vector's entries.

    They are kept in NumPy, on the CPU. It is a module so that they are in the policy's
    `state_dict`, and are saved, loaded and copied with its weights.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        # The rows are count, mean and variance.
        self.moments: NDArray[np.float64] = np.repeat([[0.0], [0.0], [1.0]], size, axis=1)
        self.constant_below = CONSTANT_BELOW
        # Each row of the envs sums its own new observations, so the order in which rows are read
        # changes no bit. csrc/train/normalize.h has the columns.
        self.sums = np.zeros((0, 1 + 2 * size))
        self.is_blank = False  # it is learning, and has yet to see an observation

    def __getstate__(self) -> dict[str, Any]:
        """A copy does not go on learning."""
        return vars(self) | {"sums": self.sums[:0], "is_blank": False}

    def start_learning(self, rows: int) -> None:
        self.sums = np.zeros((rows, self.sums.shape[1]))
        self.is_blank = bool(self.moments.size) and not self.moments[0].any()

    def start_from(self, values: NDArray[np.float64], live: Flags) -> None:
        """The first deviations are from a value, not from 0, so that a constant's are exactly 0."""
        if self.is_blank and live.any() and (np.abs(values) < LARGEST_NUMBER).all():
            self.moments[1], self.is_blank = values[live][0], False

    def forward(
        self, values: NDArray[np.float64], live: Flags, ids: Indices | None = None
    ) -> NDArray[np.float32] | None:
        """`(values - mean) * scales()`, clipped to `_C.NORMALIZE_CLIP` either way.

        Given the rows' `ids`, the live ones count in the next `update`. An outlier counts as at
        most a thousand standard deviations, or the root of the count if that is more. If any value
        is not finite or is past `LARGEST_NUMBER`, nothing changes and the result is None.
        """
        if self.is_blank and ids is not None:
            self.start_from(values, live)
        return _C.normalize(self.moments, self.constant_below, values, self.sums, ids, live)

    def update(self) -> None:
        """Add the observations since the last update to the statistics."""
        _C.update_moments(self.moments, self.sums)

    def scales(self) -> NDArray[np.float64]:
        """One over each entry's standard deviation, but 0 for an entry that has never varied.

        The network has learnt nothing about such an entry. If it moves a little in a later
        evaluation, that must not be magnified into a large input.
        """
        variance = self.moments[2]
        return np.where(
            variance < self.constant_below, 0, 1 / np.sqrt(variance + _C.NORMALIZE_EPSILON)
        )

    def get_extra_state(self) -> torch.Tensor:
        return torch.tensor(self.moments)

    def set_extra_state(self, state: torch.Tensor) -> None:
        self.moments[:] = state.cpu().numpy()  # in place, as a compiled collector reads it


class Vector(Feature):
    """Numbers, brought to mean 0 and variance 1 by running statistics."""

    dtype = np.float32

    def __init__(self, leaf: Leaf, kind: str) -> None:
        super().__init__(leaf, kind)
        self.size = math.prod(leaf.shape)
        self.normalizer = Normalizer(self.size)

    def __call__(self, values: NDArray[Any], live: Flags, ids: Indices | None) -> NDArray[Any]:
        flat = self.flat(values)
        if (normalized := self.normalizer.forward(flat, live, ids)) is None:
            raise self.not_finite(flat)
        return normalized

    def flat(self, values: NDArray[Any]) -> NDArray[np.float64]:
        return values.astype(np.float64, "C").reshape(len(values), self.size)


def with_channels_last(frames: Array, channels_first: bool) -> Array:
    """A batch of frames, or of stacks of frames, as (rows, height, width, channels).

    A stack joins the channels: four frames of three channels become one of twelve.
    """
    rows = frames.shape[0]
    if channels_first:
        height, width = frames.shape[-2:]
        joined = frames.reshape(rows, math.prod(frames.shape[1:-2]), height, width)
        return joined.swapaxes(1, 2).swapaxes(2, 3)
    if frames.ndim == 4:
        return frames
    if has_stack_last(frames.shape[1:]):
        return frames.reshape(*frames.shape[:3], frames.shape[3] * frames.shape[4])
    _, stack, height, width, channels = frames.shape
    return frames.swapaxes(1, 2).swapaxes(2, 3).reshape(rows, height, width, stack * channels)


def has_stack_last(shape: tuple[int, ...]) -> bool:
    """Such as (84, 84, 3, 4), whose first two axes are the plane."""
    return len(shape) == 4 and min(shape[:2]) >= MIN_IMAGE_SIDE > max(shape[2:])


def axes_of(shape: tuple[int, ...], channels_first: bool) -> tuple[int, int, int, int]:
    """A frame or a stack as (planes, rows, columns, depth). Planes times depth are its channels."""
    if len(shape) == 2:
        return 1, shape[0], shape[1], 1
    if channels_first:
        return math.prod(shape[:-2]), shape[-2], shape[-1], 1
    if len(shape) == 3 or has_stack_last(shape):
        return 1, shape[0], shape[1], math.prod(shape[2:])
    return shape[0], shape[1], shape[2], shape[3]


class Ids(Feature):
    """Category ids, counted from 0. `counts` says how many each entry has."""

    def __init__(self, leaf: Leaf, kind: str) -> None:
        super().__init__(leaf, kind)
        self.low, high = id_range(leaf)
        self.shape, self.is_grid = leaf.shape, kind != "category"
        self.size = math.prod(leaf.shape)
        self.is_rearranged = kind in ("grid-chw", "grid-stack", "board-chw") or (
            kind == "board-hwc" and len(leaf.shape) == 4
        )
        if self.is_rearranged:
            bounds = np.stack([np.broadcast_to(x, leaf.shape) for x in (self.low, high)])
            self.low, high = self.channels_last(bounds)
            self.shape = high.shape
        self.counts = high - self.low + 1
        self.limits = np.asarray(self.counts, np.uint64)
        self.dtype = np.uint8 if self.counts.max(initial=0) <= 256 else np.int32
        # Every byte is then an id as it stands, and needs neither a shift nor a check.
        self.any_byte = leaf.dtype == np.uint8 and bool((self.counts == 256).all())

    def channels_last(self, values: Array) -> Array:
        """A batch of grids as (rows, height, width, channels), which is how the network reads."""
        if not self.is_rearranged:
            return values
        return with_channels_last(values, channels_first=self.kind.endswith("chw"))

    def __call__(self, values: NDArray[Any], live: Flags, ids: Indices | None) -> NDArray[Any]:
        if self.is_rearranged:
            values = self.channels_last(values)
        if self.any_byte:
            return values.copy()
        shifted = values.astype(np.int64, "C") - self.low
        if np.count_nonzero(live) < len(live):
            shifted[~live] = 0
        wrong = shifted.view(np.uint64) >= self.limits  # as unsigned, a negative id is too large
        if np.count_nonzero(wrong):
            message = f"{self.leaf.name} holds {values[wrong][0]}, outside {self.leaf.space}"
            raise ObservationError(message, first_row(wrong))
        return shifted.astype(self.dtype)  # type: ignore[no-any-return]


class Words(Feature):
    """A string as the hashes of its words, in order; 0 is no word."""

    dtype = np.int16

    def __init__(self, leaf: Leaf, kind: str) -> None:
        super().__init__(leaf, kind)
        self.size = min(MAX_WORDS, leaf.nbytes // 2 + 1)

    def __call__(self, values: NDArray[Any], live: Flags, ids: Indices | None) -> NDArray[Any]:
        return np.array([_hash_words(text, self.size) for text in values.tolist()], self.dtype)


@functools.lru_cache(maxsize=4096)
def _hash_words(text: bytes, size: int) -> NDArray[np.int16]:
    words = text.replace(b",", b" ,").split(maxsplit=size - 1)  # the last takes all that is left
    hashes = [1 + zlib.crc32(word) % (VOCABULARY - 1) for word in words]
    return np.array(hashes + [0] * (size - len(hashes)), np.int16)


class Items(Feature):
    """A leaf inside a Sequence, a Graph or a OneOf. It is `live` where it holds a value.

    The axes that count items are kept, at whatever length the rows have them.
    """

    def __init__(self, leaf: Leaf, item: Feature) -> None:
        super().__init__(leaf, item.kind)
        self.item = item

    def __call__(self, values: NDArray[Any], live: Flags, ids: Indices | None) -> NDArray[Any]:
        # With no live item it encodes one of the padding, to learn the result's shape and dtype.
        found = values[live] if live.any() else values.reshape(-1, *self.item.leaf.shape)[:1]
        if ids is not None:  # the row of each item
            ids = ids[live.nonzero()[0]] if live.any() else None
        try:
            encoded = self.item(found, np.full(len(found), live.any()), ids)
        except ObservationError as error:
            raise ObservationError(str(error), int(np.argwhere(live)[error.row, 0])) from None
        inputs = np.zeros((*live.shape, *encoded.shape[1:]), encoded.dtype)
        inputs[live] = encoded
        return inputs


def item_of(feature: Feature) -> Feature:
    """What reads one of the leaf's values."""
    return feature.item if isinstance(feature, Items) else feature


def needs_cast(feature: Feature) -> bool:
    """Whether it is an image or a board of numbers in a dtype that C does not read."""
    is_raw = type(feature) is Feature and feature.kind.startswith(("image", "board"))
    return is_raw and feature.leaf.dtype not in (np.uint8, np.float32)


def one_item(leaf: Leaf) -> Leaf:
    return replace(leaf, shape=leaf.shape[len(leaf.outer) :], outer=())


def id_range(leaf: Leaf) -> tuple[Any, Any]:
    if isinstance(leaf.space, spaces.Box):
        # Clipped, so that an unbounded integer Box counts as many ids and does not overflow.
        bounds = (leaf.space.low, leaf.space.high)
        low, high = (b.astype(np.float64).clip(-(2**52), 2**52).astype(np.int64) for b in bounds)
        return low, high
    found = discrete_range(leaf.space)
    assert found
    return found


def holds_cell_ids(leaf: Leaf) -> bool:
    if leaf.dtype.kind == "f" or not leaf.nbytes:
        return False
    low, high = id_range(leaf)
    return bool(np.max(high - low) < MAX_GRID_IDS)


_CLASSES = {"vector": Vector, "category": Ids, "text": Words} | dict.fromkeys(_GRIDS, Ids)


def build_feature(leaf: Leaf, kind: str) -> Feature:
    if kind in BOARDS and holds_cell_ids(leaf):
        return Ids(leaf, kind)
    return _CLASSES.get(kind, Feature)(leaf, kind)
