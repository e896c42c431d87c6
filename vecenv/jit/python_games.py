"""The uncompiled form of a JitEnv with agents: a parallel or a turn-based PettingZoo env."""

import copy
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pettingzoo

from vecenv.jit.definition import Definition
from vecenv.jit.fields import Array
from vecenv.jit.python_env import FLAG, GAME_STEP_RETURNS, Uncompiled
from vecenv.rows.spaces import Space

ByAgent = dict[Any, Any]


class _Outcome(NamedTuple):
    """Of a step, for each agent that was alive before it."""

    rewards: ByAgent
    terminations: ByAgent
    truncations: ByAgent

    def has_ended(self, agent: Hashable) -> bool:
        return bool(self.terminations[agent] or self.truncations[agent])


class _Game(Uncompiled):
    def __init__(self, jit_env: Any, definition: Definition) -> None:
        super().__init__(jit_env, definition)
        self.possible_agents = list(definition.agents)
        self.agents: list[Any] = []
        self._index = {name: index for index, name in enumerate(definition.agents)}
        # Each agent's own, so that seeding one's does not seed another's.
        self.observation_spaces = {x: copy.deepcopy(jit_env.observation_space) for x in self._index}
        self.action_spaces = {x: copy.deepcopy(jit_env.action_space) for x in self._index}
        self.np_random = np.random.default_rng()

    def observation_space(self, agent: Hashable) -> Space:
        return self.observation_spaces[agent]  # type: ignore[no-any-return]

    def action_space(self, agent: Hashable) -> Space:
        return self.action_spaces[agent]  # type: ignore[no-any-return]

    def _is_alive(self, agent: Hashable) -> bool:
        never_die = "is_alive" not in self._definition.methods
        return never_die or bool(self._call("is_alive", self._index[agent]))

    def _begin_game(self, seed: int | None) -> None:
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        self._begin(self.np_random)
        self.agents = list(filter(self._is_alive, self.possible_agents))
        if not self.agents:
            raise ValueError("no agent is alive after reset")

    def _play(self, actions: Mapping[Any, Any]) -> _Outcome:
        rewards = np.zeros(len(self._index))
        by_index = {self._index[agent]: action for agent, action in actions.items()}
        ended = self._call("step", self._actions(by_index), rewards.view(Array), self.np_random)
        if not isinstance(ended, FLAG):
            raise TypeError(GAME_STEP_RETURNS)
        return _Outcome(
            {agent: rewards.item(self._index[agent]) for agent in self.agents},
            {agent: bool(ended) or not self._is_alive(agent) for agent in self.agents},
            dict.fromkeys(self.agents, self._count_step()),
        )


class ParallelGame(_Game, pettingzoo.ParallelEnv):  # type: ignore[misc]
    def reset(self, seed: int | None = None, options: Any = None) -> tuple[ByAgent, ByAgent]:
        self._begin_game(seed)
        obs = {agent: self._observe(self._index[agent]) for agent in self.agents}
        return obs, {agent: self._info_before_action(self._index[agent]) for agent in self.agents}

    def step(self, actions: Mapping[Any, Any]) -> tuple[ByAgent, ...]:
        outcome = self._play({agent: actions[agent] for agent in self.agents})
        obs, infos = {}, {}
        for agent in self.agents:
            index, has_ended = self._index[agent], outcome.has_ended(agent)
            obs[agent] = self._observe(index)
            infos[agent] = self._last_info(index) if has_ended else self._info_before_action(index)
        self.agents = [agent for agent in self.agents if not outcome.has_ended(agent)]
        return obs, *outcome, infos


class TurnBasedGame(_Game, pettingzoo.AECEnv):  # type: ignore[misc]
    def reset(self, seed: int | None = None, options: Any = None) -> None:
        self._begin_game(seed)
        self.rewards = dict.fromkeys(self.agents, 0.0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0.0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos: ByAgent = {agent: {} for agent in self.agents}
        self._skip_agent_selection = None
        self._give_turn(self.agents)

    def observe(self, agent: Hashable) -> Any:
        return self._observe(self._index[agent])

    def step(self, action: Any) -> None:
        mover = self.agent_selection
        if self.terminations[mover] or self.truncations[mover]:
            self._was_dead_step(action)
            return
        outcome = self._play({mover: action})
        self.rewards, self.terminations, self.truncations = outcome
        self._cumulative_rewards[mover] = 0.0
        self._accumulate_rewards()
        self.infos = {
            agent: self._last_info(self._index[agent]) if outcome.has_ended(agent) else {}
            for agent in self.agents
        }
        if left := [agent for agent in self.agents if not outcome.has_ended(agent)]:
            self._give_turn(left)
        self._deads_step_first()

    def _give_turn(self, alive: list[Any]) -> None:
        index = self._call("whose_turn")
        if not 0 <= index < len(self.possible_agents) or self.possible_agents[index] not in alive:
            raise ValueError(
                f"the turn must go to an agent that is alive, but whose_turn is {index}"
            )
        self.agent_selection = self.possible_agents[index]
        self.infos[self.agent_selection] = self._info_before_action(index)
