"""Networks from the inputs of features.py to one vector a row."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from torch import Tensor, nn

from vecenv.errors import InputError
from vecenv.train.model.features import (
    STRUCTURE,
    VOCABULARY,
    Feature,
    Features,
    Ids,
    Vector,
    Words,
    item_of,
    with_channels_last,
)
from vecenv.train.ranks.base import Ranks
from vecenv.train.runtime.transfer import upload

_CELL_SIZE = 8  # the width of a grid cell's or a word's embedding
_CONTRAST = 4  # centred pixels differ by much less than 1
_MEAN_SAMPLES = 64  # of each batch, for the mean image
# With scale_rare_ids, an embedding is multiplied by one of these gains, and divided by how often an
# observation holds its id, but by no less than the last.
_CELL_GAIN, _WORD_GAIN, _LEAST_COUNT = 2.5, 1.0, 0.25
_MOST_DISTINCT = 0.75  # past this share of the samples, encoding each only once saves little


def linear(inputs: int, outputs: int, gain: float = math.sqrt(2)) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Embedded(nn.Module):
    """Takes ids in groups of `len(counts)`, and gives for each group the sum of their table rows.

    Column c of a group has `counts[c]` rows of its own. A sample's sums lie side by side.
    """

    offsets: Tensor

    def __init__(self, counts: Any, size: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(int(counts.sum()), size) / math.sqrt(len(counts)))
        self.register_buffer("offsets", torch.as_tensor(counts.cumsum() - counts), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        groups = ids.reshape(-1, len(self.offsets))
        if isinstance(ids.shape[0], torch.SymInt):  # in an export, where a bag becomes a slow loop
            sums = self.table[groups + self.offsets].sum(1)
        else:
            sums = nn.functional.embedding_bag(groups + self.offsets, self.table, mode="sum")
        return sums.view(ids.shape[0], -1)


def grid_counts(feature: Ids) -> NDArray[np.int64]:
    """How many ids each of a cell's channels has."""
    shape = feature.shape
    return np.reshape(feature.counts, (-1, shape[-1] if len(shape) > 2 else 1)).max(0)  # type: ignore[no-any-return]


def _grid(feature: Ids, size: int) -> nn.Module:
    """A cell's embedding is the same wherever it lies; the layer above learns about places."""
    counts = grid_counts(feature)
    cells = math.prod(feature.leaf.shape) // len(counts)
    return nn.Sequential(Embedded(counts, _CELL_SIZE), linear(cells * _CELL_SIZE, size))


class _Text(nn.Module):
    def __init__(self, feature: Words, size: int) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, _CELL_SIZE, padding_idx=0)
        self.out = linear(feature.size * _CELL_SIZE, size)

    def forward(self, hashes: Tensor) -> Tensor:
        return self.out(self.words(hashes.long()).flatten(1))  # type: ignore[no-any-return]


class _Image(nn.Module):
    """The convolutions of the DQN paper, less any that a small image has no room for.

    With `centred` it subtracts the mean image. A background that is the same in every frame moves
    all the weights of a filter the same way, and most filters are soon never active again.
    """

    mean: Tensor
    batches: Tensor  # that `mean` is over

    def __init__(self, feature: Feature, size: int, centred: bool) -> None:
        super().__init__()
        space = feature.leaf.space
        assert isinstance(space, spaces.Box)
        self.channels_last = feature.kind == "image-hwc"
        highest = float(np.abs([space.low.min(), space.high.max()], dtype=np.float64).max())
        self.scale = 1 / highest if 0 < highest <= 65535 else 1.0
        probe = self._pixels(torch.zeros(1, *space.shape))
        self.centred = centred
        if centred:
            self.register_buffer("mean", torch.zeros_like(probe))
            self.register_buffer("batches", torch.zeros(()))
        self.layers = nn.Sequential()
        for channels, kernel, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            if min(probe.shape[2:]) >= 2 * kernel:
                convolution = nn.Conv2d(probe.shape[1], channels, kernel, stride)
                nn.init.orthogonal_(convolution.weight, math.sqrt(2))
                self.layers.extend([convolution, nn.ReLU()])
                probe = convolution(probe)
        self.layers.extend([nn.Flatten(), linear(probe.numel(), size)])

    def _pixels(self, images: Tensor) -> Tensor:
        if images.ndim == 3:
            images = images[:, None]
        else:
            images = with_channels_last(images, not self.channels_last).permute(0, 3, 1, 2)
        # Convolutions are a third faster with the channels last in memory.
        return images.contiguous(memory_format=torch.channels_last).float() * self.scale

    def forward(self, images: Tensor) -> Tensor:
        pixels = self._pixels(images)
        if self.centred:
            pixels = pixels.sub_(self.mean).mul_(_CONTRAST)
        return self.layers(pixels)  # type: ignore[no-any-return]

    def follow(self, images: Tensor, ranks: Ranks) -> None:
        total = self._pixels(images).sum(0).flatten()
        ranks.sum(total)
        self.batches += 1
        self.mean += (total.view_as(self.mean) / _MEAN_SAMPLES - self.mean) / self.batches


