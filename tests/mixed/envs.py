"""An env of each kind. Their observations, rewards and endings are random, and go in a ledger.

Each has its `ledger` set before its first reset. Each raises if it gets an illegal action.
"""

from unittest.mock import Mock

import gymnasium
import numpy as np
import pettingzoo
from gymnasium.spaces import Dict, MultiBinary

import vecenv
from tests.mixed import spaces

PLAYERS = ("red_0", "blue_0", "red_1")


class Agent:
    """One agent's spaces, and what it is shown and paid. These keywords are each env's."""

    def __init__(self, slot, observations, actions, masks, lengths, truncation, extra=0, wage=0):
        assert isinstance(lengths, tuple), f"the env was given a tuple, and got {lengths!r}"
        self.slot, self.masks, self.wage = slot, masks, wage
        self.lengths, self.truncation = lengths, truncation
        self.observation_space = spaces.OBSERVATIONS[observations](extra)
        self.action_space = spaces.ACTIONS[actions](extra)
        if masks == "observation":
            mask = MultiBinary(int(spaces.choices(self.action_space).sum()))
            self.observation_space = Dict({**self.observation_space, "action_mask": mask})

    def observe(self, rng):
        """A new observation, and its info."""
        obs = spaces.sample(self.observation_space, rng)
        if self.masks:
            self.mask = spaces.sample_mask(self.action_space, rng)
        if self.masks == "observation":
            obs["action_mask"] = self.mask.astype(np.int8)
        return obs, {"action_mask": self.mask} if self.masks == "info" else {}

    def check(self, action):
        if self.masks:
            assert spaces.is_legal(action, self.action_space, self.mask), (action, self.mask)

    def draw_length(self, rng):
        return rng.integers(*self.lengths, endpoint=True)

    def pay(self, rng, ledger):
        """Quarters, whose sums are exact."""
        reward = self.wage + self.slot + int(rng.integers(-12, 12)) / 4
        ledger.pay(self.slot, reward)
        return reward

    def end(self, rng, ledger):
        """Whether the episode is terminated or truncated, and its last info."""
        truncated = bool(rng.random() < self.truncation)
        coins, success = float(rng.integers(100)), bool(rng.integers(2))
        shared = {"is_success": success} | ({"sometimes": coins / 2} if coins % 3 == 0 else {})
        ledger.end(self.slot, not truncated, shared | {"stats.coins": coins})
        return not truncated, truncated, shared | {"stats": {"coins": coins}}


class Single(gymnasium.Env):
    def __init__(self, slot=0, **kwargs):
        self.agent = agent = Agent(slot, **kwargs)
        self.observation_space, self.action_space = agent.observation_space, agent.action_space
        if agent.masks == "method":
            self.action_masks = lambda: agent.mask

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.ledger.seeded(seed, self.agent.slot)
        self.steps_left = self.agent.draw_length(self.np_random)
        obs, info = self.agent.observe(self.np_random)
        self.ledger.ask(self.agent.slot, obs)
        return obs, info

    def step(self, action):
        self.ledger.begin_step()
        return self.advance(action)

    def advance(self, action):
        agent, rng, ledger = self.agent, self.np_random, self.ledger
        agent.check(action)
        reward = agent.pay(rng, ledger)
        obs, info = agent.observe(rng)
        self.steps_left -= 1
        if self.steps_left:
            ledger.ask(agent.slot, obs)
            return obs, reward, False, False, info
        terminated, truncated, last_info = agent.end(rng, ledger)
        ledger.end_game()
        return obs, reward, terminated, truncated, info | last_info


def generous(**kwargs):
    """For a list of unlike envs."""
    return Single(wage=10, **kwargs)


class _Member(Single):
    step = Single.advance


class Vector(gymnasium.vector.SyncVectorEnv):
    def __init__(self, agents, autoreset, **kwargs):
        members = [lambda slot=slot: _Member(slot, **kwargs) for slot in range(agents)]
        super().__init__(members, autoreset_mode=autoreset)

    def reset(self, **kwargs):
        for member in self.envs:
            member.ledger = self.ledger
        return super().reset(**kwargs)

    def step(self, actions):
        self.ledger.begin_step()
        return super().step(actions)


class Batched(vecenv.BatchedEnv):
    def __init__(self, agents, **kwargs):
        self.agents = [Agent(slot, **kwargs) for slot in range(agents)]
        self.num_agents, self.steps_left = agents, np.zeros(agents, int)
        self.single_observation_space = self.agents[0].observation_space
        self.single_action_space = self.agents[0].action_space
        self.last_generator, self.numbers = None, np.zeros((agents, 3))
        if kwargs["masks"]:
            self.action_masks = lambda: np.stack([agent.mask for agent in self.agents])

    def reset(self, agents, options):
        if self.np_random is not self.last_generator:  # the engine has seeded the env
            self.last_generator = self.np_random
            self.ledger.seeded(self.np_random.bit_generator.seed_seq.entropy)
        for slot in agents.tolist():
            self.steps_left[slot] = self.agents[slot].draw_length(self.np_random)
            self.ledger.ask(slot, self._observe(slot))

    def step(self, actions):
        rng, ledger = self.np_random, self.ledger
        ledger.begin_step()
        self.steps_left -= 1
        for slot, agent in enumerate(self.agents):
            if agent.masks:
                agent.check(actions[slot])
            self.rewards[slot] = agent.pay(rng, ledger)
            obs = self._observe(slot)
            if self.steps_left[slot]:
                ledger.ask(slot, obs)
            else:
                self.terminated[slot], self.truncated[slot], info = agent.end(rng, ledger)
                self.numbers[slot] = (
                    info["is_success"],
                    info["stats"]["coins"],
                    info.get("sometimes"),
                )
                ledger.end_game()

    def episode_infos(self):
        return dict(zip(("is_success", "stats.coins", "sometimes"), self.numbers.T, strict=True))

    def _observe(self, slot):
        obs, _ = self.agents[slot].observe(self.np_random)
        _write_row(self.obs, slot, obs)
        return obs


