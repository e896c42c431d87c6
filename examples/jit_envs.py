"""Three envs in plain Python, which Numba compiles. Run this file to check each against itself.

vecenv --env examples.jit_envs:Maze --log-infos is_success bumps
"""

import math

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

import vecenv

MOVES = ((-1, 0), (0, 1), (1, 0), (0, -1))  # rows and columns: up, right, down, left


class CartPole(vecenv.JitEnv):
    """Gymnasium's CartPole-v1, with the same episodes for the same seed."""

    MAX_X, MAX_ANGLE, DT = 2.4, 12 * 2 * math.pi / 360, 0.02
    BOUNDS = np.array([2 * MAX_X, np.inf, 2 * MAX_ANGLE, np.inf], np.float32)

    observation_space = Box(-BOUNDS, BOUNDS)
    action_space = Discrete(2)
    state = np.dtype([("x", "f8"), ("speed", "f8"), ("angle", "f8"), ("spin", "f8")])
    max_episode_steps = 500

    def reset(self, rng):
        self.x, self.speed = rng.uniform(-0.05, 0.05), rng.uniform(-0.05, 0.05)
        self.angle, self.spin = rng.uniform(-0.05, 0.05), rng.uniform(-0.05, 0.05)

    def step(self, action, rng):
        sine, cosine = math.sin(self.angle), math.cos(self.angle)
        push = (20.0 * action - 10.0 + 0.05 * (self.spin * self.spin) * sine) / 1.1
        turning = (9.8 * sine - cosine * push) / (0.5 * (4 / 3 - 0.1 * (cosine * cosine) / 1.1))
        self.x += self.DT * self.speed
        self.speed += self.DT * (push - 0.05 * turning * cosine / 1.1)
        self.angle += self.DT * self.spin
        self.spin += self.DT * turning
        return 1.0, abs(self.x) > self.MAX_X or abs(self.angle) > self.MAX_ANGLE

    def observe(self, obs):
        obs[0], obs[1], obs[2], obs[3] = self.x, self.speed, self.angle, self.spin


class Maze(vecenv.JitEnv):
    """Walk to the goal among random walls, seeing two cells each way. Walls are masked out."""

    SIZE, SIGHT = 9, 2

    observation_space = Dict(
        walls=Box(0, 1, (2 * SIGHT + 1, 2 * SIGHT + 1), np.uint8),
        goal=Box(-1, 1, (2,), np.float32),
    )
    action_space = Discrete(len(MOVES) + 1)  # the last choice is to wait
    state = np.dtype(
        [
            ("walls", "?", (SIZE, SIZE)),
            ("row", "i8"),
            ("column", "i8"),
            ("goal", "i8", (2,)),
            ("bumps", "i8"),
            ("is_success", "?"),
        ]
    )
    parameters = {"density": 0.15}
    infos = ("is_success", "bumps")
    max_episode_steps = 60

    def reset(self, rng):
        for row in range(self.SIZE):
            for column in range(self.SIZE):
                self.walls[row, column] = rng.random() < self.density
        self.row, self.column = self.clear_a_cell(rng)
        self.goal = self.clear_a_cell(rng)
        self.bumps, self.is_success = 0, False

    def clear_a_cell(self, rng):
        row, column = rng.integers(self.SIZE), rng.integers(self.SIZE)
        self.walls[row, column] = False
        return row, column

    def is_blocked(self, row, column):
        return not (0 <= row < self.SIZE and 0 <= column < self.SIZE) or self.walls[row, column]

    def step(self, action, rng):
        if action < len(MOVES):
            down, right = MOVES[action]
            if self.is_blocked(self.row + down, self.column + right):
                self.bumps += 1  # only a policy that ignores the mask gets here
            else:
                self.row, self.column = self.row + down, self.column + right
        self.is_success = self.row == self.goal[0] and self.column == self.goal[1]
        return (1.0 if self.is_success else -0.01), self.is_success

    def observe(self, obs):
        top, left = self.row - self.SIGHT, self.column - self.SIGHT
        for row in range(2 * self.SIGHT + 1):
            for column in range(2 * self.SIGHT + 1):
                obs.walls[row, column] = self.is_blocked(top + row, left + column)
        obs.goal[0] = (self.goal[0] - self.row) / self.SIZE
        obs.goal[1] = (self.goal[1] - self.column) / self.SIZE

    def action_mask(self, mask):
        for action, (down, right) in enumerate(MOVES):
            mask[action] = not self.is_blocked(self.row + down, self.column + right)

    def render(self):
        image = np.where(self.walls[..., None], (90, 90, 90), (240, 240, 240)).astype(np.uint8)
        image[self.goal[0], self.goal[1]] = (0, 180, 0)
        image[self.row, self.column] = (200, 0, 0)
        return image.repeat(32, axis=0).repeat(32, axis=1)


class Forage(vecenv.JitEnv):
    """Two teams of two gather food that grows again elsewhere. An agent that finds none starves."""

    SIZE, FOODS = 8, 4

    agents = ("red_0", "red_1", "blue_0", "blue_1")
    # Its energy, and the way to each food and to each agent.
    observation_space = Box(-1, 1, (1 + 2 * FOODS + 2 * len(agents),), np.float32)
    action_space = Discrete(len(MOVES))
    state = np.dtype(
        [
            ("places", "i8", (len(agents), 2)),
            ("foods", "i8", (FOODS, 2)),
            ("energy", "i8", (len(agents),)),
            ("eaten", "i8", (len(agents),)),
        ]
    )
    parameters = {"stamina": 25}
    infos = ("eaten",)
    max_episode_steps = 100

    def reset(self, rng):
        self.places = rng.integers(0, self.SIZE, self.places.shape)
        self.foods = rng.integers(0, self.SIZE, self.foods.shape)
        self.energy, self.eaten = self.stamina, 0

    def is_alive(self, agent):
        return self.energy[agent] > 0

    def step(self, actions, rewards, rng):
        for agent in range(len(self.agents)):
            if self.is_alive(agent):
                self.energy[agent] -= 1
                for axis in range(2):
                    moved = self.places[agent, axis] + MOVES[actions[agent]][axis]
                    self.places[agent, axis] = min(max(moved, 0), self.SIZE - 1)
                rewards[agent] = self.eat(agent, rng)
        return False  # the game ends when all have starved, or at the time limit

    def eat(self, agent, rng):
        row, column = self.places[agent]
        for food in range(self.FOODS):
            if self.foods[food, 0] == row and self.foods[food, 1] == column:
                self.foods[food, 0] = rng.integers(self.SIZE)
                self.foods[food, 1] = rng.integers(self.SIZE)
                self.energy[agent] = self.stamina
                self.eaten[agent] += 1
                return 1.0
        return 0.0

    def observe(self, agent, obs):
        obs[0] = min(self.energy[agent] / self.stamina, 1.0)
        for axis in range(2):
            own = self.places[agent, axis]
            for food in range(self.FOODS):
                obs[1 + 2 * food + axis] = (self.foods[food, axis] - own) / self.SIZE
            for other in range(len(self.agents)):
                at = 1 + 2 * (self.FOODS + other) + axis
                obs[at] = (self.places[other, axis] - own) / self.SIZE


if __name__ == "__main__":
    print(f"CartPole equals Gymnasium's over {vecenv.check_port('CartPole-v1', CartPole)} episodes")
    for env in (CartPole, Maze, Forage):
        episodes = vecenv.check_port(env, steps=100)
        print(f"{env.__name__} equals its Python form over {episodes} episodes")
