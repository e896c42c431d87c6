"""The collector of a compiled network whose rows all act at every step. Its work is done in C.

csrc/train/collect/ does what a TransitionWriter does, and stores the same segments, bit for bit.
With native envs in this process it steps them too, a whole segment in one call.
"""

import math
import time
from typing import Any

import numpy as np

from vecenv import _C
from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.errors import WorkerError
from vecenv.rows.batch import Batch
from vecenv.rows.block import Rows
from vecenv.rows.nodes import Leaf, TextLeaf
from vecenv.train.collect.collector import Collector
from vecenv.train.collect.noise import RowNoise
from vecenv.train.collect.previous import PreviousSteps
from vecenv.train.collect.state import State, load_into, to_tensor
from vecenv.train.collect.transitions import TransitionWriter
from vecenv.train.metrics.episodes import EpisodeCounter
from vecenv.train.metrics.progress import Progress
from vecenv.train.model.compiled_network import CompiledNetwork
from vecenv.train.model.decoding import ActionDecoder, BoxLeaf
from vecenv.train.model.features import Feature, Ids, Vector

# Those that csrc/rows/convert.c takes.
_DTYPES = [np.dtype(name) for name in ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "f4", "f8"]]


def can_compile(writer: TransitionWriter) -> bool:
    actor = writer.actor
    leaves = (*actor.spec.obs.leaves, *actor.spec.actions.leaves)
    return (
        isinstance(actor.network, CompiledNetwork)
        and not actor.network.cast
        and writer.open_steps is None  # so there are no teams, turns or self-play
        and actor.own_choices is None
        and actor.central is None
        and not writer.ending_infos
        and all(isinstance(leaf, TextLeaf) or leaf.dtype in _DTYPES for leaf in leaves)
    )


class CompiledCollector(Collector):
    """C works on the arrays of its one writer, whose own methods serve mainly to word errors."""

    def __init__(
        self,
        envs: VecEnv,
        writer: TransitionWriter,
        episodes: EpisodeCounter,
        progress: Progress,
        seed: int | None,
    ) -> None:
        super().__init__(envs, [writer], None, episodes, progress, seed)
        actor, storage, spec = writer.actor, writer.storage, self.spec
        assert isinstance(actor.network, CompiledNetwork) and isinstance(actor.noise, RowNoise)
        self.writer, self.storage, self.network = writer, storage, actor.network
        self.native = engine_of(envs).native_envs()
        leaves = filter(None, actor.features.sources)
        self.parts = list(zip(actor.features.parts, leaves, strict=True))
        self.all_rows = np.arange(actor.rows)
        action_rows = np.zeros((envs.agents_per_batch, spec.actions.nbytes), np.uint8)
        self.actions = spec.actions.root.view(action_rows)
        data, slots = storage.data, spec.agents_per_env
        self.info_keys = self.native.port.infos if self.native else []
        # The sums of the episodes in native games that are not over. collect.h has the columns.
        self.waiting_episodes = np.zeros((actor.rows, 3 + 2 * len(self.info_keys)))
        self.kernel = _C.Collector(
            self.network.kernel,
            self.native.stepper if self.native else None,
            bool(self.native and self.native.is_thread_safe),
            actor.noise.seed,
            self.network.act_threads,
            (actor.rows, envs.agents_per_batch, slots, spec.obs.nbytes, spec.actions.nbytes),
            tuple(_reader(part, leaf) for part, leaf in self.parts),
            _feed(actor.previous),
            (action_rows, *_columns(actor.decode, slots)),
            (*data.live.shape, data, tuple(data.inputs), storage.starts, storage.filled),
            (actor.states, actor.noise.steps, self.waiting_episodes),
        )

    def _fill_batch(self) -> list[bool]:
        self.network.pack_if_stale()
        if not self.received:
            self._receive()
        elif not self.native:
            self.kernel.decide()
        if self.native:
            self._play_native_envs()
        else:
            while not self.storage.has_batch():
                self._send()
                self._receive()
        self._take_episodes()
        return [True]

    def _take_episodes(self) -> None:
        count, total_return, total_length, *infos = self.kernel.take_episodes().tolist()
        if not count:
            return
        self.progress.add_totals(int(count), total_return, int(total_length))
        for key, finite, total in zip(self.info_keys, infos[::2], infos[1::2], strict=True):
            if self.episodes.reader.note_key(key, has_number=finite > 0):
                self.progress.add_info(key, int(finite), total)

    def _take(self, batch: Batch) -> None:
        if self.is_warming_up:
            self._start_normalizers(batch)
        # Python counts the episodes that belong to games, or that come with infos.
        c_counts_episodes = not (self.episodes.game_size or batch.final_infos)
        try:
            _, any_done, any_full, _ = self.kernel.receive(
                batch.ids,
                batch.obs,
                batch.mask,
                batch.first,
                batch.action_mask,
                batch.rewards,
                batch.terminated,
                batch.truncated,
                batch.final_obs,
                batch.episode_returns,
                batch.episode_lengths,
                batch.restarted,
                c_counts_episodes,
            )
        except FloatingPointError as error:
            raise self._explained(error, batch, batch.ids) from None
        if batch.action_mask is not None and not self.writer.mask_use.has_masks:
            self.writer.note_masks()
        if any_done:
            if np.count_nonzero(batch.restarted):
                self.storage.drop_last_steps(batch.ids[batch.restarted])
            if not c_counts_episodes:
                for episodes in self.episodes.finished(batch):
                    self.progress.add_episodes(episodes)
        if any_full:
            self.storage.close_segments(batch.ids)
        self._count_received(1)

    def _send(self) -> None:
        try:
            self.progress.step += self.kernel.move(self.storage.version)[0]
        except FloatingPointError:
            raise self.writer.actions_not_finite() from None
        started = time.perf_counter()
        self.envs.send(self.actions)
        self.env_seconds += time.perf_counter() - started

    def _play_native_envs(self) -> None:
        """All the rows fill their segments together."""
        assert self.native
        storage = self.storage
        while not storage.has_batch():
            steps = storage.length - int(storage.filled[0])
            if self.is_warming_up:
                steps = min(steps, self.next_warm_up - self.received)
            started = time.perf_counter()
            try:
                acted, _, is_full, env_share = self.kernel.play(steps, storage.version)
            except FloatingPointError as error:
                raise self._explained(error, self.native.rows, self.all_rows) from None
            except ValueError as error:
                text, env = error.args
                which = "a native env" if env is None else f"env {env}"
                raise WorkerError(f"{which} raised in step or reset: {text}", env) from None
            self.progress.step += acted
            self.env_seconds += env_share * (time.perf_counter() - started)
            if is_full:
                storage.close_segments(self.all_rows)
            self._count_received(steps)

    def state_dict(self) -> State:
        waiting = {"waiting_episodes": to_tensor(self.waiting_episodes)} if self.native else {}
        return super().state_dict() | waiting

    def load_state_dict(self, state: State, batch: Batch) -> None:
        self.network.pack_if_stale()
        super().load_state_dict(state, batch)
        if self.native and "waiting_episodes" in state:
            load_into(self.waiting_episodes, state["waiting_episodes"])

    def _start_normalizers(self, batch: Batch) -> None:
        rows = batch.obs.reshape(len(batch.ids), -1).view(np.uint8)
        for part, leaf in self.parts:
            if isinstance(part, Vector):
                part.normalizer.start_from(part.flat(leaf.view(rows)), batch.mask)

    def _explained(self, error: FloatingPointError, rows: Batch | Rows, ids: Any) -> Exception:
        """C gives only the place of the row with a wrong value, or less than 0 for an action."""
        (place,) = error.args
        if place < 0:
            return self.writer.actions_not_finite()
        return self.writer.refusal_of(rows, place, int(ids[place]))


