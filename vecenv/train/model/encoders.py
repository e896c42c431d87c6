"""Networks from the inputs of features.py to one vector a row. description.py has their sizes.

The policy adds any fed inputs to that vector, and then takes its ReLU.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from vecenv.errors import InputError
from vecenv.train.model.description import LeafEncoder, Table, image_axes, image_shape
from vecenv.train.model.features import Feature, Ids
from vecenv.train.model.reader import Features

_CONTRAST = 4  # centred pixels differ by much less than 1
_MOST_DISTINCT = 0.75  # past this share of the samples, encoding each only once saves little


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Embedded(nn.Module):
    """Gives the sum of the table's rows for each group of ids. A sample's sums lie side by side."""

    offsets: Tensor  # the first row of each column of a group

    def __init__(self, table: Table) -> None:
        super().__init__()
        counts = table.counts
        self.table = nn.Parameter(torch.randn(table.shape) / math.sqrt(len(counts)))
        self.register_buffer("offsets", torch.as_tensor(counts.cumsum() - counts), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        rows = ids.reshape(-1, len(self.offsets)) + self.offsets
        if torch.compiler.is_compiling():  # in an export, a bag would become a slow loop
            sums = self.table[rows].sum(1)
        else:
            sums = nn.functional.embedding_bag(rows, self.table, mode="sum")
        return sums.view(ids.shape[0], -1)


class TextEncoder(nn.Module):
    def __init__(self, layers: LeafEncoder) -> None:
        super().__init__()
        assert layers.table and layers.dense
        self.words = nn.Embedding(*layers.table.shape, padding_idx=0)
        self.out = linear(*layers.dense)

    def forward(self, hashes: Tensor) -> Tensor:
        return self.out(self.words(hashes.long()).flatten(1))  # type: ignore[no-any-return]


class ConditionedGrid(nn.Module):
    """A grid whose cells pass through a 1x1 convolution. The text gives its weights.

    So one channel can mean "what the instruction names", whether that is a red ball or a blue key.
    """

    def __init__(self, layers: LeafEncoder) -> None:
        super().__init__()
        assert layers.table and layers.filter and layers.dense
        self.cells = Embedded(layers.table)
        self.filter = linear(*layers.filter, gain=1.0)
        nn.init.normal_(self.filter.bias, std=layers.table.width**-0.5)
        self.out = linear(*layers.dense)

    def forward(self, ids: Tensor, text: Tensor) -> Tensor:
        width = self.cells.table.shape[1]
        cells = self.cells(ids).unflatten(1, (-1, width))
        weights = self.filter(text).unflatten(1, (width, -1))
        return self.out(torch.relu(cells @ weights).flatten(1))  # type: ignore[no-any-return]


def pixel_scale(feature: Feature) -> float:
    """What brings the numbers of an image or a board to at most 1, if its space bounds them."""
    if isinstance(feature, Ids) or not isinstance(space := feature.leaf.space, spaces.Box):
        return 1.0
    highest = float(np.abs([space.low.min(), space.high.max()], dtype=np.float64).max())
    return 1 / highest if 0 < highest <= 65535 else 1.0


class ImageEncoder(nn.Module):
    """Convolutions and then a dense layer, for an image or a board.

    With `centred`, it first subtracts the mean image. A background that is the same in every frame
    moves all the weights of a filter the same way, and most filters are soon never active again.
    """

    mean: Tensor
    batches: Tensor  # how many batches have gone into `mean`

    def __init__(self, layers: LeafEncoder, centred: bool) -> None:
        super().__init__()
        assert layers.dense
        self.axes, self.scale = image_axes(layers.feature), pixel_scale(layers.feature)
        self.cells = Embedded(layers.table) if layers.table else None
        self.centred = centred
        if centred:
            mean = torch.zeros(1, *image_shape(layers.feature))
            self.register_buffer("mean", mean.contiguous(memory_format=torch.channels_last))
            self.register_buffer("batches", torch.zeros(()))
        self.layers = nn.Sequential()
        for sizes in layers.convolutions:
            convolution = nn.Conv2d(*sizes)
            nn.init.orthogonal_(convolution.weight, math.sqrt(2))
            self.layers.extend([convolution, nn.ReLU()])
        self.layers.extend([nn.Flatten(), linear(*layers.dense)])

    def pixels(self, images: Tensor) -> Tensor:
        """As (samples, channels, rows, columns): the scaled numbers, or the cells' embeddings."""
        samples, (planes, rows, columns, depth) = images.shape[0], self.axes
        if self.cells:
            return self.cells(images).unflatten(1, (rows, columns, -1)).permute(0, 3, 1, 2)  # type: ignore[no-any-return]
        images = images.reshape(samples, *self.axes).permute(0, 1, 4, 2, 3)
        images = images.reshape(samples, planes * depth, rows, columns)
        # Convolutions are a third faster with the channels last in memory.
        return images.contiguous(memory_format=torch.channels_last).float() * self.scale

    def mean_like_images(self) -> Tensor:
        """`mean`, with the axes in the order that the images have."""
        planes, rows, columns, depth = self.axes
        return self.mean.reshape(planes, depth, rows, columns).permute(0, 2, 3, 1)

    def forward(self, images: Tensor) -> Tensor:
        pixels = self.pixels(images)
        if self.centred:
            pixels = pixels.sub_(self.mean).mul_(_CONTRAST)
        return self.layers(pixels)  # type: ignore[no-any-return]


