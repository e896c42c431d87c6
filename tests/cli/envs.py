"""Envs that the command line names. Workers import this, so it stays light."""

import random

import numpy as np
from gymnasium import spaces

from tests.envs import Counter, Sampler, Unequal

WORLD = {}


class GlobalSimulator(Counter):
    def reset(self, **kwargs):
        WORLD["t"] = 0
        return super().reset(**kwargs)

    def step(self, action):
        WORLD["t"] += 1
        obs, _, *rest = super().step(action)
        return obs, WORLD["t"], *rest


class GlobalGenerators(Counter):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, np.random.random() + random.random(), *rest


class BuiltAtRandom(Counter):
    def __init__(self):
        super().__init__()
        self.bonus = random.random()

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.bonus, *rest


def unequal():
    return Unequal([spaces.Box(0, 1, (1,)), spaces.Box(5, 6, (2,))])


def dotted():
    two = spaces.Discrete(2)
    inner = spaces.Dict({"c.d": two, "e": two})
    return Sampler(spaces.Dict({"a.b": two, "x.y": inner, "kept": two}), two)


class Fixed(Counter):
    observation_space = spaces.Box(0, 1, (1,), np.float64)

    def __init__(self, value):
        super().__init__()
        self.value = value

    def observe(self, action):
        return [self.value], {}
