"""The Collector: it acts on each batch from the envs, and turns the steps into segments."""

import statistics
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.errors import InputError, NotFiniteError, ObservationError
from vecenv.rows.batch import Batch
from vecenv.train.compiled.network import CompiledNetwork
from vecenv.train.model.features import first_row
from vecenv.train.model.policy import Decision, Policy
from vecenv.train.storage import Segments, Storage

RECENT_EPISODES = 200

Inputs = Sequence[NDArray[Any]]


@dataclass
class Progress:
    """A run's counters. Checkpoints hold them by these names."""

    step: int = 0
    update: int = 0
    seconds: float = 0.0
    episodes: int = 0
    returns: deque[float] = field(default_factory=deque)
    lengths: deque[int] = field(default_factory=deque)

    def __post_init__(self) -> None:
        self.returns = deque(self.returns, RECENT_EPISODES)
        self.lengths = deque(self.lengths, RECENT_EPISODES)

    @property
    def episode_return(self) -> float | None:
        return statistics.fmean(self.returns) if self.returns else None

    @property
    def episode_length(self) -> float | None:
        return statistics.fmean(self.lengths) if self.lengths else None

    def add_episodes(self, batch: Batch, ended: NDArray[np.bool_]) -> None:
        if count := int(np.count_nonzero(ended)):
            self.episodes += count
            self.returns.extend(batch.episode_returns[ended].tolist())
            self.lengths.extend(batch.episode_lengths[ended].tolist())

    def to_dict(self) -> dict[str, Any]:
        """A copy in plain types, from which `Progress(**values)` is made again."""
        return vars(self) | {"returns": list(self.returns), "lengths": list(self.lengths)}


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
        envs: VecEnv,
        policy: Policy,
        storage: Storage,
        progress: Progress,
        seed: int,
        compiled: CompiledNetwork | None = None,
    ) -> None:
        self.envs = envs
        self.spec = engine_of(envs).spec
        self.policy = policy
        self.compiled = compiled
        self.act = (compiled or policy).act
        self.features = policy.features.for_layout(self.spec.obs)
        self.storage = storage
        self.progress = progress
        self.generator = torch.Generator(policy.device).manual_seed(seed)
        self.states: Any = (compiled or policy).initial_state(envs.num_agents)
        self.pooled = envs.agents_per_batch < envs.num_agents
        self.received: _Received | None = None
        self.env_seconds = 0.0  # spent in `send` and `recv` during the last `collect`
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
        return self.storage.take()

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
        self.storage.add_outcomes(batch.ids, batch.rewards, dones, next_values, batch.restarted)
        self.progress.add_episodes(batch, dones > batch.restarted)
        return decision

    def _decide(self, received: _Received) -> Decision:
        batch, inputs, state = received
        return self.act(inputs, state, batch.first, batch.action_mask, self.generator)

    def _send(self, decision: Decision) -> None:
        """Send the actions, and store them while the envs work."""
        actions = self.policy.actor.for_env(decision.discrete, decision.continuous)
        started = time.perf_counter()
        try:
            self.envs.send(actions)
        except InputError:
            if np.isfinite(decision.continuous).all():
                raise
            raise NotFiniteError(
                "training stopped: the policy's actions are not finite; lower learning_rate"
            ) from None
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
            if np.count_nonzero(finite := np.isfinite(batch.rewards)) < len(ids):
                message = f"the reward is {batch.rewards[~finite][0]}"
                raise ObservationError(message, first_row(~finite))
            inputs = self.features(batch.obs, batch.mask, learn=True)
            if np.count_nonzero(truncated):
                ids = ids[truncated]
                final_inputs = self.features(batch.final_obs[truncated], np.ones(len(ids), bool))
        except ObservationError as error:
            env = ids[error.row] // self.spec.agents_per_env
            raise NotFiniteError(f"training stopped: in env {env}, {error}") from None
        return inputs, final_inputs
