"""Bonuses for new observations, for envs in which random play never meets a reward."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecenv.config.settings import Config
from vecenv.train.model.segments import Segments
from vecenv.train.runtime.transfer import download

_CELLS_PER_STD = 2  # how finely normalised numbers are told apart
_SLOT_BITS, _COUNT_BITS = 11, 22  # the sizes of Visits' tables
VISITS_BYTES = 4 << _SLOT_BITS  # for each row
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Exploration:
    """Adds a run's bonuses to the rewards that are learnt from. They end halfway through it."""

    def __init__(self, config: Config, rows: int) -> None:
        self.config = config
        self.visits = Visits(rows) if config.episodic_bonus else None

    def add_bonus(self, segments: Segments[NDArray[Any]], done: float) -> None:
        """`done` is the share of the run that is over."""
        config, share = self.config, 1 - 2 * done
        if not (config.exploration_bonus or self.visits) or share <= 0 or not len(segments.live):
            return
        segments = replace(segments, inputs=download(*segments.inputs))
        if config.exploration_bonus:
            segments.rewards[:] += config.exploration_bonus * share * novelty(segments)
        if self.visits:
            # A cube, as some tasks need a large bonus to start, and others a small one for long.
            bonus = self.visits.bonus(segments)
            segments.rewards[:] += config.episodic_bonus * share**3 * bonus


def novelty(segments: Segments[NDArray[Any]]) -> NDArray[np.float32]:
    """1 / sqrt(how often this batch holds the sample's observation), as (segments, steps).

    It is then standardised. With a mean of 0 it does not pay an agent to stay alive.
    """
    live = segments.live
    _, places, counts = np.unique(
        _hashes(segments.inputs)[live], return_inverse=True, return_counts=True
    )
    bonus = np.zeros(live.shape, np.float32)
    if counts.min() < counts.max():
        rarity = counts[places] ** -0.5
        bonus[live] = (rarity - rarity.mean()) / rarity.std()
    return bonus


class Visits:
    """Hash tables of the observations in each row's episode, and of how many episodes had each.

    One that another has pushed out of a row's table counts as new again. Each episode hashes
    differently, so no table is ever cleared, and a policy cannot learn which observations collide.
    """

    def __init__(self, rows: int) -> None:
        self.table = np.zeros((rows, 1 << _SLOT_BITS), np.uint32)
        self.episodes = np.zeros(rows, np.uint64)
        self.counts = np.zeros(1 << _COUNT_BITS, np.int64)

    def bonus(self, segments: Segments[NDArray[Any]]) -> NDArray[np.float32]:
        """1 / sqrt(how many episodes had the observation) where it is new in its own, and else 0.

        That is scaled to a mean of 1 over the new ones. Then the mean over all is taken off, so
        that it does not pay an agent to put off an ending. The result is (segments, steps).

        A row's segments must come in the order they were played.
        """
        hashes, live = _mixed(_hashes(segments.inputs)), segments.live
        new = self._first_visits(segments.rows, hashes, segments.first) & live
        bonus = np.zeros(live.shape, np.float32)
        if new.any():
            slots = hashes[new] >> np.uint64(64 - _COUNT_BITS)
            np.add.at(self.counts, slots, 1)
            rarity = self.counts[slots] ** -0.5
            bonus[new] = rarity / rarity.mean()
            bonus[live] -= bonus[live].mean()
        return bonus

    def _first_visits(
        self, rows: NDArray[np.int64], hashes: NDArray[np.uint64], first: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        new, waiting = np.zeros(first.shape, np.bool_), np.arange(len(rows))
        while len(waiting):
            own, places = np.unique(rows[waiting], return_index=True)
            chosen, waiting = waiting[places], np.delete(waiting, places)
            new[chosen] = self._visit(own, hashes[chosen], first[chosen])
        return new

    def _visit(
        self, rows: NDArray[np.int64], hashes: NDArray[np.uint64], first: NDArray[np.bool_]
    ) -> NDArray[np.bool_]:
        """For one segment of each of these rows."""
        episodes = self.episodes[rows, None] + first.cumsum(1, np.uint64)
        self.episodes[rows] = episodes[:, -1]
        keys = _mixed(hashes + _mixed(episodes))
        slots = (keys >> np.uint64(64 - _SLOT_BITS)).astype(np.int64)
        slots += rows[:, None] << _SLOT_BITS
        table, marks = self.table.ravel(), keys.astype(np.uint32) | 1
        new = np.empty(first.shape, np.bool_)
        for step in range(first.shape[1]):
            new[:, step] = table[slots[:, step]] != marks[:, step]
            table[slots[:, step]] = marks[:, step]
        return new


def _hashes(inputs: Sequence[NDArray[Any]]) -> NDArray[np.uint64]:
    """Of each sample's observation, with its numbers rounded, as (segments, steps)."""
    shape = inputs[0].shape[:2]
    cells = (np.floor(x * _CELLS_PER_STD) + 0.0 if x.dtype.kind == "f" else x for x in inputs)
    parts = [np.ascontiguousarray(x).reshape(*shape, -1).view(np.uint8) for x in cells]
    padding = np.zeros((*shape, -sum(part.shape[2] for part in parts) % 4), np.uint8)
    words = np.concatenate([*parts, padding], 2).view(np.uint32)
    factors = _mixed(np.arange(1, words.shape[-1] + 1, dtype=np.uint64)) | np.uint64(1)
    return np.einsum("stw,w->st", words, factors, dtype=np.uint64)  # type: ignore[no-any-return]


def _mixed(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for _ in range(2):
        values = values * _ODD
        values ^= values >> np.uint64(32)
    return values
