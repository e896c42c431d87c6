"""PPO's update: estimate advantages, then take a gradient step on each minibatch."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vecenv import _C
from vecenv.config.settings import Config
from vecenv.errors import NotFiniteError
from vecenv.train.learn.extra_loss import ExtraLoss
from vecenv.train.learn.loss import PPOLoss
from vecenv.train.model.network import LOSS_TERMS, Network
from vecenv.train.model.reward_scale import RewardSizes
from vecenv.train.model.segments import Floats, Indices, Samples, Segments
from vecenv.train.ranks.base import ALONE, Ranks
from vecenv.train.ranks.sums import pooled
from vecenv.train.runtime.transfer import download

# Advantages are divided by their standard deviation, but by no less than this share of the returns'
# own. While rewards are rare theirs is only the critic's noise, and magnifying it ends exploration.
_MIN_ADVANTAGE_STD = 0.3
_MIN_RETURN_STD = 0.1  # in typical rewards


class LossNotFiniteError(NotFiniteError):
    """The caller may know why."""


class _Statistics(NamedTuple):
    """Of one rank's live samples."""

    returns: tuple[int, float, float]  # count, mean and variance
    advantages: tuple[int, float, float]
    rewards: RewardSizes
    episodes: int  # that ended
    sizes: Indices  # of each minibatch


