"""What PettingZoo's two kinds of env share: a row for each possible agent, alive or not."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from vecenv import _C
from vecenv.adapters.base import Adapter, Binding
from vecenv.adapters.results import scalar_codec
from vecenv.adapters.states import STATE_KEY, StatePacker
from vecenv.errors import InputError
from vecenv.rows import masks
from vecenv.rows.block import Rows
from vecenv.rows.layout import Layout
from vecenv.rows.spaces import Space, mask_size
from vecenv.rows.spec import Agents, SpaceSpec
from vecenv.validation import describe


class Slot:
    """Moves one agent's values in and out of rows, padding them if its spaces are smaller."""

    def __init__(
        self, spec: SpaceSpec, team: SpaceSpec, place: int, declared: Space, rows: Rows
    ) -> None:
        """For the agent at `place` in `team`. `declared` is the observation space its env gives."""
        obs_space, action_space = team.observation_space, team.action_space
        if team.unpadded:
            obs_space, action_space = team.unpadded[place]
        self.rows = rows
        self.obs = _C.Codec(team.obs.root.codec_spec(), spec.obs.nbytes)
        self.actions = _C.Codec(team.actions.root.codec_spec(), spec.actions.nbytes)
        self.mask = masks.mask_codec(action_space, spec.mask_size)
        self.choices = mask_size(action_space)
        self.has_padded_choices = self.choices < team.mask_size
        self.mask_in_obs = masks.mask_in_observation(declared, self.choices)
        self.action_corner = _own_corner(action_space, team.action_space)
        self.corners: NDArray[Any] | None = None  # of every row, if the observation is padded
        if obs_corner := _own_corner(obs_space, team.observation_space):
            self.obs = Layout(obs_space, "observation", spec.text_bytes).codec()
            self.scratch = np.zeros(obs_space.shape or (), team.obs.dtype)
            self.corners = team.obs.root.view(rows.obs_bytes())[(slice(None), *obs_corner)]

    def write_obs(self, value: Any, row: int) -> None:
        if self.corners is None:
            self.obs.pack(value, self.rows.obs, row)
        else:
            self.obs.pack(value, self.scratch, 0)
            self.corners[row] = self.scratch

    def write_mask(self, obs: Any, info: Any, row: int) -> None:
        mask = obs[masks.KEY] if self.mask_in_obs else info.get(masks.KEY)
        if mask is None:
            self.rows.action_mask[row, : self.choices] = True
        else:
            self.mask.pack(mask, self.rows.action_mask, row)
            self.rows.has_action_mask[0] = True

    def read_action(self, row: int) -> Any:
        action = self.actions.build(self.rows.actions, row)
        return action[self.action_corner].copy() if self.action_corner else action


def _own_corner(own: Space, padded: Space) -> tuple[slice, ...]:
    """The corner of a padded Box that is the agent's own; empty if that is all of it."""
    if not isinstance(own, spaces.Box) or own.shape == padded.shape:
        return ()
    return tuple(slice(size) for size in own.shape)


