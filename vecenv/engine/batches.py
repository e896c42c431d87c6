"""Turns some workers' rows of the block into a Batch."""

from dataclasses import fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecenv import _C
from vecenv.rows.batch import Batch
from vecenv.rows.block import Block, Role, field_names

Workers = tuple[int, ...]


class BatchMaker:
    """A Batch gets every field of the block that it has a field of the same name for."""

    def __init__(self, block: Block) -> None:
        count = len(block.rows.mask)
        arrays = vars(block.rows) | {
            "restarted": np.zeros(count, np.bool_),
            "ids": np.arange(count),
        }
        self.arrays = {f.name: arrays[f.name] for f in fields(Batch) if f.name in arrays}
        self.rows_per_worker = block.rows_per_worker
        self.has_action_mask = block.rows.has_action_mask.data
        self.views: dict[Workers, dict[str, NDArray[Any]]] = {}
        unmasked = {name: array for name, array in self.arrays.items() if name != "action_mask"}
        self.with_mask, self.without_mask = (
            _C.Gatherer(Batch, sources, field_names(Role.FINAL), count, self.rows_per_worker)
            for sources in (self.arrays, unmasked)
        )

    def make(self, workers: Workers, copy: bool) -> Batch:
        """The rows of these sorted workers, with no infos yet. Scattered rows are always copied."""
        masked = self.has_action_mask[0]
        gatherer = self.with_mask if masked else self.without_mask
        if copy or workers[-1] - workers[0] >= len(workers):
            batch = gatherer.gather(workers)
        else:
            batch = gatherer.wrap(self.views.get(workers) or self._add_views(workers))
        if not masked:
            batch.action_mask = None
        batch.infos, batch.final_infos = {}, {}
        return batch

    def _add_views(self, workers: Workers) -> dict[str, NDArray[Any]]:
        span = slice(workers[0] * self.rows_per_worker, (workers[-1] + 1) * self.rows_per_worker)
        self.views[workers] = {name: array[span] for name, array in self.arrays.items()}
        return self.views[workers]
