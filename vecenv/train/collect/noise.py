"""The noise from which training draws its actions on a CPU."""

import numpy as np

from vecenv import _C
from vecenv.train.model.description import Actions
from vecenv.train.model.heads import Noise
from vecenv.train.model.segments import Indices


class RowNoise:
    """An action's noise follows from the seed, the row, and how many actions that row has taken.

    So it does not matter in which order rows act, or on which thread.
    """

    def __init__(self, seed: int, rows: int, actions: Actions) -> None:
        self.seed, self.sizes = seed, (actions.num_discrete, actions.num_continuous)
        self.steps = np.zeros(rows, np.int64)

    def of_next_actions(self, ids: Indices) -> Noise:
        return Noise(*_C.action_noise(self.seed, ids, self.steps, *self.sizes))

    def advance(self, ids: Indices) -> None:
        if len(ids) == len(self.steps):
            self.steps += 1
        else:
            self.steps[ids] += 1
