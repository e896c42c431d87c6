"""Small envs, each built to expose one kind of mistake. Workers import this, so it stays light."""

import copy
import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


class Counter(gymnasium.Env):
    """Observes (seed, episode, step, last action), so a lost or misrouted step shows."""

    observation_space = spaces.Box(-1, 2**40, (4,), np.int64)
    action_space = spaces.Discrete(5)

    def __init__(self, delay=0.0, hook=None, closed_log=None, infos=True):
        self.delay, self.hook, self.closed_log, self.infos = delay, hook, closed_log, infos
        self.tag, self.episode, self.t, self.steps, self.level = -1, 0, 0, 0, 0
        self.happen("init")

    def happen(self, event):
        if self.hook:
            self.hook(self, event)

    def observe(self, action):
        info = {"t": self.t, "tag": self.tag} if self.infos and self.t % 2 == 0 else {}
        return np.array([self.tag, self.episode, self.t, action]), info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.happen("reset")
        if seed is not None:
            self.tag, self.episode = seed, 0
        self.episode, self.t, self.options = self.episode + 1, 0, options
        return self.observe(-1)

    def step(self, action):
        self.steps += 1
        self.happen("step")
        if self.delay:
            time.sleep(self.delay * self.np_random.random())
        self.t += 1
        obs, info = self.observe(action)
        return obs, self.t + action / 8, bool(action == 4), self.t >= 3 + self.tag % 4, info

    def add(self, a, b=0):
        return self.tag + a + b

    def pid(self):
        return os.getpid()

    def render(self):
        return np.full((2, 2, 3), self.t, np.uint8)

    def close(self):
        if self.closed_log:
            with Path(self.closed_log).open("a") as log:
                log.write(f"{os.getpid()}-{id(self)}\n")


class Holder(Counter):
    """Keeps whatever it is given."""

    def __init__(self, held=None):
        super().__init__()
        self.held = held

    def read(self, key):
        return self.held[key]

    def apply(self, function):
        return function(self.held)


class Saver(Counter):
    """Takes its time to close, and then leaves a file."""

    def __init__(self, path, seconds):
        super().__init__()
        self.path, self.seconds = path, seconds

    def close(self):
        time.sleep(self.seconds)
        Path(self.path).touch()


def on(event, action, step=None):
    """A hook for Counter that calls `action` at an event, or at only one of its steps."""
    return lambda env, now: action() if now == event and step in (None, env.steps) else None


class Scripted(gymnasium.Env):
    """Returns a valid sample from reset and from its first step, and `result` from then on."""

    def __init__(self, space, action_space=None, **result):
        self.observation_space = copy.deepcopy(space)
        self.action_space = action_space or spaces.Discrete(2)
        self.result, self.actions = result, []

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        self.actions.append(action)
        plain = {"reward": 0.0, "terminated": False, "truncated": False, "info": {}}
        result = {"obs": self.observation_space.sample()} | plain
        return tuple((result | (self.result if len(self.actions) > 1 else {})).values())


class Sampler(gymnasium.Env):
    """Observes seeded samples of any space, and reports each action in its info."""

    def __init__(self, space, action_space):
        self.observation_space, self.action_space = copy.deepcopy((space, action_space))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward, a, b = self.np_random.random(3)
        return self.observation_space.sample(), reward, a < 0.15, b < 0.15, {"action": action}


