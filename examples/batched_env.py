"""4,096 agents that steer towards the origin, simulated in NumPy with no Python for each agent."""

import time

import numpy as np
from gymnasium import spaces

import vecenv


class Homing(vecenv.BatchedEnv):
    single_observation_space = spaces.Box(-1, 1, (2,), np.float32)
    single_action_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, num_agents=4096):
        self.num_agents = num_agents
        self.age = np.zeros(num_agents, np.int64)

    def reset(self, agents, options):
        self.obs[agents] = self.np_random.uniform(-1, 1, (len(agents), 2))
        self.age[agents] = 0

    def step(self, actions):
        self.obs = (self.obs + 0.1 * actions.clip(-1, 1)).clip(-1, 1)
        self.age += 1
        distance = np.hypot(self.obs[:, 0], self.obs[:, 1])
        self.rewards = -distance
        self.terminated = distance < 0.1
        self.truncated = self.age >= 100


if __name__ == "__main__":
    with vecenv.make(Homing, num_envs=2) as envs:
        batch = envs.reset(seed=1)
        started, arrivals = time.perf_counter(), 0
        for _ in range(500):
            batch = envs.step(-5 * batch.obs)
            arrivals += batch.terminated.sum()
        rate = 500 * envs.num_agents / (time.perf_counter() - started)
    print(f"{arrivals:,} arrivals, {rate:,.0f} agent steps/s")
