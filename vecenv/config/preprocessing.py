"""What a family does to each env. Saved runs name their family, so none of this may change."""

import importlib.util
from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from vecenv.adapters.factories import Factory, Registered, resolve
from vecenv.errors import InputError

LIFE_LOST = "life_lost"  # the trainer takes a step with this in its info as an ending
FRAME_SKIP = FRAME_STACK = 4

Step = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


def atari(factory: Factory, /, **kwargs: Any) -> Any:
    """The preprocessing of the DQN paper. An episode stays a whole game, with its own rewards."""
    if importlib.util.find_spec("cv2") is None:
        raise InputError("the atari preset needs a package: pip install opencv-python-headless")
    if isinstance(factory, Registered) and "ale_py" in str(factory.spec.entry_point):
        kwargs = {"frameskip": 1, "obs_type": "grayscale"} | kwargs
    env = factory(**kwargs)
    game = getattr(env, "unwrapped", env)
    if not hasattr(game, "ale"):
        raise InputError(
            f"the atari preset is for ALE's games, such as ALE/Pong-v5, not {type(game).__name__}"
        )
    if getattr(game, "_frameskip", 1) != 1 or len(env.observation_space.shape) < 2:
        raise InputError(
            "the atari preset skips frames itself, so the game must be made with frameskip=1, "
            "and give its screen"
        )
    env = gymnasium.wrappers.AtariPreprocessing(env, noop_max=30, frame_skip=FRAME_SKIP)
    return gymnasium.wrappers.FrameStackObservation(_Lives(env), FRAME_STACK)


class _Lives(gymnasium.Wrapper):
    """Reports a lost life, and presses FIRE to begin each, as some games wait for that."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.ale, self.lives = env.unwrapped.ale, 0
        meanings = env.unwrapped.get_action_meanings()
        discrete = isinstance(env.action_space, gymnasium.spaces.Discrete)
        self.fire = meanings.index("FIRE") if discrete and "FIRE" in meanings else None
        self.unpaid = 0.0  # scored by the press that a reset made

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**kwargs)
        self.unpaid = 0.0
        if self.fire is not None:
            obs, reward, _, _, info = self.env.step(self.fire)
            self.unpaid = float(reward)
        self.lives = self.ale.lives()
        return obs, info

    def step(self, action: Any) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(action)
        total, self.unpaid = float(reward) + self.unpaid, 0.0
        if self.ale.lives() < self.lives and not (terminated or truncated):
            if self.fire is not None:
                obs, reward, terminated, truncated, info = self.env.step(self.fire)
                total += float(reward)
            info[LIFE_LOST] = True
        self.lives = self.ale.lives()
        return obs, total, terminated, truncated, info


def car_racing(factory: Factory, /, **kwargs: Any) -> Any:
    """Each action lasts four frames, and the agent sees the last of them."""
    env = factory(**kwargs)
    game = getattr(env, "unwrapped", env)
    if "CarRacing" not in (kind.__name__ for kind in type(game).__mro__):
        raise InputError(f"the carracing preset is for CarRacing, not {type(game).__name__}")
    return _CarFrames(env)


class _CarFrames(gymnasium.Wrapper):
    """Drawing is nearly all of a step's cost, so the skipped frames are not drawn."""

    def step(self, action: Any) -> Step:
        game: Any = self.env.unwrapped
        draw, last, total = game._render, game.state, 0.0  # noqa: SLF001
        game._render = lambda mode: last if mode == "state_pixels" else draw(mode)  # noqa: SLF001
        try:
            for _ in range(FRAME_SKIP - 1):
                _, reward, terminated, truncated, info = self.env.step(action)
                total += float(reward)
                if terminated or truncated:
                    return draw("state_pixels"), total, terminated, truncated, info
        finally:
            del game._render  # noqa: SLF001
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, total + float(reward), terminated, truncated, info


def pong_court(**kwargs: Any) -> Any:
    """What `pong` is without a family, as in runs of format 3 and before."""
    return _PongCourt(resolve("ALE/Pong-v5")(obs_type="grayscale", **kwargs))


class _PongCourt(gymnasium.ObservationWrapper):
    """The court without the score, at half size."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observation_space = gymnasium.spaces.Box(0, 255, (80, 80), np.uint8)

    def observation(self, observation: Any) -> Any:
        return observation[34:194:2, ::2]


PREPROCESSING: dict[str | None, Callable[..., Any]] = {"atari": atari, "carracing": car_racing}
