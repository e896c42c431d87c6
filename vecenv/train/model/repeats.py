"""Finds the samples that saw the same observation, so that an update encodes each one once."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

_MOST_DISTINCT = 0.75  # past this share of the samples, there is little to save


def without_repeats(inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], Tensor | None]:
    """The distinct samples and each sample's place among them, or all of them and None."""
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
