"""Recurrent PPO, in the order it runs: collect segments, estimate advantages, update."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from vecenv import _C
from vecenv.config.settings import Config
from vecenv.errors import NotFiniteError
from vecenv.train.collect.actor import Indices
from vecenv.train.collect.collector import Collector
from vecenv.train.collect.exploration import Exploration
from vecenv.train.collect.storage import SampleCounts, Segments
from vecenv.train.collect.turns import TurnCollector
from vecenv.train.learn.adam import CompiledAdam
from vecenv.train.learn.extra_loss import ExtraLoss
from vecenv.train.metrics.infos import as_metrics
from vecenv.train.metrics.progress import Progress
from vecenv.train.model.compiled_network import CompiledNetwork
from vecenv.train.model.cores.own import OwnCore
from vecenv.train.model.encoders import OwnEncoder
from vecenv.train.model.heads import Action
from vecenv.train.model.policy import Policy
from vecenv.train.model.reward_scale import RewardSizes
from vecenv.train.ranks.base import ALONE, Ranks
from vecenv.train.ranks.sums import copy_buffers, pooled, sum_gradients
from vecenv.train.runtime.transfer import download, upload

Metrics = dict[str, Any]
Floats = NDArray[np.float32]

# Advantages are divided by their standard deviation, but by no less than this share of the returns'
# own. While rewards are rare theirs is only the critic's noise, and magnifying it ends exploration.
_MIN_ADVANTAGE_STD = 0.3
_MIN_RETURN_STD = 0.1  # in typical rewards
_ADAM_EPSILON = 1e-5
LOSS_TERMS = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction")
METRICS = frozenset(
    (
        *("update", "step", "seconds", "sps", "episodes", "episode_return", "recent_return"),
        *("episode_length", *LOSS_TERMS, "explained_variance", "learning_rate", "lag"),
        *("env_seconds", "act_seconds", "learn_seconds"),
    )
)
# These came after release 2, so a user's own metric may have such a name, and then replaces ours.
BOOKKEEPING = frozenset((*SampleCounts._fields, "dropped_share", "ranks"))


def loop(
    config: Config,
    collector: Collector | TurnCollector,
    progress: Progress,
    learners: Mapping[str, "Learner"],
    before_update: Callable[[list[SampleCounts]], list[SampleCounts]],
    after_update: Callable[[Metrics], bool],
) -> None:
    """Train until `total_timesteps`, or until `after_update`, which runs every hook, says so.

    Each team has a learner. A run without teams has one team, whose name is empty. `progress` is
    that of all the ranks, once `before_update` has run. It is given this rank's counts of samples,
    and returns every rank's.
    """
    recorders = collector.recorders
    ranks = next(iter(learners.values())).ranks.count
    learning_rows = collector.envs.num_envs if config.self_play else collector.envs.num_agents
    explorations = {team: Exploration(config, own.storage) for team, own in recorders.items()}
    started = time.perf_counter()
    while progress.step < config.total_timesteps:
        first_step = progress.step
        done = first_step / config.total_timesteps
        learning_rate = config.learning_rate * (1 - done if config.anneal_lr else 1)

        collecting = time.perf_counter()
        batches = collector.collect()
        for team, segments in batches.items():
            explorations[team].reward(segments, done)
        collected = time.perf_counter()

        counts = before_update(
            [own.storage.count_samples(batches.get(team)) for team, own in recorders.items()]
        )
        loss_terms = {}
        for team, segments in batches.items():
            try:
                loss_terms[team] = learners[team].update(segments, learning_rate)
            except _NotFiniteLossError:
                raise recorders[team].loss_not_finite(segments) from None
            own_rows = len(recorders[team].unmoved) // (2 if config.self_play else 1)
            recorders[team].shrink_stale_values(ranks * own_rows)
        ended = time.perf_counter()

        progress.finish_update(ranks * learning_rows)
        progress.seconds += ended - started
        metrics = {
            "update": progress.update,
            "step": progress.step,
            "seconds": progress.seconds,
            "sps": (progress.step - first_step) / (ended - started),
            "episodes": progress.episodes,
            "episode_return": progress.episode_return,
            "recent_return": progress.recent_return,
            "episode_length": progress.episode_length,
            **as_metrics(progress.recent_infos, config.log_infos),
            **{f"return/{team}": progress.team_return(team) for team in config.teams},
            **_sample_metrics(counts),
            "ranks": ranks,
            **(_over_teams(loss_terms) if config.teams else loss_terms[""]),
            "learning_rate": learning_rate,
            "lag": max(recorders[team].storage.lag(x) for team, x in batches.items()),
            "env_seconds": collector.env_seconds,
            "act_seconds": collected - collecting - collector.env_seconds,
            "learn_seconds": ended - collected,
        }
        if after_update(metrics):
            return
        started = ended


def _sample_metrics(counts: Sequence[SampleCounts]) -> Metrics:
    total = SampleCounts._make(sum(column) for column in zip(*counts, strict=True))
    dropped = total.dropped_stale + total.dropped_lost
    return total._asdict() | {"dropped_share": dropped / (dropped + total.samples)}


def _over_teams(terms: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Each term's mean over the teams that were updated, and each team's own as TERM/TEAM."""
    names = dict.fromkeys(name for own in terms.values() for name in own)
    means = {name: sum(own.get(name, 0) for own in terms.values()) / len(terms) for name in names}
    return means | {f"{name}/{team}": x for team, own in terms.items() for name, x in own.items()}


