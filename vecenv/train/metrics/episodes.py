"""Finds the episodes that end in each batch, for training and for evaluation alike.

The agents of one game are counted together or not at all. In a game with sides, any part of them
has another mean than the whole.
"""

from collections.abc import Container
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from vecenv.rows.batch import Batch
from vecenv.train.metrics.infos import InfoReader
from vecenv.train.model.segments import Flags


@dataclass
class Episodes:
    """Finished episodes that count together: one game's, or those that ended in one batch."""

    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    infos: list[tuple[str, float]] = field(default_factory=list)  # the numbers in their last infos
    env: int = -1  # in which the game was played
    slots: list[int] = field(default_factory=list)  # in a game, the agent of each episode

    def of_slots(self, slots: Container[int]) -> "Episodes":
        """The returns and lengths of only these agents. Outside a game, all the rows count."""
        if not self.slots:
            return self
        own = [at for at, slot in enumerate(self.slots) if slot in slots]
        return Episodes([self.returns[at] for at in own], [self.lengths[at] for at in own])


class EpisodeCounter:
    """Given a `game_size`, it gathers the episodes of each env's agents into games.

    A PettingZoo game lasts until no agent is left. That may never happen, so it also ends once it
    holds `most_episodes`. In other envs, the episodes that end in the same step make a game.
    """

    def __init__(self, reader: InfoReader, game_size: int = 0, most_episodes: int = 0) -> None:
        self.reader, self.game_size, self.most_episodes = reader, game_size, most_episodes
        self.unfinished: dict[int, Episodes] = {}  # by env

    def finished(self, batch: Batch, rows: Flags | None = None) -> list[Episodes]:
        """Call this on every batch in which a row is done. Only `rows` count, if they are given.

        In a game the other rows' returns are still kept, though not their infos.
        """
        ended = batch.terminated | batch.truncated
        if np.count_nonzero(batch.restarted):  # the engine cut those episodes short
            ended &= ~batch.restarted
            for env in (batch.ids[batch.restarted] // max(1, self.game_size)).tolist():
                self.unfinished.pop(env, None)
        counted = ended if rows is None else ended & rows
        infos = self.reader.numbers(batch, counted) if batch.final_infos else []
        if self.game_size:
            return self._finished_games(batch, ended, infos)
        returns, lengths = batch.episode_returns[counted], batch.episode_lengths[counted]
        numbers = [(key, value) for _, key, value in infos]
        return [Episodes(returns.tolist(), lengths.tolist(), numbers)] if len(returns) else []

    def _finished_games(
        self, batch: Batch, ended: Flags, infos: list[tuple[int, str, float]]
    ) -> list[Episodes]:
        size, finished = self.game_size, []
        for row, key, value in infos:
            self._game_at(batch, row).infos.append((key, value))
        for start in (np.flatnonzero(ended.reshape(-1, size).any(1)) * size).tolist():
            game, slots = self._game_at(batch, start), np.flatnonzero(ended[start : start + size])
            game.returns += batch.episode_returns[start + slots].tolist()
            game.lengths += batch.episode_lengths[start + slots].tolist()
            game.slots += slots.tolist()
            is_over = batch.game_over is None or batch.game_over[start]
            if is_over or len(game.returns) >= self.most_episodes:
                finished.append(self.unfinished.pop(game.env))
        return finished

    def state_dict(self) -> list[dict[str, Any]]:
        return [asdict(game) for game in self.unfinished.values()]

    def load_state_dict(self, games: list[dict[str, Any]]) -> None:
        self.unfinished = {game["env"]: Episodes(**game) for game in games}

    def _game_at(self, batch: Batch, row: int) -> Episodes:
        env = int(batch.ids[row]) // self.game_size
        return self.unfinished.setdefault(env, Episodes(env=env))
