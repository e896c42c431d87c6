"""Joins what each rank has counted since the last update: steps, episodes and observations."""

from collections.abc import Iterable

from vecenv.train.metrics.names import SampleCounts
from vecenv.train.metrics.progress import Progress
from vecenv.train.model.policy import Policy
from vecenv.train.ranks.base import Ranks
from vecenv.train.ranks.sums import pooled


class Totals:
    """Until `join`, a rank's normalisers hold the shared statistics and its own newer ones."""

    def __init__(self, ranks: Ranks, progress: Progress, policies: Iterable[Policy]) -> None:
        self.ranks, self.progress = ranks, progress
        self.own = progress if ranks.count == 1 else Progress()  # what the collector adds to
        self.normalizers = [x for policy in policies for x in policy.features.normalizers]
        self.shared = [normalizer.moments.copy() for normalizer in self.normalizers]

    def join(self, counts: list[SampleCounts]) -> list[SampleCounts]:
        """Given this rank's counts of samples, it returns every rank's."""
        if self.ranks.count == 1:
            return counts
        own = self.own, [normalizer.moments for normalizer in self.normalizers], counts
        news, moments, counts_by_rank = zip(*self.ranks.gather(own), strict=True)
        self.progress.add_parts(news)
        vars(self.own).update(vars(Progress()))
        for normalizer, shared, *parts in zip(self.normalizers, self.shared, *moments, strict=True):
            # Every rank's part includes the shared observations. A negative count takes out all
            # but one copy of them.
            shared[0] *= 1 - len(parts)
            normalizer.moments[:] = shared[:] = pooled([*parts, shared])
        return [team for teams in counts_by_rank for team in teams]
