"""Recurrent PPO, in the order it runs: collect, advantages, update."""

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vecenv import _C
from vecenv.config.settings import Config
from vecenv.engine.vec_env import VecEnv
from vecenv.errors import VecEnvError
from vecenv.rows.batch import Batch
from vecenv.train.model.features import BadObservationError
from vecenv.train.model.heads import Action
from vecenv.train.model.policy import Policy
from vecenv.train.storage import Segments, Storage

RECENT_EPISODES = 200
# Advantages are scaled by their spread, but by no less than this share of the returns' own. While
# rewards are rare the spread is only the critic's noise, and magnifying it ends exploration.
_SMALLEST_SPREAD = 0.3


class NotFiniteError(VecEnvError, FloatingPointError):
    """An env or the loss gave a value that cannot be learnt from."""


@dataclass
class Progress:
    step: int = 0
    update: int = 0
    seconds: float = 0.0
    episodes: int = 0
    returns: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT_EPISODES))
    lengths: deque[int] = field(default_factory=lambda: deque(maxlen=RECENT_EPISODES))
    env_seconds: float = 0.0  # spent waiting for the envs in the last collection


@torch.inference_mode()
def collect(
    envs: VecEnv, policy: Policy, storage: Storage, generator: torch.Generator, progress: Progress
) -> Iterator[Segments[NDArray[Any]]]:
    """Act in `envs`, whose reset is on its way, and yield each batch of segments as it fills.

    A Batch is still read after its actions are sent, so `envs` must return copies.
    """
    states = policy.lstm.initial_state(envs.num_agents)
    agents_per_env = envs.num_agents // envs.num_envs
    started = time.perf_counter()
    while True:
        batch = envs.recv()
        progress.env_seconds += time.perf_counter() - started
        ids = policy.tensor(batch.ids)
        cut_short = batch.truncated & ~batch.terminated  # termination wins when both are set
        inputs, final_inputs = read_inputs(policy, batch, cut_short, agents_per_env)
        state = states[ids]

        # The value of what followed the last action. After a truncation that is the final
        # observation, seen with the memory of the episode that it ended.
        next_values = np.zeros(len(ids), np.float32)
        if final_inputs:
            _, final_values, _ = policy.step(final_inputs, state[policy.tensor(cut_short)])
            next_values[cut_short] = final_values.cpu().numpy()
        if batch.first.any():
            state[policy.tensor(batch.first)] = 0
        distribution, values, next_state = policy.step(inputs, state, batch.action_mask)
        dones = batch.terminated | batch.truncated
        next_values = np.where(dones, next_values, values.cpu().numpy())
        storage.add_outcomes(batch.ids, batch.rewards, dones, next_values, lost=batch.restarted)
        count_episodes(progress, batch, dones & ~batch.restarted)

        while storage.has_batch():
            yield storage.take()
            # The policy has changed. Acting with the new one leaves a synchronous run no lag.
            distribution, values, next_state = policy.step(inputs, state, batch.action_mask)

        action = distribution.sample(generator)
        discrete, continuous = action.discrete.cpu().numpy(), action.continuous.cpu().numpy()
        started = time.perf_counter()
        envs.send(
            policy.actor.for_env(discrete, continuous)
        )  # first, so that the envs work meanwhile
        storage.add_actions(
            batch.ids,
            inputs,
            state.cpu().numpy(),
            first=batch.first,
            live=batch.mask,
            action_mask=True if batch.action_mask is None else batch.action_mask,
            discrete=discrete,
            continuous=continuous,
            log_probs=distribution.log_prob(action).cpu().numpy(),
            values=values.cpu().numpy(),
        )
        states[ids] = next_state
        progress.step += int(np.count_nonzero(batch.mask))


def read_inputs(
    policy: Policy, batch: Batch, cut_short: NDArray[np.bool_], agents_per_env: int
) -> tuple[list[NDArray[Any]], list[NDArray[Any]]]:
    """The network's inputs for `obs`, and for `final_obs` where the episode was `cut_short`."""
    ids, final_inputs = batch.ids, []
    try:
        if not (finite := np.isfinite(batch.rewards)).all():
            raise BadObservationError(f"the reward is {batch.rewards[~finite][0]}", ~finite)
        inputs = policy.features(batch.obs, batch.mask, learn=True)
        if cut_short.any():
            ids = ids[cut_short]
            final_inputs = policy.features(batch.final_obs[cut_short], cut_short[cut_short])
    except BadObservationError as error:
        env = ids[error.position] // agents_per_env
        raise NotFiniteError(f"training stopped: in env {env}, {error}") from None
    return inputs, final_inputs