def first_layer_inputs(feature: Feature) -> int:
    """About how many weights this part's encoder has for each unit of the network's width."""
    feature = item_of(feature)
    if isinstance(feature, Words):
        return feature.size * _CELL_SIZE
    entries = math.prod(feature.leaf.shape)
    if isinstance(feature, Ids):
        grid = feature.is_grid
        return (
            entries // len(grid_counts(feature)) * _CELL_SIZE if grid else int(feature.counts.sum())
        )
    if feature.kind.startswith("image"):  # the convolutions leave about one number a pixel
        return math.prod(sorted(feature.leaf.shape[-3:])[-2:])
    return 0 if feature.kind in ("own", STRUCTURE) else entries


def encoder_for(feature: Feature, size: int, center_images: bool) -> nn.Module:
    if isinstance(feature, Vector):
        layer = linear(feature.size, size)
        # A constant is normalised to 0, where units with no bias would be off and never learn.
        nn.init.uniform_(layer.bias, -0.5, 0.5)
        return layer
    if isinstance(feature, Words):
        return _Text(feature, size)
    if isinstance(feature, Ids):
        return _grid(feature, size) if feature.is_grid else Embedded(feature.counts.ravel(), size)
    return _Image(feature, size, center_images)


class SpaceEncoder(nn.Module):
    """A network for each leaf, chosen by its kind. Their outputs are summed."""

    def __init__(self, features: Features, size: int, center_images: bool) -> None:
        super().__init__()
        self.parts = nn.ModuleList(encoder_for(x, size, center_images) for x in features.parts)
        self.centred = {
            index: part
            for index, part in enumerate(self.parts)
            if isinstance(part, _Image) and part.centred
        }

    def follow(self, inputs: Sequence[Any], live: NDArray[np.bool_], ranks: Ranks) -> None:
        """Move each mean image towards that of all the ranks' (segments, steps) of inputs."""
        if not self.centred:
            return
        counts = ranks.gather(len(places := np.flatnonzero(live)))
        chosen = np.linspace(0, sum(counts) - 1, _MEAN_SAMPLES, dtype=int)
        chosen -= sum(counts[: ranks.rank])
        places = places[chosen[(chosen >= 0) & (chosen < len(places))]]
        for index, part in self.centred.items():
            images, own = upload(part.mean.device, inputs[index], places)
            part.follow(images.flatten(0, 1).index_select(0, own), ranks)

    @torch.no_grad()
    def scale_rare_ids(self, inputs: Sequence[Any], live: NDArray[np.bool_], ranks: Ranks) -> None:
        """Give one rare cell as much effect as all the cells with a common id have together.

        Otherwise one key among 48 cells of wall and floor barely changes the encoder's output.
        """
        device = next(self.parameters()).device
        samples = sum(ranks.gather(len(places := np.flatnonzero(live))))
        chosen, *tensors = upload(device, places, *inputs)
        for part, ids in zip(self.parts, tensors, strict=True):
            if isinstance(part, _Text):
                table, offsets, gain = part.words.weight, chosen.new_zeros(1), _WORD_GAIN
            elif isinstance(part, nn.Sequential) and isinstance(cells := part[0], Embedded):
                table, offsets, gain = cells.table, cells.offsets, _CELL_GAIN
            else:
                continue
            groups = ids.flatten(0, 1).index_select(0, chosen).reshape(-1, len(offsets))
            rows = (groups + offsets).flatten()
            counts = rows.new_zeros(len(table)).index_add_(0, rows, torch.ones_like(rows)).float()
            ranks.sum(counts)
            each = (counts if device.type == "mps" else counts.double()) / samples
            table *= (gain / each.clamp(min=_LEAST_COUNT)).float()[:, None]

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        first, *rest = (part(x) for part, x in zip(self.parts, inputs, strict=True))
        return torch.relu(sum(rest, first))


class OwnEncoder(nn.Module):
    """A user's module, given raw observations nested like the space."""

    def __init__(self, module: nn.Module, features: Features, size: int) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise InputError(f"encoder must be an nn.Module instance, got {module!r}")
        self.module = module.cpu()
        self.layout = features.layout
        self.width = 0
        with torch.no_grad():
            self.width = self._encode(list(map(torch.from_numpy, features.blank(2)))).shape[1]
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
        return torch.relu(self.out(self._encode(inputs)))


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
