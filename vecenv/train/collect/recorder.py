"""A player whose steps are stored, to be learnt from. The collectors build on it."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from vecenv.config.settings import Config
from vecenv.errors import NotFiniteError, ObservationError
from vecenv.rows.batch import Batch
from vecenv.rows.spec import SpaceSpec
from vecenv.train.collect.actor import Indices, Inputs, Player
from vecenv.train.collect.storage import Segments, Storage
from vecenv.train.model.compiled_network import CompiledNetwork
from vecenv.train.model.features import STRUCTURE
from vecenv.train.model.policy import Policy
from vecenv.train.model.reward_scale import OUTLIER, RewardSizes
from vecenv.train.ranks.base import Ranks
from vecenv.train.runtime.transfer import download

_LARGEST_REWARD = 1e30  # returns are sums of these in float32
_HUGE_INPUT = 1e6


class Recorder(Player):
    def __init__(
        self,
        config: Config,
        policy: Policy,
        spec: SpaceSpec,
        storage: Storage,
        seed: int,
        ranks: Ranks,
        compiled: CompiledNetwork | None,
    ) -> None:
        generator = torch.Generator(policy.device).manual_seed(seed)
        super().__init__(policy, spec, len(storage.filled), generator, compiled)
        self.config, self.storage, self.ranks = config, storage, ranks
        self.critic_is_blank = config.value_init == "rewards" and policy.critic.untrained
        if self.critic_is_blank:
            policy.critic.mean.fill_(1)

    def take(self) -> Segments[Any]:
        """A batch of complete segments, which some rank's storage must have."""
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
        limit = OUTLIER * RewardSizes.of(rewards).median
        rewards = rewards.clip(-limit, limit)
        sums = len(rewards), rewards.sum(dtype=np.float64), continues.sum(dtype=np.float64)
        count, reward, continuing = map(sum, zip(*self.ranks.gather(sums), strict=True))
        ending = 1 - self.config.gamma * (continuing / count)
        value = reward / count / ending if ending > 1e-5 else 0.0
        _multiply_values(data, value)
        self.policy.critic.mean.fill_(value)
        self.critic_is_blank = False

    def shrink_stale_values(self, rows: int) -> None:
        """After each update. `rows` is how many agents the policy learns from, over all ranks."""
        critic = self.policy.critic
        factor = critic.rewards.shrink_factor(rows, self.config.gamma, critic.value_size)
        if factor != 1:
            critic.multiply(factor)
            _multiply_values(self.storage.data, factor)

    def without_padding(
        self, action_mask: NDArray[np.bool_] | None, ids: Indices
    ) -> NDArray[np.bool_] | None:
        mask = super().without_padding(action_mask, ids)
        if self.policy.masks_only_pad and self.own_choices is not None and mask is not None:
            own = self.own_choices[ids % self.spec.agents_per_env]
            self.policy.masks_only_pad = np.array_equal(mask, own)
        return mask

    def read(self, obs: NDArray[Any], ids: Indices, live: NDArray[np.bool_], learn: bool) -> Inputs:
        try:
            return self.features(obs, live, learn)
        except ObservationError as error:
            raise self._stopped(ids[error.row], str(error)) from None

    def check_rewards(self, batch: Batch) -> None:
        if np.count_nonzero(usable := np.abs(batch.rewards) <= _LARGEST_REWARD) < len(usable):
            reward = batch.rewards[~usable][0]
            limit = f", past the limit of {_LARGEST_REWARD:g}" if np.isfinite(reward) else ""
            raise self._stopped(batch.ids[~usable][0], f"the reward is {reward}{limit}")

    def _stopped(self, row: int, why: str) -> NotFiniteError:
        return NotFiniteError(f"training stopped: in env {row // self.spec.agents_per_env}, {why}")

    def final_values(self, batch: Batch, rows: NDArray[np.bool_]) -> NDArray[Any]:
        """Of these rows' `final_obs`, with the recurrent state of the episode that it ended."""
        ids = batch.ids[rows]
        inputs = self.read(batch.final_obs[rows], ids, np.ones(len(ids), np.bool_), False)
        return self._values(inputs, ids)

    def _values(self, inputs: Inputs, ids: Indices) -> NDArray[Any]:
        return self.act(inputs, self.states[ids], None, None, None).values

    def loss_not_finite(self, segments: Segments[NDArray[Any]]) -> NotFiniteError:
        """The error for a loss over the segments that were last taken."""
        rows = self.storage.owners[self.storage.taken]
        return self.not_finite("the loss is", download(*segments.inputs), rows)

    def not_finite(self, what: str, inputs: Inputs, rows: Indices) -> NotFiniteError:
        """With its likely cause, if that is in these rows' inputs."""
        for part, values in zip(self.features.parts, inputs, strict=True) if len(rows) else ():
            sizes = np.abs(values, dtype=np.float64).reshape(len(values), -1).max(1, initial=0)
            if part.kind not in ("category", STRUCTURE) and sizes.max() > _HUGE_INPUT:
                env = rows[sizes.argmax()] // self.spec.agents_per_env
                return NotFiniteError(
                    f"training stopped: {what} not finite, after {part.leaf.name} held a number as "
                    f"large as {sizes.max():.3g} in env {env}; scale or clip it in a wrapper"
                )
        return NotFiniteError(f"training stopped: {what} not finite; lower learning_rate")


def _multiply_values(segments: Segments[Any], factor: float) -> None:
    segments.values[:] *= factor
    segments.next_values[:] *= factor
