"""Refuses a run that would not fit in memory, before any of it is allocated."""

import math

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
    config: Config, features: Features, actions: Layout, rows: int, shape: BatchShape, on_cpu: bool
) -> None:
    size, layers, length = config.hidden_size, config.lstm_layers, config.segment_length
    logits, outputs = _outputs(actions)
    inputs = sum(part.nbytes for part in features.blank(1))
    sample = inputs + logits + 4 * (outputs - logits) + _SCALARS_BYTES
    segments = 2 * (rows + shape.batch)  # those being filled, and an update's copy of its batch
    needs = {
        f"batches of {shape.batch * length:,} samples (lower batch_size, segment_length or "
        "num_envs)": segments * (length * sample + 8 * layers * size),
        _network(config): _weight_bytes(config, features, outputs)
        * (_COPIES_TO_TRAIN if on_cpu else 3),
    }
    if config.episodic_bonus:
        needs["episodic_bonus (lower num_envs)"] = rows * VISITS_BYTES
    if on_cpu:
        activations = inputs + 4 * (2 * outputs + (3 + 6 * layers) * size)
        name = f"minibatches of {shape.minibatch * length:,} samples (lower minibatch_size)"
        needs[name] = shape.minibatch * length * activations
    _require("training", needs)


def require_room_to_load(config: Config, features: Features, actions: Layout) -> None:
    weights = _weight_bytes(config, features, _outputs(actions)[1])
    needs = {_network(config): _COPIES_TO_LOAD * weights}
    if features.layout.varies:
        needs[f"an observation with max_items={config.max_items:,}"] = features.layout.nbytes
    _require("this agent", needs)


def _network(config: Config) -> str:
    return f"a network of hidden_size={config.hidden_size} and lstm_layers={config.lstm_layers}"


def _outputs(actions: Layout) -> tuple[int, int]:
    """The logits, and those with the continuous actions. The head itself refuses too many."""
    logits = sum(counts.sum(dtype=float) for counts in choice_counts(actions.space))
    continuous = sum(math.prod(x.shape) for x in actions.leaves if not discrete_range(x.space))
    return (0, 0) if logits > MAX_CATEGORIES else (int(logits), int(logits) + continuous)


def _weight_bytes(config: Config, features: Features, outputs: int) -> int:
    size = config.hidden_size
    inputs = sum(map(first_layer_inputs, features.parts))
    return 4 * size * (inputs + (8 * config.lstm_layers + 2) * size + outputs)


def _require(what: str, needs: dict[str, int]) -> None:
    if (total := sum(needs.values())) > (memory := usable_memory()):
        largest = sorted(needs, key=needs.__getitem__, reverse=True)
        parts = "; ".join(f"{needs[name] / 2**30:,.1f} for {name}" for name in largest)
        raise InputError(
            f"{what} needs about {total / 2**30:,.1f} GiB, but there are {memory / 2**30:,.1f}: "
            + parts
        )
