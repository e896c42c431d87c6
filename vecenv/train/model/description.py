"""The one description of a network: its parts, their sizes, and their parameters' names.

The torch form (policy.py) and the compiled form (compiled_network.py) are both built from it. It
holds no weights, so it can tell whether a network would fit before that is built.
"""

import math
from typing import NamedTuple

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
    Features,
    Ids,
    Vector,
    Words,
    item_of,
    with_channels_last,
)

Shapes = dict[str, tuple[int, ...]]  # by the parameters' names

_EMBEDDING_WIDTH = 8  # for a grid's cell and for a word
_DQN_CONVOLUTIONS = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # channels, kernel and stride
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
    kind: str  # vector, category, grid, text or image; any other has no layers
    table: Table | None = None
    convolutions: tuple[Convolution, ...] = ()
    dense: Dense | None = None

    def shapes(self, prefix: str) -> Shapes:
        shapes: Shapes = {}
        if self.table:
            name = {"category": "table", "grid": "0.table", "text": "words.weight"}[self.kind]
            shapes[f"{prefix}.{name}"] = self.table.shape
        for index, convolution in enumerate(self.convolutions):
            shapes |= convolution.shapes(f"{prefix}.layers.{2 * index}")  # each has a ReLU after it
        if self.dense:
            last_layer = f".layers.{2 * len(self.convolutions) + 1}"
            names = {"vector": "", "grid": ".1", "text": ".out", "image": last_layer}
            shapes |= self.dense.shapes(prefix + names[self.kind])
        return shapes


def _leaf_encoder(feature: Feature, width: int) -> LeafEncoder:
    if isinstance(feature, Vector):
        return LeafEncoder(feature, "vector", dense=Dense(feature.size, width))
    if isinstance(feature, Words):
        table = Table(np.array([VOCABULARY]), _EMBEDDING_WIDTH)
        return LeafEncoder(feature, "text", table, dense=Dense(feature.size * table.width, width))
    if isinstance(feature, Ids) and not feature.is_grid:
        return LeafEncoder(feature, "category", Table(feature.counts.ravel(), width))
    if isinstance(feature, Ids):
        # A cell's embedding is the same wherever it lies. The dense layer learns about places.
        channels = feature.shape[-1] if len(feature.shape) > 2 else 1
        table = Table(np.reshape(feature.counts, (-1, channels)).max(0), _EMBEDDING_WIDTH)
        cells = math.prod(feature.shape) // channels
        return LeafEncoder(feature, "grid", table, dense=Dense(cells * table.width, width))
    if not feature.kind.startswith("image"):
        return LeafEncoder(feature, feature.kind)

    # The convolutions of the DQN paper, less any that a small image has no room for.
    channels, rows, columns = image_shape(feature)
    convolutions = []
    for outputs, kernel, stride in _DQN_CONVOLUTIONS:
        if min(rows, columns) >= 2 * kernel:
            convolutions.append(Convolution(channels, outputs, kernel, stride))
            channels = outputs
            rows, columns = (rows - kernel) // stride + 1, (columns - kernel) // stride + 1
    dense = Dense(channels * rows * columns, width)
    return LeafEncoder(feature, "image", None, tuple(convolutions), dense)


def image_shape(feature: Feature) -> tuple[int, int, int]:
    """Its channels, rows and columns."""
    if len(shape := feature.leaf.shape) == 2:
        return 1, shape[0], shape[1]
    no_images = with_channels_last(np.empty((0, *shape)), feature.kind == "image-chw")
    _, rows, columns, channels = no_images.shape
    return channels, rows, columns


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


class Description:
    """It serves one policy, which takes over the normalisers in `features`."""

    def __init__(
        self, config: Config, observations: Layout, actions: Layout, own_encoder: bool = False
    ) -> None:
        self.config, self.has_own_encoder = config, own_encoder
        self.has_own_modules = own_encoder or config.has_own_core
        self.width = width = config.hidden_size
        self.features = Features.choose(observations, config.encoders, own_encoder)
        self.encoders = [_leaf_encoder(item_of(part), width) for part in self.features.parts]
        self.has_images = any(encoder.kind == "image" for encoder in self.encoders)
        self.layers = config.lstm_layers
        # None for a user's own. A network with no memory has an LSTM of no layers.
        self.core = None if config.has_own_core else CORES[config.core if self.layers else "lstm"]
        self.actions = Actions(actions)
        self.hidden = Dense(width, 2 * width)  # a layer for the actor beside one for the critic
        self.actor = Dense(width, self.actions.num_outputs)
        self.critic = Dense(width, 1)

    def parameter_shapes(self) -> Shapes:
        """Named as in the saved weights, and ordered as csrc/train/network/build.c lays them out.

        A user's own modules are left out. So are the layers that pool a Sequence or a Graph, whose
        leaves' encoders are also saved under other names.
        """
        shapes: Shapes = {}
        for index, encoder in enumerate(self.encoders):
            shapes |= encoder.shapes(f"encoder.parts.{index}")
        if self.core:
            outputs = self.core.gates * self.width
            for layer in range(self.layers):
                for source in ("ih", "hh"):  # from the input, and from the last hidden state
                    cell = f"core.{self.core.cells}.{layer}"
                    shapes[f"{cell}.weight_{source}"] = (outputs, self.width)
                    shapes[f"{cell}.bias_{source}"] = (outputs,)
        shapes |= self.hidden.shapes("hidden")
        shapes |= self.actor.shapes("actor.out") | self.critic.shapes("critic.out")
        return shapes | {"actor.log_std": (self.actions.num_continuous,)}

    @property
    def num_weights(self) -> int:
        return sum(map(math.prod, self.parameter_shapes().values()))

    @property
    def size_settings(self) -> str:
        """For a message that it is too large."""
        return f"a network of hidden_size={self.width} and lstm_layers={self.layers}"

    def gains_from_gpu(self, samples: int) -> bool:
        """For passes over this many samples. A user's own module is taken to be a large one."""
        if self.has_images or self.has_own_modules:
            return True
        return self.num_weights * samples > _WORK_PER_CORE * usable_cores()
