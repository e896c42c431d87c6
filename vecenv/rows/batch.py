"""What `reset`, `step` and `recv` return."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(slots=True, eq=False)
class Batch:
    """One entry a row, where a row is one agent of one env. Read the fields by name."""

    obs: NDArray[Any]
    """What the agent acts on next; zero where `mask` is false."""
    rewards: NDArray[np.float64]
    """The reward for the row's previous action."""
    terminated: NDArray[np.bool_]
    """The previous action ended the episode for good."""
    truncated: NDArray[np.bool_]
    """The episode was cut short after the previous action."""
    final_obs: NDArray[Any]
    """The episode's last observation where terminated or truncated, else zero."""
    episode_returns: NDArray[np.float64]
    """The finished episode's sum of rewards where terminated or truncated, else zero."""
    episode_lengths: NDArray[np.int64]
    """The finished episode's steps where terminated or truncated, else zero."""
    mask: NDArray[np.bool_]
    """`obs` belongs to a live agent. Elsewhere the next action is ignored."""
    first: NDArray[np.bool_]
    """`obs` begins an episode for this agent: clear recurrent state here."""
    restarted: NDArray[np.bool_]
    """The worker was replaced. The truncation is the engine's, so do not learn from it."""
    ids: NDArray[np.int64]
    """The row numbers: `env_index * agents_per_env + slot`."""
    action_mask: NDArray[np.bool_] | None
    """(rows, choices): the legal choices, a MultiDiscrete's side by side. None if none is given."""
    infos: dict[int, dict[Any, Any]]
    """The non-empty infos by position in this batch. At an ending, the reset's."""
    final_infos: dict[int, dict[Any, Any]]
    """The non-empty infos of the steps that ended episodes, by position in this batch."""
