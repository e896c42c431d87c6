"""The Network that runs a policy's own torch modules, on any device."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vecenv.train.model.network import ADAM_BETAS, ADAM_EPSILON, Loss, Network
from vecenv.train.model.policy import Decision
from vecenv.train.model.segments import Flags, Indices, Inputs, Samples
from vecenv.train.ranks.base import Ranks
from vecenv.train.ranks.sums import sum_gradients
from vecenv.train.runtime.transfer import download, upload


class _Minibatch(NamedTuple):
    samples: Samples  # all of the update's, on the device
    chosen: Tensor  # this minibatch's segments
    first_on_cpu: Tensor


class TorchNetwork(Network):
    def act(
        self,
        inputs: Inputs,
        state: Any,
        first: Flags,
        action_mask: Flags | None,
        generator: torch.Generator | None,
    ) -> Decision:
        arrays = (state, first if first.any() else None, action_mask, *inputs)
        state, starts, mask, *parts = upload(self.policy.device, *arrays)
        x = self.policy.act(parts, state, starts, mask, generator)
        discrete, continuous, log_probs, values = download(
            x.discrete, x.continuous, x.log_probs, x.values
        )
        next_state = x.next_state.numpy() if x.next_state.is_cpu else x.next_state
        return Decision(discrete, continuous, log_probs, values, next_state)

    def start_learning(self, loss: Loss, ranks: Ranks) -> None:
        super().start_learning(loss, ranks)
        self.optimizer = torch.optim.Adam(
            self.parameters, betas=ADAM_BETAS, eps=ADAM_EPSILON, fused=True
        )

    def load_minibatches(self, samples: Samples, minibatches: Indices) -> list[_Minibatch]:
        segments = samples.segments
        arrays = (minibatches, samples.advantages, samples.returns, *segments.arrays())
        orders, advantages, returns, *fields = upload(self.policy.device, *arrays)
        on_device = Samples(segments.with_arrays(fields), advantages, returns)
        return [
            _Minibatch(on_device, chosen, torch.from_numpy(segments.first[on_cpu]))
            for on_cpu, chosen in zip(minibatches, orders, strict=True)
        ]

    def gradient(self, minibatch: _Minibatch) -> dict[str, Tensor]:
        (segments, advantages, returns), chosen, first_on_cpu = minibatch
        self.optimizer.zero_grad()
        if not len(chosen):
            return {}
        segments = segments.map(torch.index_select, 0, chosen)
        samples = Samples(segments, advantages[chosen], returns[chosen])
        loss, terms = self.loss(self.policy, samples, first_on_cpu)
        loss.backward()
        return dict(zip(terms, torch.stack(list(terms.values())).detach(), strict=True))

    def step(self, share: float, learning_rate: float, max_norm: float) -> Tensor:
        sum_gradients(self.ranks, self.parameters, share)
        foreach = self.policy.device.type != "mps"  # which has no such kernels
        norm = nn.utils.clip_grad_norm_(self.parameters, max_norm, foreach=foreach)
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()
        self.policy.mark_changed()
        return norm

    def optimizer_state(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_optimizer_state(self, saved: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(saved)


class EvalModeNetwork(TorchNetwork):
    """It acts without dropout or batch statistics, even on a policy that is in training."""

    def act(self, *arguments: Any) -> Decision:
        own = self.policy.training and self.policy.description.has_own_modules
        in_training = [module for module in self.policy.modules() if module.training] if own else []
        try:
            for module in in_training:
                module.training = False
            return super().act(*arguments)
        finally:
            for module in in_training:
                module.training = True
