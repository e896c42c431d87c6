"""PettingZoo parallel envs: a row for each possible agent, whether or not it is alive."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from vecenv import _C
from vecenv.adapters.base import Adapter, Binding
from vecenv.adapters.results import conform_result, scalar_codec
from vecenv.errors import InputError
from vecenv.rows import masks
from vecenv.rows.layout import Layout
from vecenv.rows.spaces import Space, mask_size
from vecenv.rows.spec import SpaceSpec
from vecenv.validation import describe


class _Slot:
    """Moves one agent's values in and out of rows, padding them if its spaces are smaller."""

    def __init__(self, spec: SpaceSpec, own: tuple[Space, Space], declared_obs: Space) -> None:
        obs_space, action_space = own
        self.obs = spec.obs.codec()
        self.actions = spec.actions.codec()
        self.mask = masks.mask_codec(action_space, spec.mask_size)
        self.choices = mask_size(action_space)
        self.mask_in_obs = masks.mask_in_observation(declared_obs, self.choices)
        self.obs_part = _part(obs_space, spec.observation_space)
        self.action_part = _part(action_space, spec.action_space)
        if self.obs_part:
            self.obs = Layout(obs_space, "observation", spec.text_bytes).codec()
            self.scratch = np.zeros(obs_space.shape or (), spec.obs.dtype)

    def write_obs(self, value: Any, rows: NDArray[Any], row: int) -> None:
        if self.obs_part:
            self.obs.pack(value, self.scratch, 0)
            rows[row][self.obs_part] = self.scratch
        else:
            self.obs.pack(value, rows, row)

    def read_action(self, rows: NDArray[np.uint8], row: int) -> Any:
        action = self.actions.build(rows, row)
        return action[self.action_part].copy() if self.action_part else action


def _part(own: Space, padded: Space) -> tuple[slice, ...]:
    """The corner of a padded Box that is the agent's own; empty if that is all of it."""
    if not isinstance(own, spaces.Box) or own.shape == padded.shape:
        return ()
    return tuple(slice(size) for size in own.shape)


