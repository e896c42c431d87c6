"""Gymnasium envs. The loop itself is csrc/step/stepper.c."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from vecenv import _C
from vecenv.adapters.attributes import mask_method
from vecenv.adapters.base import Adapter, Autoreset, Binding
from vecenv.adapters.results import conform_result, reward_codec, scalar_codec
from vecenv.rows.masks import mask_codec, mask_in_observation
from vecenv.rows.spec import Agents


class GymnasiumAdapter(Adapter):
    def __init__(self, envs: Sequence[Any], binding: Binding) -> None:
        super().__init__(envs, binding)
        choices = self.spec.mask_size
        obs, action, reward = self.codecs()
        self.stepper = _C.Stepper(
            steps=tuple(env.step for env in envs),
            resets=tuple(env.reset for env in envs),
            mask_methods=tuple(mask_method(env) if choices else None for env in envs),
            mask_in_obs=mask_in_observation(envs[0].observation_space, choices),
            rows=self.rows,
            current_env=self.current_env,
            infos=self.infos,
            conform_result=conform_result,
            obs=obs,
            action=action,
            reward=reward,
            terminated=scalar_codec("terminated", np.bool_),
            truncated=scalar_codec("truncated", np.bool_),
            action_mask=mask_codec(self.spec.action_space, choices),
            drop_in=binding.drop_in is not None,
            autoreset=binding.drop_in.autoreset if binding.drop_in else Autoreset.SAME_STEP,
        )

    def codecs(self) -> tuple[_C.Codec, _C.Codec, _C.Codec]:
        """For observations, actions and rewards."""
        return self.spec.obs.codec(), self.spec.actions.codec(), reward_codec()

    @staticmethod
    def spaces(env: Any) -> tuple[Agents, int]:
        return {None: (env.observation_space, env.action_space)}, 1

    @staticmethod
    def sample_observations(env: Any) -> Iterator[Any]:
        env.action_space.seed(0)
        yield env.reset(seed=0)[0]
        while True:
            obs, _, terminated, truncated, _ = env.step(env.action_space.sample())
            yield obs
            if terminated or truncated:
                yield env.reset()[0]

    def reset(self, index: int, kwargs: dict[str, Any]) -> None:
        self.stepper.reset(index, kwargs)

    def step(self) -> None:
        self.stepper.step()
