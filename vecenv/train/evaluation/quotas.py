"""Plays a fixed quota of episodes in each env, so that short ones are not over-counted."""

import math
import sys
import time
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.errors import InputError
from vecenv.rows.batch import Batch
from vecenv.rows.spec import EnvKind
from vecenv.train.metrics.episodes import EpisodeCounter, Episodes
from vecenv.train.metrics.infos import InfoReader

MAX_EPISODE_STEPS = 200_000
REPORT_SECONDS = 5.0  # before the first line of progress; the gaps then grow


def play_episodes(
    envs: VecEnv, batches: Iterator[Batch], episodes: int, reader: InfoReader, slots: Sequence[int]
) -> list[Episodes]:
    """Only the agents in `slots` count towards `episodes`, but games are returned whole."""
    spec = engine_of(envs).spec
    rounds = math.ceil(episodes / len(slots))  # in each of which every agent plays once
    shares = split_evenly(rounds, envs.num_envs)
    quota: _GameQuota | _RowQuota
    if spec.agents:
        quota = _GameQuota(envs, reader, np.ceil(shares * episodes / rounds), episodes, slots)
    elif spec.kind is EnvKind.VECTOR:
        quota = _RowQuota(envs, reader, split_evenly(episodes, envs.num_agents))
    else:
        quota = _RowQuota(envs, reader, np.repeat(shares, spec.agents_per_env))
    started, next_report = time.monotonic(), REPORT_SECONDS
    for steps, batch in enumerate(batches):
        if quota.is_met_after(batch):
            break
        if (seconds := time.monotonic() - started) > next_report:
            next_report = seconds + min(seconds, 30)
            ended = sum(len(x.of_slots(slots).returns) for x in quota.played)
            print(
                f"evaluating: {ended:,} of {episodes:,} episodes have ended, after {steps:,} steps "
                f"and {seconds:.0f} s",
                file=sys.stderr,
                flush=True,
            )
    return quota.played


def split_evenly(total: int, count: int) -> NDArray[np.int64]:
    """Such as 4, 3, 3 for a total of 10 in 3 shares."""
    return total // count + (np.arange(count) < total % count)


class _RowQuota:
    """Counts each row's first few episodes."""

    def __init__(self, envs: VecEnv, reader: InfoReader, shares: NDArray[np.int64]) -> None:
        self.remaining, self.counter = shares, EpisodeCounter(reader)
        self.played: list[Episodes] = []
        # An agent that is absent may never join, so only those in play are waited for. But in a
        # vector env, an absent row is only being reset.
        self.in_play = np.ones(len(shares), np.bool_)
        self.absent_rows_return = engine_of(envs).spec.kind is EnvKind.VECTOR
        self.batches_waited = 0  # since an episode was last counted
        self.most_batches = MAX_EPISODE_STEPS * envs.num_agents / envs.agents_per_batch

    def is_met_after(self, batch: Batch) -> bool:
        if not self.absent_rows_return:
            self.in_play[batch.ids] = batch.mask
        self.batches_waited += 1
        if self.batches_waited > self.most_batches:
            raise no_ending_error()
        dones = batch.terminated | batch.truncated
        if not np.count_nonzero(dones):  # several times faster than `any` on a small array
            return False
        wanted = self.remaining[batch.ids] > 0
        if finished := self.counter.finished(batch, wanted):
            self.played += finished
            self.remaining[batch.ids] -= dones & wanted & ~batch.restarted
            self.batches_waited = 0
        return bool(self.played) and not np.count_nonzero(self.remaining[self.in_play])


class _GameQuota:
    """Counts each env's first few games, until they hold its share of the episodes."""

    def __init__(
        self,
        envs: VecEnv,
        reader: InfoReader,
        shares: NDArray[np.float64],
        episodes: int,
        slots: Sequence[int],
    ) -> None:
        self.remaining, self.slots = shares, slots
        self.agents_per_env = size = envs.num_agents // envs.num_envs
        self.own = np.isin(np.arange(envs.agents_per_batch) % size, slots)  # the rows that count
        self.counter = EpisodeCounter(reader, size, most_episodes=max(episodes, 100) * size)
        self.played: list[Episodes] = []
        self.ages = np.zeros(envs.num_envs, np.int64)  # the steps of each env's game

    def is_met_after(self, batch: Batch) -> bool:
        envs = batch.ids // self.agents_per_env
        self.ages[envs[:: self.agents_per_env]] += 1
        games = self.counter.finished(batch, self.own & (self.remaining[envs] > 0))
        # A game that goes on for too long is taken as it is, with the episodes that have ended.
        for env in np.flatnonzero((self.ages > MAX_EPISODE_STEPS) & (self.remaining > 0)).tolist():
            if all(game.env != env for game in games):
                if env not in self.counter.unfinished:
                    raise no_ending_error()
                games.append(self.counter.unfinished.pop(env))
                self.remaining[env] = 1  # a game that does not end is not waited for twice
        for game in games:
            self.ages[game.env] = 0
            if self.remaining[game.env] > 0:
                self.remaining[game.env] -= max(1, len(game.of_slots(self.slots).returns))
                self.played.append(game)
        return not (self.remaining > 0).any()


def no_ending_error() -> InputError:
    return InputError(f"no episode ended in {MAX_EPISODE_STEPS:,} steps: add a time limit")
