"""PufferLib's envs, unchanged. They own their arrays, and the adapter copies from them.

PufferLib's PettingZoo emulation needs nothing here: it is itself a parallel env.
"""

import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv import _C
from vecenv.adapters.arrays import ArrayAdapter, assign
from vecenv.adapters.base import Binding
from vecenv.adapters.gymnasium import GymnasiumAdapter
from vecenv.errors import InputError
from vecenv.rows.block import Rows
from vecenv.rows.spec import Agents


def _seed_only(kwargs: dict[str, Any]) -> dict[str, Any]:
    if "options" in kwargs:
        raise InputError("a PufferLib env's reset takes no options")
    return kwargs


class NativePufferAdapter(ArrayAdapter):
    def __init__(self, envs: Sequence[Any], binding: Binding) -> None:
        super().__init__(envs, binding)
        self.actions = [self.spec.actions.root.view(rows.actions) for rows in self.env_rows]

    @staticmethod
    def spaces(env: Any) -> tuple[Agents, int]:
        agents, count = ArrayAdapter.spaces(env)
        observation, action = agents[None]
        return {None: (_from_gym(observation), _from_gym(action))}, count

    def reset(self, index: int, kwargs: dict[str, Any]) -> None:
        env, rows = self.envs[index], self.env_rows[index]
        # Its C envs take nothing but a C int.
        seed = _seed_only(kwargs).get("seed", secrets.randbits(31))
        _, infos = env.reset(seed=seed % 2**31)
        self._observe(index, infos)
        self.episodes[index].clear_outcomes()
        self.episodes[index].begin_where(rows.mask)
        self.fill_action_mask(index)

    def step_env(self, index: int, rows: Rows, episodes: _C.Episodes) -> None:
        env, acted = self.envs[index], rows.mask.copy()
        # Envs written in C read their own array, which some keep flat, and ignore the argument.
        actions = self.actions[index].astype(env.actions.dtype)
        env.actions[...] = actions.reshape(env.actions.shape)
        *_, infos = env.step(actions)
        assign(rows.rewards, env.rewards, "rewards")
        assign(rows.terminated, env.terminals, "terminals")
        assign(rows.truncated, env.truncations, "truncations")
        rows.terminated[:] |= ~(env.masks | rows.truncated)  # an agent that has left has ended
        if not acted.all():
            rows.clear_outcomes(~acted)
        # The env has already reset itself, so `final_obs` gets the observation before this step.
        episodes.record_all()
        self._observe(index, infos)
        episodes.begin_where(rows.mask & (rows.terminated | rows.truncated | ~acted))

    def _observe(self, index: int, infos: Any) -> None:
        env, rows = self.envs[index], self.env_rows[index]
        assign(rows.obs, env.observations, "observations")
        assign(rows.mask, env.masks, "masks")
        if not rows.mask.all():
            rows.obs[~rows.mask] = 0
        # Its infos are reports about the whole env, any number a step, tied to no agent.
        reports = [infos] if isinstance(infos, dict) else list(infos or ())
        if reports := [report for report in reports if report]:
            info = reports[0] if len(reports) == 1 else {"infos": reports}
            self.infos.add(index * self.count, info, False)


def _from_gym(space: Any) -> Any:
    """A PufferEnv may declare the old `gym` package's spaces."""
    if isinstance(space, spaces.Space):
        return space
    if hasattr(space, "nvec"):
        return spaces.MultiDiscrete(space.nvec)
    if hasattr(space, "n"):
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    return spaces.Box(space.low, space.high, space.shape, np.dtype(space.dtype).type)


class _Emulated:
    """A GymnasiumPufferEnv as a plain Gymnasium env: it returns its observation as a batch of 1."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space = _from_gym(env.single_observation_space)

    def reset(self, **kwargs: Any) -> tuple[Any, ...]:
        obs, info = self.env.reset(**_seed_only(kwargs))
        return obs[0], info

    def step(self, action: Any) -> tuple[Any, ...]:
        obs, *outcome = self.env.step(action)
        return obs[0], *outcome


class EmulatedPufferAdapter(GymnasiumAdapter):
    def __init__(self, envs: Sequence[Any], binding: Binding) -> None:
        super().__init__([_Emulated(env) for env in envs], binding)

    spaces = staticmethod(NativePufferAdapter.spaces)
    sample_observations = staticmethod(NativePufferAdapter.sample_observations)
