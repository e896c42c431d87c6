"""PettingZoo's turn-based (AEC) envs. A step of the engine is one agent's move.

The steps in which PettingZoo removes a finished agent are taken here, and never seen. An agent is
observed when it joins, on each of its turns and when it ends; in between its row stays as it was.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from vecenv.adapters.agents import AgentsAdapter
from vecenv.adapters.base import Binding
from vecenv.adapters.last_rewards import LastRewards, inside_plain_wrappers
from vecenv.errors import InputError
from vecenv.rows.masks import KEY
from vecenv.rows.spec import EnvKind


class TurnBasedAdapter(AgentsAdapter):
    env_kind = EnvKind.TURN_BASED

    def __init__(self, envs: Sequence[Any], binding: Binding) -> None:
        super().__init__(envs, binding)
        self.movers = [0] * len(envs)  # the row whose turn it is
        self.unmoved: list[int] = []  # rows whose episode ended before their first move
        self.last_rewards = [LastRewards(env) for env in envs]
        self.inner_envs = [inside_plain_wrappers(env) for env in envs]

    @staticmethod
    def sample_observations(env: Any) -> Iterator[Any]:
        for agent in env.possible_agents:
            env.action_space(agent).seed(0)
        env.reset(seed=0)
        while True:
            for agent in env.agent_iter():
                obs, _, terminated, truncated, info = env.last()
                yield obs
                mask = obs.get(KEY, info.get(KEY)) if isinstance(obs, dict) else info.get(KEY)
                env.step(None if terminated or truncated else env.action_space(agent).sample(mask))
            env.reset()

    def reset_env(self, index: int, kwargs: dict[str, Any]) -> None:
        env, count = self.envs[index], self.spec.agents_per_env
        env.reset(**kwargs)
        self.rows.acting[index * count : (index + 1) * count] = False
        live = self.begin_game(index)
        for agent in [a for a in live if env.terminations.get(a) or env.truncations.get(a)]:
            self.episodes.vacate(live.pop(agent))
        if not live:
            raise InputError("every agent is terminated or truncated after reset")
        self._remove_finished(index, {})
        self.last_rewards[index].begin_game(self._next_turn(index, list(live)))

    def step(self) -> None:
        # Episodes.clear_outcomes finds ended rows by their lengths, so it misses a length of 0.
        if self.unmoved:
            self.rows.clear_outcomes(self.unmoved)
            self.unmoved = []
        super().step()

    def step_env(self, index: int) -> None:
        env, rows, mover = self.envs[index], self.rows, self.movers[index]
        env.step(self.slots[mover].read_action(mover))
        rows.acting[mover] = False
        rows.action_mask[mover] = False

        # Each of these lookups goes through all of PettingZoo's wrappers.
        rewards, terminations, truncations = env.rewards, env.terminations, env.truncations
        listed, before, joined = dict.fromkeys(env.agents), self.live[index], []
        self.live[index] = live = {}
        ended = {}
        for agent in before | listed:
            row = before[agent] if agent in before else self.row(index, agent)
            terminated, truncated = terminations.get(agent, False), truncations.get(agent, False)
            if agent not in before and (terminated or truncated):
                continue  # it has ended, and the env has yet to remove it
            reward = rewards.get(agent, 0.0)
            self.write_outcome(agent, row, reward, terminated, truncated)
            if reward:
                self.last_rewards[index].add_paid(agent, rows.rewards.item(row))
            if terminated or truncated or agent not in listed:
                ended[agent] = row
                continue
            live[agent] = row
            if agent not in before:
                self.episodes.begin(row)
                joined.append(agent)
            self.episodes.record(row, row == mover)
        if ended or len(live) < len(listed):
            self._remove_finished(index, ended)
        if live:
            agent = self._next_turn(index, joined)
            if unpaid := self.last_rewards[index].unpaid(agent):
                self._pay_late(live[agent], unpaid)

    def _pay_late(self, row: int, reward: float) -> None:
        """Add to the reward of a row whose step has been recorded."""
        recorded = self.rows.rewards[row]
        self.rows.rewards[row] = reward
        self.episodes.record(row, False)  # adds only the late reward to the episode's return
        self.rows.rewards[row] += recorded

    def _remove_finished(self, index: int, ended: dict[Any, int]) -> None:
        """PettingZoo gives an agent that has ended a last turn, to observe and to play None."""
        env = self.envs[index]
        for _ in range(len(env.agents)):
            if not env.agents or (agent := env.agent_selection) in self.live[index]:
                break
            if agent in ended:
                self._end(index, agent, ended.pop(agent))
            env.step(None)
        for agent, row in ended.items():  # its last turn comes later, or never
            self._end(index, agent, row)

    def _end(self, index: int, agent: Any, row: int) -> None:
        env = self.envs[index]
        obs = env.observe(agent) if agent in env.agents else None
        self.rows.rewards[row] += self.last_rewards[index].unpaid(agent)
        self.retire(agent, row, obs, env.infos.get(agent, {}), row == self.movers[index])
        if not self.rows.episode_lengths[row]:
            self.unmoved.append(row)

    def _next_turn(self, index: int, joined: Sequence[Any]) -> Any:
        """Observe the agent whose turn it is, and return it."""
        env, live = self.envs[index], self.live[index]
        if (mover := env.agent_selection) not in live:
            raise InputError(f"agent_selection is {mover!r}, but the agents in play are {[*live]}")
        infos = self.inner_envs[index].infos
        for agent in joined:
            if agent != mover:
                self.observe(agent, live[agent], env.observe(agent), infos.get(agent, {}))
                self.rows.action_mask[live[agent]] = False
        self.movers[index] = row = live[mover]
        self.observe(mover, row, env.observe(mover), infos.get(mover, {}))
        self.rows.acting[row] = True
        return mover
