"""Where rows live: one block of memory, cut into an array for each field."""

import math
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vecenv.errors import InputError
from vecenv.machine import usable_memory
from vecenv.rows.plan import Plan
from vecenv.rows.spec import SpaceSpec

_CACHE_LINE = 64


@dataclass(frozen=True)
class Rows:
    """Some consecutive rows of the block. Fields that Batch has too mean the same here."""

    obs: NDArray[Any]
    final_obs: NDArray[Any]
    actions: NDArray[np.uint8]
    action_mask: NDArray[np.bool_]
    rewards: NDArray[np.float64]
    episode_returns: NDArray[np.float64]
    episode_lengths: NDArray[np.int64]
    # The totals of the episode under way. They are in the block so that they outlive a worker.
    running_returns: NDArray[np.float64]
    running_lengths: NDArray[np.int64]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    mask: NDArray[np.bool_]
    first: NDArray[np.bool_]
    # One flag for the whole block: some env has given an action mask.
    has_action_mask: NDArray[np.bool_]

    def __getitem__(self, span: slice) -> "Rows":
        arrays = {field.name: getattr(self, field.name)[span] for field in fields(self)}
        arrays["has_action_mask"] = self.has_action_mask
        return Rows(**arrays)

    def clear_outcomes(self, which: Any = slice(None)) -> None:
        """Make rows say that nothing has happened since their observation."""
        self.rewards[which] = self.episode_returns[which] = self.episode_lengths[which] = 0
        self.terminated[which] = self.truncated[which] = False
        self.final_obs[which] = 0


class Buffers:
    """The block. `obs` is public, with shape (workers, agents_per_worker, *obs)."""

    def __init__(self, memory: NDArray[np.uint8], spec: SpaceSpec, plan: Plan) -> None:
        arrays = {
            name: memory[start:stop].view(dtype).reshape(shape)
            for name, (start, stop, shape, dtype) in _places(spec, plan).items()
        }
        self._per_worker = plan.envs_per_worker * spec.agents_per_env
        self._rows = Rows(**arrays)[: plan.num_envs * spec.agents_per_env]
        self.obs: NDArray[Any] = arrays["obs"].reshape(
            plan.num_workers, self._per_worker, *spec.obs.shape
        )


def all_rows(buffers: Buffers) -> Rows:
    """Every real row, without the padding at the block's end."""
    return buffers._rows


def worker_rows(buffers: Buffers, worker: int) -> Rows:
    return buffers._rows[worker * buffers._per_worker : (worker + 1) * buffers._per_worker]


def block_bytes(spec: SpaceSpec, plan: Plan) -> int:
    """The block's size. Refuses one that is larger than memory."""
    needed = max(stop for _, stop, _, _ in _places(spec, plan).values())
    if needed > (memory := usable_memory()):
        raise InputError(
            f"{plan.num_envs * spec.agents_per_env:,} rows with observations of "
            f"{spec.obs.nbytes:,} bytes need a block of {needed / 2**30:,.1f} GiB, but there "
            f"are {memory / 2**30:,.1f} GiB of memory. Use fewer envs or smaller observations"
        )
    return needed


def _places(spec: SpaceSpec, plan: Plan) -> dict[str, tuple[int, int, tuple[int, ...], DTypeLike]]:
    rows = plan.num_workers * plan.envs_per_worker * spec.agents_per_env
    obs = ((rows, *spec.obs.shape), spec.obs.dtype)
    kinds: dict[str, tuple[tuple[int, ...], DTypeLike]] = {
        "obs": obs,
        "final_obs": obs,
        "actions": ((rows, spec.actions.nbytes), np.uint8),
        "action_mask": ((rows, spec.mask_size), np.bool_),
        **dict.fromkeys(("rewards", "episode_returns", "running_returns"), ((rows,), np.float64)),
        **dict.fromkeys(("episode_lengths", "running_lengths"), ((rows,), np.int64)),
        **dict.fromkeys(("terminated", "truncated", "mask", "first"), ((rows,), np.bool_)),
        "has_action_mask": ((1,), np.bool_),
    }
    places, start = {}, 0
    for name, (shape, dtype) in kinds.items():
        stop = start + math.prod(shape) * np.dtype(dtype).itemsize
        places[name] = (start, stop, shape, dtype)
        start = stop + -stop % _CACHE_LINE
    return places