class PettingZooAdapter(Adapter):
    def __init__(self, envs: Sequence[Any], binding: Binding) -> None:
        super().__init__(envs, binding)
        spec = self.spec
        count = spec.agents_per_env
        own = spec.unpadded or [(spec.observation_space, spec.action_space)] * count
        self.slots = [
            _Slot(spec, pair, envs[0].observation_space(agent))
            for pair, agent in zip(own, envs[0].possible_agents, strict=True)
        ]
        self.row_of = [
            {agent: index * count + slot for slot, agent in enumerate(env.possible_agents)}
            for index, env in enumerate(envs)
        ]
        self.live: list[dict[Any, int]] = [{} for _ in envs]  # agent -> row
        self.episodes = _C.Episodes(self.rows)
        self.reward = scalar_codec("reward", np.float64)
        self.terminated = scalar_codec("terminated", np.bool_)
        self.truncated = scalar_codec("truncated", np.bool_)
        if any(slot.choices < spec.mask_size for slot in self.slots):
            self.rows.has_action_mask[0] = True

    @staticmethod
    def spaces(env: Any) -> tuple[dict[Any, tuple[Space, Space]], int]:
        agents = list(env.possible_agents)
        if not agents or len(set(agents)) != len(agents):
            raise InputError(f"possible_agents must name each agent once, got {describe(agents)}")
        return {a: (env.observation_space(a), env.action_space(a)) for a in agents}, len(agents)

    @staticmethod
    def sample_observations(env: Any) -> Iterator[Any]:
        for agent in env.possible_agents:
            env.action_space(agent).seed(0)
        yield from env.reset(seed=0)[0].values()
        while True:
            actions = {agent: env.action_space(agent).sample() for agent in env.agents}
            yield from (env.step(actions) if actions else env.reset())[0].values()

    def reset(self, index: int, kwargs: dict[str, Any]) -> None:
        env = self.envs[index]
        obs, infos = _dicts("reset", 2, env.reset(**kwargs))
        for row in self.row_of[index].values():
            self.episodes.vacate(row)
        self.live[index] = live = {agent: self._row(index, agent) for agent in env.agents}
        if not live:
            raise InputError("env.agents is empty after reset")
        for agent, row in live.items():
            self._observe(agent, row, obs, infos)
            self.episodes.begin(row)

    def step(self) -> None:
        self.episodes.clear_outcomes()
        self.rows.game_over.fill(False)
        for index in range(len(self.envs)):
            self.current_env[0] = index
            self._step_env(index)

    def _step_env(self, index: int) -> None:
        env, rows, slots, acted = self.envs[index], self.rows, self.slots, self.live[index]
        actions = {
            agent: slots[row % len(slots)].read_action(rows.actions, row)
            for agent, row in acted.items()
        }
        obs, rewards, terminations, truncations, infos = _dicts("step", 5, env.step(actions))
        listed = dict.fromkeys(env.agents)
        live = {}
        for agent in acted | listed:
            row = acted[agent] if agent in acted else self._row(index, agent)
            terminated, truncated = terminations.get(agent, False), truncations.get(agent, False)
            if agent not in acted and (terminated or truncated):
                continue  # dead before and after: what the env repeats about it was counted then
            try:
                self.reward.pack(rewards.get(agent, 0.0), rows.rewards, row)
                if terminated is not False or truncated is not False:
                    self.terminated.pack(terminated, rows.terminated, row)
                    self.truncated.pack(truncated, rows.truncated, row)
            except InputError as error:
                raise InputError(f"agent {agent!r}: {error}") from None
            if terminated or truncated or agent not in listed:
                self._retire(agent, row, obs, infos)
                continue
            live[agent] = row
            if agent not in acted:
                self.episodes.begin(row)
            self.episodes.record(row, agent in acted)
        self.live[index] = live
        for agent, row in live.items():
            self._observe(agent, row, obs, infos)
        if not live:
            rows.game_over[index * len(slots) : (index + 1) * len(slots)] = True
            self.reset(index, {})

    def _observe(
        self, agent: Any, row: int, obs: Mapping[Any, Any], infos: Mapping[Any, Any]
    ) -> None:
        slot, rows, info = self.slots[row % len(self.slots)], self.rows, infos.get(agent, {})
        try:
            if agent not in obs:
                raise InputError("it is in env.agents but has no observation")
            slot.write_obs(obs[agent], rows.obs, row)
            self.infos.add(row, info, False)
            if slot.choices:
                mask = obs[agent][masks.KEY] if slot.mask_in_obs else info.get(masks.KEY)
                if mask is None:
                    rows.action_mask[row, : slot.choices] = True
                else:
                    slot.mask.pack(mask, rows.action_mask, row)
                    rows.has_action_mask[0] = True
        except InputError as error:
            raise InputError(f"agent {agent!r}: {error}") from None

    def _retire(
        self, agent: Any, row: int, obs: Mapping[Any, Any], infos: Mapping[Any, Any]
    ) -> None:
        rows = self.rows
        if not rows.truncated[row]:
            rows.terminated[row] = True  # also for one that left env.agents without a flag
        try:
            if agent in obs:  # or else its last observation stands as the final one
                self.slots[row % len(self.slots)].write_obs(obs[agent], rows.obs, row)
        except InputError as error:
            raise InputError(f"agent {agent!r}: {error}") from None
        self.infos.add(row, infos.get(agent, {}), True)
        self.episodes.record(row, True)
        self.episodes.vacate(row)

    def _row(self, index: int, agent: Any) -> int:
        if agent not in self.row_of[index]:
            raise InputError(f"agent {agent!r} is in env.agents but not in possible_agents")
        return self.row_of[index][agent]


def _dicts(method: str, size: int, result: Any) -> tuple[Any, ...]:
    values = conform_result(method, size, result)
    for value in values:
        if type(value) is not dict and not isinstance(value, Mapping):
            raise InputError(f"{method} must return dicts by agent, got {describe(value)}")
    return values
