"""The other seat of a two-player game, played by earlier snapshots of the policy."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from vecenv.engine.core import Engine
from vecenv.errors import InputError
from vecenv.rows.batch import Batch
from vecenv.rows.spec import SpaceSpec
from vecenv.train.collect.actor import Moves, Player
from vecenv.train.model.compiled_network import CompiledNetwork

KEPT_SNAPSHOTS = 8


def require_two_players(spec: SpaceSpec) -> None:
    if len(spec.agents) != 2:
        has = f"the agents {list(spec.agent_names)}" if spec.agents else "no named agents"
        raise InputError(f"self_play needs a PettingZoo env of two agents, but this has {has}")


class Opponents:
    """Each game draws one of the snapshots, and the seats change from one game to the next.

    The first snapshot plays almost at random and is kept, so that odd positions are still met. To
    make room another is dropped at random, which leaves many recent ones and a few old.
    """

    def __init__(
        self, engine: Engine, learner: Player, seed: int, saved: Sequence[dict[str, Any]]
    ) -> None:
        """`saved` is what `state_dicts` gave, or empty."""
        self.engine, self.learner = engine, learner
        self.rng = np.random.default_rng(seed)
        self.snapshots = [self._snapshot(weights) for weights in saved] or [self._snapshot()]
        envs = np.arange(engine.plan.num_envs)
        self.seated = np.equal.outer(envs % 2, (0, 1)).ravel()  # the rows that a snapshot plays
        self.playing = [self._draw() for _ in envs]  # by env

    def state_dicts(self) -> list[dict[str, Any]]:
        return [snapshot.policy.state_dict() for snapshot in self.snapshots]

    def add_snapshot(self) -> None:
        """One that is dropped finishes its games."""
        if len(self.snapshots) >= KEPT_SNAPSHOTS:
            del self.snapshots[self.rng.integers(1, len(self.snapshots))]
        self.snapshots.append(self._snapshot())

    def seat_new_games(self, batch: Batch) -> None:
        if np.count_nonzero(batch.first):
            is_new = self.engine.games_over() | batch.restarted[::2]
            envs = batch.ids[::2][is_new] // 2
            self.seated.reshape(-1, 2)[envs] ^= True
            for env in envs.tolist():
                self.playing[env] = self._draw()

    def play(self, batch: Batch, moves: Moves) -> None:
        rows: dict[Player, list[int]] = {}
        places = np.flatnonzero(self.seated[batch.ids])
        for place, row in zip(places.tolist(), batch.ids[places].tolist(), strict=True):
            rows.setdefault(self.playing[row // 2], []).append(place)
        for snapshot, own in rows.items():
            chosen = np.zeros(len(batch.ids), np.bool_)
            chosen[own] = batch.acting[own]
            snapshot.play(batch, chosen, moves)

    def _draw(self) -> Player:
        return self.snapshots[self.rng.integers(len(self.snapshots))]

    def _snapshot(self, weights: dict[str, Any] | None = None) -> Player:
        learner = self.learner
        policy = copy.deepcopy(learner.policy).eval()
        if weights:
            policy.load_weights(weights)
        generator = torch.Generator(policy.device).manual_seed(int(self.rng.integers(2**31)))
        compiled = learner.compiled and CompiledNetwork(policy, 1, 1)
        return Player(policy, learner.spec, len(learner.unmoved), generator, compiled)
