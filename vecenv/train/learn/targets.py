"""What the actor and the critic learn towards. csrc/train/targets.c does the arithmetic."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from vecenv import _C
from vecenv.train.model.reward_scale import RewardSizes
from vecenv.train.model.segments import Floats, Segments
from vecenv.train.ranks.sums import pooled

Moments = tuple[int, float, float]  # count, mean and variance


class Statistics(NamedTuple):
    """Of a batch's live samples."""

    returns: Moments
    advantages: Moments
    rewards: RewardSizes
    episodes: int  # that ended

    @classmethod
    def joined(cls, parts: Sequence["Statistics"]) -> "Statistics":
        returns, advantages, rewards, episodes = zip(*parts, strict=True)
        return cls(pooled(returns), pooled(advantages), RewardSizes.joined(rewards), sum(episodes))


class Targets(NamedTuple):
    advantages: Floats
    returns: Floats
    statistics: Statistics


def estimate_targets(
    segments: Segments[Any], gamma: float, gae_lambda: float, threads: _C.ThreadPool
) -> Targets:
    """Generalised advantage estimates A, and the returns A + values, as (segments, steps):

        delta[t] = rewards[t] + gamma * next_values[t] - values[t]
        A[t] = delta[t] + gamma * gae_lambda * A[t + 1]

    The second term is left out where `dones[t]`, and at a segment's last step. A sample that is not
    live gets 0, and passes nothing back to the step before it.
    """
    s = segments
    arrays, returns, advantages, rewards, episodes = _C.targets(
        threads, s.rewards, s.values, s.next_values, s.dones, s.live, gamma, gae_lambda
    )
    return Targets(*arrays, Statistics(returns, advantages, RewardSizes(*rewards), episodes))
