"""The losses of PPO and of cloning, in torch. csrc/train/network/heads.c has the same in C."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from vecenv.config.settings import Config
from vecenv.train.learn.extra_loss import ExtraLoss
from vecenv.train.model.heads import Action
from vecenv.train.model.network import LOSS_TERMS, Coefficients
from vecenv.train.model.policy import Policy
from vecenv.train.model.segments import Samples


class PPOLoss:
    terms: Sequence[str] = LOSS_TERMS

    def __init__(self, config: Config, extra: ExtraLoss | None = None) -> None:
        self.coefficients = Coefficients(config.clip_coef, config.vf_coef, config.ent_coef)
        self.extra = extra
        self.module = extra.module if extra else nn.Module()

    def __call__(
        self, policy: Policy, samples: Samples, first_on_cpu: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and its terms with two measures of the step's size. Only live samples count."""
        batch, (clip_coef, vf_coef, ent_coef, _) = samples.segments, self.coefficients
        forward = policy(batch.inputs, batch.state, batch.first, batch.action_mask, first_on_cpu)
        extra = self.extra(samples, forward) if self.extra else {}
        distribution, live = forward.distribution, batch.live.flatten()
        advantages, returns = samples.advantages.flatten(), samples.returns.flatten()
        action = Action(batch.discrete.flatten(0, 1), batch.continuous.flatten(0, 1))
        log_ratio = (distribution.log_prob(action) - batch.log_probs.flatten()) * live
        ratio = log_ratio.exp()
        clipped = ratio.clamp(1 - clip_coef, 1 + clip_coef)
        by_sample = {
            "policy_loss": -torch.min(advantages * ratio, advantages * clipped),
            "value_loss": 0.5 * ((forward.values - returns) / policy.critic.std).square(),
            "entropy": distribution.entropy(),
            "approx_kl": (ratio - 1 - log_ratio).detach(),
            "clip_fraction": (ratio != clipped).float(),
        }
        terms = _means(by_sample, live)
        loss = terms["policy_loss"] + vf_coef * terms["value_loss"] - ent_coef * terms["entropy"]
        return loss + sum(extra.values()), terms | extra


class CloningLoss:
    """The negative log-likelihood of the demonstrated actions, and the critic's usual loss."""

    terms: Sequence[str] = ("loss", "value_loss", "entropy", "action_error", "accuracy")

    def __init__(self, vf_coef: float) -> None:
        self.coefficients = Coefficients(clip_coef=0.0, vf_coef=vf_coef, ent_coef=0.0, clones=True)
        self.module = nn.Module()

    def __call__(
        self, policy: Policy, samples: Samples, first_on_cpu: Tensor | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        batch = samples.segments
        forward = policy(batch.inputs, batch.state, batch.first, batch.action_mask, first_on_cpu)
        distribution, returns = forward.distribution, samples.returns.flatten()
        action = Action(batch.discrete.flatten(0, 1), batch.continuous.flatten(0, 1))
        likeliest = distribution.sample(None)
        errors = (likeliest.continuous - action.continuous).detach().abs()
        by_sample = {
            "loss": -distribution.log_prob(action),
            "value_loss": 0.5 * ((forward.values - returns) / policy.critic.std).square(),
            "entropy": distribution.entropy(),
            "action_error": errors.sum(1) / max(1, errors.shape[1]),
            "accuracy": (likeliest.discrete == action.discrete).all(1).float(),
        }
        terms = _means(by_sample, batch.live.flatten())
        return terms["loss"] + self.coefficients.vf_coef * terms["value_loss"], terms


def _means(by_sample: dict[str, Tensor], live: Tensor) -> dict[str, Tensor]:
    weights = live / live.sum()
    return {name: torch.dot(value, weights) for name, value in by_sample.items()}
