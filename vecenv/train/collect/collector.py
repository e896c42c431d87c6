"""The loop that collects: receive a batch, choose its actions, and send them.

This is the definition of collecting. The usual case takes compiled.py, which gives the same.
"""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.rows.batch import Batch
from vecenv.rows.teams import join_actions, split_batch
from vecenv.train.collect.self_play import Opponents
from vecenv.train.collect.state import State, load_into, to_tensor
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
        seed: int | None,
    ) -> None:
        """It resets the envs with `seed`. With None, call `load_state_dict` instead."""
        self.envs, self.spec = envs, engine_of(envs).spec
        self.writers, self.opponents = writers, opponents
        self.episodes, self.progress = episodes, progress
        self.shares: list[Batch] = []  # each writer's part of the batch that awaits its actions
        self.env_seconds = 0.0  # spent in `send` and `recv` during the last `collect`
        self.central_inputs = [x.actor.central for x in writers if x.actor.central]
        self.is_collecting = False
        self.collections = 0  # calls of `collect`
        self.received = 0  # batches of the envs
        self.normalizers = [x for writer in writers for x in writer.normalizers]
        self.is_warming_up = any(normalizer.is_blank for normalizer in self.normalizers)
        self.next_warm_up = 1  # `received`, when new normalisers are next updated
        # All the running statistics that inputs are read with. A fed reward's unit can be copied
        # with the normalisers' moments: it changes after they do, when the trainer takes the batch.
        feeds = filter(None, (writer.actor.network.policy.feed for writer in writers))
        self.moments = [normalizer.moments for normalizer in self.normalizers]
        self.moments += [feed.reward_unit.moments for feed in feeds]
        # The inputs that await their actions were read with these.
        self.earlier_moments = self._copy_moments()
        self.normalized_at = 0  # `received`, at the last update of the normalisers
        if seed is not None:
            envs.async_reset(seed=seed)

    def collect(self) -> list[bool]:
        """Step the envs until some writer's storage has a batch. Returns whether each has."""
        self.env_seconds, self.is_collecting = 0.0, True
        self.collections += 1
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
        self._take(batch)

    def _take(self, batch: Batch) -> None:
        counted = acting = None
        if opponents := self.opponents:
            counted = opponents.learners_rows(batch)  # in the games that have just ended
            opponents.seat_new_games(batch)
            acting = batch.acting & opponents.learners_rows(batch)
        for central in self.central_inputs:
            central.take(batch)
        self.shares, any_done = split_batch(self.spec, batch), False
        for index, share in enumerate(self.shares):
            any_done |= self.writers[index].receive(
                share, share.acting if acting is None else acting
            )
        if any_done:
            for episodes in self.episodes.finished(batch, counted):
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
        if self.normalized_at != self.received:  # a warm-up may just have updated them
            self.earlier_moments = self._copy_moments()
            self.normalized_at = self.received
        for normalizer in self.normalizers:
            normalizer.update()

    def _copy_moments(self) -> list[NDArray[np.float64]]:
        return [moments.copy() for moments in self.moments]

    def _send(self) -> None:
        actions = []
        for index, share in enumerate(self.shares):
            writer = self.writers[index]
            moves = writer.move(share)
            if self.opponents:
                self.opponents.add_moves(share, moves)
            actions.append(writer.actor.decode(*moves))
        joined = join_actions(self.spec, actions, self.envs.agents_per_batch)
        started = time.perf_counter()
        self.envs.send(joined)
        self.env_seconds += time.perf_counter() - started

        for writer in self.writers:  # while the envs work
            self.progress.step += writer.store_actions()

    def state_dict(self) -> State:
        """All but the envs, on a CPU, between two calls of `collect`."""
        writers = self.writers
        return {
            "earlier_moments": list(map(to_tensor, self.earlier_moments)),
            "actors": [writer.actor.state_dict() for writer in writers],
            "storages": [writer.storage.state_dict() for writer in writers],
            "open_steps": [x.open_steps and x.open_steps.state_dict() for x in writers],
            "opponents": self.opponents and self.opponents.state_dict(),
            "games": self.episodes.state_dict(),
        }

    def load_state_dict(self, state: State, batch: Batch) -> None:
        """Into a new collector, whose envs have been restored and have given `batch` again."""
        for writer, actor in zip(self.writers, state["actors"], strict=True):
            writer.actor.load_state_dict(actor)
        if self.opponents:
            self.opponents.load_state_dict(state["opponents"])
        self.episodes.load_state_dict(state["games"])
        self.is_warming_up = False
        self._read_again(batch, state["earlier_moments"])
        for place, writer in enumerate(self.writers):
            writer.storage.load_state_dict(state["storages"][place])
            if writer.open_steps:
                writer.open_steps.load_state_dict(state["open_steps"][place])

    @torch.inference_mode()
    def _read_again(self, batch: Batch, earlier_moments: Sequence[torch.Tensor]) -> None:
        """Read the batch's observations as before, but not its outcomes, which are stored."""
        present = self._copy_moments()
        for moments, earlier in zip(self.moments, earlier_moments, strict=True):
            load_into(moments, earlier)
        self.earlier_moments = self._copy_moments()
        none = np.zeros_like(batch.terminated)
        self._take(replace(batch, terminated=none, truncated=none, game_over=none, final_infos={}))
        for moments, values in zip(self.moments, present, strict=True):
            moments[:] = values
        for normalizer in self.normalizers:
            normalizer.sums[:] = 0
        self.normalized_at = self.received
