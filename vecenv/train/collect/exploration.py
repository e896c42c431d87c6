"""Bonuses for new observations, for envs in which random play never meets a reward."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecenv import _C
from vecenv.config.settings import Config
from vecenv.train.collect.state import State, from_tensor, load_into, to_tensor
from vecenv.train.model.segments import Flags, Segments
from vecenv.train.runtime.transfer import download

_CELLS_PER_STD = 2  # how finely normalised numbers are told apart
_SLOT_BITS, _COUNT_BITS = 11, 22  # the sizes of Visits' tables
VISITS_BYTES = 4 << _SLOT_BITS  # for each row


class Exploration:
    """Adds a run's bonuses to the rewards that are learnt from. They end halfway through it."""

    def __init__(self, config: Config, rows: int, threads: _C.ThreadPool) -> None:
        self.config, self.threads = config, threads
        self.visits = Visits(rows) if config.episodic_bonus else None

    def add_bonus(self, segments: Segments[NDArray[Any]], done: float) -> None:
        """`done` is the share of the run that is over."""
        config, weight = self.config, 1 - 2 * done
        if not (config.exploration_bonus or self.visits) or weight <= 0 or not len(segments.live):
            return
        hashes = observation_hashes(download(*segments.inputs), self.threads)
        if config.exploration_bonus:
            bonus = novelty(hashes, segments.live)
            segments.rewards[:] += config.exploration_bonus * weight * bonus
        if self.visits:
            bonus = self.visits.bonus(hashes, segments, self.threads)
            # A cube, as some tasks need a large bonus to start, and others a small one for long.
            segments.rewards[:] += config.episodic_bonus * weight**3 * bonus


def novelty(hashes: NDArray[np.uint64], live: Flags) -> NDArray[np.float32]:
    """1 / sqrt(how often this batch holds the sample's observation), as (segments, steps).

    It is then standardised. With a mean of 0 it does not pay an agent to stay alive.
    """
    _, places, counts = np.unique(hashes[live], return_inverse=True, return_counts=True)
    bonus = np.zeros(live.shape, np.float32)
    if counts.min() < counts.max():
        rarity = counts[places] ** -0.5
        bonus[live] = (rarity - rarity.mean()) / rarity.std()
    return bonus


class Visits:
    """Hash tables of the observations in each row's episode, and of how many episodes had each.

    An observation that a collision has pushed out of a row's table counts as new again. Each
    episode hashes differently, so no table is ever cleared, and a policy cannot learn which
    observations collide.
    """

    def __init__(self, rows: int) -> None:
        self.table = np.zeros((rows, 1 << _SLOT_BITS), np.uint32)
        self.episodes = np.zeros(rows, np.uint64)
        self.counts = np.zeros(1 << _COUNT_BITS, np.int64)

    def bonus(
        self, hashes: NDArray[np.uint64], segments: Segments[Any], threads: _C.ThreadPool
    ) -> NDArray[np.float32]:
        """1 / sqrt(how many episodes had the observation) where it is new in its own, and else 0.

        That is scaled to a mean of 1 over the new ones. Then the mean over all is taken off, so
        that it does not pay an agent to put off an ending. The result is (segments, steps).

        A row's segments must come in the order they were played.
        """
        tables, live = (self.table, self.episodes, self.counts), segments.live
        bonus = _C.count_visits(threads, *tables, segments.rows, hashes, segments.first, live)
        if total := float(bonus.sum()):
            new = np.count_nonzero(bonus != 0)
            bonus *= new / total
            np.subtract(bonus, new / np.count_nonzero(live), out=bonus, where=live)
        return bonus

    def state_dict(self) -> State:
        counted = np.flatnonzero(self.counts)  # few of them are
        return {
            "table": to_tensor(self.table),
            "episodes": to_tensor(self.episodes),
            "counted": to_tensor(counted),
            "counts": to_tensor(self.counts[counted]),
        }

    def load_state_dict(self, state: State) -> None:
        load_into(self.table, state["table"])
        load_into(self.episodes, state["episodes"])
        counted = from_tensor(state["counted"], self.counts)
        self.counts[counted] = from_tensor(state["counts"], self.counts)


def observation_hashes(
    inputs: Sequence[NDArray[Any]], threads: _C.ThreadPool
) -> NDArray[np.uint64]:
    """Of each sample's observation, with its numbers rounded, as (segments, steps)."""
    hashes = np.zeros(inputs[0].shape[:2], np.uint64)
    for part in inputs:
        cells = part
        if part.dtype.kind == "f":
            cells = np.floor(part * _CELLS_PER_STD) + 0.0  # adding 0 turns -0.0 into 0.0
        _C.add_to_hashes(threads, hashes, np.ascontiguousarray(cells))
    return hashes
