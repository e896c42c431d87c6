"""How much memory training one policy will take."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch

from vecenv.train.collect.exploration import VISITS_BYTES
from vecenv.train.learn.shape import BatchShape
from vecenv.train.model.compiled_network import why_never_compiled
from vecenv.train.model.description import Description, LeafEncoder, image_shape
from vecenv.train.model.features import STRUCTURE, needs_cast
from vecenv.train.model.segments import Segments
from vecenv.train.runtime.memory_check import memory_of, require_memory

_COPIES_TO_TRAIN = 7  # the weight, its gradient, Adam's two averages, and a save of three of them
_SCALARS_BYTES = 32  # a sample's rewards, values and flags
# By the name of a count of items: where those items lie, and how many layers of the network's width
# an update keeps for each, gradients included. model/pooling.py has the layers.
_ITEMS = {"length": ("items", 7), "num_nodes": ("nodes", 11), "num_edges": ("edges", 12)}


def require_room_to_train(
    description: Description, rows: int, shape: BatchShape, device: torch.device
) -> Callable[[Segments[Any]], None] | None:
    """Sequences and Graphs may hold far fewer items than `max_items`, so those only give a warning.

    With that warning it returns a check of the items that a batch really has.
    """
    what = f"training on {device}" if device.type == "cuda" else "training"
    needs, memory = _needs(description, rows, shape, device), memory_of(device)
    require_memory(what, needs, memory)

    config, parts = description.config, description.features.parts
    item_bytes = _item_bytes(description)
    most = {index: math.prod(parts[index].leaf.outer) * config.max_items for index in item_bytes}
    full = sum(most[index] * each for index, each in item_bytes.items())
    if (total := sum(needs.values()) + shape.minibatch * full) <= memory:
        return None
    warnings.warn(
        f"with max_items={config.max_items:,} items in every observation, {what} would need about "
        f"{total / 2**30:,.1f} GiB, but there are {memory / 2**30:,.1f}. The run stops if a batch "
        "holds too many: lower minibatch_size, hidden_size or max_items",
        stacklevel=2,
    )

    def require_room_for_items(batch: Segments[Any]) -> None:
        share = shape.minibatch / max(batch.live.size, 1)
        items = {index: share * int(batch.inputs[index].sum()) for index in item_bytes}
        name = f"the {sum(items.values()):,.0f} items of a minibatch (lower minibatch_size)"
        needed = sum(items[index] * each for index, each in item_bytes.items())
        require_memory(what, needs | {name: int(needed)}, memory)

    return require_room_for_items


def _needs(
    description: Description, rows: int, shape: BatchShape, device: torch.device
) -> dict[str, int]:
    config, actions, parts = description.config, description.actions, description.features.parts
    width, layers, length = description.width, description.layers, config.segment_length
    inputs = sum(part.nbytes for part in description.blank_inputs(1))
    sample = inputs + actions.num_logits + 4 * actions.num_continuous + _SCALARS_BYTES
    segments = 2 * (rows + shape.segments)  # those being filled, and an update's copy of its batch
    leaves = zip(parts, description.encoders, strict=True)
    encoding = sum(_encoder_floats(encoder) for part, encoder in leaves if not part.leaf.outer)
    activations = inputs + 4 * (encoding + 2 * actions.num_outputs + (3 + 6 * layers) * width)
    batch, minibatch = shape.segments * length, shape.minibatch
    stored = f"batches of {batch:,} samples (lower batch_size, segment_length or num_envs)"
    in_c = not why_never_compiled(description, device)
    as_floats = sum(4 * math.prod(part.leaf.shape) for part in parts if in_c and needs_cast(part))
    needs = {
        stored: segments * (length * sample + 8 * layers * width) + batch * as_floats,
        description.size_settings: 4 * description.num_weights * _COPIES_TO_TRAIN,
        f"minibatches of {minibatch:,} samples (lower minibatch_size)": minibatch * activations,
    }
    if config.episodic_bonus:
        needs["episodic_bonus (lower num_envs)"] = rows * VISITS_BYTES
    return needs


def _item_bytes(description: Description) -> dict[int, int]:
    """For each input that counts items, by its index: the memory of learning from one item."""
    found, width, parts = {}, description.width, description.features.parts
    for index, counter in enumerate(parts):
        if counter.kind != STRUCTURE or counter.leaf.path[-1] not in _ITEMS:
            continue
        *container, name = counter.leaf.path
        held_in, layers = _ITEMS[str(name)]
        path, depth = (*container, held_in), len(counter.leaf.outer) + 1
        leaves = sum(
            width + _encoder_floats(encoder)
            for part, encoder in zip(parts, description.encoders, strict=True)
            if part.leaf.path[: len(path)] == path and len(part.leaf.outer) == depth
        )
        found[index] = 4 * (layers * width + leaves)
    return found


def _encoder_floats(encoder: LeafEncoder) -> int:
    """About how many numbers an update keeps, gradients included, to encode one such value."""
    if encoder.kind == "board":  # each convolution's input, and the dense layer's
        assert encoder.dense
        _, rows, columns = image_shape(encoder.feature)
        channels = sum(layer.inputs for layer in encoder.convolutions)
        return 2 * (channels * rows * columns + encoder.dense.inputs)
    if encoder.kind == "image":  # the pixels as floats, and then the convolutions' outputs
        channels, rows, columns = image_shape(encoder.feature)
        return (2 * channels + 8) * rows * columns
    return 2 * encoder.dense.inputs if encoder.dense else 0
