"""Infos on their way from a worker: csrc/rows/infos.c encodes plain values, and pickle the rest."""

import pickle
from collections.abc import Callable, Hashable
from typing import Any

from vecenv import _C
from vecenv.errors import InputError
from vecenv.rows.pickling import dumps

Infos = dict[int, dict[Any, Any]]  # by row
Summarise = Callable[[Any], dict[Any, Any]]


def info_writer(
    keys: tuple[Hashable, ...] | None = None, summarise: Summarise | None = None
) -> _C.InfoWriter:
    """A writer that keeps only these `keys` of each info, or all of them.

    With `summarise`, what that gives is delivered in place of each episode's last info.
    """
    return _C.InfoWriter(keys, _pickle_info, summarise)


def read_infos(message: bytes, first_row: int, infos: Infos, final_infos: Infos) -> None:
    """Add what a writer encoded to the two dicts, with its rows counted from `first_row`."""
    _C.read_infos(message, first_row, infos, final_infos, pickle.loads)


def encode_infos(infos: Infos, final_infos: Infos) -> bytes | None:
    """The reverse of `read_infos`; None if there is nothing to encode."""
    writer = info_writer()
    for row, info in infos.items():
        writer.add(row, info, False)
    for row, info in final_infos.items():
        writer.add(row, info, True)
    return writer.take()


def _pickle_info(key: Any, value: Any) -> bytes:
    try:
        return dumps(value)
    except Exception as error:
        raise InputError(
            f"info[{key!r}] cannot be pickled ({error}). Remove it, or pass info_keys without it"
        ) from None
