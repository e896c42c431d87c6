"""The one description of a network: its parts, their sizes, and their parameters' names.

The torch form (policy.py) and the compiled form (compiled_network.py) are both built from it. It
holds no weights, so it can tell whether a network would fit before that is built.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from vecenv.config.settings import Config
from vecenv.errors import InputError
from vecenv.machine import usable_cores
from vecenv.rows.layout import Layout
from vecenv.rows.nodes import TextLeaf
from vecenv.rows.spaces import choice_counts, discrete_range
from vecenv.train.model.cores import CORES
from vecenv.train.model.features import (
    MAX_CATEGORIES,
    VOCABULARY,
    Feature,
    Ids,
    Vector,
    Words,
    axes_of,
    item_of,
)
from vecenv.train.model.reader import CentralSpaces, Features
from vecenv.train.model.segments import Segments

Shapes = dict[str, tuple[int, ...]]  # by the parameters' names

_EMBEDDING_WIDTH = 8  # for a grid's cell and for a word
_DQN_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # channels, kernel and stride
_BOARD_CHANNELS = (16, 16)
_CONDITIONED_WIDTH = 16  # for a cell that then passes through a filter
_TABLE_NAMES = {
    "category": "table",
    "grid": "0.table",
    "text": "words.weight",
    "board": "cells.table",
    "conditioned": "cells.table",
}
_DENSE_NAMES = {"vector": "", "grid": ".1", "text": ".out", "conditioned": ".out"}
# Weights times samples in a minibatch, past which a GPU is faster than a core. With less work, a
# GPU waits for the launches of its kernels. docs/guides/gpu.md has the measurements.
_WORK_PER_CORE = 100_000_000


class Dense(NamedTuple):
    inputs: int
    outputs: int

    def shapes(self, prefix: str) -> Shapes:
        weight, bias = (self.outputs, self.inputs), (self.outputs,)
        return {f"{prefix}.weight": weight, f"{prefix}.bias": bias}


class Convolution(NamedTuple):
    inputs: int
    outputs: int
    kernel: int
    stride: int
    padding: int = 0

    def output_shape(self, shape: tuple[int, int, int]) -> tuple[int, int, int]:
        """From one of (channels, rows, columns)."""
        rows, columns = ((x + 2 * self.padding - self.kernel) // self.stride + 1 for x in shape[1:])
        return self.outputs, rows, columns

    def shapes(self, prefix: str) -> Shapes:
        weight = (self.outputs, self.inputs, self.kernel, self.kernel)
        return {f"{prefix}.weight": weight, f"{prefix}.bias": (self.outputs,)}


class Table(NamedTuple):
    """Embeddings for ids that come in groups. Column c of a group has `counts[c]` rows."""

    counts: NDArray[np.int64]
    width: int

    @property
    def shape(self) -> tuple[int, int]:
        return int(self.counts.sum()), self.width


class LeafEncoder(NamedTuple):
    """The layers from one leaf of the observation to a vector of the network's width."""

    feature: Feature
    kind: str  # vector, category, grid, conditioned, text, image or board; others have no layers
    table: Table | None = None
    convolutions: tuple[Convolution, ...] = ()
    dense: Dense | None = None
    filter: Dense | None = None  # of a conditioned grid: from the text to the weights of its filter

    @property
    def convolution_work(self) -> int:
        """The multiply-adds of its convolutions, for one sample."""
        if not self.convolutions:
            return 0
        shape, work = image_shape(self.feature), 0
        for layer in self.convolutions:
            shape = layer.output_shape(shape)
            work += math.prod(shape) * layer.inputs * layer.kernel**2
        return work

    def shapes(self, prefix: str) -> Shapes:
        shapes: Shapes = {}
        if self.table:
            shapes[f"{prefix}.{_TABLE_NAMES[self.kind]}"] = self.table.shape
        for index, convolution in enumerate(self.convolutions):
            shapes |= convolution.shapes(f"{prefix}.layers.{2 * index}")  # each has a ReLU after it
        if self.filter:
            shapes |= self.filter.shapes(f"{prefix}.filter")
        if self.dense:
            last_layer = f".layers.{2 * len(self.convolutions) + 1}"
            shapes |= self.dense.shapes(prefix + _DENSE_NAMES.get(self.kind, last_layer))
        return shapes


def _leaf_encoder(feature: Feature, width: int) -> LeafEncoder:
    if isinstance(feature, Vector):
        return LeafEncoder(feature, "vector", dense=Dense(feature.size, width))
    if isinstance(feature, Words):
        table = Table(np.array([VOCABULARY]), _EMBEDDING_WIDTH)
        return LeafEncoder(feature, "text", table, dense=Dense(feature.size * table.width, width))
    if isinstance(feature, Ids) and not feature.is_grid:
        return LeafEncoder(feature, "category", Table(feature.counts.ravel(), width))
    if feature.kind.startswith("board"):
        return _board_encoder(feature, width)
    if isinstance(feature, Ids):
        # A cell's embedding is the same wherever it lies. The dense layer learns about places.
        table = _cell_table(feature)
        cells = feature.size // len(table.counts)
        return LeafEncoder(feature, "grid", table, dense=Dense(cells * table.width, width))
    if feature.kind.startswith("image"):
        return _image_encoder(feature, width)
    return LeafEncoder(feature, feature.kind)


