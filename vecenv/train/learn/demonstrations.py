"""Demonstrated episodes, and the minibatches that cloning makes of them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecenv.rows.layout import Layout
from vecenv.train.model.policy import Policy
from vecenv.train.model.segments import Flags, Floats, Indices, Samples, Segments
from vecenv.train.ranks.base import ALONE
from vecenv.train.runtime.transfer import download

MAX_SEQUENCE = 4096  # steps; a longer episode is cut, and each piece starts with no memory
_LEAST_COUNT = 100_000  # the normalisers count the demonstrations as at least this many samples
_PADDING = -1


@dataclass(frozen=True)
class Demonstrations:
    """The steps of all the episodes, one episode after another."""

    layout: Layout  # of `obs`
    has_critic_keys: bool
    obs: NDArray[Any]
    discrete: Indices  # the actions, as the policy would have drawn them
    continuous: Floats
    action_mask: Flags | None
    rewards: NDArray[np.float64]
    lengths: Indices  # of each episode
    terminated: Flags  # each episode's ending was no truncation

    @cached_property
    def starts(self) -> Indices:
        return np.concatenate([[0], self.lengths.cumsum()[:-1]])


class Steps:
    """The network's inputs and the critic's target for each demonstrated step."""

    def __init__(self, policy: Policy, demos: Demonstrations, rng: np.random.Generator) -> None:
        self.policy, self.demos = policy, demos
        config, count = policy.description.config, len(demos.rewards)
        self.first, self.dones = np.zeros((2, count), np.bool_)
        self.first[demos.starts] = self.dones[demos.starts + demos.lengths - 1] = True
        self.inputs = self._read_observations(rng)
        if feed := policy.feed:
            feed.reward_unit.add(demos.rewards, ALONE)
            before = np.arange(count) - 1
            previous = demos.discrete[before], demos.continuous[before], demos.rewards[before]
            self.inputs += feed.read(*previous, self.first)
        clip = config.reward_clip or math.inf
        self.rewards = demos.rewards.clip(-clip, clip)
        by_episode = zip(np.split(self.rewards, demos.starts[1:]), demos.terminated, strict=True)
        self.returns = np.concatenate([_returns(*pair, config.gamma) for pair in by_episode])

    def _read_observations(self, rng: np.random.Generator) -> list[NDArray[Any]]:
        """The normalisers first learn from them, in batches that double, as at a run's start."""
        demos, count = self.demos, len(self.demos.rewards)
        features = self.policy.features.for_layout(demos.layout, demos.has_critic_keys)
        for normalizer in features.normalizers:
            normalizer.start_learning(1)
        order = rng.permutation(count if features.normalizers else 0)[:_LEAST_COUNT]
        for chosen in np.split(order, 2 ** np.arange(_LEAST_COUNT.bit_length())):
            if len(chosen):
                features(demos.obs[chosen], np.ones(len(chosen), np.bool_), np.zeros_like(chosen))
                for normalizer in features.normalizers:
                    normalizer.update()
        for normalizer in features.normalizers:  # or PPO's first batches would shift every input
            counts = normalizer.moments[0]
            counts[counts > 0] = counts[counts > 0].clip(min=_LEAST_COUNT)
        return features(demos.obs, np.ones(count, np.bool_))

    def of_episodes(self, episodes: Indices) -> Indices:
        """The numbers of their steps."""
        starts, lengths = self.demos.starts[episodes], self.demos.lengths[episodes]
        shifts: Indices = np.repeat(starts - (lengths.cumsum() - lengths), lengths)
        return shifts + np.arange(len(shifts))

    def minibatches(self, episodes: Indices, size: int, rng: np.random.Generator) -> list[Indices]:
        """Each has about `size` steps' numbers, as (sequences, steps). Every step is in one.

        With memory, a sequence is a whole episode, beside others of about its length.
        """
        if not self.policy.core.remembers:
            steps = rng.permutation(self.of_episodes(episodes))[:, None]
            return np.array_split(steps, math.ceil(len(steps) / size))
        sequences = []
        for episode in rng.permutation(episodes):
            start = int(self.demos.starts[episode])
            end = start + int(self.demos.lengths[episode])
            for at in range(start, end, MAX_SEQUENCE):
                sequences.append(range(at, min(at + MAX_SEQUENCE, end)))
        # The longest come first, so that each minibatch's first sequence gives its length.
        sequences.sort(key=len, reverse=True)
        minibatches, at = [], 0
        while at < len(sequences):
            count = math.ceil(size / len(sequences[at]))
            minibatches.append(_side_by_side(sequences[at : at + count]))
            at += count
        return [minibatches[index] for index in rng.permutation(len(minibatches))]

    def as_samples(self, steps: Indices) -> Samples:
        """For one of `minibatches`."""
        demos, zeros = self.demos, np.zeros(steps.shape, np.float32)
        masks = np.ones((*steps.shape, self.policy.actions.num_logits), np.bool_)
        segments = Segments(
            inputs=[part[steps] for part in self.inputs],
            state=download(self.policy.initial_state(len(steps)))[0],
            first=np.broadcast_to(np.arange(steps.shape[1]) == 0, steps.shape).copy(),
            live=steps != _PADDING,
            action_mask=masks if demos.action_mask is None else demos.action_mask[steps],
            discrete=demos.discrete[steps],
            continuous=demos.continuous[steps],
            log_probs=zeros,
            values=zeros,
            version=np.zeros(steps.shape, np.int64),
            rewards=self.rewards[steps].astype(np.float32),
            dones=self.dones[steps],
            next_values=zeros,
            rows=np.arange(len(steps)),
        )
        return Samples(segments, zeros, self.returns[steps].astype(np.float32))


def _side_by_side(sequences: list[range]) -> Indices:
    steps = np.full((len(sequences), max(map(len, sequences))), _PADDING)
    for row, sequence in zip(steps, sequences, strict=True):
        row[: len(sequence)] = np.arange(sequence.start, sequence.stop)
    return steps


def _returns(rewards: NDArray[np.float64], terminated: bool, gamma: float) -> NDArray[np.float64]:
    """Discounted. A truncated episode is taken to go on paying as it did in its second half."""
    following = 0.0
    if not terminated and gamma < 1:
        following = float(rewards[len(rewards) // 2 :].mean()) / (1 - gamma)
    returns = rewards.tolist()
    for step in reversed(range(len(returns))):
        following = returns[step] = returns[step] + gamma * following
    return np.array(returns)
