"""Behaviour cloning: before PPO begins, the policy learns to take the demonstrated actions.

The critic learns the demonstrations' returns beside it, so that PPO starts with useful advantages.
"""

import copy
import math
from collections.abc import Callable

import numpy as np

from vecenv.errors import NotFiniteError
from vecenv.train.learn.demonstrations import Demonstrations, Steps
from vecenv.train.learn.loss import CloningLoss
from vecenv.train.model.heads import LOG_STD_BOUNDS
from vecenv.train.model.network import LossNotFiniteError, Network
from vecenv.train.model.policy import Policy
from vecenv.train.model.segments import Indices, Minibatches, Samples
from vecenv.train.ranks.base import ALONE

Epoch = dict[str, float]  # its number, and the means of its losses and accuracies

_HELD_OUT = 0.1  # of the episodes
_MINIBATCH = 256  # samples, or with memory the fewest whole episodes that hold as many
_FIRST_SAMPLES = 4096  # from which the mean image and the rare ids are found
_LEARNING_RATE, _VF_COEF = 2e-3, 0.1
# Without `clone_epochs`, as many epochs as make this many gradient steps, within these limits.
_GRADIENT_STEPS, _FEWEST_EPOCHS, _MOST_EPOCHS = 3000, 10, 1000
_LEAST_LOG_STD = -3.0  # a teacher may have no noise at all, but PPO needs some to learn from


def clone(
    network: Network, demos: Demonstrations, report: Callable[[Epoch, int], None]
) -> list[Epoch]:
    """Train the network's policy, which ends with the weights of its best epoch.

    That is the one with the lowest loss on the held-out episodes. `report` gets each epoch, and how
    many there will be. The network is of no use afterwards.
    """
    policy, config = network.policy, network.policy.description.config
    rng = np.random.default_rng(config.seed)
    episodes = rng.permutation(len(demos.lengths))
    count = math.ceil(_HELD_OUT * len(episodes)) if len(episodes) > 1 else 0
    held_out, learnt = episodes[:count], episodes[count:]
    steps = Steps(policy, demos, rng)
    network.start_learning(CloningLoss(_VF_COEF), ALONE)
    _start_network(network, steps, rng)

    enough = math.ceil(_GRADIENT_STEPS / len(steps.minibatches(learnt, _MINIBATCH, rng)))
    epochs = config.clone_epochs or min(max(enough, _FEWEST_EPOCHS), _MOST_EPOCHS)
    held_out_batches = steps.minibatches(held_out, 4 * _MINIBATCH, rng) if count else []
    log: list[Epoch] = []
    lowest_loss, best_weights = math.inf, None
    for number in range(epochs):
        minibatches = steps.minibatches(learnt, _MINIBATCH, rng)
        done = (number + np.arange(len(minibatches)) / len(minibatches)) / epochs
        terms = _pass_over(network, steps, minibatches, (_LEARNING_RATE * (1 - done)).tolist())
        epoch = {"epoch": number + 1, **_named(policy, terms, "")}
        if held_out_batches:
            terms = _pass_over(network, steps, held_out_batches, learning_rates=None)
            epoch |= _named(policy, terms, "held_out_")
            if epoch["held_out_loss"] < lowest_loss:
                lowest_loss = epoch["held_out_loss"]
                best_weights = copy.deepcopy(policy.state_dict())
        log.append(epoch)
        report(epoch, epochs)
    if best_weights:
        policy.load_weights(best_weights)
    return log


def best_epoch(log: list[Epoch]) -> Epoch:
    """The one whose weights `clone` kept."""
    return min(log, key=lambda x: x["held_out_loss"]) if "held_out_loss" in log[0] else log[-1]


def _start_network(network: Network, steps: Steps, rng: np.random.Generator) -> None:
    """What PPO's first update would do: the critic's first value and units, and the encoders'."""
    rewards = steps.rewards
    if network.awaits_first_rewards:
        network.start_critic(rewards, ~steps.dones)
    some = rng.permutation(len(rewards))[:_FIRST_SAMPLES, None]
    network.begin_update(steps.as_samples(some).segments)
    typical = float(np.abs(rewards[rewards != 0]).mean()) if rewards.any() else 1.0
    least_std = network.policy.description.config.min_return_std or 0.1 * typical
    network.rescale_values(float(steps.returns.mean()), float(steps.returns.var()), least_std)


def _pass_over(
    network: Network, steps: Steps, minibatches: list[Indices], learning_rates: list[float] | None
) -> dict[str, float]:
    """The mean of each term over the samples. Given a rate for each minibatch, it also learns."""
    sums, count = dict.fromkeys(network.loss.terms, 0.0), 0
    for index, minibatch in enumerate(minibatches):
        samples, whole = steps.as_samples(minibatch), Minibatches(np.arange(len(minibatch))[None])
        if learning_rates:
            terms = _take_step(network, samples, whole, learning_rates[index])
        else:
            terms = network.measure(*network.load_minibatches(samples, whole))
        live = int(samples.segments.live.sum())
        count += live
        for name, value in terms.items():
            sums[name] += live * float(value)
    return {name: total / count for name, total in sums.items()}


def _take_step(
    network: Network, samples: Samples, whole: Minibatches, rate: float
) -> dict[str, float]:
    policy = network.policy
    try:
        terms = network.take_steps(
            samples, whole, [1.0], rate, policy.description.config.max_grad_norm
        )
    except LossNotFiniteError:
        raise NotFiniteError("cloning stopped: the loss is not finite") from None
    if policy.actions.num_continuous:  # both forms read it where it is, so nothing goes stale
        policy.actor.log_std.data.clamp_(_LEAST_LOG_STD, LOG_STD_BOUNDS[1])
    return terms


def _named(policy: Policy, terms: dict[str, float], prefix: str) -> Epoch:
    """The terms that mean something for this kind of action, with `prefix` before their names."""
    names = ["loss", "value_loss"]
    names += ["accuracy"] if policy.actions.num_discrete else []
    names += ["action_error"] if policy.actions.num_continuous else []
    return {prefix + name: terms[name] for name in names}
