"""What --feed adds to the network's inputs: a row's previous action, and the reward for it.

These inputs follow the observation's, and are stored like them. description.py has their sizes.
At an episode's start they are all zero.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from vecenv import _C
from vecenv.errors import NotFiniteError
from vecenv.train.model.decoding import ActionDecoder
from vecenv.train.model.description import Description, FedInput, Table
from vecenv.train.model.encoders import Embedded
from vecenv.train.model.reward_scale import OUTLIER, RewardSizes
from vecenv.train.model.segments import Flags, Floats, Indices, Inputs
from vecenv.train.ranks.base import Ranks

MOST_FED_REWARD = 20  # the asinh of some 240 million units; csrc/train/collect/feed.c has it too
_FIRST_EFFECT = 0.7  # the standard deviation that each input at first adds to the encoder's sum


class RewardUnit(nn.Module):
    """The mean size of a run's rewards that were not zero. A fed reward is measured in it.

    It is a module so that it is saved and loaded with the policy's weights.
    """

    def __init__(self) -> None:
        super().__init__()
        self.moments = np.zeros(2)  # the mean, and how many rewards it is over

    @property
    def size(self) -> float:
        """0 until a batch has had a reward."""
        return float(self.moments[0])

    def start_afresh(self) -> None:
        """The next rewards alone will set the size."""
        self.moments[1] = 0

    def add(self, rewards: NDArray[Any], ranks: Ranks) -> None:
        """Call this between batches. An outlier counts as at most OUTLIER usual rewards."""
        batch = RewardSizes.joined(ranks.gather(RewardSizes.of(rewards)))
        if not batch.number:
            return
        mean, count = self.moments.tolist()
        limit = OUTLIER * (mean if count else batch.median)
        total = sum(ranks.gather(np.abs(rewards, dtype=np.float64).clip(max=limit).sum()))
        self.moments[:] = (mean * count + total) / (count + batch.number), count + batch.number

    def forward(self, rewards: NDArray[np.float64]) -> Floats:
        """The asinh keeps both small rewards and rare large ones apart. With no size, the sign."""
        if not np.isfinite(rewards).all():
            wrong = rewards[~np.isfinite(rewards)][0]
            raise NotFiniteError(f"the reward is {wrong}, and this policy is fed its rewards")
        with np.errstate(over="ignore"):
            fed = np.arcsinh(rewards / self.size) if self.size else np.sign(rewards)
        return fed.clip(-MOST_FED_REWARD, MOST_FED_REWARD).astype(np.float32)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.moments)

    def set_extra_state(self, state: Tensor) -> None:
        self.moments[:] = state.cpu().numpy()  # in place, as a compiled collector reads it


class Feed(nn.Module):
    """Its layers' outputs are added to the encoder's sum, before the ReLU."""

    def __init__(self, description: Description) -> None:
        super().__init__()
        self.names = [fed.name for fed in description.fed]
        self.parts = nn.ModuleList(map(_build_layer, description.fed))
        self.reward_unit = RewardUnit()
        # An env gets a continuous action clipped to its bounds, and so does the network. Where the
        # agents' bounds differ, these are the widest.
        bounds = ActionDecoder(description.actions.layout, [], joint_bounds=False).policy_bounds()
        self.bounds = bounds.clip(-_C.NORMALIZE_CLIP, _C.NORMALIZE_CLIP).astype(np.float32)

    def read(
        self, discrete: Indices, continuous: Floats, rewards: NDArray[np.float64], first: Flags
    ) -> Inputs:
        """The fed inputs of some rows, from the actions as the policy drew them."""
        inputs: list[NDArray[Any]] = []
        if "discrete" in self.names:
            inputs.append(discrete.astype(np.int32) + 1)  # 0 stands for no action
        if "continuous" in self.names:
            inputs.append(continuous.clip(*self.bounds))
        if "reward" in self.names:
            inputs.append(self.reward_unit.forward(np.where(first, 0, rewards))[:, None])
        for values in inputs:
            values[first] = 0
        return inputs

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        first, *rest = [part(x) for part, x in zip(self.parts, inputs, strict=True)]
        return sum(rest, first)  # type: ignore[no-any-return]


def _build_layer(fed: FedInput) -> nn.Module:
    if isinstance(fed.layer, Table):
        embedded = Embedded(fed.layer)
        embedded.table.data *= _FIRST_EFFECT
        return embedded
    layer = nn.Linear(*fed.layer)
    nn.init.normal_(layer.weight, std=_FIRST_EFFECT / fed.size**0.5)
    nn.init.zeros_(layer.bias)
    return layer