class Learner:
    """Improves a network from segments. It knows nothing of envs.

    With several ranks, a minibatch is one from each. Every statistic and gradient is then over all
    their samples, so each rank takes the step that one learner would.
    """

    def __init__(
        self,
        network: Network,
        config: Config,
        minibatch_segments: int,
        seed: int,
        extra_loss: ExtraLoss | None = None,
        ranks: Ranks = ALONE,
    ) -> None:
        self.network, self.config, self.ranks = network, config, ranks
        self.minibatch_segments, self.extra_loss = minibatch_segments, extra_loss
        self.generator = torch.Generator().manual_seed(seed)
        network.start_learning(PPOLoss(config, extra_loss), ranks)

    @np.errstate(all="ignore")  # what is not finite is reported once it reaches the gradient
    def update(self, segments: Segments[Any], learning_rate: float) -> dict[str, float]:
        """A few epochs of clipped policy gradient. Returns the mean of each term of the loss.

        A rank that has no segments still takes the others' steps.
        """
        network, config = self.network, self.config
        reward_scale = network.policy.critic.rewards
        network.begin_update(segments)
        advantages, returns, reward_sizes = self._targets(segments)
        minibatches = self._minibatches(len(segments.live))

        own = _statistics(Samples(segments, advantages, returns), reward_sizes, minibatches)
        every = [statistics for statistics in self.ranks.gather(own) if statistics]
        count, return_mean, return_variance = pooled([x.returns for x in every])
        episodes = sum(x.episodes for x in every)
        reward_scale.add(RewardSizes.joined([x.rewards for x in every]), int(count), episodes)
        min_std = config.min_return_std or _MIN_RETURN_STD * reward_scale.typical
        return_std = network.rescale_values(return_mean, return_variance, min_std)
        _, mean, variance = pooled([x.advantages for x in every])
        advantages -= mean
        advantages /= max(math.sqrt(variance), _MIN_ADVANTAGE_STD * return_std)

        # This rank's share of each minibatch's live samples.
        totals = sum(x.sizes for x in every)
        shares = (own.sizes / totals).tolist() if own else [0.0] * len(every[0].sizes)
        minibatches = minibatches.reshape(len(shares), minibatches.size // len(shares))
        loaded = network.load_minibatches(Samples(segments, advantages, returns), minibatches)
        terms, norms = [], []
        for minibatch, share in zip(loaded, shares, strict=True):
            terms.append(network.gradient(minibatch))
            norms.append(network.step(share, learning_rate, config.max_grad_norm))
        means = self._mean_terms(terms, norms, shares)
        network.end_update(segments)
        unexplained = variance / max(return_variance, 1e-10 * min_std**2)
        return means | {"explained_variance": 1 - unexplained}

    def _targets(self, segments: Segments[Any]) -> tuple[Floats, Floats, RewardSizes]:
        """The actor's advantages, the critic's returns, and the sizes of the rewards in those."""
        config, reward_scale = self.config, self.network.policy.critic.rewards
        advantages = estimate_advantages(segments, config.gamma, config.gae_lambda)
        sizes = RewardSizes.of(segments.rewards[segments.live])
        if sizes.largest <= (limit := reward_scale.limit(sizes)):
            return advantages, advantages + segments.values, sizes
        # The critic learns from clipped rewards, and RewardScale says why. A bonus gets no warning:
        # it is meant to be small, and to steer the policy between rare rewards.
        if not (config.exploration_bonus or config.episodic_bonus):
            reward_scale.warn_of_far_outlier(sizes)
        clipped = replace(segments, rewards=segments.rewards.clip(-limit, limit))
        returns = estimate_advantages(clipped, config.gamma, config.gae_lambda) + segments.values
        return advantages, returns, RewardSizes.of(clipped.rewards[segments.live])

    def _minibatches(self, count: int) -> Indices:
        """The segments of each gradient step, as (steps, segments)."""
        epochs = range(self.config.update_epochs)
        orders = [torch.randperm(count, generator=self.generator).numpy() for _ in epochs]
        return np.concatenate(orders).reshape(-1, self.minibatch_segments)

    def _mean_terms(
        self, terms: list[dict[str, Any]], norms: list[Any], shares: list[float]
    ) -> dict[str, float]:
        """Each term's mean over the gradient steps and the ranks. Only this waits for a GPU."""
        fetched = download(*norms, *(value for step in terms for value in step.values()))
        norms, values = fetched[: len(norms)], iter(fetched[len(norms) :])
        sums: dict[str, float] = {}
        for names_in_step, norm, share in zip(terms, norms, shares, strict=True):
            for name in names_in_step:
                value = float(next(values))
                if name not in LOSS_TERMS and not math.isfinite(value):
                    raise NotFiniteError(f"training stopped: extra_loss's {name!r} is not finite")
                sums[name] = sums.get(name, 0) + share * value
            if not math.isfinite(norm):
                raise LossNotFiniteError
        by_rank = self.ranks.gather(sums)
        names = dict.fromkeys(name for own in by_rank for name in own)
        return {name: sum(own.get(name, 0) for own in by_rank) / len(shares) for name in names}

    def state_dict(self) -> dict[str, Any]:
        """What resuming needs, beside the policy."""
        extra = {"extra_loss": self.extra_loss.module.state_dict()} if self.extra_loss else {}
        return {"optimizer": self.network.optimizer_state(), **extra}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """A run may gain or lose its extra loss. That module's weights then start afresh."""
        own = len(list(self.network.policy.parameters()))
        state, (group,) = saved["optimizer"]["state"], saved["optimizer"]["param_groups"]
        if self.extra_loss and saved.get("extra_loss"):
            self.extra_loss.load(saved["extra_loss"])
        else:
            state = {index: moments for index, moments in state.items() if index < own}
        for index, moments in state.items():
            if not moments["step"] >= 0:
                raise ValueError(f"the optimizer's step for weight {index} is damaged")
            for name in ("exp_avg", "exp_avg_sq"):
                fits = moments[name].shape == self.network.parameters[index].shape
                if not (fits and moments[name].isfinite().all()):
                    raise ValueError(f"the optimizer's {name} for weight {index} is damaged")
        groups = [group | {"params": list(range(len(self.network.parameters)))}]
        self.network.load_optimizer_state({"state": state, "param_groups": groups})


def _statistics(samples: Samples, rewards: RewardSizes, minibatches: Indices) -> _Statistics | None:
    if not len(live := samples.segments.live):
        return None
    counts = np.count_nonzero(live, 1)
    total = int(counts.sum())
    return _Statistics(
        (total, *_C.mean_and_variance(samples.returns, live)),
        (total, *_C.mean_and_variance(samples.advantages, live)),
        rewards,
        int(np.count_nonzero(samples.segments.dones & live)),
        counts[minibatches].sum(1),
    )


def estimate_advantages(
    segments: Segments[NDArray[Any]], gamma: float, gae_lambda: float
) -> Floats:
    """Generalised advantage estimates, as (segments, steps):

        delta[t] = rewards[t] + gamma * next_values[t] - values[t]
        A[t] = delta[t] + gamma * gae_lambda * A[t + 1]

    The second term is left out where `dones[t]`, and at a segment's last step. A sample that is not
    live gets 0, and passes nothing back to the step before it.
    """
    s = segments
    return _C.gae(s.rewards, s.values, s.next_values, s.dones, s.live, gamma, gae_lambda)
