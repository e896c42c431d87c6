"""Refuses a run that would not fit in memory, before any of it is allocated."""

import math

import torch

from vecenv.config.settings import Config
from vecenv.errors import InputError
from vecenv.machine import usable_memory
from vecenv.rows.layout import Layout
from vecenv.rows.spaces import choice_counts, discrete_range
from vecenv.train.exploration import VISITS_BYTES
from vecenv.train.model.encoders import first_layer_inputs
from vecenv.train.model.features import MAX_CATEGORIES, Features
from vecenv.train.storage import BatchShape

_COPIES_TO_TRAIN = 7  # the weight, its gradient, Adam's two averages, and a save of three of them
_COPIES_TO_LOAD = 2
_SCALARS_BYTES = 32  # a sample's rewards, values and flags


def require_room_to_train(
    config: Config,
    features: Features,
    actions: Layout,
    rows: int,
    shape: BatchShape,
    device: torch.device,
) -> None:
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
    activations = inputs + 4 * (2 * outputs + (3 + 6 * layers) * size)
    name = f"minibatches of {shape.minibatch * length:,} samples (lower minibatch_size)"
    needs[name] = shape.minibatch * length * activations
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
        _require(f"training on {device}", needs, memory)
    else:
        _require("training", needs, usable_memory())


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
