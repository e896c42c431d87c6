"""The interface through which the trainer acts with a policy and improves it.

torch_network.py and compiled_network.py implement it. Whatever changes a policy's weights goes
through here, which is how a compiled network knows when its packed copies are stale.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from vecenv.train.model import startup
from vecenv.train.model.cores.own import OwnCore
from vecenv.train.model.encoders import OwnEncoder, SpaceEncoder
from vecenv.train.model.policy import Decision, Policy
from vecenv.train.model.segments import Flags, Indices, Inputs, Samples, Segments
from vecenv.train.ranks.base import Ranks
from vecenv.train.ranks.sums import copy_buffers

LOSS_TERMS = ("policy_loss", "value_loss", "entropy", "approx_kl", "clip_fraction")
ADAM_BETAS, ADAM_EPSILON = (0.9, 0.999), 1e-5


class Loss(Protocol):
    """learn/loss.py has PPO's. The torch form calls it, and the compiled form has it in C."""

    coefficients: tuple[float, float, float]  # clip_coef, vf_coef and ent_coef
    module: nn.Module  # holds any weights that the loss itself learns

    def __call__(
        self, policy: Policy, samples: Samples, first_on_cpu: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]: ...


class Network(ABC):
    """`policy` holds the weights, whichever form computes with them."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy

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
        generator: torch.Generator | None,
    ) -> Decision:
        """`Policy.act`, from NumPy arrays and to them. Call it without gradients."""

    # Learning. An update calls `begin_update` and `load_minibatches`, then `gradient` and `step`
    # for each minibatch, and last `end_update`.

    def start_learning(self, loss: Loss, ranks: Ranks) -> None:
        """Call this once, before any method below."""
        self.loss, self.ranks, policy = loss, ranks, self.policy
        self.parameters = list(nn.ModuleList([policy, loss.module]).parameters())
        own = [x.module for x in policy.children() if isinstance(x, OwnEncoder | OwnCore)]
        self.own_modules = nn.ModuleList([*own, loss.module])
        config = policy.description.config
        self.awaits_first_rewards = config.value_init == "rewards" and policy.critic.untrained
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
        if policy.critic.untrained and isinstance(policy.encoder, SpaceEncoder):
            startup.follow_images(policy.encoder, segments, self.ranks)
            if policy.description.config.scale_rare_ids:
                startup.scale_rare_ids(policy.encoder, segments, self.ranks)
            policy.mark_changed()

    def rescale_values(self, mean: float, variance: float, min_std: float) -> float:
        """`ValueHead.rescale`."""
        std = self.policy.critic.rescale(mean, variance, min_std)
        self.policy.mark_changed()
        return std

    @abstractmethod
    def load_minibatches(self, samples: Samples, minibatches: Indices) -> Sequence[Any]:
        """What `gradient` takes for each row of `minibatches`, which lists its segments."""

    @abstractmethod
    def gradient(self, minibatch: Any) -> dict[str, Any]:
        """Find the loss's gradient, and return its terms. A minibatch with no segments has none.

        The terms, like the result of `step`, may be tensors, so that nothing waits for a GPU.
        """

    @abstractmethod
    def step(self, share: float, learning_rate: float, max_norm: float) -> Any:
        """Add up the ranks' gradients, weighting this rank's by `share`, and take Adam's step.

        Returns the norm of that sum, before it was scaled down to `max_norm`.
        """

    def end_update(self, segments: Segments[Any]) -> None:
        policy = self.policy
        policy.actor.bound_log_std()
        # The mean image moves only between updates, so that each sees what acting saw.
        if isinstance(policy.encoder, SpaceEncoder):
            startup.follow_images(policy.encoder, segments, self.ranks)
        copy_buffers(self.ranks, self.own_modules)
        policy.mark_changed()

    def shrink_stale_values(self, rows: int) -> float:
        """Scale the critic down if the rewards have shrunk for good. Returns the factor, usually 1.

        `rows` is how many agents it learns from, over all the ranks.
        """
        critic, gamma = self.policy.critic, self.policy.description.config.gamma
        factor = critic.rewards.shrink_factor(rows, gamma, critic.value_size)
        if factor != 1:
            critic.multiply(factor)
            self.policy.mark_changed()
        return factor

    @abstractmethod
    def optimizer_state(self) -> dict[str, Any]:
        """In the form of `torch.optim.Adam.state_dict`, so a run can resume in either form."""

    @abstractmethod
    def load_optimizer_state(self, saved: dict[str, Any]) -> None: ...