class Village:
    """A parallel env in which agents follow a script of (step, agent, event)."""

    possible_agents = ("a", "b", "c")
    SCRIPT = (
        (1, "a", "terminate"),
        (2, "c", "join"),
        (3, "a", "join"),
        (3, "b", "truncate"),
        (4, "c", "vanish"),
        (5, "a", "terminate"),
    )

    def observation_space(self, agent):
        return spaces.Box(0, 99, (2,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agents):
        return {a: np.array([1 + "abc".index(a), self.t], np.float32) for a in agents}

    def reset(self, seed=None, options=None):
        self.agents, self.t = ["a", "b"], 0
        return self.observe(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        self.t += 1
        events = {agent: event for t, agent, event in self.SCRIPT if t == self.t}
        seen = [a for a in self.possible_agents if a in self.agents or a in events]
        self.agents = [a for a in seen if events.get(a, "join") == "join"]
        return (
            self.observe(a for a in seen if events.get(a) != "vanish"),
            {a: float(a in actions) for a in seen},
            {a: events.get(a) == "terminate" for a in seen},
            {a: events.get(a) == "truncate" for a in seen},
            {a: {} for a in seen},
        )


class Sides:
    """A zero-sum parallel env. Each blue loses 1 and leaves at step 1; each red wins 1 at `length`.

    Agents called "absent" never join, and with `endless` the blues keep coming back.
    """

    def __init__(self, size=81, length=1, absent=0, endless=False):
        self.players = [f"{side}_{n}" for side in ("red", "blue") for n in range(size)]
        self.possible_agents = self.players + [f"absent_{n}" for n in range(absent)]
        self.length, self.endless = length, endless

    def observation_space(self, agent):
        return spaces.Discrete(2)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.agents, self.t = list(self.players), 0
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        self.t += 1
        over = self.t == self.length and not self.endless
        rewards = {a: -1.0 if "blue" in a else 1.0 for a in actions if over or "blue" in a}
        self.agents = [a for a in (self.players if self.endless else actions) if a not in rewards]
        return dict.fromkeys(self.players, 0), rewards, dict.fromkeys(rewards, True), {}, {}


class Unequal:
    """A parallel env of two agents, which raises on an action outside an agent's own space."""

    possible_agents = ("small", "large")

    def __init__(self, action_spaces, widths=(2, 3)):
        self.actions = dict(zip(self.possible_agents, action_spaces, strict=True))
        self.widths = dict(zip(self.possible_agents, widths, strict=True))

    def observation_space(self, agent):
        return spaces.Box(0, 1, (self.widths[agent],))

    def action_space(self, agent):
        return self.actions[agent]

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return {a: np.ones(width, np.float32) for a, width in self.widths.items()}, {}

    def step(self, actions):
        assert all(self.actions[agent].contains(x) for agent, x in actions.items()), actions
        rewards = {agent: float(np.ravel(x)[0]) for agent, x in actions.items()}
        obs, self.agents = self.reset()[0], []
        return obs, rewards, dict.fromkeys(actions, True), {}, {}


class Constant(gymnasium.Env):
    """One observation and a reward of 1, until the time limit or for `length` steps."""

    observation_space = spaces.Box(-2000, 2000, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, length=5, terminate=False, level=0.0, noise=0.0, nan=None):
        self.length, self.terminate, self.level, self.noise = length, terminate, level, noise
        self.nan, self.steps = nan, 0

    def observe(self):
        return (self.level + self.noise * self.np_random.normal(size=2)).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t, self.steps = self.t + 1, self.steps + 1
        obs, reward, over = self.observe(), 1.0, self.t >= self.length
        if self.nan and self.steps > 20:
            obs, reward = (obs * np.nan, reward) if self.nan == "obs" else (obs, np.nan)
        return obs, reward, over and self.terminate, over, {}


class Recall(gymnasium.Env):
    """Shows a cue, then blanks; the fourth action is rewarded if it repeats the cue."""

    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.t = int(self.np_random.integers(2)), 0
        return self.cue, {}

    def step(self, action):
        self.t += 1
        return 2, float(self.t == 4 and action == self.cue), self.t == 4, False, {}


class OneLegal(gymnasium.Env):
    """Raises on any action but the one that its mask allows."""

    def __init__(self, source, choices=2000):
        self.source, self.action_space = source, spaces.Discrete(choices)
        parts = {"t": spaces.Discrete(9)}
        if source == "obs":
            parts["action_mask"] = spaces.MultiBinary(choices)
        if source == "method":
            self.action_masks = lambda: self.mask.astype(bool).tolist()
        self.observation_space = spaces.Dict(parts)

    def observe(self):
        self.legal = self.np_random.integers(self.action_space.n)
        self.mask = (np.arange(self.action_space.n) == self.legal).astype(np.int8)
        given = {self.source: {"action_mask": self.mask}}
        return {"t": self.t} | given.get("obs", {}), given.get("info", {})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe()

    def step(self, action):
        assert action == self.legal, "illegal action"
        self.t += 1
        obs, info = self.observe()
        return obs, 1.0, self.t == 7, False, info


def every_kind():
    """The env of tests/fixtures/run-format-1: a leaf for each way of reading an observation."""
    observations = spaces.Dict(
        category=spaces.Discrete(3, start=1),
        grid=spaces.Box(0, 4, (2, 2, 2), np.uint8),
        picture=spaces.Box(0, 1, (16, 16), np.float32),
        text=spaces.Text(6),
        vector=spaces.Tuple([spaces.Box(-5, 5, (2,)), spaces.MultiBinary(2)]),
    )
    actions = spaces.Tuple(
        [spaces.Discrete(3), spaces.MultiDiscrete([2, 4]), spaces.Box(0, 2, (1,))]
    )
    return Sampler(observations, actions)


class AddToReward(gymnasium.RewardWrapper):
    def __init__(self, env, amount=1):
        super().__init__(env)
        self.amount = amount

    def reward(self, reward):
        return reward + self.amount


class ScaleReward(gymnasium.RewardWrapper):
    def __init__(self, env, scale=2):
        super().__init__(env)
        self.scale = scale

    def reward(self, reward):
        return reward * self.scale
