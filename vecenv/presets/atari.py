"""The preprocessing of the DQN paper. An episode stays a whole game, with its own rewards.

ALE's vector env does it in C++. A game that has wrappers, or is to be drawn, gets the same from
Gymnasium's wrappers instead. Saved runs name their preset, so none of this may change.
"""

import importlib.util
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from vecenv.adapters.factories import Factory, Registered
from vecenv.errors import InputError

LIFE_LOST = "life_lost"  # the key in the info of a step that lost a life
_FRAME_SKIP = _FRAME_STACK = 4
_MOST_NOOPS = 30
_FIRE = 1  # among the actions of a game that has it
# What ALE's vector env takes as its single env does.
_SHARED = {"game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode"}


def _is_ale_game(factory: Factory) -> bool:
    return isinstance(factory, Registered) and "ale_py" in str(factory.spec.entry_point)


def vector_arguments(factory: Factory, kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Those of `vector_games` for this env, or None if only `single_game` can make it."""
    if not (isinstance(factory, Registered) and _is_ale_game(factory)):
        return None
    merged = {key: x for key, x in factory.spec.kwargs.items() if key != "frameskip"} | kwargs
    return merged if merged.keys() <= _SHARED and not factory.spec.max_episode_steps else None


def vector_games(**kwargs: Any) -> Any:
    """ALE's vector env, on one thread, since our workers already fill the cores."""
    from ale_py.vector_env import AtariVectorEnv  # an optional package

    games = AtariVectorEnv(
        **kwargs,
        num_threads=1,
        autoreset_mode="SameStep",
        frameskip=_FRAME_SKIP,
        stack_num=_FRAME_STACK,
        noop_max=_MOST_NOOPS,
        reward_clipping=False,
    )
    return _VectorLives(games)


class _VectorLives:
    """`_Lives`, for ALE's vector env, which presses FIRE at a reset itself.

    It uses lists: NumPy compares even tiny arrays with AVX-512, after which an Intel core has been
    measured to emulate a quarter slower.
    """

    def __init__(self, env: Any) -> None:
        self.env, self.num_envs = env, env.num_envs
        self.single_observation_space = env.single_observation_space
        self.single_action_space = env.single_action_space
        self.has_fire = env.ale.get_action_set()[_FIRE].name == "FIRE"
        self.lives: list[int] = []
        self.lost: list[int] = []  # the members that lost a life in the last step

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, infos = self.env.reset(**kwargs)
        self.lives, self.lost = infos["lives"].tolist(), []
        return obs, infos

    def step(self, actions: Any) -> tuple[Any, ...]:
        if self.has_fire and self.lost:
            actions = np.array(actions)
            for member in self.lost:
                actions[member] = _FIRE
        obs, rewards, terminated, truncated, infos = self.env.step(actions)
        before, self.lives = self.lives, infos["lives"].tolist()
        self.lost = [
            member
            for member, lives in enumerate(self.lives)
            if lives < before[member] and not (terminated[member] or truncated[member])
        ]
        if self.lost:
            flags = np.array([member in self.lost for member in range(self.num_envs)])
            infos[LIFE_LOST] = infos[f"_{LIFE_LOST}"] = flags
        return obs, rewards, terminated, truncated, infos

    def close(self) -> None:
        self.env.close()


def single_game(factory: Factory, /, **kwargs: Any) -> Any:
    if importlib.util.find_spec("cv2") is None:
        raise InputError("the atari preset needs a package: pip install opencv-python-headless")
    if _is_ale_game(factory):
        kwargs = {"frameskip": 1, "obs_type": "grayscale"} | kwargs
    env = factory(**kwargs)
    game = getattr(env, "unwrapped", env)
    if not hasattr(game, "ale") or hasattr(game, "num_envs"):
        raise InputError(
            f"the atari preset is for ALE's games, such as ALE/Pong-v5, not {type(game).__name__}"
        )
    if getattr(game, "_frameskip", 1) != 1 or len(env.observation_space.shape) < 2:
        raise InputError(
            "the atari preset skips frames itself, so the game must be made with frameskip=1, "
            "and give its screen"
        )
    if not isinstance(env.action_space, gymnasium.spaces.Discrete):
        raise InputError(
            "the atari preset presses NOOP and FIRE, so it needs discrete actions, not "
            f"{env.action_space}: leave continuous out of env_kwargs, or leave out the preset"
        )
    env = gymnasium.wrappers.AtariPreprocessing(env, _MOST_NOOPS, _FRAME_SKIP)
    return gymnasium.wrappers.FrameStackObservation(_Lives(env), _FRAME_STACK, padding_type="zero")


class _Lives(gymnasium.Wrapper):
    """Reports a lost life. Some games then wait for FIRE, so that replaces the next action."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.ale, self.lives, self.lost = env.unwrapped.ale, 0, False
        self.has_fire = env.unwrapped.get_action_meanings()[_FIRE] == "FIRE"
        self.reset_reward = 0.0  # what a reset's FIRE scored, for the next step

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        self.reset_reward, self.lost = 0.0, False
        if self.has_fire:
            obs, reward, _, _, info = self.env.step(_FIRE)
            self.reset_reward = float(reward)
        self.lives = self.ale.lives()
        return obs, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        action = _FIRE if self.lost and self.has_fire else action
        obs, reward, terminated, truncated, info = self.env.step(action)
        total, self.reset_reward = float(reward) + self.reset_reward, 0.0
        self.lost = self.ale.lives() < self.lives and not (terminated or truncated)
        self.lives = self.ale.lives()
        if self.lost:
            info[LIFE_LOST] = True
        return obs, total, terminated, truncated, info
