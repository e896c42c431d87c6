"""Copies of a batch's arrays, in memory that earlier copies have let go of.

Fresh memory for a batch of images costs several times as much as the copy, in page faults.
csrc/batch/recycle.c keeps the spare memory.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from vecenv import _C
from vecenv.rows.block import Rows

# A loop needs one spare batch, or two if it splits each among teams.
_SPARE_BATCHES = 4


def keep_spare_memory(owner: object, rows: Rows) -> Callable[[], Any]:
    """Allow spare memory for a few copies of `rows`, while `owner` lives.

    Returns a function that frees the memory sooner.
    """
    nbytes = _SPARE_BATCHES * sum(array.nbytes for array in vars(rows).values())
    _C.allow_spare_bytes(nbytes)
    return weakref.finalize(owner, _C.allow_spare_bytes, -nbytes)


def is_large(nbytes: int) -> bool:
    """Whether an array of this size is worth recycling."""
    return nbytes >= _C.RECYCLED_BYTES


def recycled(function: Callable[..., Any]) -> Callable[..., Any]:
    """A NumPy function whose result takes recycled memory."""
    return partial(_C.call_recycling, function)
