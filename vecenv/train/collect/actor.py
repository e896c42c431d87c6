"""A policy as it acts for some rows of a team. Its recurrent state advances only when they act."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vecenv.rows.batch import Batch
from vecenv.rows.spaces import mask_size
from vecenv.rows.spec import SpaceSpec
from vecenv.train.model.compiled_network import CompiledNetwork
from vecenv.train.model.policy import Decision, Policy, slots_of

Inputs = Sequence[NDArray[Any]]
Indices = NDArray[np.int64]


class Turn(NamedTuple):
    """The rows of a batch that are about to act. Fields that Batch has too mean the same here."""

    places: Indices  # in the batch
    ids: Indices
    mask: NDArray[np.bool_]
    first: NDArray[np.bool_]  # this is the row's first action of its episode
    action_mask: NDArray[np.bool_] | None
    inputs: Inputs
    state: Any  # not yet cleared where `first`


class Moves(NamedTuple):
    """A batch's actions, before they are decoded. Several players may each fill some rows."""

    discrete: NDArray[np.int64]
    continuous: NDArray[np.float32]


class Player:
    """`spec` is its team's, and its batches are that team's share. Use it without gradients."""

    def __init__(
        self,
        policy: Policy,
        spec: SpaceSpec,
        rows: int,
        generator: torch.Generator | None,
        compiled: CompiledNetwork | None = None,
    ) -> None:
        self.policy, self.spec, self.generator, self.compiled = policy, spec, generator, compiled
        self.act = (compiled or policy).act
        self.features = policy.features.for_layout(spec.obs)
        self.decode = policy.decoder(slots_of(spec))
        self.states: Any = (compiled or policy).initial_state(rows)
        self.unmoved = np.ones(rows, np.bool_)  # the row has yet to act in its episode
        # Where the agents' Discretes are unequal: for each slot, the choices that are no padding.
        counts = [mask_size(action_space) for _, action_space in spec.unpadded]
        unequal = len(set(counts)) > 1
        self.own_choices = np.arange(spec.mask_size) < np.c_[counts] if unequal else None

    def without_padding(
        self, action_mask: NDArray[np.bool_] | None, ids: Indices
    ) -> NDArray[np.bool_] | None:
        """An agent with no legal action takes any of its own, which the padding is not."""
        if self.own_choices is None or action_mask is None:
            return action_mask
        own = self.own_choices[ids % self.spec.agents_per_env]
        return np.where(action_mask.any(1, keepdims=True), action_mask, own)

    def no_moves(self, rows: int) -> Moves:
        actor = self.policy.actor
        discrete = np.zeros((rows, actor.num_discrete), np.int64)
        return Moves(discrete, np.zeros((rows, actor.num_continuous), np.float32))

    def play(self, batch: Batch, chosen: NDArray[np.bool_], moves: Moves) -> None:
        """Act for the `chosen` rows. Call this on every batch, whether or not there are any."""
        if turn := self.see(batch, chosen):
            self.move(turn, self.decide(turn), moves)

    def see(self, batch: Batch, chosen: NDArray[np.bool_], learn: bool = False) -> Turn | None:
        """With `learn`, the observations join the normalisers' statistics."""
        self.unmoved[batch.ids] |= batch.first
        if not len(places := chosen.nonzero()[0]):
            return None
        ids, mask = batch.ids[places], batch.mask[places]
        action_mask = None if batch.action_mask is None else batch.action_mask[places]
        action_mask = self.without_padding(action_mask, ids)
        inputs = self.read(batch.obs[places], ids, mask, learn)
        return Turn(places, ids, mask, self.unmoved[ids], action_mask, inputs, self.states[ids])

    def read(self, obs: NDArray[Any], ids: Indices, live: NDArray[np.bool_], learn: bool) -> Inputs:
        return self.features(obs, live, learn)

    def decide(self, turn: Turn) -> Decision:
        return self.act(turn.inputs, turn.state, turn.first, turn.action_mask, self.generator)

    def move(self, turn: Turn, decision: Decision, moves: Moves) -> None:
        moves.discrete[turn.places] = decision.discrete
        moves.continuous[turn.places] = decision.continuous
        self.states[turn.ids] = decision.next_state
        self.unmoved[turn.ids] = False
