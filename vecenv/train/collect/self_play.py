"""The other seat of a two-player game, played by earlier snapshots of the policy."""

import copy
from collections.abc import Sequence

import numpy as np
import torch

from vecenv.errors import InputError
from vecenv.rows.batch import Batch
from vecenv.rows.spec import SpaceSpec
from vecenv.train.collect.actor import Actor, Moves
from vecenv.train.collect.noise import RowNoise
from vecenv.train.collect.state import State, load_into, to_tensor
from vecenv.train.model.compiled_network import network_for_acting
from vecenv.train.model.segments import Flags, Indices

KEPT_SNAPSHOTS = 8


def require_two_players(spec: SpaceSpec) -> None:
    if len(spec.agents) != 2:
        has = f"the agents {list(spec.agent_names)}" if spec.agents else "no named agents"
        raise InputError(f"self_play needs a game of two agents, but this has {has}")


class Opponents:
    """Each game draws one of the snapshots, and the seats change from one game to the next.

    The first snapshot plays almost at random and is kept, so that odd positions are still met. To
    make room another is dropped at random, which leaves many recent ones and a few old.
    """

    def __init__(
        self, learner: Actor, seed: int, weights: Sequence[State], step: int, every: int
    ) -> None:
        """`weights` is what `kept_weights` gave, or empty. Snapshots are `every` steps apart."""
        self.learner, self.snapshot_step, self.every = learner, step, every
        self.rng = np.random.default_rng(seed)
        # By the order in which they were taken. One that is no longer kept finishes its games.
        actors = [self._snapshot(x) for x in weights] if weights else [self._snapshot()]
        self.snapshots = dict(enumerate(actors))
        self.kept = list(self.snapshots)
        envs = np.arange(learner.rows // 2)
        # The rows that a snapshot plays. It begins in seat 0 of even envs, and seat 1 of odd ones.
        self.seated = np.zeros(learner.rows, np.bool_)
        self.seated[2 * envs + envs % 2] = True
        self.playing = self._draw(len(envs))  # the snapshot in each env

    def kept_weights(self) -> list[State]:
        return [self.snapshots[number].network.policy.state_dict() for number in self.kept]

    def add_snapshot_if_due(self, step: int) -> None:
        if step // self.every == self.snapshot_step // self.every:
            return
        self.snapshot_step, newest = step, self.kept[-1] + 1
        if len(self.kept) >= KEPT_SNAPSHOTS:
            del self.kept[self.rng.integers(1, len(self.kept))]
        self.kept.append(newest)
        self.snapshots[newest] = self._snapshot()
        needed = {*self.kept, *self.playing.tolist()}
        self.snapshots = {number: x for number, x in self.snapshots.items() if number in needed}

    def learners_rows(self, batch: Batch) -> Flags:
        return ~self.seated[batch.ids]

    def seat_new_games(self, batch: Batch) -> None:
        if np.count_nonzero(batch.first):
            assert batch.game_over is not None
            is_new = batch.game_over[::2] | batch.restarted[::2]
            envs = batch.ids[::2][is_new] // 2
            self.seated.reshape(-1, 2)[envs] ^= True  # the two swap seats
            self.playing[envs] = self._draw(len(envs))

    def add_moves(self, batch: Batch, moves: Moves) -> None:
        """Fill in the snapshots' rows of the learner's `moves`."""
        playing, acting = self.playing[batch.ids // 2], batch.acting & self.seated[batch.ids]
        for number in np.unique(playing).tolist():
            discrete, continuous = self.snapshots[number].play(batch, acting & (playing == number))
            moves.discrete[:] += discrete
            moves.continuous[:] += continuous

    def _draw(self, games: int) -> Indices:
        return np.array(self.kept)[self.rng.integers(len(self.kept), size=games)]

    def _snapshot(self, weights: State | None = None) -> Actor:
        learner = self.learner
        policy = copy.deepcopy(learner.network.policy).eval()
        if weights:
            policy.load_weights(weights)
        seed = int(self.rng.integers(2**31))
        noise: RowNoise | torch.Generator = RowNoise(seed, learner.rows, policy.actions)
        if policy.device.type != "cpu":
            noise = torch.Generator(policy.device).manual_seed(seed)
        return Actor(network_for_acting(policy), learner.spec, learner.rows, noise)

    def state_dict(self) -> State:
        """The games in progress, on a CPU. It goes with `kept_weights`."""
        snapshots = {}
        for number, actor in self.snapshots.items():
            assert isinstance(actor.noise, RowNoise)
            weights = None if number in self.kept else actor.network.policy.state_dict()
            snapshots[number] = actor.noise.seed, actor.state_dict(), weights
        return {
            "snapshots": snapshots,
            "kept": list(self.kept),
            "seated": to_tensor(self.seated),
            "playing": to_tensor(self.playing),
            "rng": self.rng.bit_generator.state,
        }

    def load_state_dict(self, state: State) -> None:
        kept = dict(zip(state["kept"], self.snapshots.values(), strict=True))
        self.snapshots, self.kept = {}, state["kept"]
        for number, (seed, rows, weights) in state["snapshots"].items():
            actor = self.snapshots[number] = self._snapshot(weights) if weights else kept[number]
            actor.noise = RowNoise(seed, actor.rows, actor.network.policy.actions)
            actor.load_state_dict(rows)
        load_into(self.seated, state["seated"])
        load_into(self.playing, state["playing"])
        self.rng.bit_generator.state = state["rng"]
