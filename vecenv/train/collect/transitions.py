"""Writes one policy's transitions to its storage: each action, and then that action's outcome."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecenv import _C
from vecenv.errors import NotFiniteError, ObservationError
from vecenv.rows.batch import Batch
from vecenv.rows.block import Rows
from vecenv.train.collect.actor import EVERY_ROW, Actor, Moves, Turn
from vecenv.train.collect.storage import Storage
from vecenv.train.collect.turns import OpenSteps
from vecenv.train.model.features import STRUCTURE
from vecenv.train.model.policy import MaskUse
from vecenv.train.model.segments import Flags, Indices, Inputs

_HUGE_INPUT = 1e6


class TransitionWriter:
    """With `open_steps`, only the rows that act are stored. Otherwise every row is, at every step.

    An absent row then gives a sample that is not live. Sorting those out would cost more.
    """

    def __init__(
        self,
        actor: Actor,
        storage: Storage,
        open_steps: OpenSteps | None,
        ending_infos: Sequence[str] = (),
    ) -> None:
        """A step with one of `ending_infos` in its info is learnt from as a termination."""
        self.actor, self.storage, self.open_steps = actor, storage, open_steps
        self.ending_infos = ending_infos
        self.mask_use = actor.network.policy.mask_use  # with what these envs have given since
        self.normalizers = actor.features.normalizers
        for normalizer in self.normalizers:
            normalizer.start_learning(actor.rows)
        # The rows that are about to act, and what the network has chosen for them.
        self.turn: Turn | None = None
        self.decision: Any = None

    def receive(self, batch: Batch, acting: Flags) -> bool:
        """Choose the next actions, and store the last outcomes. Returns whether any row is done."""
        # A quick first check. With `not`, it also catches a NaN.
        if not np.vdot(batch.rewards, batch.rewards) < _C.LARGEST_REWARD**2:
            self._require_usable_rewards(batch.rewards, batch.ids)
        actor, open_steps, final_turn = self.actor, self.open_steps, None
        dones = batch.terminated | batch.truncated
        any_done = np.count_nonzero(dones)  # several times faster than `any` on small arrays
        try:
            self.turn = turn = actor.observe(batch, acting if open_steps else None, learn=True)
            if any_done and np.count_nonzero(batch.truncated):
                truncated = batch.truncated & ~batch.terminated
                if open_steps:
                    truncated &= open_steps.is_open[batch.ids]
                final_turn = actor.observe_final(batch, truncated)
        except ObservationError as error:
            raise self._stopped(error.row, str(error)) from None
        self.decision, final = actor.decide(turn, final_turn)
        if batch.action_mask is not None:
            self.note_masks()

        # The value of what followed the last action. It is 0 after a termination, and after a
        # truncation it is that of the final observation.
        if turn and turn.places is EVERY_ROW:
            next_values = self.decision.values.copy()
        else:
            next_values = np.zeros(len(dones), np.float32)
            if turn:
                next_values[turn.places] = self.decision.values
        if any_done:
            next_values[dones] = 0
        if final_turn:
            next_values[final_turn.places] = final.values
        for row, info in batch.infos.items():
            if any(key in info for key in self.ending_infos):
                dones[row], next_values[row] = True, 0

        ids, rewards, lost = batch.ids, batch.rewards, batch.restarted
        if open_steps:
            closing, ids, rewards = open_steps.close(batch, dones | acting)
            dones, next_values, lost = dones[closing], next_values[closing], lost[closing]
        self.storage.add_outcomes(ids, rewards, dones, next_values, lost if any_done else None)
        return bool(any_done)

    def decide_again(self) -> None:
        """After an update, so that the actions which are waiting are the new policy's."""
        (self.decision,) = self.actor.decide(self.turn)

    def move(self, batch: Batch) -> Moves:
        """Commit to the chosen actions. Call `store_actions` once they have been sent."""
        turn, decision = self.turn, self.decision
        if turn and decision.continuous.size and not _all_finite(decision.continuous):
            raise self.actions_not_finite()
        return self.actor.move(turn, decision, batch)

    def store_actions(self) -> int:
        """Returns how many live agents acted."""
        if not (turn := self.turn):
            return 0
        ids = self.open_steps.open(turn.ids) if self.open_steps else turn.ids
        self.storage.add_actions(ids, turn, self.decision)
        return int(np.count_nonzero(turn.live))

    def note_masks(self) -> None:
        only_padding, turn = self.mask_use.only_padding, self.turn
        if only_padding and turn and self.actor.own_choices is not None:
            only_padding = bool(np.all(turn.action_mask == self.actor.choices_of(turn.ids)))
        if not self.mask_use.has_masks or self.mask_use.only_padding != only_padding:
            self.mask_use = MaskUse(True, only_padding)

    def _require_usable_rewards(self, rewards: NDArray[Any], ids: Indices) -> None:
        usable = np.abs(rewards) <= _C.LARGEST_REWARD
        if not usable.all():
            reward = rewards[~usable][0]
            limit = f", past the limit of {_C.LARGEST_REWARD:g}" if np.isfinite(reward) else ""
            raise self._stopped(ids[~usable][0], f"the reward is {reward}{limit}")

    def refusal_of(self, rows: Batch | Rows, place: int, row: int) -> NotFiniteError:
        """The error that `receive` raises for one place of a batch, which has a wrong value."""
        own, features = slice(place, place + 1), self.actor.features
        try:
            self._require_usable_rewards(rows.rewards[own], np.array([row]))
            features(rows.obs[own], rows.mask[own])
            features(rows.final_obs[own], np.ones(1, np.bool_))
        except ObservationError as error:
            return self._stopped(row, str(error))
        except NotFiniteError as error:
            return error
        raise AssertionError("the compiled collector refused a row that has no wrong value")

    def actions_not_finite(self) -> NotFiniteError:
        inputs, ids = (self.turn.inputs, self.turn.ids) if self.turn else ((), np.arange(0))
        return self.not_finite("the policy's actions are", inputs, ids)

    def _stopped(self, row: int, why: str) -> NotFiniteError:
        env = row // self.actor.spec.agents_per_env
        return NotFiniteError(f"training stopped: in env {env}, {why}")

    def not_finite(self, what: str, inputs: Inputs, rows: Indices) -> NotFiniteError:
        """The error for `what`. It names the likely cause, if that is in these rows' inputs."""
        parts = self.actor.features.parts if len(rows) else []
        for part, values in zip(parts, inputs[: len(parts)], strict=True):
            sizes = np.abs(values, dtype=np.float64).reshape(len(values), -1).max(1, initial=0)
            if part.kind not in ("category", STRUCTURE) and sizes.max() > _HUGE_INPUT:
                env = rows[sizes.argmax()] // self.actor.spec.agents_per_env
                return NotFiniteError(
                    f"training stopped: {what} not finite, after {part.leaf.name} held a number as "
                    f"large as {sizes.max():.3g} in env {env}; scale or clip it in a wrapper"
                )
        return NotFiniteError(f"training stopped: {what} not finite; lower learning_rate")


def _all_finite(numbers: Any) -> bool:
    """The dot product is the quicker test, but it can overflow though every number is finite."""
    return math.isfinite(np.vdot(numbers, numbers)) or bool(np.isfinite(numbers).all())
