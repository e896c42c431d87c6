"""The one loop that collects: receive a batch, choose its actions, and send them."""

import time
from collections.abc import Sequence

import torch

from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.rows.batch import Batch
from vecenv.rows.teams import join_actions, split_batch
from vecenv.train.collect.recorder import Recorder
from vecenv.train.collect.self_play import Opponents
from vecenv.train.metrics.episodes import EpisodeCounter
from vecenv.train.metrics.progress import Progress


class Collector:
    """It has a recorder for each team, or just one. In self-play, `opponents` take some seats.

    A Batch is still read after its actions are sent, so `envs` must return copies.
    """

    def __init__(
        self,
        envs: VecEnv,
        recorders: Sequence[Recorder],
        opponents: Opponents | None,
        episodes: EpisodeCounter,
        progress: Progress,
        seed: int,
    ) -> None:
        self.envs, self.spec = envs, engine_of(envs).spec
        self.recorders, self.opponents = recorders, opponents
        self.episodes, self.progress = episodes, progress
        # Each recorder with its share of the batch that awaits its actions.
        self.waiting: list[tuple[Recorder, Batch]] = []
        self.env_seconds = 0.0  # spent in `send` and `recv` during the last `collect`
        envs.async_reset(seed=seed)

    @torch.inference_mode()
    def collect(self) -> list[bool]:
        """Step the envs until some recorder's storage has a batch. Returns whether each has."""
        self.env_seconds = 0.0
        # The batch that completed the last segments has had no actions yet. The policy has been
        # updated since, and choosing them only now leaves a synchronous run no lag.
        for recorder in self.recorders:
            recorder.decide_again()
        if not self.waiting:
            self._receive()
        while not any(ready := [recorder.storage.has_batch() for recorder in self.recorders]):
            self._send()
            self._receive()
        return ready

    def _receive(self) -> None:
        started = time.perf_counter()
        batch = self.envs.recv()
        self.env_seconds += time.perf_counter() - started

        opponents = self.opponents
        own = opponents.learners_rows(batch) if opponents else None
        for episodes in self.episodes.finished(batch, own):
            self.progress.add_episodes(episodes, self.spec.teams)
        if opponents:
            opponents.seat_new_games(batch)
            own = opponents.learners_rows(batch)
        self.waiting = list(zip(self.recorders, split_batch(self.spec, batch), strict=True))
        for recorder, share in self.waiting:
            recorder.receive(share, share.acting if own is None else share.acting & own)

    def _send(self) -> None:
        actions = []
        for recorder, share in self.waiting:
            moves = recorder.move(len(share.ids))
            if self.opponents:
                self.opponents.add_moves(share, moves)
            actions.append(recorder.actor.decode(*moves))
        joined = join_actions(self.spec, actions, self.envs.agents_per_batch)
        started = time.perf_counter()
        self.envs.send(joined)
        self.env_seconds += time.perf_counter() - started

        for recorder in self.recorders:  # while the envs work
            self.progress.step += recorder.store_actions()
