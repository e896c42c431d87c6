"""Python as people write it, which plain Numba would refuse or would compute in another way."""

import dataclasses
import enum
import math
import types
from typing import NamedTuple

import numba
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import vecenv


@dataclasses.dataclass
class Config:
    speed: float = 0.25


class Move(enum.IntEnum):
    STAY = 0
    GO = 1


class Pair(NamedTuple):
    left: float
    right: float


CONFIG, COSTS, STEPS = Config(), {"wall": -2, Move.GO: 3}, [[0, 1], [1, 0]]
WAGES, TURNS = [0, 1.5], {Move.GO: (0, 2), Move.STAY: (1, 0)}
TABLE = np.arange(6)
tools = types.ModuleType("tools")
tools.double = lambda x: 2 * x


def factorial(n):
    return 1 if n < 2 else n * factorial(n - 1)


@numba.njit
def halved(x):
    return x / 2


def warm(env, degrees=1.5):
    env.heat += degrees


class Base(vecenv.JitEnv):
    action_space = Discrete(2)
    SCALE = 3

    def reset(self, rng):
        self.heat = rng.normal()

    def observe(self, obs):
        obs[:] = self.out

    def bonus(self):
        return 1


class Wordy(Base):
    def __init__(self, width=24, **kwargs):
        self.width = width
        self.observation_space = Box(-np.inf, np.inf, (width,), np.float64)
        self.state = np.dtype(
            [("heat", "f8"), ("out", "f8", (width,)), ("pair", "i2", (2,)), ("small", "u1", (2,))]
        )
        super().__init__(**kwargs)

    def reset(self, rng):
        Base.reset(self, rng)
        self.pair = (3, 4)

    @property
    def warmth(self):
        return self.SCALE * self.heat

    @staticmethod
    def clipped(x, most=1.0):
        return max(-most, min(most, x))

    def bonus(self):
        return 10 + super().bonus()

    def depth(self, n):
        return 0 if n == 0 else 1 + self.depth(n - 1)

    def step(self, action, rng):
        warm(self, degrees=CONFIG.speed if action == Move.GO else -CONFIG.speed)
        self.pair += np.array(STEPS[action], np.int16)
        first, second = self.pair
        values = (
            self.warmth,
            self.clipped(self.heat if action else -self.heat, most=0.5),
            self.bonus() + self.depth(3) + self.width + self.action_space.n,
            COSTS["wall"] * COSTS[Move.GO] + TABLE[action] - 9,
            tools.double(halved(self.heat)) + factorial(4),
            first * 10_000 + second,
            sum([self.heat * k for k in range(self.SCALE)]),
            math.hypot(*Pair(self.heat, 2.0)),
            rng.integers(7) + rng.choice(5) + 10 * rng.choice(TABLE[1:]) / 7,
            rng.choice(3, p=[0.2, 0.5, 0.3]) + rng.choice((10, 20)),
        )
        self.out[:10] = values
        self.out[10:14] = rng.choice(9, size=4, replace=False)
        self.out[14:16] = rng.choice(4, 2)
        self.out[16:18] = rng.choice(2, 2, p=np.array([0.9, 0.1]))
        self.out[18:21] = rng.permutation(3)
        self.out[21] = rng.choice(10_001, 300, replace=False).sum()
        grid = self.out[:4].copy().reshape(2, 2)
        grid[grid > 1] = np.clip(self.heat, -0.5, 0.5)
        self.out[22] = grid.sum() + len(grid[grid < 0]) + (3, 4)[self.heat > 0] + float(action > 0)
        self.out[1:4] += self.out[:3]
        self.small[:] = 1, 5
        self.out[23] = min(self.small) - self.small.max() + (lambda x: x**2)(action)
        return self.heat + WAGES[action] + TURNS[action][1], abs(self.heat) > 1


def test_ordinary_python_compiles_to_the_same_episodes():
    assert vecenv.check_port(Wordy, seeds=range(4), steps=50, tolerance=1e-15) > 0


def test_envs_of_one_engine_must_have_the_same_constants(start):
    class Counter(Base):
        observation_space = Discrete(9)
        state = np.dtype([("heat", "f8")])

        def __init__(self, size):
            self.size = size

        def step(self, action, rng):
            print("size", self.size, self.heat < 99)
            return 0, False

        def observe(self, obs):
            obs[0] = self.size

    with pytest.raises(ValueError, match=r"env 1: .*Declare what differs between them in `param"):
        start(Counter, 2, backend="serial", num_workers=1, env_kwargs=[{"size": 1}, {"size": 2}])
    envs = start(Counter, backend="serial", env_kwargs={"size": 2})
    envs.reset()
    assert envs.step([0]).obs.tolist() == [2]
