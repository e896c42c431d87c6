"""The bookkeeping shared by envs that step all their agents at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecenv.adapters.attributes import mask_method
from vecenv.adapters.base import Adapter, Binding
from vecenv.rows.block import Rows
from vecenv.rows.masks import KEY
from vecenv.rows.spaces import Space
from vecenv.validation import as_numbers, cast, require_int, require_shape


def assign(target: NDArray[Any], value: Any, name: str) -> None:
    """`target[...] = value`, but by value and without broadcasting."""
    array = as_numbers(value, name)
    require_shape(array, target.shape, name)
    lossless = np.can_cast(array.dtype, target.dtype)
    target[...] = array if lossless else cast(array, target.dtype, name)


class ArrayAdapter(Adapter):
    """No Python runs for each agent: an env's rows are handled as whole arrays."""

    def __init__(self, envs: Sequence[Any], binding: Binding) -> None:
        super().__init__(envs, binding)
        self.count = count = self.spec.agents_per_env
        self.env_rows = [self.rows[i * count : (i + 1) * count] for i in range(len(envs))]
        self.mask_methods = [mask_method(env) if self.spec.mask_size else None for env in envs]
        self.ended = [np.empty(0, np.intp)] * len(envs)

    @staticmethod
    def spaces(env: Any) -> tuple[dict[Any, tuple[Space, Space]], int]:
        pair = (env.single_observation_space, env.single_action_space)
        return {None: pair}, require_int("num_agents", env.num_agents)

    def step(self) -> None:
        for index, rows in enumerate(self.env_rows):
            self.current_env[0] = index
            if self.ended[index].size:
                rows.clear_outcomes(self.ended[index])
            self.step_env(index, rows)
            self.fill_action_mask(index)

    def step_env(self, index: int, rows: Rows) -> None:
        raise NotImplementedError

    def tally(self, index: int, acted: NDArray[np.bool_]) -> NDArray[np.intp]:
        """Add this step to the episode totals, close those that ended, and return which did."""
        rows = self.env_rows[index]
        rows.running_returns[:] += rows.rewards
        rows.running_lengths[:] += acted
        self.ended[index] = ended = np.flatnonzero(rows.terminated | rows.truncated)
        if ended.size:
            rows.episode_returns[ended] = rows.running_returns[ended]
            rows.episode_lengths[ended] = rows.running_lengths[ended]
            rows.running_returns[ended] = rows.running_lengths[ended] = 0
        return ended

    def fill_action_mask(self, index: int) -> None:
        if method := self.mask_methods[index]:
            assign(self.env_rows[index].action_mask, method(), KEY)
            self.rows.has_action_mask[0] = True
