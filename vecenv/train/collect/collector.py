"""The Collector: it acts on each batch from the envs, and turns the steps into segments.

This one is for a single policy whose rows all act at once. turns.py has the general case.
"""

import time
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vecenv.engine.vec_env import VecEnv
from vecenv.errors import InputError
from vecenv.presets.atari import LIFE_LOST
from vecenv.rows.batch import Batch
from vecenv.train.collect.actor import Inputs
from vecenv.train.collect.recorder import Recorder
from vecenv.train.collect.storage import Segments
from vecenv.train.metrics.episodes import Scorekeeper
from vecenv.train.model.policy import Decision


class _Received(NamedTuple):
    """A batch that is waiting for its actions."""

    batch: Batch
    inputs: Inputs
    state: Any  # its rows' recurrent state, not yet cleared where an episode begins


class Collector:
    """An absent row is stored with the rest, as a sample that is not live: sorting costs more.

    A Batch is still read after its actions are sent, so `envs` must return copies. A step can cost
    tens of microseconds in all, so `count_nonzero` stands for `any`, which is several times slower.
    """

    def __init__(self, envs: VecEnv, recorder: Recorder, scores: Scorekeeper, seed: int) -> None:
        self.envs, self.scores, self.progress = envs, scores, scores.progress
        self.recorder, self.storage = recorder, recorder.storage
        self.recorders = {"": recorder}  # by team
        # Otherwise every batch has every row, and their states need no indexing.
        self.by_id = envs.agents_per_batch < envs.num_agents or recorder.policy.device.type != "cpu"
        self.received: _Received | None = None
        self.env_seconds = 0.0  # spent in `send` and `recv` during the last `collect`
        envs.async_reset(seed=seed)

    @torch.inference_mode()
    def collect(self) -> dict[str, Segments[NDArray[Any]]]:
        """Step the envs until a batch of segments is complete. Returns it by team."""
        self.env_seconds = 0.0
        if self.recorder.compiled:
            self.recorder.compiled.load()
        # The batch that completed the last segments has had no actions yet. The policy has been
        # updated since, and choosing them only now leaves a synchronous run no lag.
        decision = self._decide(self.received) if self.received else self._receive()
        while not self.storage.has_batch():
            self._send(decision)
            decision = self._receive()
        if self.received and self.received.batch.action_mask is not None:
            self.recorder.policy.has_masks = True
        return {"": self.recorder.take()}

    def _receive(self) -> Decision:
        """Store the outcome of the next batch's last actions, and choose its next ones."""
        started = time.perf_counter()
        batch = self.envs.recv()
        self.env_seconds += time.perf_counter() - started

        recorder = self.recorder
        recorder.check_rewards(batch)
        if recorder.own_choices is not None:
            batch.action_mask = recorder.without_padding(batch.action_mask, batch.ids)
        inputs = recorder.read(batch.obs, batch.ids, batch.mask, True)
        state = recorder.states[batch.ids] if self.by_id else recorder.states
        self.received = _Received(batch, inputs, state)
        decision = self._decide(self.received)

        # The value of what followed the last action: 0 after a termination, and after a truncation
        # that of the final observation. Termination wins when both are set.
        dones = batch.terminated | batch.truncated
        next_values = decision.values.copy()
        if np.count_nonzero(dones):
            next_values[dones] = 0
            if np.count_nonzero(truncated := batch.truncated > batch.terminated):
                next_values[truncated] = recorder.final_values(batch, truncated)
        self.scores.count(batch, dones > batch.restarted)
        if recorder.config.preset == "atari":  # a lost life ends the returns, but not the episode
            lost = [row for row, info in batch.infos.items() if LIFE_LOST in info]
            dones[lost], next_values[lost] = True, 0
        self.storage.add_outcomes(batch.ids, batch.rewards, dones, next_values, batch.restarted)
        return decision

    def _decide(self, received: _Received) -> Decision:
        batch, inputs, state = received
        recorder = self.recorder
        return recorder.act(inputs, state, batch.first, batch.action_mask, recorder.generator)

    def _send(self, decision: Decision) -> None:
        """Send the actions, and store them while the envs work."""
        assert self.received
        (batch, inputs, state), recorder = self.received, self.recorder
        actions = recorder.decode(decision.discrete, decision.continuous)
        started = time.perf_counter()
        try:
            self.envs.send(actions)
        except InputError:
            if np.isfinite(decision.continuous).all():
                raise
            raise recorder.not_finite("the policy's actions are", inputs, batch.ids) from None
        self.env_seconds += time.perf_counter() - started

        self.storage.add_actions(batch, inputs, state, decision)
        if self.by_id:
            recorder.states[batch.ids] = decision.next_state
        else:
            recorder.states = decision.next_state
        self.progress.step += int(np.count_nonzero(batch.mask))