def build_encoder(layers: LeafEncoder, center_images: bool) -> nn.Module:
    if layers.kind == "text":
        return TextEncoder(layers)
    if layers.kind == "conditioned":
        return ConditionedGrid(layers)
    if layers.kind in ("image", "board"):
        return ImageEncoder(layers, centred=center_images and layers.kind == "image")
    if layers.table:
        embedded = Embedded(layers.table)
        return nn.Sequential(embedded, linear(*layers.dense)) if layers.dense else embedded
    assert layers.dense
    layer = linear(*layers.dense)
    # A constant is normalised to 0, where units with no bias would be off and never learn.
    nn.init.uniform_(layer.bias, -0.5, 0.5)
    return layer


class SpaceEncoder(nn.Module):
    """A network for each leaf of the observation. Their outputs are summed."""

    def __init__(self, leaves: Sequence[LeafEncoder], center_images: bool) -> None:
        super().__init__()
        self.parts = nn.ModuleList(build_encoder(layers, center_images) for layers in leaves)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        outputs: list[Tensor] = []
        texts, grids = [], []
        for part, x in zip(self.parts, inputs, strict=True):
            if isinstance(part, ConditionedGrid):
                grids.append((part, x))  # it comes last, as it needs every text's output
                continue
            outputs.append(part(x))
            if isinstance(part, TextEncoder):
                texts.append(outputs[-1])
        outputs += [grid(x, sum(texts)) for grid, x in grids]
        return sum(outputs[1:], outputs[0])


class OwnEncoder(nn.Module):
    """A user's module, given raw observations nested like the space, less the critic's keys."""

    def __init__(self, module: nn.Module, features: Features, size: int) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise InputError(f"encoder must be an nn.Module instance, got {module!r}")
        self.module = module.cpu()
        self.layout = features.actor_layout()
        self.width = 0  # until the first call has shown it, any width is accepted
        with torch.no_grad():
            blank = features.for_actor(features.blank(2))
            self.width = self._encode(list(map(torch.from_numpy, blank))).shape[1]
        self.out = linear(self.width, size)

    def _encode(self, inputs: Sequence[Tensor]) -> Tensor:
        x, rows = self.module(self.layout.nest(inputs)), inputs[0].shape[0]
        if isinstance(x, Tensor) and x.ndim == 2 and x.shape == (rows, self.width or x.shape[1]):
            return x
        got = f"shape {tuple(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        raise InputError(
            f"encoder must return (rows, features), here ({rows}, {self.width or 'any'}), but it "
            f"gave {got}"
        )

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.out(self._encode(inputs))  # type: ignore[no-any-return]


def without_repeats(inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], Tensor | None]:
    """The distinct samples and each sample's place among them, or all of them and None.

    An update then encodes each observation once, however many samples saw it.
    """
    samples = len(inputs[0])
    rows = np.hstack([part.numpy().reshape(samples, -1).view(np.uint8) for part in inputs])
    seen: dict[bytes, int] = {}
    keys = rows.view(f"V{rows.shape[1]}").ravel().tolist()
    places = np.array([seen.setdefault(key, len(seen)) for key in keys])
    if len(seen) > _MOST_DISTINCT * samples:
        return inputs, None
    chosen = np.empty(len(seen), np.int64)
    chosen[places] = np.arange(samples)
    return [part[chosen] for part in inputs], torch.from_numpy(places)


def with_repeats(values: Tensor, places: Tensor | None) -> Tensor:
    """A row for each sample, from one for each distinct sample."""
    return values if places is None else values.index_select(0, places)
