"""Which device a network runs on."""

import os

import torch
from torch.torch_version import TorchVersion

from vecenv.errors import InputError

_OLDEST_TORCH_FOR_MPS = "2.10"  # MPS has had index_copy since 2.8, and embedding_bag since 2.10
# Set by torchrun, Open MPI and SLURM. The first two may run inside one task of SLURM's.
_LOCAL_RANK_VARIABLES = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")


def pick_device(name: str, wants_gpu: bool, local_rank: int | None = None) -> torch.device:
    """`wants_gpu` decides "auto". Where a machine has several ranks, they take its GPUs in turn.

    Ranks that train one policy give their `local_rank`. For any other process it is looked up.
    """
    if name == "auto":
        name = "cuda" if wants_gpu and torch.cuda.is_available() else "cpu"
    kind, _, number = name.partition(":")
    module = {"cuda": torch.cuda, "mps": torch.backends.mps}.get(kind)
    if module and not module.is_available():
        raise _refusal(name, f"torch {torch.__version__} finds no {kind.upper()} device")
    if kind == "mps" and TorchVersion(torch.__version__) < _OLDEST_TORCH_FOR_MPS:
        raise _refusal(
            name,
            f"MPS needs torch {_OLDEST_TORCH_FOR_MPS} or later, and this is {torch.__version__}",
        )
    if kind != "cuda":
        return torch.device(kind)
    count = torch.cuda.device_count()
    if number and int(number) >= count:
        raise _refusal(name, f"the last CUDA device here is cuda:{count - 1}", instead="cuda")
    if number:
        return torch.device(kind, int(number))
    if local_rank is None:
        # No launcher selects a GPU, so a current one other than 0 is the program's own choice.
        local_rank = torch.cuda.current_device() or _launchers_local_rank()
    return torch.device(kind, local_rank % count)


def _refusal(name: str, reason: str, instead: str = "cpu") -> InputError:
    return InputError(
        f"device is {name}, but {reason}. Pass --device {instead}, or device={instead!r} in "
        "Python: a saved run opens and resumes on any device"
    )


def _launchers_local_rank() -> int:
    """This process's number among those that its launcher started on this machine, or else 0."""
    values = (os.environ.get(name, "") for name in _LOCAL_RANK_VARIABLES)
    return next((int(value) for value in values if value.isdecimal()), 0)


def is_available(name: str) -> bool:
    """Whether this process can use the device that a `device` setting names."""
    try:
        pick_device(name, wants_gpu=False)
    except InputError:
        return False
    return True
