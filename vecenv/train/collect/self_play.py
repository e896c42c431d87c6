"""The other seat of a two-player game, played by earlier snapshots of the policy."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from vecenv.errors import InputError
from vecenv.rows.batch import Batch
from vecenv.rows.spec import SpaceSpec
from vecenv.train.collect.actor import Actor, Moves
from vecenv.train.model.compiled_network import network_for_acting
from vecenv.train.model.segments import Flags

KEPT_SNAPSHOTS = 8


def require_two_players(spec: SpaceSpec) -> None:
    if len(spec.agents) != 2:
        has = f"the agents {list(spec.agent_names)}" if spec.agents else "no named agents"
        raise InputError(f"self_play needs a game of two named agents, but this has {has}")


class Opponents:
    """Each game draws one of the snapshots, and the seats change from one game to the next.

    The first snapshot plays almost at random and is kept, so that odd positions are still met. To
    make room another is dropped at random, which leaves many recent ones and a few old.
    """

    def __init__(
        self, learner: Actor, seed: int, saved: Sequence[dict[str, Any]], step: int, every: int
    ) -> None:
        """`saved` is what `state_dicts` gave, or empty. Snapshots are `every` steps apart."""
        self.learner, self.snapshot_step, self.every = learner, step, every
        self.rng = np.random.default_rng(seed)
        self.snapshots = [self._snapshot(weights) for weights in saved] or [self._snapshot()]
        envs = np.arange(learner.rows // 2)
        self.seated = np.equal.outer(envs % 2, (0, 1)).ravel()  # the rows that a snapshot plays
        self.playing = [self._draw() for _ in envs]  # by env

    def state_dicts(self) -> list[dict[str, Any]]:
        return [snapshot.network.policy.state_dict() for snapshot in self.snapshots]

    def add_snapshot_if_due(self, step: int) -> None:
        """A snapshot that is dropped to make room still finishes its games."""
        if step // self.every == self.snapshot_step // self.every:
            return
        self.snapshot_step = step
        if len(self.snapshots) >= KEPT_SNAPSHOTS:
            del self.snapshots[self.rng.integers(1, len(self.snapshots))]
        self.snapshots.append(self._snapshot())

    def learners_rows(self, batch: Batch) -> Flags:
        return ~self.seated[batch.ids]

    def seat_new_games(self, batch: Batch) -> None:
        if np.count_nonzero(batch.first):
            assert batch.game_over is not None
            is_new = batch.game_over[::2] | batch.restarted[::2]
            envs = batch.ids[::2][is_new] // 2
            self.seated.reshape(-1, 2)[envs] ^= True
            for env in envs.tolist():
                self.playing[env] = self._draw()

    def add_moves(self, batch: Batch, moves: Moves) -> None:
        """Fill in the snapshots' rows of the learner's `moves`."""
        rows: dict[Actor, list[int]] = {}
        places = np.flatnonzero(self.seated[batch.ids])
        for place, row in zip(places.tolist(), batch.ids[places].tolist(), strict=True):
            rows.setdefault(self.playing[row // 2], []).append(place)
        for snapshot, own in rows.items():
            chosen = np.zeros(len(batch.ids), np.bool_)
            chosen[own] = batch.acting[own]
            discrete, continuous = snapshot.play(batch, chosen)
            moves.discrete[:] += discrete
            moves.continuous[:] += continuous

    def _draw(self) -> Actor:
        return self.snapshots[self.rng.integers(len(self.snapshots))]

    def _snapshot(self, weights: dict[str, Any] | None = None) -> Actor:
        learner = self.learner
        policy = copy.deepcopy(learner.network.policy).eval()
        if weights:
            policy.load_weights(weights)
        generator = torch.Generator(policy.device).manual_seed(int(self.rng.integers(2**31)))
        return Actor(network_for_acting(policy), learner.spec, learner.rows, generator)