class AgentsAdapter(Adapter):
    def __init__(self, envs: Sequence[Any], binding: Binding) -> None:
        super().__init__(envs, binding)
        spec, first = self.spec, envs[0]
        count, agents = spec.agents_per_env, list(first.possible_agents)
        by_slot = {
            slot: Slot(spec, group.spec, place, first.observation_space(agents[slot]), self.rows)
            for group in spec.groups
            for place, slot in enumerate(group.slots)
        }
        self.slots = [by_slot[slot] for slot in range(count)] * len(envs)  # by row
        self.row_of = [
            {agent: index * count + slot for slot, agent in enumerate(env.possible_agents)}
            for index, env in enumerate(envs)
        ]
        self.live: list[dict[Any, int]] = [{} for _ in envs]  # agent -> row
        self.episodes = _C.Episodes(self.rows)
        self.pack_state = None if spec.state_space is None else StatePacker(spec)
        self.reward = scalar_codec("reward", np.float64)
        self.terminated = scalar_codec("terminated", np.bool_)
        self.truncated = scalar_codec("truncated", np.bool_)
        if any(slot.has_padded_choices for slot in by_slot.values()):
            self.rows.has_action_mask[0] = True

    @staticmethod
    def spaces(env: Any) -> tuple[Agents, int]:
        if not hasattr(env, "possible_agents"):
            raise InputError(
                f"{type(env).__name__} is a PettingZoo env with no possible_agents. Each agent "
                "needs a row, so set that to a list of all that can ever join"
            )
        agents = list(env.possible_agents)
        if not agents or len(set(agents)) != len(agents):
            raise InputError(f"possible_agents must name each agent once, got {describe(agents)}")
        return {a: (env.observation_space(a), env.action_space(a)) for a in agents}, len(agents)

    def step(self) -> None:
        self.episodes.clear_outcomes()
        self.rows.game_over.fill(False)
        count = self.spec.agents_per_env
        for index in range(len(self.envs)):
            self.current_env[0] = index
            self.step_env(index)
            own = slice(index * count, (index + 1) * count)
            final_state = None
            if self.pack_state and self.rows.truncated[own].any():
                final_state = self.pack_state(self.envs[index])
            if not self.live[index]:
                self.rows.game_over[own] = True
                self.reset_env(index, {})
            if self.pack_state:
                self._deliver_state(index, final_state)

    def reset(self, index: int, kwargs: dict[str, Any]) -> None:
        self.reset_env(index, kwargs)
        if self.pack_state:
            self._deliver_state(index, None)

    def _deliver_state(self, index: int, final_state: bytes | None) -> None:
        assert self.pack_state
        info = {STATE_KEY: (self.pack_state(self.envs[index]), final_state)}
        self.infos.add(index * self.spec.agents_per_env, info, False)

    @abstractmethod
    def reset_env(self, index: int, kwargs: dict[str, Any]) -> None:
        """Reset one env, and observe its agents."""

    @abstractmethod
    def step_env(self, index: int) -> None:
        """Step one env, whose outcomes are cleared, and update its entry in `live`."""

    def begin_game(self, index: int) -> dict[Any, int]:
        """Start an episode for each agent of an env that has just been reset, and return them."""
        for row in self.row_of[index].values():
            self.episodes.vacate(row)
        self.live[index] = {agent: self.row(index, agent) for agent in self.envs[index].agents}
        if not self.live[index]:
            raise InputError("env.agents is empty after reset")
        for row in self.live[index].values():
            self.episodes.begin(row)
        return self.live[index]

    def write_outcome(
        self, agent: Any, row: int, reward: Any, terminated: Any, truncated: Any
    ) -> None:
        try:
            self.reward.pack(reward, self.rows.rewards, row)
            if terminated is not False or truncated is not False:
                self.terminated.pack(terminated, self.rows.terminated, row)
                self.truncated.pack(truncated, self.rows.truncated, row)
        except InputError as error:
            raise agent_error(agent, error) from None

    def observe(self, agent: Any, row: int, obs: Any, info: Any) -> None:
        slot = self.slots[row]
        try:
            slot.write_obs(obs, row)
            self.infos.add(row, info, False)
            if slot.choices:
                slot.write_mask(obs, info, row)
        except InputError as error:
            raise agent_error(agent, error) from None

    def retire(self, agent: Any, row: int, obs: Any, info: Any, acted: bool) -> None:
        """End the agent's episode. With `obs` None, the last one stands as the final one."""
        if not self.rows.truncated[row]:
            self.rows.terminated[row] = True  # also for one that left env.agents without a flag
        try:
            if obs is not None:
                self.slots[row].write_obs(obs, row)
        except InputError as error:
            raise agent_error(agent, error) from None
        self.infos.add(row, info, True)
        self.episodes.record(row, acted)
        self.episodes.vacate(row)

    def row(self, index: int, agent: Any) -> int:
        if agent not in self.row_of[index]:
            raise InputError(f"agent {agent!r} is in env.agents but not in possible_agents")
        return self.row_of[index][agent]


def agent_error(agent: Any, error: InputError | str) -> InputError:
    return InputError(f"agent {agent!r}: {error}")
