"""Plays a fixed share of episodes in each env, so that short ones are not over-counted."""

import math
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.errors import InputError
from vecenv.rows.batch import Batch
from vecenv.rows.spec import EnvKind
from vecenv.train.metrics.infos import InfoReader
from vecenv.train.metrics.progress import Game, Games

MAX_EPISODE_STEPS = 200_000
REPORT_SECONDS = 5.0  # before the first line of progress; the gaps then grow


@dataclass
class Played:
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    infos: dict[str, list[float]] = field(default_factory=dict)
    games: list[Game] = field(default_factory=list)  # whole, with every agent's episodes


def play_episodes(
    envs: VecEnv,
    batches: Iterator[Batch],
    episodes: int,
    reader: InfoReader,
    slots: Sequence[int] = (),
) -> Played:
    """Of a PettingZoo env's agents only those in `slots` count, if there are any."""
    spec, played = engine_of(envs).spec, Played()
    slots = slots or range(spec.agents_per_env)
    rounds = math.ceil(episodes / len(slots))  # in each of which every agent plays once
    shares = _shares(rounds, envs.num_envs)
    tally: _GameTally | _RowTally
    if spec.agents:
        tally = _GameTally(envs, np.ceil(shares * episodes / rounds), episodes, slots, played)
    elif spec.kind is EnvKind.VECTOR:
        tally = _RowTally(_shares(episodes, envs.num_agents), played, all_return=True)
    else:
        tally = _RowTally(np.repeat(shares, spec.agents_per_env), played, all_return=False)
    started, next_report = time.monotonic(), REPORT_SECONDS
    for steps, batch in enumerate(batches):
        ended = (batch.terminated | batch.truncated) > batch.restarted
        for _, key, value in reader.numbers(batch, ended & tally.counts(batch)):
            played.infos.setdefault(key, []).append(value)
        if tally.add(batch, ended):
            break
        if (seconds := time.monotonic() - started) > next_report:
            next_report = seconds + min(seconds, 30)
            print(
                f"evaluating: {len(played.returns):,} of {episodes:,} episodes have ended, after "
                f"{steps:,} steps and {seconds:.0f} s",
                file=sys.stderr,
                flush=True,
            )
    return played


def _shares(total: int, count: int) -> NDArray[np.int64]:
    return total // count + (np.arange(count) < total % count)


class _RowTally:
    """Counts each row's first few episodes."""

    def __init__(self, shares: NDArray[np.int64], played: Played, all_return: bool) -> None:
        """With `all_return`, a row that is absent is only being reset."""
        self.remaining, self.played, self.all_return = shares, played, all_return
        self.live, self.ages = np.ones(len(shares), np.bool_), np.zeros(len(shares), np.int64)

    def counts(self, batch: Batch) -> NDArray[np.bool_]:
        """The rows whose present episode is still wanted."""
        return self.remaining[batch.ids] > 0

    def add(self, batch: Batch, ended: NDArray[np.bool_]) -> bool:
        """Whether that was enough."""
        counted = ended & self.counts(batch)
        self.played.returns += batch.episode_returns[counted].tolist()
        self.played.lengths += batch.episode_lengths[counted].tolist()
        self.remaining[batch.ids] -= counted
        self.live[batch.ids] = batch.mask | self.all_return
        self.ages[batch.ids] = (self.ages[batch.ids] + 1) * ~ended
        # An agent that is absent may never join, so only those in play are waited for.
        if self.played.returns and not self.remaining[self.live].any():
            return True
        waiting = self.ages[self.remaining > 0]
        if waiting.min() > MAX_EPISODE_STEPS:
            raise _endless()
        return False


class _GameTally:
    """Counts each env's first few games, until they hold its share of the episodes."""

    def __init__(
        self,
        envs: VecEnv,
        shares: NDArray[np.float64],
        episodes: int,
        slots: Sequence[int],
        played: Played,
    ) -> None:
        self.remaining, self.slots, self.played = shares, slots, played
        count = envs.num_agents // envs.num_envs
        self.own = np.isin(np.arange(envs.agents_per_batch) % count, slots)
        self.games = Games(engine_of(envs), limit=max(episodes, 100) * count)
        self.ages = np.zeros(envs.num_envs, np.int64)

    def counts(self, batch: Batch) -> NDArray[np.bool_]:
        return self.own & (self.remaining[batch.ids // self.games.agents_per_env] > 0)

    def add(self, batch: Batch, ended: NDArray[np.bool_]) -> bool:
        count = self.games.agents_per_env
        self.ages[batch.ids[::count] // count] += 1
        games = list(self.games.finished(batch, ended))
        for env in np.flatnonzero((self.ages > MAX_EPISODE_STEPS) & (self.remaining > 0)).tolist():
            if all(game.env != env for game in games):
                if env not in self.games.unfinished:
                    raise _endless()
                games.append(self.games.unfinished.pop(env))
                self.remaining[env] = 1  # a game that does not end is not waited for twice
        for game in games:
            self.ages[game.env] = 0
            if self.remaining[game.env] > 0:
                own = [at for at, slot in enumerate(game.slots) if slot in self.slots]
                self.remaining[game.env] -= max(1, len(own))
                self.played.returns += [game.returns[at] for at in own]
                self.played.lengths += [game.lengths[at] for at in own]
                self.played.games.append(game)
        return not (self.remaining > 0).any()


def _endless() -> InputError:
    return InputError(f"no episode ended in {MAX_EPISODE_STEPS:,} steps: add a time limit")
