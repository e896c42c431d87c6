"""JitEnvs that use every feature between them. examples/jit_envs.py has three more."""

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

import vecenv


class Corridor(vecenv.JitEnv):
    observation_space = Box(0, 99, (1,), np.float32)
    action_space = Discrete(2)
    state = np.dtype([("place", "i8"), ("slips", "i8"), ("seen", "?", (100,))])
    parameters = {"length": 9}
    infos = ("slips",)
    max_episode_steps = 100

    def reset(self, rng):
        self.place, self.slips = rng.integers(0, self.length), 0

    def step(self, action, rng):
        slipped = rng.random() < 0.1
        self.slips += slipped
        self.place = max(0, self.place + (1 if action != slipped else -1))
        self.seen[self.place] = True
        return float(self.place == self.length), self.place == self.length

    def observe(self, obs):
        obs[0] = self.place

    def render(self):
        image = np.zeros((16, 16, 3), np.uint8)
        image[:, self.place] = 255
        return image


class Nested(vecenv.JitEnv):
    """Nested spaces, with a mask among the observations, and fields of narrow types."""

    observation_space = Dict(
        action_mask=MultiBinary(9),
        count=Discrete(300),
        inner=Tuple([Box(-9, 9, (2, 2), np.float64), Dict(bits=MultiBinary(2))]),
    )
    action_space = Dict(
        pick=MultiDiscrete([2, 4]), push=Box(-1, 1, (2,), np.float32), turn=Discrete(3, start=-1)
    )
    state = np.dtype([("at", "f4", (2,)), ("heat", "f4"), ("cells", "u1", (4,)), ("clock", "i1")])
    parameters = {"drag": 0.9, "wind": (0.1, -0.2), "is_short": False}
    infos = ("heat", "is_short")

    def reset(self, rng):
        self.at, self.heat, self.cells, self.clock = rng.uniform(-1, 1, 2), 0, 0, 0

    def step(self, action, rng):
        for axis in range(2):
            self.at[axis] = self.drag * self.at[axis] + 0.1 * action.push[axis] + self.wind[axis]
        self.heat += self.at[0] * self.at[1] / 3
        self.cells[action["pick"][1]] += 1
        self.clock += 1
        reward = self.cells[0] - 1 + self.heat * action.turn
        return reward, self.cells[3] > 4, self.clock == (5 if self.is_short else 20)

    def observe(self, obs):
        obs.count = 10 * self.clock
        obs["inner"][0][self.clock % 2] = self.at
        obs.inner[1].bits[:] = self.cells[0] > 1, self.clock % 2
        obs.action_mask = 1
        obs.action_mask[2 + self.clock % 4] = 0


class Nim(vecenv.JitEnv):
    """Whoever takes the last stone wins. A player that takes three may drop out."""

    agents = ("first", "second", "third")
    observation_space = Discrete(32)
    action_space = Discrete(3)
    state = np.dtype(
        [("stones", "i8"), ("turn", "i8"), ("is_out", "?", (3,)), ("taken", "i4", (3,))]
    )
    parameters = {"players": 3, "risk": 0.2}
    infos = ("taken", "stones")
    max_episode_steps = 9

    def reset(self, rng):
        self.stones, self.turn, self.taken = rng.integers(1, 25), rng.integers(self.players), 0
        self.is_out = np.arange(3) >= self.players

    def whose_turn(self):
        return self.turn

    def is_alive(self, agent):
        return not self.is_out[agent]

    def action_mask(self, agent, mask):
        mask[self.stones :] = False

    def step(self, actions, rewards, rng):
        taken = min(actions.sum() + 1, self.stones)  # the others' actions are zero
        self.stones -= taken
        self.taken[self.turn] += taken
        self.is_out[self.turn] = taken == 3 and rng.random() < self.risk
        if not self.stones:
            rewards[:] = -1
            rewards[self.turn] = 1
        for _ in range(3):
            self.turn = (self.turn + 1) % 3
            if self.is_alive(self.turn):
                break
        return self.stones == 0

    def observe(self, agent, obs):
        obs[0] = self.stones + agent


class Duel(Nim):
    """Nim for two, as self-play needs."""

    agents = ("first", "second")
    parameters = {"players": 2, "risk": 0.0}
    infos = ("stones",)
    max_episode_steps = None

    def step(self, actions, rewards, rng):
        return super().step(actions, rewards, rng)
