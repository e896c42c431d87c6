"""A pool's limit on the age of its samples, and a warning when that drops too many of them."""

import warnings

import numpy as np
from numpy.typing import NDArray

from vecenv.rows.spec import SpaceSpec

# More than this share of all the samples, of the ends of episodes, or of one row's samples.
_LARGE_SHARE, _LARGE_SHARE_OF_A_ROW = 0.1, 0.5
_FEWEST_TO_JUDGE = 10  # a share of fewer dropped samples than this may be chance


class _Counts:
    def __init__(self, rows: int) -> None:
        self.by_row = np.zeros(rows, np.int64)
        self.endings = 0

    def add(
        self, rows: NDArray[np.int64], chosen: NDArray[np.bool_], dones: NDArray[np.bool_]
    ) -> None:
        """`rows` has each segment's row. The other two are (segments, steps)."""
        np.add.at(self.by_row, rows, chosen.sum(1))
        self.endings += int(np.count_nonzero(chosen & dones))


class LagLimit:
    """A small share of all the samples can be every episode's end, or all that one agent did."""

    def __init__(self, max_lag: int, spec: SpaceSpec, rows: int) -> None:
        self.max_lag, self.spec = max_lag, spec
        self.kept, self.dropped = _Counts(rows), _Counts(rows)
        self.has_warned = False

    def warn_if_much_is_dropped(self) -> None:
        if self.has_warned:
            return
        kept, dropped = self.kept, self.dropped
        of_all = float(_share(dropped.by_row.sum(), kept.by_row.sum()))
        of_endings = float(_share(dropped.endings, kept.endings))
        by_row = _share(dropped.by_row, kept.by_row)
        worst = int(by_row.argmax())

        findings = []
        if of_all > _LARGE_SHARE:
            findings.append(f"{of_all:.0%} of all the samples")
        if of_endings > _LARGE_SHARE:
            findings.append(f"{of_endings:.0%} of the steps that ended an episode")
        if by_row[worst] > _LARGE_SHARE_OF_A_ROW:
            findings.append(f"{by_row[worst]:.0%} of the samples of {self._name_of(worst)}")
        if findings:
            self.has_warned = True
            warnings.warn(
                f"max_lag={self.max_lag} has dropped {' and '.join(findings)}, so those are not "
                "learnt from. Raise max_lag, or leave out env_batch_size: without a pool nothing "
                "is dropped. The metric dropped_share has each update's share",
                stacklevel=2,
            )

    def _name_of(self, row: int) -> str:
        env, slot = divmod(row, self.spec.agents_per_env)
        names = self.spec.agent_names
        return f"{names[slot]} in env {env}" if names else f"env {env}"


def _share(dropped: NDArray[np.int64] | int, kept: NDArray[np.int64] | int) -> NDArray[np.float64]:
    return np.where(dropped < _FEWEST_TO_JUDGE, 0.0, dropped / np.maximum(dropped + kept, 1))
