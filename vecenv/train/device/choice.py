"""Which device a network runs on."""

import torch

from vecenv.config.settings import Config
from vecenv.errors import InputError
from vecenv.machine import usable_cores
from vecenv.rows.layout import Layout
from vecenv.train.memory import count_weights
from vecenv.train.model.features import Features

# Weights times samples in a minibatch, past which a GPU is the faster. Below it a GPU waits for the
# launches of its kernels. docs/gpu.md has the measurements.
_WORK_PER_CORE = 100_000_000


def gains_from_gpu(config: Config, features: Features, actions: Layout, samples: int) -> bool:
    """For passes over this many samples. A user's own module is taken to be a large one."""
    kinds = features.kinds.values()
    if any(x.startswith(("image", "own")) for x in kinds) or config.core not in ("lstm", "gru"):
        return True
    return count_weights(config, features, actions) * samples > _WORK_PER_CORE * usable_cores()


def pick_device(name: str, wants_gpu: bool, local_rank: int | None = None) -> torch.device:
    """`wants_gpu` decides "auto". Where a machine has several ranks, they take its GPUs in turn."""
    if name == "auto":
        name = "cuda" if wants_gpu and torch.cuda.is_available() else "cpu"
    kind, _, number = name.partition(":")
    module = {"cuda": torch.cuda, "mps": torch.backends.mps}.get(kind)
    if module and not module.is_available():
        raise InputError(
            f"device is {name}, but torch {torch.__version__} finds no {kind.upper()} device"
        )
    if kind != "cuda":
        return torch.device(kind)
    count = torch.cuda.device_count()
    if number and int(number) >= count:
        raise InputError(f"device is {name}, but the last CUDA device here is cuda:{count - 1}")
    own = torch.cuda.current_device() if local_rank is None else local_rank % count
    return torch.device(kind, int(number) if number else own)


def is_available(name: str) -> bool:
    """Whether this process can use the device that a `device` setting names."""
    try:
        pick_device(name, wants_gpu=False)
    except InputError:
        return False
    return True
