"""The interface through which the trainer acts with a policy and improves it.

torch_network.py and compiled_network.py implement it. Whatever changes a policy's weights goes
through here, which is how a compiled network knows when its packed copies are stale.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray
from torch import Tensor, nn

from vecenv import _C
from vecenv.errors import NotFiniteError
from vecenv.train.model import startup
from vecenv.train.model.cores.own import OwnCore
from vecenv.train.model.encoders import OwnEncoder
from vecenv.train.model.heads import Randomness
from vecenv.train.model.policy import Decision, Policy
from vecenv.train.model.segments import Flags, Inputs, Minibatches, Samples, Segments
from vecenv.train.model.value_scale import ValueScale
from vecenv.train.ranks.base import Ranks
from vecenv.train.ranks.sums import copy_buffers
from vecenv.train.runtime.transfer import download

LOSS_TERMS = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction")
ADAM_BETAS, ADAM_EPSILON = (0.9, 0.999), 1e-5


class LossNotFiniteError(NotFiniteError):
    """It has no message. The caller, which may know the cause, words one."""


class Coefficients(NamedTuple):
    """All that the compiled form needs to know of a loss."""

    clip_coef: float
    vf_coef: float
    ent_coef: float
    clones: bool = False  # it is cloning's loss, and not PPO's


class Loss(Protocol):
    """learn/loss.py has both. The torch form calls one, and the compiled form has them in C."""

    coefficients: Coefficients
    terms: Sequence[str]  # the names of the five terms that it always gives
    module: nn.Module  # holds any weights that the loss itself learns

    def __call__(
        self, policy: Policy, samples: Samples, first_on_cpu: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]: ...


class Network(ABC):
    """`policy` holds the weights, whichever form computes with them."""

    def __init__(self, policy: Policy, threads: int = 1) -> None:
        self.policy = policy
        self.threads = _C.ThreadPool(threads)  # for all the work that is done in C

    # Acting

    def initial_state(self, rows: int) -> Any:
        """Recurrent state is a NumPy array on the CPU, and a tensor on any other device."""
        state = self.policy.initial_state(rows)
        return state.numpy() if state.is_cpu else state

    @abstractmethod
    def act(
        self,
        inputs: Inputs,
        state: Any,
        first: Flags,
        action_mask: Flags | None,
        randomness: Randomness,
        with_probabilities: bool = False,
    ) -> Decision:
        """`Policy.act`, from NumPy arrays and to them. Call it without gradients."""

    # Learning. An update calls `begin_update`, `rescale_values`, `take_steps` and `end_update`.

    def start_learning(self, loss: Loss, ranks: Ranks) -> None:
        """Call this once, before any method below."""
        self.loss, self.ranks, policy = loss, ranks, self.policy
        self.parameters = list(nn.ModuleList([policy, loss.module]).parameters())
        own = [x.module for x in policy.children() if isinstance(x, OwnEncoder | OwnCore)]
        self.own_modules = nn.ModuleList([*own, loss.module])
        self.value_scale = ValueScale(policy.critic)
        config = policy.description.config
        self.awaits_first_rewards = config.value_init == "rewards" and self.value_scale.is_untrained
        if self.awaits_first_rewards:
            self._predict_always(1)

    def start_critic(self, rewards: NDArray[Any], next_values: NDArray[Any]) -> float:
        """Set the critic's first value from the first steps, and return it.

        Every value until now has been 1, so multiply the stored ones by the result.
        """
        gamma = self.policy.description.config.gamma
        value = startup.first_value(rewards, next_values, gamma, self.ranks)
        self._predict_always(value)
        self.awaits_first_rewards = False
        return value

    def _predict_always(self, value: float) -> None:
        self.policy.critic.mean.fill_(value)
        self.policy.mark_changed()

    def begin_update(self, segments: Segments[Any]) -> None:
        policy = self.policy
        if self.value_scale.is_untrained:
            startup.warn_of_poor_scales(policy, segments)
            startup.follow_images(policy, segments, self.ranks)
            if policy.description.config.scale_rare_ids:
                startup.scale_rare_ids(policy, segments, self.ranks)
            policy.mark_changed()

    def rescale_values(self, mean: float, variance: float, min_std: float) -> float:
        """Set the critic's units from a batch's returns, as `ValueScale.rescale` describes."""
        std = self.value_scale.rescale(mean, variance, min_std)
        self.policy.mark_changed()
        return std

    def take_steps(
        self,
        samples: Samples,
        minibatches: Minibatches,
        shares: Sequence[float],
        learning_rate: float,
        max_norm: float,
    ) -> dict[str, float]:
        """A gradient step on each minibatch, of whose live samples this rank has `shares`.

        Returns each term of the loss, summed over the steps with those shares as weights. Only the
        fetching of these waits for a GPU.
        """
        terms, norms = [], []
        loaded = self.load_minibatches(samples, minibatches)
        for minibatch, share in zip(loaded, shares, strict=True):
            terms.append(self.gradient(minibatch if share else None))
            norms.append(self.step(share, learning_rate, max_norm))
        fetched = download(*norms, *(value for step in terms for value in step.values()))
        norms, values = fetched[: len(norms)], iter(fetched[len(norms) :])
        sums: dict[str, float] = {}
        for names_in_step, norm, share in zip(terms, norms, shares, strict=True):
            for name in names_in_step:
                value = float(next(values))
                if name not in self.loss.terms and not math.isfinite(value):
                    raise NotFiniteError(f"training stopped: extra_loss's {name!r} is not finite")
                sums[name] = sums.get(name, 0) + share * value
            if not math.isfinite(norm):
                raise LossNotFiniteError
        return sums

    @abstractmethod
    def load_minibatches(self, samples: Samples, minibatches: Minibatches) -> Sequence[Any]:
        """What `gradient` takes for each of them."""

    @abstractmethod
    def gradient(self, minibatch: Any) -> dict[str, Any]:
        """Find the loss's gradient, and return its terms. None stands for no live samples.

        The terms, like the result of `step`, may be tensors, so that nothing waits for a GPU.
        """

    def measure(self, minibatch: Any) -> dict[str, Any]:
        """The loss's terms, for samples that are not learnt from."""
        return self.gradient(minibatch)

    @abstractmethod
    def step(self, share: float, learning_rate: float, max_norm: float) -> Any:
        """Add up the ranks' gradients, weighting this rank's by `share`, and take Adam's step.

        Returns the norm of that sum, before it was scaled down to `max_norm`.
        """

    def end_update(self, segments: Segments[Any]) -> None:
        policy = self.policy
        policy.actor.bound_log_std()
        # The mean image moves only between updates, so that each sees what acting saw.
        startup.follow_images(policy, segments, self.ranks)
        copy_buffers(self.ranks, self.own_modules)
        policy.mark_changed()

    def shrink_stale_values(self, rows: int) -> float:
        """Scale the critic down if the rewards have shrunk for good. Returns the factor, usually 1.

        `rows` is how many agents it learns from, over all the ranks.
        """
        scale, gamma = self.value_scale, self.policy.description.config.gamma
        factor = scale.rewards.shrink_factor(rows, gamma, scale.value_size)
        if factor != 1:
            scale.multiply(factor)
            self.policy.mark_changed()
        return factor

    @abstractmethod
    def optimizer_state(self) -> dict[str, Any]:
        """In the form of `torch.optim.Adam.state_dict`, so a run can resume in either form."""

    @abstractmethod
    def load_optimizer_state(self, saved: dict[str, Any]) -> None: ...
