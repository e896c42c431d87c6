"""Each row's previous action, and its reward since, for a policy that is fed them."""

import numpy as np

from vecenv.rows.batch import Batch
from vecenv.train.collect.turns import plus_rewards
from vecenv.train.model.description import Actions
from vecenv.train.model.feed import Feed
from vecenv.train.model.policy import Decision
from vecenv.train.model.segments import Flags, Indices, Inputs


class PreviousSteps:
    """Where rows take turns, the reward is the sum of all that reached a row since it moved."""

    def __init__(self, feed: Feed, actions: Actions, rows: int) -> None:
        self.feed = feed
        self.discrete = np.zeros((rows, actions.num_discrete), np.int64)
        self.continuous = np.zeros((rows, actions.num_continuous), np.float32)
        self.rewards = np.zeros(rows)  # without those of the batch that awaits its actions

    def read(self, batch: Batch, places: Indices | slice, first: Flags) -> Inputs:
        """The fed inputs of the rows at these places. It changes nothing."""
        ids = batch.ids[places]
        rewards = plus_rewards(self.rewards[ids], batch.rewards[places])
        return self.feed.read(self.discrete[ids], self.continuous[ids], rewards, first)

    def add_rewards(self, batch: Batch) -> None:
        """Call this once for each batch, before `note_moves`."""
        self.rewards[batch.ids] = plus_rewards(self.rewards[batch.ids], batch.rewards)

    def note_moves(self, ids: Indices, decision: Decision) -> None:
        self.discrete[ids], self.continuous[ids] = decision.discrete, decision.continuous
        self.rewards[ids] = 0
