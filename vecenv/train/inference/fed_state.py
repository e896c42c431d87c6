"""The state that a fed policy hands to its user, in `Agent.act` and in an exported file.

It has the core's state, flat; the previous action; and a last column that is 1 once the episode has
begun. So a state of zeros starts an episode.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vecenv.errors import InputError
from vecenv.train.model.policy import Decision, Policy
from vecenv.train.model.segments import Inputs
from vecenv.validation import as_numbers

WRONG_STATE = "state must be None, or what the last call of act returned"


def state_sizes(policy: Policy) -> list[int]:
    """The columns of the core's state, the discrete actions, the continuous ones and the flag."""
    actions = policy.actions
    return [policy.initial_state(1).numel(), actions.num_discrete, actions.num_continuous, 1]


def joined_state(core_state: Tensor, decision: Decision) -> Tensor:
    """In float32, which holds every choice exactly."""
    parts = (core_state.flatten(1), decision.discrete, decision.continuous, [[1]])
    tensors = (torch.as_tensor(part, device=core_state.device) for part in parts)
    return torch.cat([part.float() for part in tensors], 1)


def split_state(policy: Policy, state: Any, reward: Any) -> tuple[Tensor | None, Inputs]:
    """The core's state and the fed inputs, from the arguments of `Agent.act`."""
    assert policy.feed
    sizes = state_sizes(policy)
    if state is None:
        state = torch.zeros(1, sum(sizes))
    elif getattr(state, "shape", None) != (1, sum(sizes)):
        raise InputError(WRONG_STATE)
    core_state, *rest = torch.as_tensor(state).split(sizes, 1)
    discrete, continuous, begun = (part.float().numpy(force=True) for part in rest)
    if not np.all((discrete >= 0) & (discrete < policy.actions.choices)):
        raise InputError(WRONG_STATE)
    is_first = not begun.item()
    paid = _checked(reward) if "reward" in policy.feed.names and not is_first else 0.0
    fed = policy.feed.read(discrete, continuous, np.array([paid]), np.array([is_first]))
    initial = policy.initial_state(1)
    return None if is_first else core_state.reshape(initial.shape).to(initial), fed


def _checked(reward: Any) -> float:
    if reward is None:
        raise InputError(
            "this agent was trained with --feed reward, so after an episode's first step act needs "
            "reward=, which is what the env paid for the previous action"
        )
    numbers = as_numbers(reward, "reward")
    if numbers.size != 1 or not math.isfinite(numbers.item()):
        raise InputError(f"reward must be one finite number, got {reward!r}")
    return float(numbers.item())
