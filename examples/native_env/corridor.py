"""Builds corridor.c, checks it against its Python original, and steps 4,096 of it."""

import subprocess
import tempfile
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete

import vecenv

LENGTH, TIME_LIMIT = 9, 50


class Corridor(gymnasium.Env):
    observation_space = Discrete(LENGTH + 1)
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = self.np_random.integers(0, LENGTH)
        return self.place, {}

    def step(self, action):
        slipped = self.np_random.uniform(0, 1) < 0.1
        self.place = max(0, self.place + (2 * action - 1) * (-1 if slipped else 1))
        arrived = bool(self.place == LENGTH)
        return self.place, float(arrived), arrived, False, {}


def original():
    return gymnasium.wrappers.TimeLimit(Corridor(), TIME_LIMIT)


with tempfile.TemporaryDirectory() as folder:
    source, library = Path(__file__).with_suffix(".c"), Path(folder, "corridor.so")
    flags = ["-O2", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-I", vecenv.get_include()]
    subprocess.run(["cc", *flags, source, "-o", library], check=True)

    def port():
        return vecenv.NativeEnv(
            library,
            "corridor",
            Discrete(LENGTH + 1),
            Discrete(2),
            parameters={"length": LENGTH},
            max_episode_steps=TIME_LIMIT,
            thread_safe=True,  # it writes to no static or global variable
        )

    print(f"the port matches over {vecenv.check_port(original, port)} episodes")
    with vecenv.make(port, 4096) as envs:
        envs.reset(seed=1)
        arrivals = sum(envs.step(np.ones(4096, int)).terminated.sum() for _ in range(100))
    print(f"{arrivals} arrivals")
