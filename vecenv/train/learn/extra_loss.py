"""A user's own terms of the loss, and what they are computed from."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vecenv.errors import InputError
from vecenv.train.metrics.names import METRICS
from vecenv.train.model.heads import Action
from vecenv.train.model.policy import Forward, Policy
from vecenv.train.model.segments import Samples


@dataclass(frozen=True)
class Minibatch:
    """The samples that `extra_loss` gets. Each tensor is (segments, steps, ...), in time order.

    Attributes:
        obs: The network's inputs, nested like the space: vectors normalised and flat, categories
            counted from 0, and images as they came. With your own encoder, all are raw.
        discrete_actions: (segments, steps, K), counted from 0.
        continuous_actions: (segments, steps, D), as drawn: -1 to 1 spans a Box's bounds.
        log_probs: Of those actions, when they were drawn.
        rewards: For those actions.
        dones: The episode ended with this step, so the next observation is another's.
        first: The observation begins an episode.
        mask: The sample counts. Leave the others out of any mean.
        advantages: Standardised, as the policy loss uses them.
        returns: The critic's targets.
    """

    obs: Any
    discrete_actions: Tensor
    continuous_actions: Tensor
    log_probs: Tensor
    rewards: Tensor
    dones: Tensor
    first: Tensor
    mask: Tensor
    advantages: Tensor
    returns: Tensor


@dataclass(frozen=True)
class Outputs:
    """What the network made of a Minibatch, with gradients. Each is (segments, steps, ...).

    Attributes:
        features: (segments, steps, hidden_size), from the encoder and any fed inputs.
        hidden: The same plus the core's output, which is what the heads read.
        values: The critic's, in the env's units.
        log_probs: Of the actions that were taken, under the present weights.
        entropy: Of the present policy.
        logits: (segments, steps, K, most choices): each discrete action's log-probabilities. None
            if there is none.
        means: (segments, steps, D), of the continuous actions.
    """

    features: Tensor
    hidden: Tensor
    values: Tensor
    log_probs: Tensor
    entropy: Tensor
    logits: Tensor | None
    means: Tensor


class ExtraLoss:
    """If `function` is a module, its parameters learn too."""

    def __init__(self, function: Callable[[Minibatch, Outputs], Any], policy: Policy) -> None:
        if not callable(function):
            raise InputError(f"extra_loss must be a function or a module, got {function!r}")
        self.function, self.layout = function, policy.features.layout
        self.module = function.to(policy.device) if isinstance(function, nn.Module) else nn.Module()

    def load(self, weights: dict[str, Any]) -> None:
        try:
            self.module.load_state_dict(weights)
        except RuntimeError as error:
            raise InputError(f"the run's weights do not fit this extra_loss: {error}") from None

    def __call__(self, samples: Samples, forward: Forward) -> dict[str, Tensor]:
        batch, advantages, returns = samples
        distribution, shape = forward.distribution, batch.live.shape
        action = Action(batch.discrete.flatten(0, 1), batch.continuous.flatten(0, 1))
        log_probs, entropy = distribution.log_prob(action), distribution.entropy()
        logits = distribution.log_probs
        outputs = Outputs(
            features=forward.features.unflatten(0, shape),
            hidden=forward.hidden.unflatten(0, shape),
            values=forward.values.unflatten(0, shape),
            log_probs=log_probs.unflatten(0, shape),
            entropy=entropy.unflatten(0, shape),
            logits=None if logits is None else logits.unflatten(0, shape),
            means=distribution.mean.unflatten(0, shape),
        )
        minibatch = Minibatch(
            obs=self.layout.nest(batch.inputs),
            discrete_actions=batch.discrete,
            continuous_actions=batch.continuous,
            log_probs=batch.log_probs,
            rewards=batch.rewards,
            dones=batch.dones,
            first=batch.first,
            mask=batch.live,
            advantages=advantages,
            returns=returns,
        )
        terms = self.function(minibatch, outputs)
        if not isinstance(terms, Mapping):
            raise InputError(
                f"extra_loss must return a dict of named terms, got {type(terms).__name__}"
            )
        return {name: self._scalar(name, term, batch.live) for name, term in terms.items()}

    def _scalar(self, name: Any, term: Any, live: Tensor) -> Tensor:
        if not isinstance(name, str) or name in METRICS:
            raise InputError(f"extra_loss: {name!r} is no string, or names another metric")
        if not isinstance(term, Tensor):
            raise InputError(f"extra_loss: {name!r} must be a tensor, got {type(term).__name__}")
        if term.shape == live.shape:
            return torch.where(live, term, 0).sum() / live.sum()
        if term.numel() != 1:
            raise InputError(
                f"extra_loss: {name!r} must have the shape () or {tuple(live.shape)}, but has "
                f"{tuple(term.shape)}"
            )
        return term.reshape(()).float()