def _write_row(arrays, row, value):
    if isinstance(arrays, np.ndarray):
        arrays[row] = value
    else:
        for key in arrays if isinstance(arrays, dict) else range(len(arrays)):
            _write_row(arrays[key], row, value[key])


class _Game:
    """What PettingZoo's two kinds of env share. With `unequal`, blue_0 has larger spaces."""

    ledger = Mock()  # for the env that a central critic builds only to try its state

    def __init__(self, agents, unequal, deaths, has_state, **kwargs):
        self.metadata, self.deaths, self.has_state = {}, deaths, has_state
        self.possible_agents = list(PLAYERS[:agents])
        self.players = {
            name: Agent(slot, extra=int(unequal and name == "blue_0"), **kwargs)
            for slot, name in enumerate(self.possible_agents)
        }

    def observation_space(self, agent):
        return self.players[agent].observation_space

    def action_space(self, agent):
        return self.players[agent].action_space

    def state(self):
        if not self.has_state:
            raise NotImplementedError
        return np.array([self.steps_left, len(self.agents)])

    def begin(self, seed):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.ledger.seeded(seed)
        self.agents = self.possible_agents.copy()
        self.steps_left = self.players["red_0"].draw_length(self.rng)

    def is_ending(self):
        """Whether an agent's episode ends with this step."""
        return not self.steps_left or self.rng.random() < self.deaths


class Parallel(_Game, pettingzoo.ParallelEnv):
    def reset(self, seed=None, options=None):
        self.begin(seed)
        observations, infos = {}, {}
        for name, player in self.players.items():
            observations[name], infos[name] = player.observe(self.rng)
            self.ledger.ask(player.slot, observations[name])
        return observations, infos

    def step(self, actions):
        rng, ledger = self.rng, self.ledger
        ledger.begin_step()
        self.steps_left -= 1
        observations, rewards, terminations, truncations, infos = {}, {}, {}, {}, {}
        for name in self.agents.copy():
            player = self.players[name]
            player.check(actions[name])
            rewards[name] = player.pay(rng, ledger)
            observations[name], infos[name] = player.observe(rng)
            terminations[name] = truncations[name] = False
            if self.is_ending():
                terminations[name], truncations[name], infos[name] = player.end(rng, ledger)
                self.agents.remove(name)
            else:
                ledger.ask(player.slot, observations[name])
        if not self.agents:
            ledger.end_game()
        return observations, rewards, terminations, truncations, infos


class TurnBased(_Game, pettingzoo.AECEnv):
    """Any agent may move next, and any may be paid. With `rare_mover`, blue_0 seldom moves."""

    def __init__(self, rare_mover, **kwargs):
        super().__init__(**kwargs)
        self.eagerness = {name: 0.08 if rare_mover and name == "blue_0" else 1 for name in PLAYERS}

    def reset(self, seed=None, options=None):
        self.begin(seed)
        self.playing = self.agents.copy()
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = self.rewards.copy()
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = self.terminations.copy()
        self.observations, self.infos = {}, {}
        for name in self.agents:
            self._look(name)
        self._choose_mover()

    def observe(self, agent):
        return self.observations[agent]

    def step(self, action):
        mover, rng, ledger = self.agent_selection, self.rng, self.ledger
        if mover not in self.playing:
            self._was_dead_step(action)
            return
        ledger.begin_step()
        self.players[mover].check(action)
        self.steps_left -= 1
        self._cumulative_rewards[mover] = 0.0
        for name in self.playing.copy():
            player, is_ending = self.players[name], self.is_ending()
            self.rewards[name] = player.pay(rng, ledger) if is_ending or rng.random() < 0.5 else 0.0
            if is_ending:
                self._look(name)
                ending = player.end(rng, ledger)
                self.terminations[name], self.truncations[name], self.infos[name] = ending
                self.playing.remove(name)
        self._accumulate_rewards()
        if self.playing:
            self._choose_mover()
        else:
            ledger.end_game()
        self._deads_step_first()

    def _look(self, name):
        self.observations[name], self.infos[name] = self.players[name].observe(self.rng)

    def _choose_mover(self):
        mover = max(self.playing, key=lambda name: self.rng.exponential(self.eagerness[name]))
        self._look(mover)
        self.ledger.ask(self.players[mover].slot, self.observations[mover])
        self.agent_selection = mover


class Twin:
    """A port cannot keep a ledger, so its Python original takes the same steps and keeps one."""

    def __init__(self, original, ledger, seed):
        self.original, self.ledger = original, ledger
        ledger.seeded(seed)
        ledger.ask(0, original.reset(seed=seed)[0])

    def step(self, actions):
        self.ledger.begin_step()
        obs, reward, terminated, truncated, _ = self.original.step(actions[0])
        self.ledger.pay(0, reward)
        if terminated or truncated:
            self.ledger.end(0, terminated, {})
            self.ledger.end_game()
            obs, _ = self.original.reset()
        self.ledger.ask(0, obs)
