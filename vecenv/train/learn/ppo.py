"""PPO's update: estimate advantages, then take a gradient step on each minibatch."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from vecenv import _C
from vecenv.config.settings import Config
from vecenv.train.learn.extra_loss import ExtraLoss
from vecenv.train.learn.loss import PPOLoss
from vecenv.train.learn.rate_scale import LearningRateScale
from vecenv.train.learn.targets import Statistics, Targets, estimate_targets
from vecenv.train.model.network import LossNotFiniteError, Network
from vecenv.train.model.segments import Flags, Minibatches, Samples, Segments
from vecenv.train.ranks.base import ALONE, Ranks

# Advantages are divided by their standard deviation, but by no less than this share of the returns'
# own. While rewards are rare theirs is only the critic's noise, and magnifying it ends exploration.
_MIN_ADVANTAGE_STD = 0.3
_MIN_RETURN_STD = 0.1  # in typical rewards


class Learner:
    """Improves a network from segments. It knows nothing of envs.

    With several ranks, a minibatch is one from each. Every statistic and gradient is then over all
    their samples, so each rank takes the step that one learner would.
    """

    def __init__(
        self,
        network: Network,
        config: Config,
        minibatch_size: int,
        seed: int,
        extra_loss: ExtraLoss | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        self.network, self.config, self.ranks = network, config, ranks
        self.minibatch_size, self.extra_loss = minibatch_size, extra_loss
        self.seed, self.updates = seed, 0
        self.rate_scale: LearningRateScale | None = None  # after cloning
        network.start_learning(PPOLoss(config, extra_loss), ranks)

    def update(self, segments: Segments[Any], learning_rate: float) -> dict[str, float]:
        """A few epochs of clipped policy gradient. Returns the mean of each term of the loss.

        A rank that has no segments still takes the others' steps.
        """
        network, config = self.network, self.config
        network.begin_update(segments)
        advantages, returns, own = self._targets(segments)
        statistics, minibatches, shares = self._with_other_ranks(own, segments.live)
        count, return_mean, return_variance = statistics.returns
        _, mean, variance = statistics.advantages
        if not math.isfinite(return_variance + variance):
            raise LossNotFiniteError

        reward_scale = network.value_scale.rewards
        reward_scale.add(statistics.rewards, count, statistics.episodes)
        min_std = config.min_return_std or _MIN_RETURN_STD * reward_scale.typical
        return_std = network.rescale_values(return_mean, return_variance, min_std)
        deviation = max(math.sqrt(variance), _MIN_ADVANTAGE_STD * return_std)
        _C.standardise_advantages(network.threads, advantages, mean, deviation)

        samples = Samples(segments, advantages, returns)
        if self.rate_scale:
            learning_rate *= self.rate_scale.scale
        sums = network.take_steps(samples, minibatches, shares, learning_rate, config.max_grad_norm)
        network.end_update(segments)
        means: dict[str, float] = {}
        for terms in self.ranks.gather(sums):
            for name, total in terms.items():
                means[name] = means.get(name, 0) + total / len(shares)
        means["explained_variance"] = 1 - variance / max(return_variance, 1e-10 * min_std**2)
        if self.rate_scale:
            means["learning_rate_scale"] = self.rate_scale.scale
            self.rate_scale.follow(means["approx_kl"])
        return means

    def _with_other_ranks(
        self, own: Statistics, live: Flags
    ) -> tuple[Statistics, Minibatches, list[float]]:
        """All the ranks' statistics, the minibatches, and this rank's share of each one's samples.

        A minibatch in which no rank has a live sample is left out.
        """
        minibatches = self._minibatches(live)
        members, by_sample = minibatches
        num_live, _, _ = own.returns
        if self.ranks.count == 1 and num_live == live.size:
            return own, minibatches, [1.0] * len(members)
        live_by_member = live.ravel() if by_sample else np.count_nonzero(live, 1)
        counts = live_by_member[members].sum(1)
        by_rank = self.ranks.gather((own, counts) if live.size else None)
        statistics, every_counts = zip(*filter(None, by_rank), strict=True)
        totals = np.sum(every_counts, 0)
        if not live.size:  # this rank takes each of the others' steps, with an empty minibatch
            members, counts = np.zeros((len(totals), 0), np.int64), np.zeros_like(totals)
        kept = totals > 0
        shares = (counts[kept] / totals[kept]).tolist()
        return Statistics.joined(statistics), Minibatches(members[kept], by_sample), shares

    def _targets(self, segments: Segments[Any]) -> Targets:
        config, reward_scale = self.config, self.network.value_scale.rewards
        settings = (config.gamma, config.gae_lambda, self.network.threads)
        targets = estimate_targets(segments, *settings)
        sizes = targets.statistics.rewards
        if sizes.largest <= (limit := reward_scale.limit(sizes)):
            return targets
        # The critic learns from clipped rewards, and RewardScale says why. A bonus gets no warning:
        # it is meant to be small, and to steer the policy between rare rewards.
        if not (config.exploration_bonus or config.episodic_bonus):
            reward_scale.warn_of_far_outlier(sizes)
        clipped = replace(segments, rewards=segments.rewards.clip(-limit, limit))
        _, returns, statistics = estimate_targets(clipped, *settings)
        statistics = statistics._replace(advantages=targets.statistics.advantages)
        return Targets(targets.advantages, returns, statistics)

    def _minibatches(self, live: Flags) -> Minibatches:
        """In each epoch the batch is dealt out like cards, in rounds that each have a new order.

        With four minibatches, each gets one of the first four members, one of the next four, and so
        on. So each is an even sample of the batch, and a thread learns from what it has collected.
        """
        by_sample = not self.config.keeps_segments_whole
        size = self.minibatch_size if by_sample else self.minibatch_size // live.shape[1]
        count, epochs = live.size // self.minibatch_size, self.config.update_epochs
        self.updates += 1
        members = _C.deal_minibatches(
            self.network.threads, self.seed, self.updates, epochs, count, size
        )
        return Minibatches(members, by_sample)

    def state_dict(self) -> dict[str, Any]:
        """What resuming needs, beside the policy."""
        state: dict[str, Any] = {"optimizer": self.network.optimizer_state()}
        if self.extra_loss:
            state["extra_loss"] = self.extra_loss.module.state_dict()
        if self.rate_scale:
            state["caution"] = self.rate_scale.scale  # its key in every format
        return state

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """A run may gain or lose its extra loss. That module's weights then start afresh."""
        if (scale := saved.get("caution")) is not None:
            if not 0 < scale <= 1:
                raise ValueError("its 'caution' is damaged")
            self.rate_scale = LearningRateScale(scale)
        state = saved["optimizer"]["state"]
        (group,) = saved["optimizer"]["param_groups"]
        if self.extra_loss and saved.get("extra_loss"):
            self.extra_loss.load(saved["extra_loss"])
        else:  # keep only the policy's, whose parameters come first
            count = len(list(self.network.policy.parameters()))
            state = {index: moments for index, moments in state.items() if index < count}
        for index, moments in state.items():
            if not moments["step"] >= 0:
                raise ValueError(f"the optimizer's step for weight {index} is damaged")
            for name in ("exp_avg", "exp_avg_sq"):
                fits = moments[name].shape == self.network.parameters[index].shape
                if not (fits and moments[name].isfinite().all()):
                    raise ValueError(f"the optimizer's {name} for weight {index} is damaged")
        groups = [group | {"params": list(range(len(self.network.parameters)))}]
        self.network.load_optimizer_state({"state": state, "param_groups": groups})
