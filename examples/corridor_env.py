"""The env of curriculum.py: walk right for `2 * level` cells, with little time to spare."""

from typing import Any

import gymnasium
import numpy as np


class Corridor(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    level = 1

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
        super().reset(seed=seed)
        self.length, self.place, self.steps = 2 * self.level, 0, 0
        return np.zeros(1, np.float32), {}

    def step(self, action: int) -> tuple[Any, ...]:
        self.place, self.steps = max(0, self.place + (1 if action else -1)), self.steps + 1
        arrived, late = self.place == self.length, self.steps > self.length + 1
        obs = np.float32([self.place / self.length])
        return obs, float(arrived), arrived or late, False, {"is_success": arrived}
