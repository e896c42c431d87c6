"""The Network that runs a policy's own torch modules, on any device."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vecenv.train.model.heads import Randomness
from vecenv.train.model.network import ADAM_BETAS, ADAM_EPSILON, Loss, Network
from vecenv.train.model.policy import Decision, Policy
from vecenv.train.model.segments import Flags, Inputs, Minibatches, Samples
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
        randomness: Randomness,
        with_probabilities: bool = False,
    ) -> Decision:
        arrays = (state, first if first.any() else None, action_mask, *inputs)
        state, starts, mask, *parts = upload(self.policy.device, *arrays)
        x = self.policy.act(parts, state, starts, mask, randomness, with_probabilities)
        discrete, continuous, log_probs, values = download(
            x.discrete, x.continuous, x.log_probs, x.values
        )
        next_state = x.next_state.numpy() if x.next_state.is_cpu else x.next_state
        probabilities = download(x.probabilities)[0] if with_probabilities else None
        return Decision(discrete, continuous, log_probs, values, next_state, probabilities)

    def start_learning(self, loss: Loss, ranks: Ranks) -> None:
        super().start_learning(loss, ranks)
        self.optimizer = torch.optim.Adam(
            self.parameters, betas=ADAM_BETAS, eps=ADAM_EPSILON, fused=True
        )

    def load_minibatches(self, samples: Samples, minibatches: Minibatches) -> list[_Minibatch]:
        segments, first = samples.segments, samples.segments.first
        arrays = (minibatches.members, samples.advantages, samples.returns, *segments.arrays())
        orders, advantages, returns, *fields = upload(self.policy.device, *arrays)
        on_device = Samples(segments.with_arrays(fields), advantages, returns)
        if minibatches.by_sample:
            on_device, first = _as_segments_of_one_step(on_device), first.reshape(-1, 1)
        return [
            _Minibatch(on_device, chosen, torch.from_numpy(first[on_cpu]))
            for on_cpu, chosen in zip(minibatches.members, orders, strict=True)
        ]

    def gradient(self, minibatch: _Minibatch | None) -> dict[str, Tensor]:
        self.optimizer.zero_grad()
        if minibatch is None:
            return {}
        loss, terms = self._loss_of(minibatch)
        loss.backward()
        return dict(zip(terms, torch.stack(list(terms.values())).detach(), strict=True))

    @torch.no_grad()
    def measure(self, minibatch: _Minibatch) -> dict[str, Tensor]:
        with _in_eval_mode(self.policy):
            return self._loss_of(minibatch)[1]

    def _loss_of(self, minibatch: _Minibatch) -> tuple[Tensor, dict[str, Tensor]]:
        (segments, advantages, returns), chosen, first_on_cpu = minibatch
        segments = segments.map(torch.index_select, 0, chosen)
        samples = Samples(segments, advantages[chosen], returns[chosen])
        return self.loss(self.policy, samples, first_on_cpu)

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


def _as_segments_of_one_step(samples: Samples) -> Samples:
    """For a network with no memory, whose recurrent state is empty."""

    def split(array: Tensor) -> Tensor:
        return array.flatten(0, 1).unsqueeze(1)

    s = samples.segments
    shape = s.live.shape
    state = s.state.new_zeros(*shape, *s.state.shape[1:])
    steps = replace(s, state=state, rows=s.rows[:, None].expand(shape)).map(split)
    steps = replace(steps, state=steps.state.squeeze(1), rows=steps.rows.squeeze(1))
    return Samples(steps, split(samples.advantages), split(samples.returns))


class EvalModeNetwork(TorchNetwork):
    """It acts without gradients, dropout or batch statistics, even on a policy in training."""

    @torch.no_grad()
    def act(self, *arguments: Any) -> Decision:
        with _in_eval_mode(self.policy):
            return super().act(*arguments)


@contextlib.contextmanager
def _in_eval_mode(policy: Policy) -> Iterator[None]:
    in_training = []
    if policy.training and policy.description.has_own_modules:  # no built-in layer has modes
        in_training = [module for module in policy.modules() if module.training]
    try:
        for module in in_training:
            module.training = False
        yield
    finally:
        for module in in_training:
            module.training = True
