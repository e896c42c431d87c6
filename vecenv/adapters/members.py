"""A vector env's batches and infos, in Gymnasium's forms, to and from its members' rows."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecenv import _C
from vecenv.adapters.arrays import assign
from vecenv.errors import InputError
from vecenv.rows.masks import KEY
from vecenv.rows.nodes import Branch, Leaf, TextLeaf
from vecenv.validation import describe


def split_infos(
    infos: Mapping[Any, Any], keys: Sequence[Any] | None, members: list[int], count: int
) -> list[dict[Any, Any]]:
    """Some members' own infos, from Gymnasium's dict of arrays, where `_key` says who has `key`."""
    each: list[dict[Any, Any]] = [{} for _ in members]
    for key in infos if keys is None else (key for key in keys if key in infos):
        if isinstance(key, str) and key.startswith("_") and _marks_another_key(key, infos):
            continue
        values, has_it = infos[key], infos.get(f"_{key}")
        if isinstance(values, Mapping):
            values = split_infos(values, None, members, count)
        elif _is_batch(values, count):
            values = [values[member] for member in members]
        else:
            values = [values] * len(members)
        for member, info, value in zip(members, each, values, strict=True):
            if has_it is None or has_it[member]:
                info[key] = value
    return each


def _marks_another_key(key: str, infos: Mapping[Any, Any]) -> bool:
    return any(key[1:] == str(other) for other in infos)


def _is_batch(values: Any, count: int) -> bool:
    return (isinstance(values, list | tuple) or np.ndim(values) > 0) and len(values) == count


def member_of(batch: Any, member: int, count: int) -> Any:
    """One member's part of a batch of action masks."""
    if isinstance(batch, Mapping):
        return {
            k: member_of(x, member, count) for k, x in batch.items() if not str(k).startswith("_")
        }
    if not _is_batch(batch, count):
        raise InputError(f"{KEY}: expected one for each of {count} members, got {describe(batch)}")
    return batch[member]


def batch_writer(node: Leaf | Branch, rows: NDArray[np.uint8]) -> Callable[[Any], None]:
    """A function that checks a batch, as Gymnasium lays one out, and writes it to `rows`."""
    if type(node) is Leaf:
        return partial(assign, node.view(rows), name=node.name)
    if type(node) is Branch:
        writers = {key: batch_writer(part, rows) for key, part in node.parts.items()}

        def write_parts(batch: Any) -> None:
            batch = node.conform(batch)
            for key, write in writers.items():
                write(batch[key])

        return write_parts
    codec = _C.Codec(node.codec_spec(), rows.shape[1])

    def write_each(batch: Any) -> None:
        if not _is_batch(batch, len(rows)):
            raise InputError(f"{node.name}: expected {len(rows)} values, got {describe(batch)}")
        for row, value in enumerate(batch):
            codec.pack(value, rows, row)

    return write_each


def batch_reader(node: Leaf | Branch, rows: NDArray[np.uint8]) -> Callable[[], Any]:
    """A function that gives a fresh batch of the actions in `rows`."""
    if isinstance(node, Branch):
        readers = {key: batch_reader(part, rows) for key, part in node.parts.items()}
        if node.is_dict:
            return lambda: {key: read() for key, read in readers.items()}
        return lambda: tuple(read() for read in readers.values())
    view = node.view(rows)
    return (lambda: tuple(map(bytes.decode, view))) if isinstance(node, TextLeaf) else view.copy
