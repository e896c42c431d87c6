"""Envs and modules of the recorded runs whose behaviour a later release changed for new runs."""

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, MultiDiscrete


class Noise(gymnasium.Env):
    """Random observations. The reward is the action, so a return follows from every action."""

    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), float(action[0]), self.steps == 5, False, {}


class Shifted(Noise):
    """The second feature is constant."""

    observation_space = Box(-9, 9, (2,))

    def __init__(self, shift=0.0):
        self.shift = shift

    def observe(self):
        return np.float32([self.np_random.random(), 1 + self.shift])


class Stacks(Noise):
    observation_space = gymnasium.spaces.Dict(
        frames=Box(0, 255, (2, 3, 3, 3), np.uint8), ids=MultiDiscrete(np.full((2, 3, 3, 2), 4))
    )

    def observe(self):
        return {
            "frames": self.np_random.integers(0, 256, (2, 3, 3, 3), np.uint8),
            "ids": self.np_random.integers(0, 4, (2, 3, 3, 2)),
        }


class Screen(Noise):
    observation_space = Box(0, 255, (2, 18, 21), np.uint8)

    def observe(self):
        return self.np_random.integers(0, 256, (2, 18, 21), np.uint8)


class Projection(torch.nn.Module):
    """Its matrices are not saved, so they must be drawn again as they were."""

    def __init__(self):
        super().__init__()
        own = torch.randn(2, 4, generator=torch.Generator().manual_seed(123))
        self.register_buffer("matrix", own + torch.rand(2, 4), persistent=False)

    def forward(self, obs):
        return obs @ self.matrix


class Offset(torch.nn.Module):
    """For any observation. Its offset is not saved."""

    def __init__(self):
        super().__init__()
        self.register_buffer("offset", torch.rand(2), persistent=False)

    def forward(self, obs):
        return self.offset + (obs["noise"] if isinstance(obs, dict) else obs)[:, :1].float()
