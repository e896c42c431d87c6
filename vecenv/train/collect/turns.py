"""Keeps steps open where rows take turns to act, as in board games, teams and self-play.

A row's step then runs from one of its moves to its next move, or to the end of its episode. Its
reward is the sum of all that reached the row in between.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecenv.rows.batch import Batch
from vecenv.train.collect.state import State, load_into, to_tensor
from vecenv.train.model.segments import Flags, Indices

_ROUNDING = 1e-12  # of a term: a sum that is no larger has cancelled


def plus_rewards(sums: NDArray[np.float64], rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """0.1 + 0.2 - 0.3 gives 0. Its rounding error would pass for a reward, and set their scale."""
    total = sums + rewards
    total[np.abs(total) < _ROUNDING * np.abs(rewards)] = 0
    return total


class OpenSteps:
    def __init__(self, rows: int, self_play: bool) -> None:
        self.is_open = np.zeros(rows, np.bool_)  # the row has moved, and awaits the result
        self.rewards = np.zeros(rows)  # since that move
        # In self-play the learner changes seats with each game. Both seats fill the first one's
        # segment, so that the end of a game does not wait there for the whole of the next game.
        self.stored_in = np.arange(rows) // 2 * 2 if self_play else np.arange(rows)

    def open(self, ids: Indices) -> Indices:
        """Note that these rows have moved. Returns the storage's rows for them."""
        self.is_open[ids], self.rewards[ids] = True, 0
        return self.stored_in[ids]

    def close(self, batch: Batch, ending: Flags) -> tuple[Flags, Indices, NDArray[Any]]:
        """Add the batch's rewards, and close the open steps of the `ending` rows.

        Returns which rows of the batch those are, the storage's rows for them, and their rewards.
        """
        self.rewards[batch.ids] = plus_rewards(self.rewards[batch.ids], batch.rewards)
        closing = ending & self.is_open[batch.ids]
        ids = batch.ids[closing]
        self.is_open[ids] = False
        return closing, self.stored_in[ids], self.rewards[ids]

    def state_dict(self) -> State:
        return {"is_open": to_tensor(self.is_open), "rewards": to_tensor(self.rewards)}

    def load_state_dict(self, state: State) -> None:
        load_into(self.is_open, state["is_open"])
        load_into(self.rewards, state["rewards"])
