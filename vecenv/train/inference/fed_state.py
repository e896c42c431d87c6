"""The state that a fed policy hands to its user, in an Agent and in an exported file.

It has the core's state, flat; the previous action; and a last column that is 1 once the episode has
begun. So a state of zeros starts an episode.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vecenv.errors import InputError
from vecenv.train.model.policy import Decision, Policy
from vecenv.train.model.segments import Flags, Inputs
from vecenv.validation import as_numbers, describe

_WRONG_STATE = (
    "state must be None, or what the last call of act or act_batch returned for these rows"
)


def require_state_shape(state: Any, shape: tuple[int, ...]) -> None:
    if getattr(state, "shape", None) != shape:
        given = tuple(state.shape) if hasattr(state, "shape") else describe(state)
        raise InputError(f"{_WRONG_STATE}: expected shape {shape}, got {given}")


def state_sizes(policy: Policy) -> list[int]:
    """The columns of the core's state, the discrete actions, the continuous ones and the flag."""
    actions = policy.actions
    return [policy.initial_state(1).numel(), actions.num_discrete, actions.num_continuous, 1]


def joined_state(core_state: Tensor, decision: Decision) -> Tensor:
    """In float32, which holds every choice exactly."""
    begun = np.ones((len(core_state), 1), np.float32)
    parts = (core_state.flatten(1), decision.discrete, decision.continuous, begun)
    tensors = (torch.as_tensor(part, device=core_state.device) for part in parts)
    return torch.cat([part.float() for part in tensors], 1)


def split_state(
    policy: Policy, state: Any, first: Flags, reward: Any
) -> tuple[Tensor, Flags, Inputs]:
    """The core's state, the rows that begin an episode, and the fed inputs."""
    assert policy.feed
    sizes, rows = state_sizes(policy), len(first)
    if state is None:
        state = torch.zeros(rows, sum(sizes), device="cpu")
    require_state_shape(state, (rows, sum(sizes)))
    state = state if isinstance(state, Tensor) else torch.from_numpy(np.asarray(state))
    fed = state[:, sizes[0] :].float().numpy(force=True)
    discrete, continuous, begun = fed[:, : sizes[1]], fed[:, sizes[1] : -1], fed[:, -1]
    if not np.all((discrete >= 0) & (discrete < policy.actions.choices)):
        raise InputError(_WRONG_STATE)
    first = first | (begun == 0)
    needs_reward = "reward" in policy.feed.names and not first.all()
    paid = _checked(reward, first) if needs_reward else np.zeros(rows)
    initial = policy.initial_state(1)
    core_state = state[:, : sizes[0]].reshape(rows, *initial.shape[1:]).to(initial)
    return core_state, first, policy.feed.read(discrete, continuous, paid, first)


def _checked(reward: Any, first: Flags) -> NDArray[np.float64]:
    if reward is None:
        raise InputError(
            "this agent was trained with --feed reward, so after an episode's first step it needs "
            "reward=, which is what the env paid for the previous action"
        )
    numbers = as_numbers(reward, "reward").astype(np.float64).ravel()
    if len(numbers) != len(first) or not np.isfinite(numbers[~first]).all():
        each = " for each row" if len(first) > 1 else ""
        raise InputError(f"reward must be one finite number{each}, got {describe(reward)}")
    return numbers
