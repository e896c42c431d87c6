"""The loop that collects: receive a batch, choose its actions, and send them.

This is the definition of collecting. The usual case takes compiled.py, which gives the same.
"""

import time
from collections.abc import Sequence

import torch

from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.rows.batch import Batch
from vecenv.rows.teams import join_actions, split_batch
from vecenv.train.collect.self_play import Opponents
from vecenv.train.collect.transitions import TransitionWriter
from vecenv.train.metrics.episodes import EpisodeCounter
from vecenv.train.metrics.progress import Progress


class Collector:
    """It has a writer for each team, or just one. In self-play, `opponents` take some seats.

    A Batch is still read after its actions are sent, so `envs` must return copies.
    """

    def __init__(
        self,
        envs: VecEnv,
        writers: Sequence[TransitionWriter],
        opponents: Opponents | None,
        episodes: EpisodeCounter,
        progress: Progress,
        seed: int,
    ) -> None:
        self.envs, self.spec = envs, engine_of(envs).spec
        self.writers, self.opponents = writers, opponents
        self.episodes, self.progress = episodes, progress
        self.shares: list[Batch] = []  # each writer's part of the batch that awaits its actions
        self.env_seconds = 0.0  # spent in `send` and `recv` during the last `collect`
        self.is_collecting = False
        self.received = 0  # batches of the envs
        self.normalizers = [x for writer in writers for x in writer.normalizers]
        self.is_warming_up = any(normalizer.is_blank for normalizer in self.normalizers)
        self.next_warm_up = 1
        envs.async_reset(seed=seed)

    def collect(self) -> list[bool]:
        """Step the envs until some writer's storage has a batch. Returns whether each has."""
        self.env_seconds, self.is_collecting = 0.0, True
        try:
            ready = self._fill_batch()
        finally:
            self.is_collecting = False
        self.is_warming_up = False
        self._update_normalizers()
        return ready

    @torch.inference_mode()
    def _fill_batch(self) -> list[bool]:
        # The batch that completed the last segments has had no actions yet. The policy has been
        # updated since, and choosing them only now leaves a synchronous run no lag.
        for writer in self.writers:
            writer.decide_again()
        if not self.received:
            self._receive()
        while not any(ready := [writer.storage.has_batch() for writer in self.writers]):
            self._send()
            self._receive()
        return ready

    def _receive(self) -> None:
        started = time.perf_counter()
        batch = self.envs.recv()
        self.env_seconds += time.perf_counter() - started

        counted = acting = None
        if opponents := self.opponents:
            counted = opponents.learners_rows(batch)  # in the games that have just ended
            opponents.seat_new_games(batch)
            acting = batch.acting & opponents.learners_rows(batch)
        self.shares, any_done = split_batch(self.spec, batch), False
        for index, share in enumerate(self.shares):
            any_done |= self.writers[index].receive(
                share, share.acting if acting is None else acting
            )
        for episodes in self.episodes.finished(batch, counted) if any_done else ():
            self.progress.add_episodes(episodes, self.spec.teams)
        self._count_received(1)

    def _count_received(self, batches: int) -> None:
        """The normalisers change between updates, and so no row's inputs depend on another's.

        New ones cannot wait that long. Until the first update they change after 1, 2, 4... steps.
        """
        self.received += batches
        if self.is_warming_up and self.received == self.next_warm_up:
            self._update_normalizers()
            self.next_warm_up *= 2

    def _update_normalizers(self) -> None:
        for normalizer in self.normalizers:
            normalizer.update()

    def _send(self) -> None:
        actions = []
        for index, share in enumerate(self.shares):
            writer = self.writers[index]
            moves = writer.move(len(share.ids))
            if self.opponents:
                self.opponents.add_moves(share, moves)
            actions.append(writer.actor.decode(*moves))
        joined = join_actions(self.spec, actions, self.envs.agents_per_batch)
        started = time.perf_counter()
        self.envs.send(joined)
        self.env_seconds += time.perf_counter() - started

        for writer in self.writers:  # while the envs work
            self.progress.step += writer.store_actions()
