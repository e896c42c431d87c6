"""Turns some workers' rows of the block into a Batch."""

from dataclasses import fields

import numpy as np

from vecenv import _C
from vecenv.rows.batch import Batch
from vecenv.rows.block import Block, Role, field_names

Workers = tuple[int, ...]

# The engine reads the others again, so as views they are read-only.
_WRITABLE = ("obs", "final_obs", "rewards")
_BATCH_FIELDS = {field.name for field in fields(Batch)}


def batch_maker(block: Block) -> "_C.Gatherer[Batch]":
    """A Batch gets every field of the block that it has a field of the same name for."""
    count = len(block.rows.mask)
    arrays = vars(block.rows) | {"restarted": np.zeros(count, np.bool_), "ids": np.arange(count)}
    if "acting" not in block.by_worker:
        arrays["acting"] = arrays["mask"]  # which then costs no second copy
    if not block.has_games:
        arrays["game_over"] = None
    return _C.Gatherer(
        Batch,
        {name: array for name, array in arrays.items() if name in _BATCH_FIELDS},
        field_names(Role.FINAL),
        _WRITABLE,
        block.by_worker,
        block.rows.has_action_mask,
        count,
        block.rows_per_worker,
    )
