"""PettingZoo's parallel envs."""

from collections.abc import Iterator, Mapping
from typing import Any

from vecenv.adapters.agents import AgentsAdapter, agent_error
from vecenv.adapters.results import conform_result
from vecenv.errors import InputError
from vecenv.validation import describe


class ParallelAdapter(AgentsAdapter):
    @staticmethod
    def sample_observations(env: Any) -> Iterator[Any]:
        for agent in env.possible_agents:
            env.action_space(agent).seed(0)
        yield from env.reset(seed=0)[0].values()
        while True:
            actions = {agent: env.action_space(agent).sample() for agent in env.agents}
            yield from (env.step(actions) if actions else env.reset())[0].values()

    def reset_env(self, index: int, kwargs: dict[str, Any]) -> None:
        obs, infos = _dicts("reset", 2, self.envs[index].reset(**kwargs))
        self._observe_all(self.begin_game(index), obs, infos)

    def step_env(self, index: int) -> None:
        env, slots, acted = self.envs[index], self.slots, self.live[index]
        actions = {agent: slots[row].read_action(row) for agent, row in acted.items()}
        obs, rewards, terminations, truncations, infos = _dicts("step", 5, env.step(actions))
        listed = dict.fromkeys(env.agents)
        live = {}
        for agent in acted | listed:
            row = acted[agent] if agent in acted else self.row(index, agent)
            terminated, truncated = terminations.get(agent, False), truncations.get(agent, False)
            if agent not in acted and (terminated or truncated):
                continue  # dead before and after: what the env repeats about it was counted then
            self.write_outcome(agent, row, rewards.get(agent, 0.0), terminated, truncated)
            if terminated or truncated or agent not in listed:
                self.retire(agent, row, obs.get(agent), infos.get(agent, {}), True)
                continue
            live[agent] = row
            if agent not in acted:
                self.episodes.begin(row)
            self.episodes.record(row, agent in acted)
        self.live[index] = live
        self._observe_all(live, obs, infos)

    def _observe_all(
        self, live: dict[Any, int], obs: Mapping[Any, Any], infos: Mapping[Any, Any]
    ) -> None:
        for agent, row in live.items():
            if agent not in obs:
                raise agent_error(agent, "it is in env.agents but has no observation")
            self.observe(agent, row, obs[agent], infos.get(agent, {}))


def _dicts(method: str, size: int, result: Any) -> tuple[Any, ...]:
    values = conform_result(method, size, result)
    for value in values:
        if type(value) is not dict and not isinstance(value, Mapping):
            raise InputError(f"{method} must return dicts by agent, got {describe(value)}")
    return values
