"""The Collector: it acts on each batch from the envs, and turns the steps into segments."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vecenv.config.preprocessing import LIFE_LOST
from vecenv.config.settings import Config
from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.errors import InputError, NotFiniteError, ObservationError
from vecenv.rows.batch import Batch
from vecenv.train.compiled.network import CompiledNetwork
from vecenv.train.infos import InfoReader
from vecenv.train.model.features import first_row
from vecenv.train.model.policy import Decision, Policy, slots_of
from vecenv.train.progress import Games, Progress
from vecenv.train.storage import Segments, Storage

Inputs = Sequence[NDArray[Any]]

_LARGEST_REWARD = 1e30  # returns are sums of these in float32
_HUGE_INPUT = 1e6


class _Received(NamedTuple):
    """A batch that is waiting for its actions."""

    batch: Batch
    inputs: Inputs
    state: Any  # its rows' recurrent state, not yet cleared where an episode begins


class Collector:
    """Acts in `envs`, and owns the recurrent state and the storage of all their rows.

    A Batch is still read after its actions are sent, so `envs` must return copies. A step can cost
    tens of microseconds in all, so `count_nonzero` stands for `any`, which is several times slower.
    """

    def __init__(
        self,
        config: Config,
        envs: VecEnv,
        policy: Policy,
        storage: Storage,
        progress: Progress,
        seed: int,
        compiled: CompiledNetwork | None = None,
    ) -> None:
        self.config = config
        self.envs = envs
        self.spec = engine_of(envs).spec
        self.policy = policy
        self.compiled = compiled
        self.act = (compiled or policy).act
        self.features = policy.features.for_layout(self.spec.obs)
        self.decode = policy.decoder(slots_of(self.spec))
        # Where agents return again and again, the mean must not wait long for a game to end.
        count = self.spec.agents_per_env
        self.games = Games(engine_of(envs), limit=10 * count) if count > 1 else None
        self.infos = InfoReader(config.log_infos, list(progress.infos))
        self.storage = storage
        self.progress = progress
        self.generator = torch.Generator(policy.device).manual_seed(seed)
        self.states: Any = (compiled or policy).initial_state(envs.num_agents)
        self.pooled = envs.agents_per_batch < envs.num_agents
        self.received: _Received | None = None
        self.env_seconds = 0.0  # spent in `send` and `recv` during the last `collect`
        self.critic_is_blank = config.value_init == "rewards" and policy.critic.untrained
        if self.critic_is_blank:
            policy.critic.mean.fill_(1)
        envs.async_reset(seed=seed)

    @torch.inference_mode()
    def collect(self) -> Segments[NDArray[Any]]:
        """Step the envs until a batch of segments is complete."""
        self.env_seconds = 0.0
        if self.compiled:
            self.compiled.load()
        # The batch that completed the last segments has had no actions yet. The policy has been
        # updated since, and choosing them only now leaves a synchronous run no lag.
        decision = self._decide(self.received) if self.received else self._receive()
        while not self.storage.has_batch():
            self._send(decision)
            decision = self._receive()
        if self.received and self.received.batch.action_mask is not None:
            self.policy.has_masks = True
        if clip := self.config.reward_clip:
            self.storage.data.rewards.clip(-clip, clip, out=self.storage.data.rewards)
        if self.critic_is_blank:
            self._start_critic()
        return self.storage.take()

    def _start_critic(self) -> None:
        """Start the critic at the one value that makes the mean temporal difference zero.

        From zero, its weights would have to learn the way to that value. Their errors then look
        like advantages, and the policy follows those before it has met any real signal.
        """
        data, taken = self.storage.data, self.storage.complete
        live = data.live[taken]
        # Every value so far is 1, so `next_values` is 0 after a termination and otherwise 1.
        rewards, continues = data.rewards[taken][live], data.next_values[taken][live]
        ending = 1 - self.config.gamma * continues.mean(dtype=np.float64)
        value = rewards.mean(dtype=np.float64) / ending if ending > 1e-5 else 0.0
        data.values[:] *= value
        data.next_values[:] *= value
        self.policy.critic.mean.fill_(value)
        self.critic_is_blank = False

    def _receive(self) -> Decision:
        """Store the outcome of the next batch's last actions, and choose its next ones."""
        started = time.perf_counter()
        batch = self.envs.recv()
        self.env_seconds += time.perf_counter() - started

        dones = batch.terminated | batch.truncated
        truncated = batch.truncated > batch.terminated  # termination wins when both are set
        inputs, final_inputs = self._read_inputs(batch, truncated)
        state = self.states[batch.ids] if self.pooled else self.states
        self.received = _Received(batch, inputs, state)
        decision = self._decide(self.received)

        # The value of what followed the last action: 0 after a termination, and after a truncation
        # that of the final observation, with the recurrent state of the episode that it ended.
        next_values = decision.values.copy()
        next_values[dones] = 0
        if final_inputs:
            final = self.act(final_inputs, state[truncated], None, None, None)
            next_values[truncated] = final.values
        self._count_episodes(batch, dones > batch.restarted)
        if self.config.preset == "atari":  # a lost life ends the returns, but not the episode
            lost = [row for row, info in batch.infos.items() if LIFE_LOST in info]
            dones[lost], next_values[lost] = True, 0
        self.storage.add_outcomes(batch.ids, batch.rewards, dones, next_values, batch.restarted)
        return decision

    def _count_episodes(self, batch: Batch, ended: NDArray[np.bool_]) -> None:
        if batch.final_infos:
            for key, value in self.infos.numbers(batch, ended):
                self.progress.add_info(key, value)
        if self.games:
            for game in self.games.finished(batch, ended):
                self.progress.add_game(game.returns, game.lengths)
        elif np.count_nonzero(ended):
            returns, lengths = batch.episode_returns[ended], batch.episode_lengths[ended]
            self.progress.add_episodes(returns.tolist(), lengths.tolist())

    def not_finite(self, what: str, segments: Segments[NDArray[Any]] | None) -> NotFiniteError:
        """The error for a loss over `segments`, or for the last actions, with its likely cause."""
        assert self.received
        inputs, rows = self.received.inputs, self.received.batch.ids
        if segments:
            inputs, rows = segments.inputs, self.storage.owners[self.storage.taken]
        for part, values in zip(self.features.parts, inputs, strict=True):
            sizes = np.abs(values, dtype=np.float64).reshape(len(values), -1).max(1, initial=0)
            if part.kind != "category" and sizes.max() > _HUGE_INPUT:
                env = rows[sizes.argmax()] // self.spec.agents_per_env
                return NotFiniteError(
                    f"training stopped: {what} not finite, after {part.leaf.name} held a number as "
                    f"large as {sizes.max():.3g} in env {env}; scale or clip it in a wrapper"
                )
        return NotFiniteError(f"training stopped: {what} not finite; lower learning_rate")

    def _decide(self, received: _Received) -> Decision:
        batch, inputs, state = received
        return self.act(inputs, state, batch.first, batch.action_mask, self.generator)

    def _send(self, decision: Decision) -> None:
        """Send the actions, and store them while the envs work."""
        actions = self.decode(decision.discrete, decision.continuous)
        started = time.perf_counter()
        try:
            self.envs.send(actions)
        except InputError:
            if np.isfinite(decision.continuous).all():
                raise
            raise self.not_finite("the policy's actions are", None) from None
        self.env_seconds += time.perf_counter() - started

        assert self.received
        batch, inputs, state = self.received
        self.storage.add_actions(batch, inputs, state, decision)
        if self.pooled:
            self.states[batch.ids] = decision.next_state
        else:
            self.states = decision.next_state
        self.progress.step += int(np.count_nonzero(batch.mask))

    def _read_inputs(self, batch: Batch, truncated: NDArray[np.bool_]) -> tuple[Inputs, Inputs]:
        """The network's inputs for `obs`, and for the `truncated` rows' `final_obs`, if any."""
        ids, final_inputs = batch.ids, []
        try:
            if np.count_nonzero(usable := np.abs(batch.rewards) <= _LARGEST_REWARD) < len(ids):
                reward = batch.rewards[~usable][0]
                limit = f", past the limit of {_LARGEST_REWARD:g}" if np.isfinite(reward) else ""
                raise ObservationError(f"the reward is {reward}{limit}", first_row(~usable))
            inputs = self.features(batch.obs, batch.mask, learn=True)
            if np.count_nonzero(truncated):
                ids = ids[truncated]
                final_inputs = self.features(batch.final_obs[truncated], np.ones(len(ids), bool))
        except ObservationError as error:
            env = ids[error.row] // self.spec.agents_per_env
            raise NotFiniteError(f"training stopped: in env {env}, {error}") from None
        return inputs, final_inputs
