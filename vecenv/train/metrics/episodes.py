"""Adds the episodes that end in training to the run's progress."""

import statistics
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vecenv.engine.core import Engine
from vecenv.rows.batch import Batch
from vecenv.rows.spec import EnvKind
from vecenv.train.metrics.infos import InfoReader
from vecenv.train.metrics.progress import Games, Progress


class Scorekeeper:
    def __init__(
        self, engine: Engine, progress: Progress, log_infos: Sequence[str], self_play: bool
    ) -> None:
        self.progress, self.teams = progress, engine.spec.teams
        self.infos = InfoReader(log_infos, progress.info_keys)
        count = engine.spec.agents_per_env
        together = count > 1 and engine.spec.kind is not EnvKind.VECTOR and not self_play
        # Where agents return again and again, the mean must not wait long for a game to end.
        self.games = Games(engine, limit=10 * count) if together else None

    def count(self, batch: Batch, ended: NDArray[np.bool_]) -> None:
        """Call this on each batch before its actions are sent. `ended` are the rows that count."""
        infos = self.infos.numbers(batch, ended) if batch.final_infos else ()
        if self.games:
            for game in self.games.finished(batch, ended, infos):
                for key, value in game.infos:
                    self.progress.add_info(key, value)
                self.progress.add_episodes(game.returns, game.lengths)
                for team in self.teams:
                    if own := game.returns_of(team.slots):
                        self.progress.add_team_return(team.name, statistics.fmean(own))
        elif np.count_nonzero(ended):
            for _, key, value in infos:
                self.progress.add_info(key, value)
            returns, lengths = batch.episode_returns[ended], batch.episode_lengths[ended]
            self.progress.add_episodes(returns.tolist(), lengths.tolist())
