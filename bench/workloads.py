"""The envs that every engine is timed on. None of this depends on vecenv."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces


class NoOp(gymnasium.Env):
    """Returns one observation for ever, so that only the engine is timed."""

    def __init__(self, space: gymnasium.Space) -> None:
        self.observation_space, self.action_space = space, spaces.Discrete(2)
        self.obs = space.sample()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, ...]:
        return self.obs, {}

    def step(self, action: Any) -> tuple[Any, ...]:
        return self.obs, 0.0, False, False, {}


class Straggler(NoOp):
    def step(self, action: Any) -> tuple[Any, ...]:
        time.sleep(0.1 if random.random() < 0.01 else 0.001)
        return super().step(action)


def floats(size: int = 4) -> spaces.Box:
    return spaces.Box(-1, 1, (size,), np.float32)


def nested() -> NoOp:
    body = spaces.Dict(position=floats(3), velocity=floats(3), joints=floats(8))
    senses = spaces.Dict(grid=spaces.Box(0, 9, (4, 4), np.uint8), range=floats(16))
    return NoOp(spaces.Dict(body=body, senses=senses, goal=floats(2)))


def minigrid() -> gymnasium.Env:
    # No peer can carry the mission's string, so every engine goes without it.
    env = gymnasium.make("minigrid:MiniGrid-LavaGapS7-v0", disable_env_checker=True)
    return gymnasium.wrappers.FilterObservation(env, ["direction", "image"])


def spread() -> Any:
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env()


@dataclass(frozen=True)
class Workload:
    factory: Callable[[], Any] | str  # an id only for vecenv's native ports
    agents: int = 1  # more than one means PettingZoo
    endless: bool = False  # no episode ends, so nobody needs to count endings
    envpool: tuple[str, dict[str, Any]] | None = None  # EnvPool's own C++ version


def registered(name: str, **kwargs: Any) -> Callable[[], Any]:
    return partial(gymnasium.make, name, disable_env_checker=True, **kwargs)


_ALE_DEFAULTS = {
    "stack_num": 1,
    "img_height": 210,
    "img_width": 160,
    "repeat_action_probability": 0.25,
}

WORKLOADS = {
    "no-op": Workload(lambda: NoOp(floats()), endless=True),
    "no-op Dict": Workload(nested, endless=True),
    "no-op image": Workload(lambda: NoOp(spaces.Box(0, 255, (4, 84, 84), np.uint8)), endless=True),
    "CartPole": Workload(registered("CartPole-v1"), envpool=("CartPole-v1", {})),
    "MiniGrid": Workload(minigrid, envpool=("MiniGrid-LavaGapS7-v0", {})),
    "Pong": Workload(
        registered("ale_py:ALE/Pong-v5", obs_type="grayscale"), envpool=("Pong-v5", _ALE_DEFAULTS)
    ),
    "HalfCheetah": Workload(registered("HalfCheetah-v5"), envpool=("HalfCheetah-v4", {})),
    "simple_spread": Workload(spread, agents=3),
}
STRAGGLERS = Workload(lambda: Straggler(floats()), endless=True)
