"""Recurrent PPO, in the order it runs: collect segments, estimate advantages, update."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vecenv import _C
from vecenv.config.settings import Config
from vecenv.errors import NotFiniteError
from vecenv.train.model.heads import Action
from vecenv.train.model.policy import Policy
from vecenv.train.rollout import Collector
from vecenv.train.storage import Segments

Metrics = dict[str, Any]
Hook = Callable[[Metrics], object]

# Advantages are divided by their standard deviation, but by no less than this share of the returns'
# own. While rewards are rare theirs is only the critic's noise, and magnifying it ends exploration.
_MIN_ADVANTAGE_STD = 0.3


def loop(
    config: Config,
    collector: Collector,
    learner: "Learner",
    before_update: Callable[[], None],
    after_update: Sequence[Hook],
) -> None:
    """Train until `total_timesteps`. Logging, saving and the display are all `after_update`."""
    progress = collector.progress
    started = time.perf_counter()
    while progress.step < config.total_timesteps:
        first_step = progress.step
        remaining = 1 - first_step / config.total_timesteps if config.anneal_lr else 1
        learning_rate = config.learning_rate * remaining

        segments = collector.collect()
        collected = time.perf_counter()

        before_update()
        loss_terms = learner.update(segments, learning_rate)
        ended = time.perf_counter()

        progress.update += 1
        progress.seconds += ended - started
        metrics = {
            "update": progress.update,
            "step": progress.step,
            "seconds": progress.seconds,
            "sps": (progress.step - first_step) / (ended - started),
            "episodes": progress.episodes,
            "episode_return": progress.episode_return,
            "episode_length": progress.episode_length,
            **loss_terms,
            "learning_rate": learning_rate,
            "lag": collector.storage.lag(segments),
            "env_seconds": collector.env_seconds,
            "act_seconds": collected - started - collector.env_seconds,
            "learn_seconds": ended - collected,
        }
        for hook in after_update:
            hook(metrics)
        started = ended


class Learner:
    """Owns the optimiser, and improves the policy from segments. It knows nothing of envs."""

    def __init__(self, policy: Policy, config: Config, minibatch_segments: int, seed: int) -> None:
        self.policy = policy
        self.config = config
        self.minibatch_segments = minibatch_segments
        self.optimizer = torch.optim.Adam(policy.parameters(), eps=1e-5, fused=True)
        self.generator = torch.Generator(policy.device).manual_seed(seed)

    def update(self, segments: Segments[NDArray[Any]], learning_rate: float) -> dict[str, float]:
        """A few epochs of clipped policy gradient. Returns the mean of each term of `losses`."""
        policy, config = self.policy, self.config
        self.optimizer.param_groups[0]["lr"] = learning_rate
        batch = segments.map(policy.tensor)

        advantages = policy.tensor(estimate_advantages(segments, config.gamma, config.gae_lambda))
        returns = advantages + batch.values
        policy.critic.rescale(returns[batch.live])
        std, mean = torch.std_mean(advantages[batch.live], correction=0)
        unexplained = std.square() / returns[batch.live].var(correction=0).clamp(min=1e-12)
        advantages = (advantages - mean) / std.clamp(min=_MIN_ADVANTAGE_STD * policy.critic.std)

        history = []
        for _ in range(config.update_epochs):
            order = torch.randperm(len(returns), generator=self.generator, device=policy.device)
            for chosen in order.split(self.minibatch_segments):
                minibatch = batch.map(torch.index_select, 0, chosen)
                terms = losses(
                    policy, minibatch, advantages[chosen], returns[chosen], config.clip_coef
                )
                loss = (
                    terms["policy_loss"]
                    + config.vf_coef * terms["value_loss"]
                    - config.ent_coef * terms["entropy"]
                )
                self.optimizer.zero_grad()
                loss.backward()
                norm = torch.nn.utils.clip_grad_norm_(
                    policy.parameters(), config.max_grad_norm, foreach=True
                )
                if not norm.isfinite():
                    raise NotFiniteError(
                        "training stopped: the loss is not finite; lower learning_rate"
                    )
                self.optimizer.step()
                history.append(torch.stack(list(terms.values())).detach())

        means = dict(zip(terms, torch.stack(history).mean(0).tolist(), strict=True))
        return means | {"explained_variance": 1 - float(unexplained)}


def estimate_advantages(
    segments: Segments[NDArray[Any]], gamma: float, gae_lambda: float
) -> NDArray[np.float32]:
    """Generalised advantage estimates, as (segments, steps):

        delta[t] = rewards[t] + gamma * next_values[t] - values[t]
        A[t] = delta[t] + gamma * gae_lambda * A[t + 1]

    The second term is left out where `dones[t]`, and at a segment's last step. A sample that is not
    live gets 0, and passes nothing back to the step before it.
    """
    live = segments.live
    rewards, values = segments.rewards * live, segments.values * live
    dones = segments.dones | ~live
    return _C.gae(rewards, values, segments.next_values * live, dones, gamma, gae_lambda)


def losses(
    policy: Policy, batch: Segments[Tensor], advantages: Tensor, returns: Tensor, clip_coef: float
) -> dict[str, Tensor]:
    """The terms of the loss, and two measures of the step's size; each a mean over live samples.

    `advantages` and `returns` are (segments, steps).
    """
    distribution, values = policy(batch.inputs, batch.state, batch.first, batch.action_mask)
    action = Action(batch.discrete.flatten(0, 1), batch.continuous.flatten(0, 1))
    live, advantages, returns = batch.live.flatten(), advantages.flatten(), returns.flatten()
    log_ratio = (distribution.log_prob(action) - batch.log_probs.flatten()) * live
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - clip_coef, 1 + clip_coef)
    samples = {
        "policy_loss": -torch.min(advantages * ratio, advantages * clipped),
        "value_loss": 0.5 * ((values - returns) / policy.critic.std).square(),
        "entropy": distribution.entropy(),
        "approx_kl": (ratio - 1 - log_ratio).detach(),
        "clip_fraction": (ratio != clipped).float(),
    }
    weights = live / live.sum()
    return {name: torch.dot(value, weights) for name, value in samples.items()}
