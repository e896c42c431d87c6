"""What `reset`, `step` and `recv` return."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(slots=True, eq=False)
class Batch:
    """What `reset`, `step` and `recv` return. Read the fields by name.

    Each array has one entry a row, where a row is one agent of one env, and is of shape (rows,)
    unless it says otherwise. A row is done if it is terminated or truncated.

    Attributes:
        obs: (rows, *obs). What the agent acts on next; zero where `mask` is false.
        rewards: The reward for the row's previous action.
        terminated: The previous action ended the episode for good.
        truncated: The episode was cut short after the previous action.
        final_obs: (rows, *obs). The episode's last observation where done, else zero.
        episode_returns: The finished episode's sum of rewards where done, else zero.
        episode_lengths: The finished episode's steps where done, else zero.
        mask: `obs` belongs to a live agent.
        first: `obs` begins an episode for this agent: clear recurrent state here.
        restarted: The worker was replaced. The truncation is the engine's, so do not learn from it.
        ids: The row numbers: `env_index * agents_per_env + slot`.
        action_mask: (rows, choices). The legal discrete actions, a MultiDiscrete's side by side.
            None if no env has given a mask.
        infos: The non-empty infos by position in this batch. Where done, the reset's.
        final_infos: The non-empty infos of the steps that ended episodes, by position likewise.
        acting: The row's next action is used. It equals `mask`, except that in a turn-based env it
            is true only for the agent whose turn it is.
        game_over: In a game, the last step left none of the env's agents, so it has been reset.
            None for an env whose agents have no names.
    """

    obs: NDArray[Any]
    rewards: NDArray[np.float64]
    terminated: NDArray[np.bool_]
    truncated: NDArray[np.bool_]
    final_obs: NDArray[Any]
    episode_returns: NDArray[np.float64]
    episode_lengths: NDArray[np.int64]
    mask: NDArray[np.bool_]
    first: NDArray[np.bool_]
    restarted: NDArray[np.bool_]
    ids: NDArray[np.int64]
    action_mask: NDArray[np.bool_] | None
    infos: dict[int, dict[Any, Any]]
    final_infos: dict[int, dict[Any, Any]]
    acting: NDArray[np.bool_] = None  # type: ignore[assignment]
    game_over: NDArray[np.bool_] | None = None

    def __post_init__(self) -> None:
        if self.acting is None:  # one that a program built itself
            self.acting = self.mask
