"""Refuses a run that would not fit in memory, before any of it is allocated."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from vecenv.config.settings import Config
from vecenv.errors import InputError
from vecenv.machine import usable_memory
from vecenv.rows.layout import Layout
from vecenv.rows.spaces import choice_counts, discrete_range
from vecenv.train.collect.exploration import VISITS_BYTES
from vecenv.train.collect.storage import BatchShape, Segments
from vecenv.train.model.encoders import first_layer_inputs
from vecenv.train.model.features import MAX_CATEGORIES, STRUCTURE, Feature, Features, item_of

_COPIES_TO_TRAIN = 7  # the weight, its gradient, Adam's two averages, and a save of three of them
_COPIES_TO_LOAD = 2
_SCALARS_BYTES = 32  # a sample's rewards, values and flags
# By the name of a count of items: where those items lie, and how many layers of the network's width
# an update keeps for each, gradients included. model/pooling.py has the layers.
_ITEMS = {"length": ("items", 7), "num_nodes": ("nodes", 11), "num_edges": ("edges", 12)}


def require_room_to_train(
    config: Config,
    features: Features,
    actions: Layout,
    rows: int,
    shape: BatchShape,
    device: torch.device,
) -> Callable[[Segments[Any]], None] | None:
    """Sequences and Graphs may hold far fewer items than `max_items`, so those only give a warning.

    With that warning it returns a check of the items that a batch really has.
    """
    size, layers, length = config.hidden_size, config.lstm_layers, config.segment_length
    logits, outputs = _outputs(actions)
    inputs = sum(part.nbytes for part in features.blank(1))
    sample = inputs + logits + 4 * (outputs - logits) + _SCALARS_BYTES
    segments = 2 * (rows + shape.batch)  # those being filled, and an update's copy of its batch
    needs = {
        f"batches of {shape.batch * length:,} samples (lower batch_size, segment_length or "
        "num_envs)": segments * (length * sample + 8 * layers * size),
        _network(config): 4 * count_weights(config, features, actions) * _COPIES_TO_TRAIN,
    }
    if config.episodic_bonus:
        needs["episodic_bonus (lower num_envs)"] = rows * VISITS_BYTES
    encoding = sum(_encoder_floats(part) for part in features.parts if not part.leaf.outer)
    activations = inputs + 4 * (encoding + 2 * outputs + (3 + 6 * layers) * size)
    name = f"minibatches of {shape.minibatch * length:,} samples (lower minibatch_size)"
    needs[name] = shape.minibatch * length * activations
    what, memory = "training", usable_memory()
    if device.type == "cuda":
        what = f"training on {device}"
        memory = torch.cuda.get_device_properties(device).total_memory
    _require(what, needs, memory)

    item_bytes = _item_bytes(features, size)
    full = sum(
        math.prod(features.parts[index].leaf.outer) * config.max_items * each
        for index, each in item_bytes.items()
    )
    if (total := sum(needs.values()) + shape.minibatch * length * full) <= memory:
        return None
    warnings.warn(
        f"with max_items={config.max_items:,} items in every observation, {what} would need about "
        f"{total / 2**30:,.1f} GiB, but there are {memory / 2**30:,.1f}. The run stops if a batch "
        "holds too many: lower minibatch_size, hidden_size or max_items",
        stacklevel=2,
    )
    return partial(_require_room_for_items, what, needs, memory, item_bytes, shape.minibatch)


def _item_bytes(features: Features, size: int) -> dict[int, int]:
    """For each input that counts items, by its index: the memory of learning from one item."""
    found = {}
    for index, counter in enumerate(features.parts):
        if counter.kind != STRUCTURE or counter.leaf.path[-1] not in _ITEMS:
            continue
        *container, name = counter.leaf.path
        held_in, layers = _ITEMS[str(name)]
        path, depth = (*container, held_in), len(counter.leaf.outer) + 1
        leaves = [
            item_of(part)
            for part in features.parts
            if part.leaf.path[: len(path)] == path and len(part.leaf.outer) == depth
        ]
        found[index] = 4 * (layers * size + sum(size + _encoder_floats(x) for x in leaves))
    return found


def _require_room_for_items(
    what: str,
    needs: dict[str, int],
    memory: int,
    item_bytes: dict[int, int],
    minibatch: int,
    batch: Segments[Any],
) -> None:
    share = minibatch / max(len(batch.live), 1)
    items = {index: share * int(batch.inputs[index].sum()) for index in item_bytes}
    name = f"the {sum(items.values()):,.0f} items of a minibatch (lower minibatch_size)"
    needed = sum(items[index] * each for index, each in item_bytes.items())
    _require(what, needs | {name: int(needed)}, memory)


def _encoder_floats(feature: Feature) -> int:
    """About how many numbers an update keeps, gradients included, to encode one such value."""
    feature = item_of(feature)
    if feature.kind.startswith("image"):  # as floats, and then the convolutions' outputs
        return 2 * math.prod(feature.leaf.shape) + 8 * first_layer_inputs(feature)
    return 0 if feature.kind == "category" else 2 * first_layer_inputs(feature)


def require_room_to_load(config: Config, features: Features, actions: Layout) -> None:
    weights = 4 * count_weights(config, features, actions)
    needs = {_network(config): _COPIES_TO_LOAD * weights}
    if features.layout.varies:
        needs[f"an observation with max_items={config.max_items:,}"] = features.layout.nbytes
    _require("this agent", needs, usable_memory())


def _network(config: Config) -> str:
    return f"a network of hidden_size={config.hidden_size} and lstm_layers={config.lstm_layers}"


def _outputs(actions: Layout) -> tuple[int, int]:
    """The logits, and those with the continuous actions. The head itself refuses too many."""
    logits = sum(counts.sum(dtype=float) for counts in choice_counts(actions.space))
    continuous = sum(math.prod(x.shape) for x in actions.leaves if not discrete_range(x.space))
    return (0, 0) if logits > MAX_CATEGORIES else (int(logits), int(logits) + continuous)


def count_weights(config: Config, features: Features, actions: Layout) -> int:
    """About how many the built-in network has."""
    size, outputs = config.hidden_size, _outputs(actions)[1]
    inputs = sum(map(first_layer_inputs, features.parts))
    return size * (inputs + (8 * config.lstm_layers + 2) * size + outputs)


def _require(what: str, needs: dict[str, int], memory: int) -> None:
    if (total := sum(needs.values())) > memory:
        largest = sorted(needs, key=needs.__getitem__, reverse=True)
        parts = "; ".join(f"{needs[name] / 2**30:,.1f} for {name}" for name in largest)
        raise InputError(
            f"{what} needs about {total / 2**30:,.1f} GiB, but there are {memory / 2**30:,.1f}: "
            + parts
        )
