"""A run's counters, and the finished episodes that its mean returns are taken from.

The agents of one game are counted together or not at all: in a game with sides, any part of them
has another mean than the whole.
"""

import bisect
import itertools
import statistics
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecenv.engine.core import Engine
from vecenv.rows.batch import Batch

KEPT_EPISODES = 200
# Recent episodes are those of this last share of the run's steps, and at least this many.
_RECENT_SHARE, FEWEST_RECENT = 0.05, 10


@dataclass
class Progress:
    """Checkpoints hold these by name."""

    step: int = 0
    update: int = 0
    seconds: float = 0.0
    episodes: int = 0
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    games: list[int] = field(default_factory=list)  # the episodes in each; empty if always one
    infos: dict[str, list[float]] = field(default_factory=dict)  # each key's latest numbers
    teams: dict[str, list[float]] = field(default_factory=dict)  # each one's mean in its last games

    @property
    def episode_return(self) -> float | None:
        return statistics.fmean(self.returns) if self.returns else None

    @property
    def episode_length(self) -> float | None:
        return statistics.fmean(self.lengths) if self.lengths else None

    @property
    def recent_return(self) -> float | None:
        """Where episodes are long, the last 200 can reach back through most of a run."""
        return statistics.fmean(self.returns[-self._recent() :]) if self.returns else None

    @property
    def recent_infos(self) -> dict[str, float]:
        count = self._recent() if self.infos else 0
        return {key: statistics.fmean(values[-count:]) for key, values in self.infos.items()}

    def team_return(self, team: str) -> float | None:
        """Over the games of `recent_return`."""
        if team not in self.teams:
            return None
        games = bisect.bisect_left(list(itertools.accumulate(reversed(self.games))), self._recent())
        return statistics.fmean(self.teams[team][-games - 1 :])

    def _recent(self) -> int:
        """How many episodes count as recent."""
        steps = list(itertools.accumulate(reversed(self.lengths)))
        count = max(FEWEST_RECENT, bisect.bisect_left(steps, _RECENT_SHARE * self.step) + 1)
        whole = (total for total in itertools.accumulate(reversed(self.games)) if total >= count)
        return next(whole, count)

    def add_info(self, key: str, value: float) -> None:
        (values := self.infos.setdefault(key, [])).append(value)
        del values[:-KEPT_EPISODES]

    def add_team_return(self, team: str, value: float) -> None:
        (values := self.teams.setdefault(team, [])).append(value)
        del values[:-KEPT_EPISODES]

    def add_episodes(self, returns: list[float], lengths: list[int]) -> None:
        self.episodes += len(returns)
        self.returns += returns
        self.lengths += lengths
        del self.returns[:-KEPT_EPISODES], self.lengths[:-KEPT_EPISODES]

    def add_game(self, returns: list[float], lengths: list[int]) -> None:
        self.games = self.games or [1] * len(self.returns)
        self.episodes += len(returns)
        self.returns += returns
        self.lengths += lengths
        self.games.append(len(returns))
        while len(self.returns) - self.games[0] >= KEPT_EPISODES:
            oldest = self.games.pop(0)
            del self.returns[:oldest], self.lengths[:oldest]

    def add_parts(self, parts: Sequence["Progress"]) -> None:
        """Add what several ranks counted over the same stretch of time."""
        self.step += sum(part.step for part in parts)
        episodes = self.episodes + sum(part.episodes for part in parts)
        if any(part.games for part in parts):
            for game in _interleaved([part.whole_games() for part in parts])[0]:
                self.add_game(*game)
        else:
            self.add_episodes(*_interleaved([x.returns for x in parts], [x.lengths for x in parts]))
        self.episodes = episodes
        for name in ("infos", "teams"):
            for key in dict.fromkeys(key for part in parts for key in vars(part)[name]):
                (news,) = _interleaved([vars(part)[name].get(key, []) for part in parts])
                vars(self)[name][key] = (vars(self)[name].get(key, []) + news)[-KEPT_EPISODES:]

    def whole_games(self) -> list[tuple[list[float], list[int]]]:
        edges = itertools.pairwise(itertools.accumulate(self.games, initial=0))
        return [(self.returns[start:end], self.lengths[start:end]) for start, end in edges]

    def to_dict(self) -> dict[str, Any]:
        """A copy, from which `Progress(**values)` is made again."""
        values = {k: v.copy() if isinstance(v, list) else v for k, v in vars(self).items()}
        for name in ("infos", "teams"):
            values[name] = {key: kept.copy() for key, kept in vars(self)[name].items()}
        return values


def _interleaved(*columns: list[list[Any]]) -> list[list[Any]]:
    """Each column's lists as one, spread evenly, so that its last few items are a fair sample."""
    times = [(at + 0.5) / len(own) for own in columns[0] for at in range(len(own))]
    order = sorted(range(len(times)), key=times.__getitem__)
    return [list(map([*itertools.chain(*lists)].__getitem__, order)) for lists in columns]


@dataclass
class Game:
    env: int
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    slots: list[int] = field(default_factory=list)  # whose each episode was

    def returns_of(self, slots: Container[int]) -> list[float]:
        return [x for x, slot in zip(self.returns, self.slots, strict=True) if slot in slots]


class Games:
    """Gathers the episodes of envs with several agents into games.

    A PettingZoo game lasts until no agent is left, or as it may never end, until it holds `limit`
    episodes. Other envs have no such notion, so the episodes that end together count as one.
    """

    def __init__(self, engine: Engine, limit: int) -> None:
        self.engine, self.limit = engine, limit
        self.agents_per_env = engine.spec.agents_per_env
        self.unfinished: dict[int, Game] = {}

    def finished(self, batch: Batch, ended: NDArray[np.bool_]) -> Iterator[Game]:
        """Call this on each batch before its actions are sent."""
        count = self.agents_per_env
        if np.count_nonzero(batch.restarted):
            for env in (batch.ids[batch.restarted] // count).tolist():
                self.unfinished.pop(env, None)
        if not np.count_nonzero(ended):
            return
        over = self.engine.games_over() if self.engine.spec.agent_names else None
        for place in np.flatnonzero(ended.reshape(-1, count).any(1)).tolist():
            rows, env = slice(place * count, (place + 1) * count), batch.ids[place * count] // count
            game = self.unfinished.setdefault(int(env), Game(int(env)))
            game.returns += batch.episode_returns[rows][ended[rows]].tolist()
            game.lengths += batch.episode_lengths[rows][ended[rows]].tolist()
            game.slots += np.flatnonzero(ended[rows]).tolist()
            if over is None or over[place] or len(game.returns) >= self.limit:
                yield self.unfinished.pop(game.env)
