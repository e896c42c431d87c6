"""Envs on the real PufferLib. Importing it leaves a link in the current folder."""

import gymnasium
import numpy as np
import pufferlib
import pufferlib.emulation
from mpe2 import simple_spread_v4

from tests.envs import Sampler


class Walk(pufferlib.PufferEnv):
    """Like PufferLib's C envs, it reads `self.actions` and resets its agents by itself."""

    def __init__(self, buf=None, seed=0):
        self.single_observation_space = gymnasium.spaces.Box(0, 99, (1,), np.float32)
        self.single_action_space = gymnasium.spaces.Discrete(3)
        self.num_agents = 4
        super().__init__(buf)

    def reset(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.observations[:, 0] = self.rng.integers(3, size=4)
        return self.observations, []

    def step(self, actions):
        assert self.actions.dtype == np.int32
        self.observations[:, 0] += self.actions
        self.rewards[:] = self.actions / 2
        self.terminals[:] = self.observations[:, 0] >= 8
        self.truncations[:] = self.rng.random(4) < 0.1
        ended = self.terminals | self.truncations
        self.observations[ended] = 0
        infos = [{"agent": int(agent)} for agent in np.flatnonzero(ended)]
        return self.observations, self.rewards, self.terminals, self.truncations, infos

    def close(self):
        pass


def emulated(name):
    return pufferlib.emulation.GymnasiumPufferEnv(gymnasium.make(name))


def emulated_dict():
    boxes = {"a": gymnasium.spaces.Box(0, 1, (2,)), "b": gymnasium.spaces.Box(0, 9, (4,), np.uint8)}
    env = Sampler(gymnasium.spaces.Dict(boxes), gymnasium.spaces.Discrete(2))
    return pufferlib.emulation.GymnasiumPufferEnv(env)


def emulated_spread():
    return pufferlib.emulation.PettingZooPufferEnv(simple_spread_v4.parallel_env(max_cycles=8))


class LikeOcean(pufferlib.PufferEnv):
    """Like some of PufferLib's C envs, it keeps its actions flat and takes only an int seed."""

    def __init__(self):
        self.single_observation_space = self.single_action_space = gymnasium.spaces.Box(-1, 1, (2,))
        self.num_agents = 3
        super().__init__()
        self.actions = np.zeros(6, np.float32)

    def reset(self, seed=None):
        np.int32(seed + 0)
        return self.observations, []

    def step(self, actions):
        assert actions.shape == (3, 2)
        self.observations[:] = self.actions.reshape(3, 2)
        return self.observations, self.rewards, self.terminals, self.truncations, []

    def close(self):
        pass
