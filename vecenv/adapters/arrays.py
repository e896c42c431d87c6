"""What is shared by the adapters of envs that step all their agents at once."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vecenv import _C
from vecenv.adapters.attributes import mask_method
from vecenv.adapters.base import Adapter, Binding
from vecenv.rows.block import Rows
from vecenv.rows.masks import KEY
from vecenv.rows.spec import Agents
from vecenv.validation import as_numbers, cast, require_int, require_shape


def assign(target: NDArray[Any], value: Any, name: str) -> None:
    """`target[...] = value`, but by value and without broadcasting."""
    array = as_numbers(value, name)
    require_shape(array, target.shape, name)
    lossless = array.dtype == target.dtype or np.can_cast(array.dtype, target.dtype)
    target[...] = array if lossless else cast(array, target.dtype, name)


class ArrayAdapter(Adapter):
    """No Python runs for each agent: an env's rows are handled as whole arrays."""

    def __init__(self, envs: Sequence[Any], binding: Binding) -> None:
        super().__init__(envs, binding)
        self.count = count = self.spec.agents_per_env
        self.env_rows = [self.rows[i * count : (i + 1) * count] for i in range(len(envs))]
        self.mask_methods = [mask_method(env) if self.spec.mask_size else None for env in envs]
        self.episodes = [_C.Episodes(rows) for rows in self.env_rows]

    @staticmethod
    def spaces(env: Any) -> tuple[Agents, int]:
        pair = (env.single_observation_space, env.single_action_space)
        return {None: pair}, require_int("num_agents", env.num_agents)

    def step(self) -> None:
        for index, rows in enumerate(self.env_rows):
            self.current_env[0] = index
            self.episodes[index].clear_outcomes()
            self.step_env(index, rows, self.episodes[index])
            self.fill_action_mask(index)

    @abstractmethod
    def step_env(self, index: int, rows: Rows, episodes: _C.Episodes) -> None:
        """Step one env, whose outcomes are cleared, and record that step in `episodes`."""

    def fill_action_mask(self, index: int) -> None:
        if method := self.mask_methods[index]:
            assign(self.env_rows[index].action_mask, method(), KEY)
            self.rows.has_action_mask[0] = True
