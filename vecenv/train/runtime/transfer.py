"""Moves several arrays to or from a device in one copy. On the CPU nothing is copied."""

import functools
import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vecenv.rows.layout import round_up

_ALIGNMENT = 16


def upload(device: torch.device, *values: Any) -> list[Any]:
    """Each NumPy array as a tensor, and anything else as it is. It does not wait.

    An array keeps its dtype, if the device has it. Torch hands out the pinned buffer again only
    once the copy is done.
    """
    if device.type == "cpu":
        return [_as_tensor(x) if isinstance(x, np.ndarray) else x for x in values]
    arrays = {at: x for at, x in enumerate(values) if isinstance(x, np.ndarray)}
    if not arrays:
        return list(values)
    if device.type == "mps":
        arrays = {at: x.astype(dtype_on(device, x.dtype), copy=False) for at, x in arrays.items()}
    sizes = (round_up(x.nbytes, _ALIGNMENT) for x in arrays.values())
    *starts, total = itertools.accumulate(sizes, initial=0)
    pinned = device.type == "cuda"
    packed = torch.empty(total, dtype=torch.uint8, pin_memory=pinned)
    memory = packed.numpy()
    for start, x in zip(starts, arrays.values(), strict=True):
        np.ndarray(x.shape, x.dtype, memory, start)[...] = x
    packed, results = packed.to(device, non_blocking=pinned), list(values)
    for start, (at, x) in zip(starts, arrays.items(), strict=True):
        results[at] = packed[start : start + x.nbytes].view(torch_dtype(x.dtype)).view(x.shape)
    return results


def _as_tensor(array: np.ndarray[Any, Any]) -> Tensor:
    return torch.from_numpy(array if array.flags.writeable else array.copy())  # or torch warns


def download(*values: Any) -> list[Any]:
    """Each as a NumPy array. This waits for the device, if any is on one."""
    results = [x.numpy() if isinstance(x, Tensor) and x.is_cpu else x for x in values]
    on_device = {at: x for at, x in enumerate(results) if isinstance(x, Tensor)}
    if not on_device:
        return results
    # The widest first, so that each begins at a multiple of its item's size.
    ordered = sorted(on_device.items(), key=lambda pair: -pair[1].element_size())
    parts = [x.contiguous().view(-1).view(torch.uint8) for _, x in ordered if x.numel()]
    packed = torch.cat(parts).cpu() if parts else torch.empty(0, dtype=torch.uint8)
    start = 0
    for at, x in ordered:
        results[at] = packed[start : start + x.nbytes].view(x.dtype).view(x.shape).numpy()
        start += x.nbytes
    return results


def dtype_on(device: torch.device, dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype that such an array has on the device. MPS has no float64."""
    return np.dtype(np.float32) if device.type == "mps" and dtype == np.float64 else dtype


@functools.cache
def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype
