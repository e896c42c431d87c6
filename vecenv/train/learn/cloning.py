"""Behaviour cloning: before PPO begins, the policy learns to take the demonstrated actions.

The critic learns the demonstrations' returns beside it, so that PPO starts with useful advantages.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecenv.errors import NotFiniteError
from vecenv.rows.layout import Layout
from vecenv.train.learn.loss import CloningLoss
from vecenv.train.model.network import LossNotFiniteError, Network
from vecenv.train.model.policy import MaskUse, Policy
from vecenv.train.model.segments import Flags, Floats, Indices, Minibatches, Samples, Segments
from vecenv.train.ranks.base import ALONE
from vecenv.train.runtime.transfer import download

Epoch = dict[str, float]  # its number, and the means of its losses and accuracies

MAX_SEQUENCE = 4096  # steps; a longer episode is cut, and each piece starts with no memory
_HELD_OUT = 0.1  # of the episodes
_MINIBATCH = 256  # samples, or with memory the fewest whole sequences that hold as many
_LEARNING_RATE, _VF_COEF = 2e-3, 0.1
# Without `clone_epochs`, as many epochs as make this many gradient steps, within these limits.
_GRADIENT_STEPS, _FEWEST_EPOCHS, _MOST_EPOCHS = 3000, 10, 500
_LEAST_LOG_STD = -3.0  # a teacher may have no noise at all, but PPO needs some to learn from
_LEAST_COUNT = 100_000  # the normalisers count the demonstrations as at least this many samples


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


def clone(
    network: Network, demos: Demonstrations, report: Callable[[Epoch, int], None]
) -> list[Epoch]:
    """Train the network's policy, which ends with the weights of its best epoch.

    That is the one with the lowest loss on the held-out episodes. It calls `report` with each epoch
    and their number. The network is of no use afterwards.
    """
    policy, config = network.policy, network.policy.description.config
    rng = np.random.default_rng(config.seed)
    episodes = rng.permutation(len(demos.lengths))
    count = math.ceil(_HELD_OUT * len(episodes)) if len(episodes) > 1 else 0
    steps = _Steps(policy, demos, rng)
    learnt = steps.as_samples(episodes[count:])
    held_out = steps.as_samples(episodes[:count]) if count else None
    del steps

    network.start_learning(CloningLoss(_VF_COEF), ALONE)
    _start_network(network, learnt)
    sequences, length = learnt.segments.live.shape
    size = min(sequences, math.ceil(_MINIBATCH / length))
    per_epoch = sequences // size
    enough = min(max(math.ceil(_GRADIENT_STEPS / per_epoch), _FEWEST_EPOCHS), _MOST_EPOCHS)
    epochs = config.clone_epochs or enough

    log: list[Epoch] = []
    lowest_loss, best_weights = math.inf, None
    for number in range(epochs):
        members = rng.permutation(sequences)[: per_epoch * size].reshape(per_epoch, size)
        terms = _take_steps(network, learnt, members, _LEARNING_RATE * (1 - number / epochs))
        epoch = {"epoch": number + 1, **_named(policy, terms, "")}
        if held_out:
            epoch |= _named(policy, _mean_terms(network, held_out), "held_out_")
            if epoch["held_out_loss"] < lowest_loss:
                lowest_loss, best_weights = (
                    epoch["held_out_loss"],
                    copy.deepcopy(policy.state_dict()),
                )
        log.append(epoch)
        report(epoch, epochs)
    if best_weights:
        policy.load_weights(best_weights)
    if demos.action_mask is not None:
        policy.mask_use = MaskUse(True, only_padding=False)
    return log


def best_epoch(log: list[Epoch]) -> Epoch:
    """The one whose weights `clone` kept."""
    return min(log, key=lambda x: x["held_out_loss"]) if "held_out_loss" in log[0] else log[-1]


def _start_network(network: Network, samples: Samples) -> None:
    """What PPO's first update would do: the mean image, rare ids, and the critic's units."""
    segments, live = samples.segments, samples.segments.live
    returns, rewards = samples.returns[live].astype(np.float64), segments.rewards[live]
    if network.awaits_first_rewards:
        network.start_critic(rewards, ~segments.dones[live])
    network.begin_update(segments)
    typical = float(np.abs(rewards[rewards != 0]).mean()) if rewards.any() else 1.0
    least_std = network.policy.description.config.min_return_std or 0.1 * typical
    network.rescale_values(float(returns.mean()), float(returns.var()), least_std)


def _take_steps(
    network: Network, samples: Samples, members: Indices, rate: float
) -> dict[str, float]:
    policy, shares = network.policy, [1.0] * len(members)
    max_norm = policy.description.config.max_grad_norm
    try:
        sums = network.take_steps(samples, Minibatches(members), shares, rate, max_norm)
    except LossNotFiniteError:
        raise NotFiniteError("cloning stopped: the loss is not finite") from None
    policy.actor.log_std.data.clamp_(min=_LEAST_LOG_STD)
    policy.actor.bound_log_std()
    policy.mark_changed()
    return {name: total / len(members) for name, total in sums.items()}


def _mean_terms(network: Network, samples: Samples) -> dict[str, float]:
    """Over all the live samples. It takes no step, and a user's modules act as in evaluation."""
    live, means = samples.segments.live, dict.fromkeys(network.loss.terms, 0.0)
    pieces = min(len(live), math.ceil(live.size / (8 * _MINIBATCH)))
    for members in np.array_split(np.arange(len(live)), pieces):
        share = int(live[members].sum()) / int(live.sum())
        (minibatch,) = network.load_minibatches(samples, Minibatches(members[None]))
        for name, value in network.measure(minibatch).items():
            means[name] += share * float(value)
    return means


def _named(policy: Policy, terms: dict[str, float], prefix: str) -> Epoch:
    """Those that mean something for this kind of action."""
    names = ["loss", "value_loss"]
    names += ["accuracy"] if policy.actions.num_discrete else []
    names += ["action_error"] if policy.actions.num_continuous else []
    return {prefix + name: terms[name] for name in names}


class _Steps:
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

    def as_samples(self, episodes: Indices) -> Samples:
        demos = self.demos
        spans = [range(demos.starts[x], demos.starts[x] + demos.lengths[x]) for x in episodes]
        if self.policy.core.remembers:
            places, begins = _as_sequences(spans)
        else:
            places = np.concatenate([np.arange(x.start, x.stop) for x in spans])[:, None]
            begins = self.first[places]
        live = places >= 0
        zeros = np.zeros(places.shape, np.float32)
        masks = np.ones((*places.shape, self.policy.actions.num_logits), np.bool_)
        segments = Segments(
            inputs=[part[places] for part in self.inputs],
            state=download(self.policy.initial_state(len(places)))[0],
            first=begins,
            live=live,
            action_mask=masks if demos.action_mask is None else demos.action_mask[places],
            discrete=demos.discrete[places],
            continuous=demos.continuous[places],
            log_probs=zeros,
            values=zeros,
            version=np.zeros(places.shape, np.int64),
            rewards=self.rewards[places].astype(np.float32),
            dones=self.dones[places],
            next_values=zeros,
            rows=np.arange(len(places)),
        )
        return Samples(segments, zeros, self.returns[places].astype(np.float32))


def _as_sequences(episodes: list[range]) -> tuple[Indices, Flags]:
    """Whole episodes, end to end in rows as long as the longest. -1 pads each row.

    Returns each entry's step, and whether the memory is cleared there.
    """
    pieces = [x[at : at + MAX_SEQUENCE] for x in episodes for at in range(0, len(x), MAX_SEQUENCE)]
    length = max(map(len, pieces))
    rows: list[list[range]] = []
    room = 0
    for piece in pieces:
        if len(piece) > room:
            rows.append([])
            room = length
        rows[-1].append(piece)
        room -= len(piece)
    places, begins = np.full((len(rows), length), -1), np.zeros((len(rows), length), np.bool_)
    for row, own in enumerate(rows):
        at = 0
        for piece in own:
            places[row, at : at + len(piece)], begins[row, at] = piece, True
            at += len(piece)
    return places, begins


def _returns(rewards: NDArray[np.float64], terminated: bool, gamma: float) -> NDArray[np.float64]:
    """Discounted. A truncated episode is taken to go on paying as it did in its second half."""
    following = 0.0
    if not terminated and gamma < 1:
        following = float(rewards[len(rewards) // 2 :].mean()) / (1 - gamma)
    returns = rewards.tolist()
    for step in reversed(range(len(returns))):
        following = returns[step] = returns[step] + gamma * following
    return np.array(returns)
