"""A worker's rows as the bytes that travel. Observations that the parent can infer are left out."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecenv.rows.block import Role, Rows, field_names

_FLAGS = field_names(Role.FLAG)
_EVERY_ROW = tuple(name for name in field_names(Role.STATE, Role.OUTCOME) if name != "obs")
_DONE_ROWS = field_names(Role.FINAL)


def pack_rows(rows: Rows) -> bytes:
    """All that a worker writes, less the zeros that are absent agents' observations."""
    sent = rows.mask.copy()
    if np.count_nonzero(sent) < len(sent):
        sent[~rows.mask] = rows.obs_bytes()[~rows.mask].any(1)
    arrays = [getattr(rows, name) for name in _FLAGS + _EVERY_ROW]
    arrays += [sent, rows.obs[_index(sent)]]
    if np.count_nonzero(done := rows.terminated | rows.truncated):
        arrays += [getattr(rows, name)[done] for name in _DONE_ROWS]
    return b"".join(arrays)


def unpack_rows(packed: bytes | memoryview, rows: Rows) -> None:
    offset = 0

    def read(field: NDArray[Any], count: int) -> NDArray[Any]:
        nonlocal offset
        values = np.ndarray((count, *field.shape[1:]), field.dtype, packed, offset)
        offset += values.nbytes
        return values

    if np.count_nonzero(was_done := rows.terminated | rows.truncated):
        for name in _DONE_ROWS:
            getattr(rows, name)[was_done] = 0
    for name in _FLAGS:
        field = getattr(rows, name)
        field |= read(field, 1)
    for name in _EVERY_ROW:
        field = getattr(rows, name)
        field[...] = read(field, len(field))
    sent = read(rows.mask, len(rows.mask))
    if (count := int(np.count_nonzero(sent))) < len(sent):
        rows.obs[~sent] = 0
    rows.obs[_index(sent)] = read(rows.obs, count)
    if count := int(np.count_nonzero(done := rows.terminated | rows.truncated)):
        for name in _DONE_ROWS:
            field = getattr(rows, name)
            field[done] = read(field, count)


def _index(chosen: NDArray[np.bool_]) -> NDArray[np.bool_] | slice:
    """A slice where it can be, since that copies nothing."""
    return chosen if np.count_nonzero(chosen) < len(chosen) else slice(None)
