"""A network as it acts for some rows. A row's recurrent state advances only when that row acts."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vecenv.errors import ObservationError
from vecenv.rows import masks
from vecenv.rows.batch import Batch
from vecenv.rows.spec import SpaceSpec
from vecenv.train.collect.central import CentralInputs
from vecenv.train.collect.noise import RowNoise
from vecenv.train.collect.previous import PreviousSteps
from vecenv.train.collect.state import State, load_into, to_tensor
from vecenv.train.model.heads import Randomness
from vecenv.train.model.network import Network
from vecenv.train.model.policy import Decision, slots_of
from vecenv.train.model.reader import CentralRows
from vecenv.train.model.segments import Flags, Indices, Inputs

EVERY_ROW = slice(None)


class Turn(NamedTuple):
    """Some rows of a batch, with all that the network needs to act for them."""

    places: Indices | slice  # in the batch
    ids: Indices
    live: Flags
    inputs: Inputs
    state: Any  # not yet cleared where `first`
    first: Flags  # this is the row's first action of its episode
    action_mask: Flags | None
    randomness: Randomness


class Moves(NamedTuple):
    """A batch's actions, before they are decoded. They are zero in the rows that did not act."""

    discrete: NDArray[np.int64]
    continuous: NDArray[np.float32]


class Actor:
    """It gets the batches of one group of agents, which `spec` describes. Use it without gradients.

    Without `noise` it takes the likeliest actions. Until `give_critic_its_inputs`, it reads no
    privileged input, and so its values may mean nothing.
    """

    def __init__(
        self, network: Network, spec: SpaceSpec, rows: int, noise: RowNoise | torch.Generator | None
    ) -> None:
        self.network, self.spec, self.rows, self.noise = network, spec, rows, noise
        self.features = network.policy.features.for_layout(spec.obs, with_critic_keys=False)
        self.central: CentralInputs | None = None
        self.decode = network.policy.decoder(slots_of(spec))
        self.states = network.initial_state(rows)
        feed, actions = network.policy.feed, network.policy.actions
        self.previous = PreviousSteps(feed, actions, rows) if feed else None
        self.unmoved = np.ones(rows, np.bool_)  # the row has yet to act in its episode
        self.own_choices = masks.own_choices((own for _, own in spec.unpadded), spec.mask_size)

    def give_critic_its_inputs(self, central: CentralInputs | None) -> None:
        self.central = central
        layouts = central.layouts if central else ()
        self.features = self.network.policy.features.for_layout(self.spec.obs, central=layouts)

    def play(self, batch: Batch, acting: Flags | None) -> Moves:
        """`observe`, `decide` and `move`."""
        turn = self.observe(batch, acting)
        (decision,) = self.decide(turn)
        return self.move(turn, decision, batch)

    def observe(self, batch: Batch, acting: Flags | None, learn: bool = False) -> Turn | None:
        """The turn of the `acting` rows, if there are any. Call this on every batch.

        If `acting` is None, every row acts, even an absent one: that is quicker than choosing. With
        `learn`, the observations count in the normalisers' next update.
        """
        places: Indices | slice = EVERY_ROW
        obs, ids, live = batch.obs, batch.ids, batch.mask
        first, mask = batch.first, batch.action_mask
        if acting is not None:
            self.unmoved[ids] |= first
            places = acting.nonzero()[0]
            if not len(places):
                return None
            obs, ids, live = obs[places], ids[places], live[places]
            first = self.unmoved[ids]
            mask = None if mask is None else mask[places]
        if mask is not None and self.own_choices is not None:
            # An agent with no legal action takes any of its own choices, but never the padding.
            mask = np.where(mask.any(1, keepdims=True), mask, self.choices_of(ids))
        central = self.central.rows(places, final=False) if self.central else ()
        inputs = self._read(obs, ids, live, central, learn)
        if self.previous:
            inputs = [*inputs, *self.previous.read(batch, places, first)]
        noise = self.noise.of_next_actions(ids) if isinstance(self.noise, RowNoise) else self.noise
        return Turn(places, ids, live, inputs, self._state_of(ids), first, mask, noise)

    def observe_final(self, batch: Batch, rows: Flags) -> Turn | None:
        """These rows' `final_obs`, with the state and the feed of the episode that it ended."""
        places = rows.nonzero()[0]
        if not len(places):
            return None
        ids, live = batch.ids[places], np.ones(len(places), np.bool_)
        first = np.zeros_like(live)
        central = self.central.rows(places, final=True) if self.central else ()
        inputs = self._read(batch.final_obs[places], ids, live, central, learn=False)
        if self.previous:
            inputs = [*inputs, *self.previous.read(batch, places, first)]
        state = self._state_of(ids)
        return Turn(places, ids, live, inputs, state, first, action_mask=None, randomness=None)

    def choices_of(self, ids: Indices) -> Flags:
        """A mask of the choices that each of these rows' agents has, where those differ."""
        assert self.own_choices is not None
        return self.own_choices.take(ids % self.spec.agents_per_env, 0)

    def _read(
        self, obs: NDArray[Any], ids: Indices, live: Flags, central: CentralRows, learn: bool
    ) -> Inputs:
        try:
            return self.features(obs, live, ids if learn else None, central)
        except ObservationError as error:
            error.row = int(ids[error.row])
            raise

    def _state_of(self, ids: Indices) -> Any:
        return self.states if len(ids) == self.rows else self.states[ids]

    def decide(self, *turns: Turn | None) -> list[Any]:
        """A Decision for each turn, and None for None. It changes no row's state."""
        return [
            self.network.act(x.inputs, x.state, x.first, x.action_mask, x.randomness) if x else None
            for x in turns
        ]

    def move(self, turn: Turn | None, decision: Decision, batch: Batch) -> Moves:
        """Advance the state of the rows that act, and give the whole batch's moves."""
        if self.previous:
            self.previous.add_rewards(batch)
        if turn:
            self._advance(turn.ids, decision)
            if self.previous:
                self.previous.note_moves(turn.ids, decision)
            if isinstance(self.noise, RowNoise):
                self.noise.advance(turn.ids)
            if turn.places is EVERY_ROW:
                return Moves(decision.discrete, decision.continuous)
        actions, batch_rows = self.network.policy.actions, len(batch.ids)
        discrete = np.zeros((batch_rows, actions.num_discrete), np.int64)
        continuous = np.zeros((batch_rows, actions.num_continuous), np.float32)
        if turn:
            discrete[turn.places], continuous[turn.places] = decision.discrete, decision.continuous
            self.unmoved[turn.ids] = False
        return Moves(discrete, continuous)

    def state_dict(self) -> State:
        """Of an actor on a CPU."""
        return {name: to_tensor(array) for name, array in self._by_row().items()}

    def load_state_dict(self, state: State) -> None:
        for name, array in self._by_row().items():
            load_into(array, state[name])

    def _by_row(self) -> dict[str, NDArray[Any]]:
        assert isinstance(self.noise, RowNoise)
        arrays = {"states": self.states, "unmoved": self.unmoved, "steps": self.noise.steps}
        if fed := self.previous:
            arrays |= {
                "discrete": fed.discrete,
                "continuous": fed.continuous,
                "rewards": fed.rewards,
            }
        return arrays

    def _advance(self, ids: Indices, decision: Decision) -> None:
        if len(ids) == self.rows:
            self.states = decision.next_state
        else:
            self.states[ids] = decision.next_state