def _with_conditioning(encoders: list[LeafEncoder], features: Features) -> list[LeafEncoder]:
    """If the actor reads a text, each of its grids passes through a filter that the text gives."""
    if features.varies or all(x.kind != "text" for x in features.for_actor(encoders)):
        return encoders
    return [
        _conditioned(encoder) if encoder.kind == "grid" and not is_privileged else encoder
        for encoder, is_privileged in zip(encoders, features.is_privileged, strict=True)
    ]


def _conditioned(grid: LeafEncoder) -> LeafEncoder:
    assert grid.table and grid.dense
    return grid._replace(
        kind="conditioned",
        table=Table(grid.table.counts, _CONDITIONED_WIDTH),
        filter=Dense(grid.dense.outputs, _CONDITIONED_WIDTH * grid.table.width),
    )


def _cell_table(feature: Ids) -> Table:
    channels = feature.shape[-1] if len(feature.shape) > 2 else 1
    return Table(np.reshape(feature.counts, (-1, channels)).max(0), _EMBEDDING_WIDTH)


def _image_encoder(feature: Feature, width: int) -> LeafEncoder:
    """The convolutions of the DQN paper, less any that a small image has no room for."""
    shape, convolutions = image_shape(feature), []
    for outputs, kernel, stride in _DQN_CONVOLUTIONS:
        if min(shape[1:]) >= 2 * kernel:
            convolutions.append(Convolution(shape[0], outputs, kernel, stride))
            shape = convolutions[-1].output_shape(shape)
    return LeafEncoder(feature, "image", None, tuple(convolutions), Dense(math.prod(shape), width))


def _board_encoder(feature: Feature, width: int) -> LeafEncoder:
    """Ids that are only 0 or 1 are read as numbers. The first layer keeps the board's size."""
    shape, table = image_shape(feature), None
    if isinstance(feature, Ids) and feature.counts.max() > 2:
        table = _cell_table(feature)
        shape = (table.width, *shape[1:])
    convolutions: list[Convolution] = []
    for outputs in _BOARD_CHANNELS:
        if not convolutions or min(shape[1:]) >= 3:
            padding = 0 if convolutions else 1
            convolutions.append(Convolution(shape[0], outputs, 3, 1, padding))
            shape = convolutions[-1].output_shape(shape)
    return LeafEncoder(feature, "board", table, tuple(convolutions), Dense(math.prod(shape), width))


def image_axes(feature: Feature) -> tuple[int, int, int, int]:
    """`axes_of` the input that an image's or a board's feature gives."""
    if isinstance(feature, Ids):
        return axes_of(feature.shape, channels_first=False)
    return axes_of(feature.leaf.shape, feature.kind.endswith("chw"))


def image_shape(feature: Feature) -> tuple[int, int, int]:
    """Its channels, rows and columns."""
    planes, rows, columns, depth = image_axes(feature)
    return planes * depth, rows, columns


class Actions:
    """An action space, as the policy sees it: some discrete choices, and some numbers."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.num_continuous = 0
        for leaf in layout.leaves:
            if isinstance(leaf, TextLeaf):
                raise InputError(f"{leaf.name} is a string, which the trainer cannot choose")
            if not discrete_range(leaf.space):
                self.num_continuous += math.prod(leaf.shape)
        # How many options each discrete action has.
        self.choices = tuple(n for counts in choice_counts(layout.space) for n in counts.tolist())
        self.num_discrete, self.num_logits = len(self.choices), sum(self.choices)
        self.num_outputs = self.num_logits + self.num_continuous
        if not 0 < self.num_outputs <= MAX_CATEGORIES:
            raise InputError(
                f"the trainer takes 1 to {MAX_CATEGORIES:,} choices, not {layout.space}"
            )
        if self.num_discrete * (most := max(self.choices, default=0)) > MAX_CATEGORIES:
            raise InputError(
                f"the trainer pads each discrete action to the largest, and takes at most "
                f"{MAX_CATEGORIES:,} choices after that. Here {self.num_discrete:,} actions padded "
                f"to {most:,} make {self.num_discrete * most:,}: split the largest into several"
            )


class FedInput(NamedTuple):
    """An input that --feed adds, and its layer to the network's width. See feed.py."""

    name: str  # discrete, continuous or reward
    size: int
    layer: Table | Dense

    @property
    def dtype(self) -> type:
        return np.int32 if isinstance(self.layer, Table) else np.float32

    def shapes(self, prefix: str) -> Shapes:
        if isinstance(self.layer, Table):
            return {f"{prefix}.table": self.layer.shape}
        return self.layer.shapes(prefix)


