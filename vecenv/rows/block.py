"""Where rows live: one block of memory, cut into an array for each field.

`Rows` is the one table of a row's fields. The block's offsets, the fields that a Batch gets and the
bytes that a Ray worker sends all derive from it.
"""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vecenv.errors import InputError
from vecenv.machine import usable_memory
from vecenv.rows.layout import round_up
from vecenv.rows.plan import Plan
from vecenv.rows.spec import EnvKind, SpaceSpec

_CACHE_LINE = 64

Entry = tuple[DTypeLike, tuple[int, ...]]  # the dtype and shape of one row's entry in a field


class Role(enum.Enum):
    """Who writes a field, and how long its value holds."""

    ACTION = enum.auto()  # written by the parent
    STATE = enum.auto()  # written by the worker, and true until its next step
    OUTCOME = enum.auto()  # the result of the last action: zero once it has been delivered
    FINAL = enum.auto()  # a large outcome, copied only for the rows that are done
    FLAG = enum.auto()  # one entry for the whole block, which any worker may set


def _field(role: Role, entry: type | Callable[[SpaceSpec], Entry]) -> Any:
    """`entry` is a scalar's type, or a function for an entry that depends on the env's spaces."""
    entry_for = (lambda _: (entry, ())) if isinstance(entry, type) else entry
    return field(metadata={"role": role, "entry": entry_for, "one_byte": entry is np.bool_})


def _observation(spec: SpaceSpec) -> Entry:
    return spec.obs.dtype, spec.obs.shape


@dataclass(frozen=True)
class Rows:
    """Some consecutive rows of the block. Fields that Batch has too mean the same here."""

    obs: NDArray[Any] = _field(Role.STATE, _observation)
    final_obs: NDArray[Any] = _field(Role.FINAL, _observation)
    actions: NDArray[np.uint8] = _field(Role.ACTION, lambda s: (np.uint8, (s.actions.nbytes,)))
    action_mask: NDArray[np.bool_] = _field(Role.STATE, lambda s: (np.bool_, (s.mask_size,)))
    rewards: NDArray[np.float64] = _field(Role.OUTCOME, np.float64)
    episode_returns: NDArray[np.float64] = _field(Role.OUTCOME, np.float64)
    episode_lengths: NDArray[np.int64] = _field(Role.OUTCOME, np.int64)
    # The totals of the episode under way. They are in the block so that they outlive a worker.
    running_returns: NDArray[np.float64] = _field(Role.STATE, np.float64)
    running_lengths: NDArray[np.int64] = _field(Role.STATE, np.int64)
    terminated: NDArray[np.bool_] = _field(Role.OUTCOME, np.bool_)
    truncated: NDArray[np.bool_] = _field(Role.OUTCOME, np.bool_)
    mask: NDArray[np.bool_] = _field(Role.STATE, np.bool_)
    # Unless the env is turn-based, this is the memory of `mask`, and nobody has to write it.
    acting: NDArray[np.bool_] = _field(Role.STATE, np.bool_)
    first: NDArray[np.bool_] = _field(Role.STATE, np.bool_)
    game_over: NDArray[np.bool_] = _field(Role.OUTCOME, np.bool_)
    # Some env has given an action mask.
    has_action_mask: NDArray[np.bool_] = _field(Role.FLAG, np.bool_)

    def __getitem__(self, span: slice) -> "Rows":
        arrays = vars(self).items()
        return Rows(**{name: array if name in _FLAGS else array[span] for name, array in arrays})

    def obs_bytes(self) -> NDArray[np.uint8]:
        """`obs` as (rows, bytes), which is what a layout's nodes take views of."""
        return self.obs.reshape(len(self.obs), -1).view(np.uint8)

    def clear_outcomes(self, which: Any = slice(None)) -> None:
        """Make rows say that nothing has happened since their observation."""
        for name in _OUTCOMES:
            getattr(self, name)[which] = 0


def field_names(*roles: Role) -> tuple[str, ...]:
    """The fields of Rows that have one of these roles."""
    return tuple(f.name for f in fields(Rows) if f.metadata["role"] in roles)


_FLAGS = field_names(Role.FLAG)
_ONE_BYTE = tuple(f.name for f in fields(Rows) if f.metadata["one_byte"] and f.name not in _FLAGS)
_OUTCOMES = field_names(Role.OUTCOME, Role.FINAL)


class Block:
    """The fields of every worker's rows, as views of `memory`.

    A one-byte field of several workers would fit in one cache line, which their cores would then
    pass back and forth at each env's step. So each worker writes those in lines of its own,
    `by_worker`, and in `rows` they are the parent's copy, as of the worker's last batch.
    """

    def __init__(self, memory: NDArray[np.uint8], spec: SpaceSpec, plan: Plan) -> None:
        arrays = {
            name: memory[span].view(dtype).reshape(shape)
            for name, (span, dtype, shape) in _places(spec, plan).items()
        }
        self.by_worker = {name: arrays.pop(f"{name} by worker") for name in _ONE_BYTE}
        if spec.kind is not EnvKind.TURN_BASED:
            arrays["acting"] = arrays["mask"]
            del self.by_worker["acting"]
        self.has_games = bool(spec.agents)  # only then is `game_over` ever written
        self.rows_per_worker = plan.envs_per_worker * spec.agents_per_env
        self.obs = arrays["obs"].reshape(plan.num_workers, self.rows_per_worker, *spec.obs.shape)
        # Without the padding after a last worker that has fewer envs than the others.
        self.rows = Rows(**arrays)[: plan.num_envs * spec.agents_per_env]

    def rows_of(self, worker: int) -> Rows:
        """The rows as that worker reads and writes them."""
        rows = self.rows[worker * self.rows_per_worker : (worker + 1) * self.rows_per_worker]
        own = {name: array[worker, : len(rows.mask)] for name, array in self.by_worker.items()}
        own.setdefault("acting", own["mask"])
        return replace(rows, **own)


def block_bytes(spec: SpaceSpec, plan: Plan) -> int:
    """The block's size. Refuses one that is larger than memory."""
    needed: int = max(span.stop for span, _, _ in _places(spec, plan).values())
    if needed > (memory := usable_memory()):
        raise InputError(
            f"{plan.num_envs * spec.agents_per_env:,} rows with observations of "
            f"{spec.obs.nbytes:,} bytes need a block of {needed / 2**30:,.1f} GiB, but there "
            f"are {memory / 2**30:,.1f} GiB of memory. Use fewer envs or smaller observations"
            + (", or lower max_items" if spec.obs.varies else "")
        )
    return needed


def _places(spec: SpaceSpec, plan: Plan) -> dict[str, tuple[slice, DTypeLike, tuple[int, ...]]]:
    """Each field's bytes in the block, which begin on a cache line, with its dtype and shape."""
    per_worker = plan.envs_per_worker * spec.agents_per_env
    arrays: dict[str, Entry] = {}
    for column in fields(Rows):
        dtype, entry_shape = column.metadata["entry"](spec)
        rows = 1 if column.name in _FLAGS else plan.num_workers * per_worker
        arrays[column.name] = dtype, (rows, *entry_shape)
    whole_lines = round_up(per_worker, _CACHE_LINE)
    for name in _ONE_BYTE:
        arrays[f"{name} by worker"] = np.bool_, (plan.num_workers, whole_lines)
    places, start = {}, 0
    for name, (dtype, shape) in arrays.items():
        stop = start + math.prod(shape) * np.dtype(dtype).itemsize
        places[name] = (slice(start, stop), dtype, shape)
        start = round_up(stop, _CACHE_LINE)
    return places
