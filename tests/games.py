"""Small envs with turns, teams and variable sizes."""

import gymnasium
import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class Table(AECEnv):
    """Three players in a random order. Any move pays everyone, and may end anyone's episode.

    An observation is (player, moves in the game so far, a random number).
    """

    metadata = {}
    possible_agents = ("north", "east", "south")

    def __init__(self, leaving=0.08):
        self.leaving = leaving
        self.rng = np.random.default_rng()

    def observation_space(self, agent):
        return spaces.Box(0, 1000, (3,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(4)

    def observe(self, agent):
        return np.float32([self.possible_agents.index(agent), self.moves, self.card])

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.moves = list(self.possible_agents), 0
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, value) for value in (0.0, 0.0, False, False)
        )
        self.deal()

    def deal(self):
        self.card = self.rng.integers(1, 100)
        legal = np.int8(np.arange(4) != self.card % 4)
        self.infos = {agent: {"action_mask": legal} for agent in self.agents}
        playing = [a for a in self.agents if not (self.terminations[a] or self.truncations[a])]
        self.agent_selection = str(self.rng.choice(playing or self.agents))
        self._deads_step_first()

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
            return
        assert self.infos[mover]["action_mask"][action], "an illegal move"
        self.moves += 1
        self._cumulative_rewards[mover] = 0.0
        for agent in self.agents:
            self.rewards[agent] = float(self.rng.integers(-2, 3) + action * (agent == mover))
            self.terminations[agent] = bool(self.rng.random() < self.leaving)
            self.truncations[agent] = self.moves == 9
        self._accumulate_rewards()
        self.deal()


class Duel(Table):
    possible_agents = ("north", "south")


class Unlike(ParallelEnv):
    """Two teams whose spaces have nothing in common. Each is paid for answering its own cue."""

    metadata = {}
    possible_agents = ("cat_0", "mouse_0", "cat_1")

    def observation_space(self, agent):
        if agent.startswith("cat"):
            return spaces.Dict(cue=spaces.Discrete(3, start=1), noise=spaces.Box(1, 2, (5,)))
        return spaces.Box(-1, 1, (1,), np.float64)

    def action_space(self, agent):
        return spaces.Discrete(3, start=1) if agent.startswith("cat") else spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        self.rng = getattr(self, "rng", None) if seed is None else None
        self.rng = self.rng or np.random.default_rng(seed)
        self.agents, self.t = list(self.possible_agents), 0
        return self.cues(), {agent: {} for agent in self.agents}

    def cues(self):
        noise = np.float32(self.rng.uniform(1, 2, 5))
        self.obs = {a: {"cue": self.rng.integers(1, 4), "noise": noise} for a in self.agents}
        self.obs["mouse_0"] = self.rng.choice([-1.0, 1.0], 1)
        return self.obs

    def step(self, actions):
        assert all(self.action_space(a).contains(x) for a, x in actions.items())
        rewards = {a: float(actions[a] == self.obs[a]["cue"]) for a in ("cat_0", "cat_1")}
        rewards["mouse_0"] = 10 * float(actions["mouse_0"][0] * self.obs["mouse_0"][0])
        self.t += 1
        obs, over = self.cues(), dict.fromkeys(self.agents, self.t == 4)
        if self.t == 4:
            self.agents = []
        return obs, rewards, over, dict.fromkeys(over, False), {a: {} for a in over}


class Question(gymnasium.Env):
    """One observation, and a reward of 1 for the right answer. Guessing scores a half."""

    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.answer = int(self.np_random.integers(2))
        self.obs = self.ask(self.np_random, self.answer)
        return self.obs, {}

    def step(self, action):
        return self.obs, float(action == self.answer), True, False, {}


class Needle(Question):
    """Is the red item's number positive? The others' numbers, and their count, say nothing."""

    item = spaces.Dict(colour=spaces.Discrete(3), number=spaces.Box(-1, 1, ()))
    observation_space = spaces.Dict(things=spaces.Sequence(item), time=spaces.Discrete(1))

    def __init__(self, most=6):
        self.most = most

    def ask(self, rng, answer):
        things = [
            {"colour": rng.integers(1, 3), "number": rng.choice([-1.0, 1.0])}
            for _ in range(rng.integers(self.most))
        ]
        things.insert(rng.integers(len(things) + 1), {"colour": 0, "number": 2.0 * answer - 1})
        return {"things": tuple(things), "time": 0}


class Neighbours(Question):
    """On a ring, are the two marked nodes linked? Only the edges tell."""

    observation_space = spaces.Graph(spaces.Discrete(2), spaces.Discrete(1))

    def ask(self, rng, answer):
        ring = rng.permutation(rng.integers(4, 8))
        nodes = np.zeros(len(ring), np.int64)
        nodes[ring[[0, 1 if answer else 2]]] = 1
        links = np.stack([ring, np.roll(ring, 1)], 1)
        return spaces.GraphInstance(nodes, np.zeros(len(ring), np.int64), links)


class Either(Question):
    def __init__(self):  # not in the class, as Gymnasium 0.29 has no OneOf
        self.observation_space = spaces.OneOf([spaces.Discrete(2), spaces.Box(-1, 1, (2,))])

    def ask(self, rng, answer):
        return (0, 1 - answer) if rng.integers(2) else (1, np.float32([rng.random(), answer]))


class LongGame(AECEnv):
    """Only the last move counts: it wins if it repeats the cue, and otherwise loses.

    An observation is the cue before the last move, and 3 before any other.
    """

    metadata = {}
    possible_agents = ("first", "second")

    def __init__(self, moves=300, turns="alternate"):
        self.length, self.alternates = moves, turns == "alternate"
        self.rng = np.random.default_rng()

    def observation_space(self, agent):
        return spaces.Discrete(4)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        return self.cue if self.moves == self.length - 1 else 3

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.agent_selection = list(self.possible_agents), "first"
        self.moves, self.cue = 0, int(self.rng.integers(3))
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, value) for value in (0.0, 0.0, False, False)
        )
        self.infos = {agent: {} for agent in self.agents}

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            self._was_dead_step(action)
            return
        self.moves += 1
        if self.moves == self.length:
            won = 1.0 if action == self.cue else -1.0
            self.rewards = {agent: won if agent == mover else -won for agent in self.agents}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
        self.agent_selection = "first" if self.alternates and mover == "second" else "second"