def _fed_inputs(feed: Sequence[str], actions: Actions, width: int) -> list[FedInput]:
    fed = []
    if "action" in feed and actions.num_discrete:
        counts = np.array(actions.choices) + 1  # with an id for "no action yet"
        fed.append(FedInput("discrete", actions.num_discrete, Table(counts, width)))
    if "action" in feed and (size := actions.num_continuous):
        fed.append(FedInput("continuous", size, Dense(size, width)))
    if "reward" in feed:
        fed.append(FedInput("reward", 1, Dense(1, width)))
    return fed


class Description:
    """Make one for each policy, since that policy takes over the normalisers in `features`."""

    def __init__(
        self,
        config: Config,
        observations: Layout,
        actions: Layout,
        own_encoder: bool = False,
        central: CentralSpaces | None = None,
    ) -> None:
        self.config, self.has_own_encoder = config, own_encoder
        self.central = dict(central or {})
        self.has_own_modules = own_encoder or config.has_own_core
        self.width = width = config.hidden_size
        self.features = Features.choose(observations, config, own_encoder, self.central)
        self.has_privileged = any(self.features.is_privileged)
        self.encoders = [_leaf_encoder(item_of(part), width) for part in self.features.parts]
        if config.condition_on_text:
            self.encoders = _with_conditioning(self.encoders, self.features)
        self.has_conditioning = any(encoder.kind == "conditioned" for encoder in self.encoders)
        self.has_images = any(encoder.kind == "image" for encoder in self.encoders)
        self.layers = config.lstm_layers
        # None for a user's own. A network with no memory has an LSTM of no layers.
        self.core = None if config.has_own_core else CORES[config.core if self.layers else "lstm"]
        self.actions = Actions(actions)
        self.fed = _fed_inputs(config.feed, self.actions, width)
        self.hidden = Dense(width, 2 * width)  # a layer for the actor beside one for the critic
        self.actor = Dense(width, self.actions.num_outputs)
        self.critic = Dense(width, 1)

    def parameter_shapes(self) -> Shapes:
        """Named as in the saved weights, and ordered as csrc/train/network/build.c lays them out.

        A user's own modules are left out. So are the layers that pool a Sequence or a Graph, whose
        leaves' encoders are also saved under other names.
        """
        shapes: Shapes = {}
        for encoder, name in zip(self.encoders, self.encoder_names(), strict=True):
            shapes |= encoder.shapes(name)
        for index, fed in enumerate(self.fed):
            shapes |= fed.shapes(f"feed.parts.{index}")
        if self.core:
            for layer in range(self.layers):
                for name, shape in self.core.layer_shapes(self.width).items():
                    shapes[f"core.{self.core.cells}.{layer}.{name}"] = shape
        shapes |= self.hidden.shapes("hidden")
        if self.has_privileged:
            shapes["privileged.weight"] = (self.width, self.width)
        shapes |= self.actor.shapes("actor.out") | self.critic.shapes("critic.out")
        return shapes | {"actor.log_std": (self.actions.num_continuous,)}

    def encoder_names(self) -> list[str]:
        """The name of each leaf's module. The privileged leaves have an encoder to themselves."""
        flags = self.features.is_privileged
        return [
            f"{'privileged_' if flag else ''}encoder.parts.{flags[:index].count(flag)}"
            for index, flag in enumerate(flags)
        ]

    def blank_inputs(self, rows: int) -> list[NDArray[Any]]:
        """The observation's inputs and then the fed ones, in the right shapes and dtypes."""
        fed: list[NDArray[Any]] = [np.zeros((rows, x.size), x.dtype) for x in self.fed]
        return [*self.features.blank(rows), *fed]

    def as_observed(self, segments: Segments[Any]) -> Segments[Any]:
        """The same segments, without the fed inputs and the privileged ones."""
        if not (self.fed or self.has_privileged):
            return segments
        return replace(segments, inputs=self.features.for_actor(segments.inputs))

    @property
    def num_weights(self) -> int:
        return sum(map(math.prod, self.parameter_shapes().values()))

    @property
    def convolution_work(self) -> int:
        return sum(encoder.convolution_work for encoder in self.encoders)

    @property
    def size_settings(self) -> str:
        """For a message that it is too large."""
        return f"a network of hidden_size={self.width} and lstm_layers={self.layers}"

    def gains_from_gpu(self, samples: int) -> bool:
        """For passes over this many samples. A user's own module is taken to be a large one."""
        if self.has_images or self.has_own_modules:
            return True
        work = (self.num_weights + self.convolution_work) * samples
        return work > _WORK_PER_CORE * usable_cores()
