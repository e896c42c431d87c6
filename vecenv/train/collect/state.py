"""The arrays of a collector's state, as a checkpoint holds them: tensors of their bytes."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

State = dict[str, Any]


def to_tensor(array: NDArray[Any]) -> torch.Tensor:
    return torch.from_numpy(np.array(array, order="C").reshape(-1).view(np.uint8))


def from_tensor(tensor: torch.Tensor, like: NDArray[Any], count: int = -1) -> NDArray[Any]:
    """`count` entries, each like one of `like`'s. A misfit is a ValueError."""
    return np.frombuffer(tensor.numpy().tobytes(), like.dtype).reshape(count, *like.shape[1:])


def load_into(array: NDArray[Any], tensor: torch.Tensor) -> None:
    """In place, since C may hold the array."""
    array[:] = from_tensor(tensor, array, len(array))