def _reader(part: Feature, leaf: Leaf) -> tuple[int, int, int, tuple[Any, ...]]:
    """Where C finds a leaf in a row, and what it needs to normalise it or to check its ids."""
    details: tuple[Any, ...] = ()
    if isinstance(part, Vector):
        normalizer = part.normalizer
        details = (normalizer.moments, normalizer.constant_below, normalizer.sums)
    elif isinstance(part, Ids) and (part.is_rearranged or not part.any_byte):
        sources = part.channels_last(np.arange(part.size).reshape(1, *leaf.shape))
        arrays = (sources[0], part.low, part.counts)
        details = tuple(np.broadcast_to(x, part.shape).astype(np.int64, "C") for x in arrays)
    return leaf.offset, leaf.nbytes, leaf.dtype.num, details


def _feed(previous: PreviousSteps | None) -> tuple[Any, ...]:
    if not previous:
        return None, None, None, None
    feed = previous.feed
    return (
        previous.discrete if "discrete" in feed.names else None,
        previous.continuous if "continuous" in feed.names else None,
        feed.reward_unit.moments if "reward" in feed.names else None,
        feed.bounds,
    )


def _columns(decoder: ActionDecoder, slots: int) -> tuple[Any, Any]:
    """Where each part of an action goes in a row, and each slot's bounds of the continuous ones."""
    discrete: list[tuple[int, int, int]] = []
    continuous: list[tuple[int, int, int]] = []
    bounds = [np.zeros((slots, 0, 4))]
    for part in decoder.leaves:
        leaf, size = part.leaf, math.prod(part.leaf.shape)
        offsets = range(leaf.offset, leaf.offset + leaf.nbytes, leaf.dtype.itemsize)
        if isinstance(part, BoxLeaf):
            continuous += [(offset, leaf.dtype.num, 0) for offset in offsets]
            arrays = (part.centre, part.radius, part.low, part.high)
            bounds.append(np.stack([np.resize(x, (slots, size)) for x in arrays], 2))
        else:
            lows = np.broadcast_to(part.low, leaf.shape).ravel().tolist()
            discrete += [(x, leaf.dtype.num, low) for x, low in zip(offsets, lows, strict=True)]
    return np.array(discrete + continuous, np.int64), np.concatenate(bounds, 1)