class Learner:
    """Owns the optimiser, and improves the policy from segments. It knows nothing of envs.

    With several ranks, a minibatch is one from each. Every statistic and gradient is then over all
    their samples, so each rank takes the step that one learner would.
    """

    def __init__(
        self,
        policy: Policy,
        config: Config,
        minibatch_segments: int,
        seed: int,
        compiled: CompiledNetwork | None = None,
        extra_loss: ExtraLoss | None = None,
        ranks: Ranks = ALONE,
        check_batch: Callable[[Segments[Any]], None] | None = None,
    ) -> None:
        """`check_batch` raises if a batch would not fit in memory."""
        self.policy, self.ranks, self.check_batch = policy, ranks, check_batch
        self.config = config
        self.minibatch_segments = minibatch_segments
        self.extra_loss = extra_loss
        self.parameters = [*policy.parameters(), *(extra_loss.parameters() if extra_loss else ())]
        self.optimizer = (
            CompiledAdam(compiled, _ADAM_EPSILON)
            if compiled
            else torch.optim.Adam(self.parameters, eps=_ADAM_EPSILON, fused=True)
        )
        self.generator = torch.Generator().manual_seed(seed)
        modules = [x.module for x in policy.children() if isinstance(x, OwnEncoder | OwnCore)]
        self.own_modules = nn.ModuleList(modules + ([extra_loss.module] if extra_loss else []))

    def state_dict(self) -> dict[str, Any]:
        """What resuming needs, beside the policy."""
        extra = {"extra_loss": self.extra_loss.module.state_dict()} if self.extra_loss else {}
        return {"optimizer": self.optimizer.state_dict(), **extra}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """A run may gain or lose its extra loss. That module's weights then start afresh."""
        own = len(list(self.policy.parameters()))
        state, (group,) = saved["optimizer"]["state"], saved["optimizer"]["param_groups"]
        if self.extra_loss and saved.get("extra_loss"):
            self.extra_loss.load(saved["extra_loss"])
        else:
            state = {index: moments for index, moments in state.items() if index < own}
        for index, moments in state.items():
            if not moments["step"] >= 0:
                raise ValueError(f"the optimizer's step for weight {index} is damaged")
            for name in ("exp_avg", "exp_avg_sq"):
                fits = moments[name].shape == self.parameters[index].shape
                if not (fits and moments[name].isfinite().all()):
                    raise ValueError(f"the optimizer's {name} for weight {index} is damaged")
        groups = [group | {"params": list(range(len(self.parameters)))}]
        self.optimizer.load_state_dict({"state": state, "param_groups": groups})

    @np.errstate(all="ignore")  # what is not finite is reported once it reaches the gradient
    def update(self, segments: Segments[Any], learning_rate: float) -> dict[str, float]:
        """A few epochs of clipped policy gradient. Returns the mean of each term of `losses`.

        A rank that has no segments still takes the others' steps.
        """
        config, critic, ranks, live = self.config, self.policy.critic, self.ranks, segments.live
        if critic.untrained:  # afterwards only between updates, so that each sees what acting saw
            self.policy.follow_images(segments.inputs, live, ranks)
            if config.scale_rare_ids:
                self.policy.scale_rare_ids(segments.inputs, live, ranks)
        advantages = estimate_advantages(segments, config.gamma, config.gae_lambda)
        returns = advantages + segments.values
        sizes = RewardSizes.of(segments.rewards[live])
        if sizes.largest > (limit := critic.rewards.limit(sizes)):  # RewardScale says why
            # A bonus is meant to be small, and to steer the policy between rare rewards.
            if not (config.exploration_bonus or config.episodic_bonus):
                critic.rewards.warn_of_far_outlier(sizes)
            tamed = replace(segments, rewards=segments.rewards.clip(-limit, limit))
            returns = estimate_advantages(tamed, config.gamma, config.gae_lambda) + segments.values
            sizes = RewardSizes.of(tamed.rewards[live])
        minibatches = self._minibatches(len(live))
        own = _statistics(segments, advantages, returns, sizes, minibatches) if len(live) else None
        every = [statistics for statistics in ranks.gather(own) if statistics]

        count, return_mean, return_variance = pooled([x.returns for x in every])
        episodes = sum(x.episodes for x in every)
        critic.rewards.add(RewardSizes.joined([x.rewards for x in every]), int(count), episodes)
        min_std = config.min_return_std or _MIN_RETURN_STD * critic.rewards.typical
        return_std = critic.rescale(return_mean, return_variance, min_std)
        _, mean, variance = pooled([x.advantages for x in every])
        advantages -= mean
        advantages /= max(math.sqrt(variance), _MIN_ADVANTAGE_STD * return_std)

        # This rank's share of each minibatch's live samples.
        totals = sum(x.sizes for x in every)
        shares = (own.sizes / totals).tolist() if own else [0.0] * len(every[0].sizes)
        self.optimizer.param_groups[0]["lr"] = learning_rate
        compiled = isinstance(self.optimizer, CompiledAdam)
        steps = self._compiled_steps if compiled else self._torch_steps
        minibatches = minibatches.reshape(len(shares), minibatches.size // len(shares))
        if self.check_batch:
            self.check_batch(segments)
        history = steps(segments, advantages, returns, minibatches, shares)
        sums: dict[str, float] = {}
        for terms, share in zip(history, shares, strict=True):
            for name, value in terms.items():
                sums[name] = sums.get(name, 0) + share * value
        self.policy.actor.bound_log_std()
        self.policy.follow_images(segments.inputs, live, ranks)
        copy_buffers(ranks, self.own_modules)

        by_rank = ranks.gather(sums)
        names = dict.fromkeys(name for terms in by_rank for name in terms)
        means = {name: sum(x.get(name, 0) for x in by_rank) / len(shares) for name in names}
        unexplained = variance / max(return_variance, 1e-10 * min_std**2)
        return means | {"explained_variance": 1 - unexplained}

    def _minibatches(self, count: int) -> Indices:
        """The segments of each gradient step, as (steps, segments)."""
        epochs = range(self.config.update_epochs)
        orders = [torch.randperm(count, generator=self.generator).numpy() for _ in epochs]
        return np.concatenate(orders).reshape(-1, self.minibatch_segments)

    def _torch_steps(
        self,
        segments: Segments[Any],
        advantages: Floats,
        returns: Floats,
        minibatches: Indices,
        shares: list[float],
    ) -> Iterator[dict[str, float]]:
        """Take a gradient step on each minibatch, and yield the loss terms of each.

        Those are read together at the end, so that nothing before that waits for a GPU.
        """
        policy, config, optimizer = self.policy, self.config, self.optimizer
        assert isinstance(optimizer, torch.optim.Adam)
        arrays = (minibatches, advantages, returns, *segments.arrays())
        orders, all_advantages, all_returns, *fields = upload(policy.device, *arrays)
        batch = segments.with_arrays(fields)
        foreach = policy.device.type != "mps"  # which has no such kernels
        names, found = [], []
        for on_cpu, chosen, share in zip(minibatches, orders, shares, strict=True):
            optimizer.zero_grad()
            terms = {}
            if share:
                minibatch = batch.map(torch.index_select, 0, chosen)
                aims = all_advantages[chosen], all_returns[chosen]
                first = torch.from_numpy(segments.first[on_cpu])
                terms = losses(policy, minibatch, *aims, config.clip_coef, self.extra_loss, first)
                loss = (
                    terms["policy_loss"]
                    + config.vf_coef * terms["value_loss"]
                    - config.ent_coef * terms["entropy"]
                    + sum(term for name, term in terms.items() if name not in LOSS_TERMS)
                )
                loss.backward()
            sum_gradients(self.ranks, self.parameters, share)
            norm = nn.utils.clip_grad_norm_(self.parameters, config.max_grad_norm, foreach=foreach)
            optimizer.step()
            names.append(list(terms))
            found.append(torch.stack([norm, *terms.values()]).detach())
        for own, values in zip(names, download(*found), strict=True):
            size, *numbers = values.tolist()
            means = dict(zip(own, numbers, strict=True))
            wrong = [x for x in own if x not in LOSS_TERMS and not math.isfinite(means[x])]
            _require_finite(size, wrong)
            yield means

    def _compiled_steps(
        self,
        segments: Segments[Any],
        advantages: Floats,
        returns: Floats,
        minibatches: Indices,
        shares: list[float],
    ) -> Iterator[dict[str, float]]:
        """`_torch_steps`, in C."""
        config, optimizer, s = self.config, self.optimizer, segments
        assert isinstance(optimizer, CompiledAdam)
        network = optimizer.network
        network.load()  # the value head has been rescaled
        observed = (tuple(s.inputs), s.state, s.first, s.live, s.action_mask)
        acted = (s.discrete, s.continuous, s.log_probs, advantages, returns)
        gradient = torch.from_numpy(network.gradient)
        coefficients = (config.clip_coef, config.vf_coef, config.ent_coef)
        for chosen, share in zip(minibatches, shares, strict=True):
            terms: tuple[float, ...] = ()
            if share:
                terms, norm = network.kernel.gradient(*observed, *acted, chosen, *coefficients)
            if self.ranks.count > 1:
                self.ranks.sum(gradient, share)
                norm = network.kernel.gradient_norm()
            _require_finite(norm)
            optimizer.step(norm, config.max_grad_norm)
            yield dict(zip(LOSS_TERMS, terms, strict=False))


class _Statistics(NamedTuple):
    """Of one rank's live samples."""

    returns: tuple[int, float, float]  # count, mean and variance
    advantages: tuple[int, float, float]
    rewards: RewardSizes
    episodes: int  # that ended
    sizes: Indices  # of each minibatch


def _statistics(
    segments: Segments[Any],
    advantages: Floats,
    returns: Floats,
    rewards: RewardSizes,
    minibatches: Indices,
) -> _Statistics:
    live = segments.live
    counts = np.count_nonzero(live, 1)
    return _Statistics(
        (int(counts.sum()), *_C.mean_and_variance(returns, live)),
        (int(counts.sum()), *_C.mean_and_variance(advantages, live)),
        rewards,
        int(np.count_nonzero(segments.dones & live)),
        counts[minibatches].sum(1),
    )


def _require_finite(gradient_norm: float, wrong_extra_terms: Sequence[str] = ()) -> None:
    if wrong_extra_terms:
        raise NotFiniteError(
            f"training stopped: extra_loss's {wrong_extra_terms[0]!r} is not finite"
        )
    if not math.isfinite(gradient_norm):
        raise _NotFiniteLossError


class _NotFiniteLossError(NotFiniteError):
    """The collector may know why."""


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


def losses(
    policy: Policy,
    batch: Segments[Tensor],
    advantages: Tensor,
    returns: Tensor,
    clip_coef: float,
    extra_loss: ExtraLoss | None = None,
    first_on_cpu: Tensor | None = None,
) -> dict[str, Tensor]:
    """The terms of the loss, and two measures of the step's size; each a mean over live samples.

    `advantages` and `returns` are (segments, steps).
    """
    forward = policy(batch.inputs, batch.state, batch.first, batch.action_mask, first_on_cpu)
    extra = extra_loss(batch, advantages, returns, forward) if extra_loss else {}
    distribution, values = forward.distribution, forward.values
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
    return {name: torch.dot(value, weights) for name, value in samples.items()} | extra
