"""Collects where only some rows act for a policy: in turn-based games, teams and self-play.

A row's transition runs from one of its moves to its next move, or to the end of its episode. Its
reward is the sum of all that reached the row in between.
"""

import time
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.rows.batch import Batch
from vecenv.rows.teams import join_actions, split_batch
from vecenv.train.collect.actor import Indices, Moves, Turn
from vecenv.train.collect.recorder import Recorder
from vecenv.train.collect.self_play import Opponents
from vecenv.train.collect.storage import Segments
from vecenv.train.metrics.episodes import Scorekeeper
from vecenv.train.model.policy import Decision


class _Transitions:
    """One team's open transitions, and its rows that are about to move."""

    def __init__(self, recorder: Recorder, self_play: bool) -> None:
        self.recorder = recorder
        rows = len(recorder.unmoved)
        # In self-play the learner changes seats with each game. Both seats fill the first one's
        # segment, so that the end of a game does not wait there for the whole of the next game.
        self.stored_as = np.arange(rows) // 2 * 2 if self_play else None
        self.is_open = np.zeros(rows, np.bool_)  # the row has moved, and awaits the result
        self.rewards = np.zeros(rows)  # since that move
        self.next: tuple[Turn, Decision] | None = None

    def receive(self, batch: Batch, acting: NDArray[np.bool_]) -> None:
        """Choose the `acting` rows' moves, and close their transitions and those that ended."""
        recorder, ids = self.recorder, batch.ids
        recorder.check_rewards(batch)
        recorder.policy.has_masks = batch.action_mask is not None
        self.rewards[ids] += batch.rewards
        next_values = np.zeros(len(ids))
        self.next = None
        if turn := recorder.see(batch, acting, learn=True):
            self.next = turn, (decision := recorder.decide(turn))
            next_values[turn.places] = decision.values

        dones, is_open = batch.terminated | batch.truncated, self.is_open[ids]
        next_values[dones] = 0
        if np.count_nonzero(truncated := is_open & (batch.truncated > batch.terminated)):
            next_values[truncated] = recorder.final_values(batch, truncated)
        if np.count_nonzero(closing := is_open & (dones | acting)):
            rows, lost = ids[closing], batch.restarted[closing]
            outcomes = self.rewards[rows], dones[closing], next_values[closing]
            recorder.storage.add_outcomes(self._storage_rows(rows), *outcomes, lost)
            self.is_open[rows] = False

    def _storage_rows(self, ids: Indices) -> Indices:
        return ids if self.stored_as is None else self.stored_as[ids]

    def decide_again(self) -> None:
        """After an update, so that the moves are the new policy's."""
        if self.recorder.compiled:
            self.recorder.compiled.load()
        if self.next:
            self.next = self.next[0], self.recorder.decide(self.next[0])

    def move(self, moves: Moves) -> int:
        """Make the chosen moves, and open a transition for each. Returns how many there were."""
        if not self.next:
            return 0
        (turn, decision), recorder = self.next, self.recorder
        if not np.isfinite(decision.continuous).all():
            raise recorder.not_finite("the policy's actions are", turn.inputs, turn.ids)
        recorder.move(turn, decision, moves)
        stored = turn if self.stored_as is None else turn._replace(ids=self.stored_as[turn.ids])
        recorder.storage.add_actions(stored, turn.inputs, turn.state, decision)
        self.is_open[turn.ids], self.rewards[turn.ids] = True, 0
        return len(turn.ids)


class TurnCollector:
    """Collector's interface, for a recorder of each team, and for `opponents` in some seats."""

    def __init__(
        self,
        envs: VecEnv,
        recorders: dict[str, Recorder],
        scores: Scorekeeper,
        seed: int,
        opponents: Opponents | None,
    ) -> None:
        self.envs, self.spec = envs, engine_of(envs).spec
        self.recorders, self.opponents = recorders, opponents
        self.scores, self.progress = scores, scores.progress
        self.teams = [_Transitions(x, opponents is not None) for x in recorders.values()]
        self.shares: list[Batch] = []  # each team's, of the batch that awaits its actions
        self.env_seconds = 0.0
        envs.async_reset(seed=seed)

    @torch.inference_mode()
    def collect(self) -> dict[str, Segments[NDArray[Any]]]:
        """Step the envs until some team has a batch. Returns each that has one on any rank."""
        self.env_seconds = 0.0
        for team in self.teams:
            team.decide_again()
        if not self.shares:
            self._receive()
        while not (ready := [k for k, x in self.recorders.items() if x.storage.has_batch()]):
            self._send()
            self._receive()
        if len(self.teams) > 1:
            ready = [name for own in self.teams[0].recorder.ranks.gather(ready) for name in own]
        return {name: x.take() for name, x in self.recorders.items() if name in ready}

    def _receive(self) -> None:
        started = time.perf_counter()
        batch = self.envs.recv()
        self.env_seconds += time.perf_counter() - started

        ended = (batch.terminated | batch.truncated) > batch.restarted
        self.shares = split_batch(self.spec, batch)
        if self.opponents:
            self.scores.count(batch, ended > self.opponents.seated[batch.ids])
            self.opponents.seat_new_games(batch)
            self.teams[0].receive(batch, batch.acting > self.opponents.seated[batch.ids])
            return
        self.scores.count(batch, ended)
        for team, share in zip(self.teams, self.shares, strict=True):
            team.receive(share, share.acting)

    def _send(self) -> None:
        actions = []
        for team, share in zip(self.teams, self.shares, strict=True):
            moves = team.recorder.no_moves(len(share.ids))
            self.progress.step += team.move(moves)
            if self.opponents:
                self.opponents.play(share, moves)
            actions.append(team.recorder.decode(*moves))
        started = time.perf_counter()
        self.envs.send(join_actions(self.spec, actions, self.envs.agents_per_batch))
        self.env_seconds += time.perf_counter() - started