def count_episodes(progress: Progress, batch: Batch, ended: NDArray[np.bool_]) -> None:
    if count := int(np.count_nonzero(ended)):
        progress.episodes += count
        progress.returns.extend(batch.episode_returns[ended].tolist())
        progress.lengths.extend(batch.episode_lengths[ended].tolist())


def advantages(
    segments: Segments[NDArray[Any]], gamma: float, gae_lambda: float
) -> NDArray[np.float32]:
    """Generalised advantage estimates, as (segments, steps):

        delta[t] = rewards[t] + gamma * next_values[t] - values[t]
        A[t] = delta[t] + gamma * gae_lambda * A[t + 1], less that term at an end or the last step

    A sample that is not live gets 0, and passes nothing back to the step before it.
    """
    live = segments.live
    known = (array * live for array in (segments.rewards, segments.values, segments.next_values))
    rewards, values, next_values = known
    return _C.gae(rewards, values, next_values, segments.dones | ~live, gamma, gae_lambda)


def update(
    policy: Policy,
    optimizer: torch.optim.Optimizer,
    segments: Segments[NDArray[Any]],
    minibatch: int,
    config: Config,
    generator: torch.Generator,
) -> dict[str, float]:
    """A few epochs of clipped policy gradient, over minibatches of `minibatch` whole segments."""
    batch = segments.map(policy.tensor)
    advantage = policy.tensor(advantages(segments, config.gamma, config.gae_lambda))
    returns = advantage + batch.values
    policy.critic.rescale(returns[batch.live])
    spread, centre = torch.std_mean(advantage[batch.live], correction=0)
    unexplained = spread.square() / returns[batch.live].var(correction=0).clamp(min=1e-12)
    advantage = (advantage - centre) / spread.clamp(min=_SMALLEST_SPREAD * policy.critic.std)

    history = []
    for _ in range(config.update_epochs):
        order = torch.randperm(len(returns), generator=generator, device=policy.device)
        for chosen in order.split(minibatch):
            part = batch.map(lambda array, chosen=chosen: array.index_select(0, chosen))  # type: ignore[misc]
            terms = losses(
                policy, part, advantage[chosen].flatten(), returns[chosen].flatten(), config
            )
            loss = (
                terms["policy_loss"]
                + config.vf_coef * terms["value_loss"]
                - config.ent_coef * terms["entropy"]
            )
            optimizer.zero_grad()
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(
                policy.parameters(), config.max_grad_norm, foreach=True
            )
            if not norm.isfinite():
                raise NotFiniteError(
                    "training stopped: the loss is not finite; lower learning_rate"
                )
            optimizer.step()
            history.append(torch.stack(list(terms.values())).detach())
    means = dict(zip(terms, torch.stack(history).mean(0).tolist(), strict=True))
    return means | {"explained_variance": 1 - float(unexplained)}


def losses(
    policy: Policy, part: Segments[Tensor], advantage: Tensor, returns: Tensor, config: Config
) -> dict[str, Tensor]:
    """The terms of the loss, and two gauges of the step's size; each a mean over live samples."""
    distribution, values = policy(part.inputs, part.state, part.first, part.action_mask)
    log_probs = distribution.log_prob(
        Action(part.discrete.flatten(0, 1), part.continuous.flatten(0, 1))
    )
    live = part.live.flatten()
    log_ratio = (log_probs - part.log_probs.flatten()) * live
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - config.clip_coef, 1 + config.clip_coef)
    samples = {
        "policy_loss": -torch.min(advantage * ratio, advantage * clipped),
        "value_loss": 0.5 * ((values - returns) / policy.critic.std).square(),
        "entropy": distribution.entropy(),
        "approx_kl": (ratio - 1 - log_ratio).detach(),
        "clip_fraction": (ratio != clipped).float(),
    }
    weights = live / live.sum()
    return {name: torch.dot(value, weights) for name, value in samples.items()}
