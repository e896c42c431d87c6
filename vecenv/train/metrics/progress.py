"""A run's counters, and the finished episodes that its mean returns are taken from.

Episodes are counted by whole updates. Within an update they end in the order of their rows, workers
and ranks, so the last few of them would stand for only some of the envs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from vecenv.rows.spec import Team
from vecenv.train.metrics.episodes import Episodes

KEPT_EPISODES = 200
# Recent episodes are those of this last share of the run's steps, and at least this many.
_RECENT_SHARE, FEWEST_RECENT = 0.05, 10

# How many numbers there were, and their sum, for "return", "length", "info/KEY" and "team/NAME".
Sums = dict[str, tuple[int, float]]


@dataclass
class Progress:
    """Checkpoints hold these by name."""

    step: int = 0
    update: int = 0
    seconds: float = 0.0
    episodes: int = 0
    env_seeds: int = 0  # how many the run has used, over all its ranks and resumes
    ended: Sums = field(default_factory=dict)  # the episodes since the last update
    history: list[Sums] = field(default_factory=list)  # those of the latest updates that had any
    recent_updates: int = 0  # how many of `history` are recent

    @property
    def episode_return(self) -> float | None:
        return _mean(self.history, "return")

    @property
    def episode_length(self) -> float | None:
        return _mean(self.history, "length")

    @property
    def recent_return(self) -> float | None:
        """Where episodes are long, the last 200 can reach back through most of a run."""
        return _mean(self._recent(), "return")

    @property
    def recent_infos(self) -> dict[str, float]:
        """A key that no recent episode gave has its mean over all of `history`."""
        means = {}
        for key in self.info_keys:
            mean = _mean(self._recent(), f"info/{key}")
            means[key] = _mean(self.history, f"info/{key}") if mean is None else mean
        return {key: mean for key, mean in means.items() if mean is not None}

    @property
    def info_keys(self) -> list[str]:
        # Most runs log no infos. Each update then has two sums, "return" and "length".
        if sum(map(len, self.history)) == 2 * len(self.history):
            return []
        names = sorted(set().union(*self.history))
        return [name.removeprefix("info/") for name in names if name.startswith("info/")]

    def team_return(self, team: str) -> float | None:
        """The mean, over the games of `recent_return`, of the team's mean in each."""
        return _mean(self._recent(), f"team/{team}")

    def _recent(self) -> list[Sums]:
        return self.history[-self.recent_updates :]

    def add_episodes(self, episodes: Episodes, teams: Sequence[Team] = ()) -> None:
        for key, value in episodes.infos:
            self.add_info(key, 1, value)
        self.add_totals(len(episodes.returns), sum(episodes.returns), sum(episodes.lengths))
        for team in teams:
            if returns := episodes.of_slots(team.slots).returns:
                self._add(f"team/{team.name}", 1, fmean(returns))

    def add_totals(self, episodes: int, total_return: float, total_length: int) -> None:
        self.episodes += episodes
        self._add("return", episodes, total_return)
        self._add("length", episodes, total_length)

    def add_info(self, key: str, count: int, total: float) -> None:
        self._add(f"info/{key}", count, total)

    def add_parts(self, parts: Sequence["Progress"]) -> None:
        """Add what each rank has counted since the last update."""
        for part in parts:
            self.step += part.step
            self.episodes += part.episodes
            for name, (count, total) in part.ended.items():
                self._add(name, count, total)

    def _add(self, name: str, count: int, total: float) -> None:
        count_before, total_before = self.ended.get(name, (0, 0.0))
        self.ended[name] = (count_before + count, total_before + total)

    def finish_update(self, rows: int) -> None:
        """`rows` is how many agents learn. A mean takes at least as many episodes as that.

        In a pool, one round of episodes can end over several updates, a few workers in each.
        """
        self.update += 1
        if "return" in self.ended:
            self.history.append(self.ended)
            self.ended = {}
        del self.history[: -self._updates_holding(max(KEPT_EPISODES, rows), steps=0)]
        self.recent_updates = self.count_recent_updates(rows)

    def count_recent_updates(self, rows: int) -> int:
        return self._updates_holding(max(FEWEST_RECENT, rows), _RECENT_SHARE * self.step)

    def _updates_holding(self, episodes: int, steps: float) -> int:
        """How many of the latest updates hold that many episodes and steps; or all there are."""
        for updates, sums in enumerate(reversed(self.history), 1):
            count, total_length = sums["length"]
            episodes -= count
            steps -= total_length
            if episodes <= 0 and steps <= 0:
                return updates
        return len(self.history)

    def to_dict(self) -> dict[str, Any]:
        """A copy, from which `Progress(**values)` is made again. A past update never changes."""
        return vars(self) | {"ended": self.ended.copy(), "history": self.history.copy()}


def _mean(updates: list[Sums], name: str) -> float | None:
    count, total = 0, 0.0
    for sums in updates:
        if found := sums.get(name):
            count += found[0]
            total += found[1]
    return total / count if count else None
