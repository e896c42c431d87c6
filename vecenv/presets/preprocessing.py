"""What a preset does to each env. Saved runs name their preset, so none of this may change."""

from collections.abc import Callable
from typing import Any, SupportsFloat

import gymnasium
import numpy as np

from vecenv.adapters.factories import Factory, resolve
from vecenv.errors import InputError
from vecenv.presets.atari import LIFE_LOST, single_game

FRAME_SKIP = 4
_CELL_PIXELS = 32

Step = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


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


def minatar_game(factory: Factory, /, **kwargs: Any) -> Any:
    """MinAtar has no time limit, and a good agent may never lose. These are gymnax's limits."""
    env = factory(**kwargs)
    game: Any = getattr(env, "unwrapped", env)
    if not any(kind.__module__ == "minatar.gym" for kind in type(game).__mro__):
        raise InputError(
            "the minatar preset is for MinAtar's games, such as MinAtar/Breakout-v1, not "
            f"{type(game).__name__}"
        )
    if kwargs.get("max_episode_steps") is None and not _has_time_limit(env):
        env = gymnasium.wrappers.TimeLimit(env, 2500 if game.game.env_name == "freeway" else 1000)
    return _MinAtar(env)


def _has_time_limit(env: Any) -> bool:
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, gymnasium.wrappers.TimeLimit):
            return True
        env = env.env
    return False


class _MinAtar(gymnasium.Wrapper):
    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """A sticky action could repeat the last episode's, and a seed would not fix the game."""
        if seed is not None:
            game: Any = self.env.unwrapped
            game.game.last_action = 0
        return self.env.reset(seed=seed, options=options)

    def render(self) -> Any:
        """MinAtar draws a cell as one pixel of floats. A video needs bytes, and more of them."""
        colours: Any = self.env.render()
        if self.render_mode != "rgb_array":
            return colours
        return (255 * colours).astype(np.uint8).repeat(_CELL_PIXELS, 0).repeat(_CELL_PIXELS, 1)


def pong_court(**kwargs: Any) -> Any:
    """What `pong` is without a preset, as in runs of format 3 and before."""
    return _PongCourt(resolve("ALE/Pong-v5")(obs_type="grayscale", **kwargs))


class _PongCourt(gymnasium.ObservationWrapper):
    """The court without the score, at half size."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observation_space = gymnasium.spaces.Box(0, 255, (80, 80), np.uint8)

    def observation(self, observation: Any) -> Any:
        return observation[34:194:2, ::2]


PREPROCESSING: dict[str | None, Callable[..., Any]] = {
    "atari": single_game,
    "carracing": car_racing,
    "minatar": minatar_game,
}
# For learning, a step with one of these keys in its info is an ending, though the episode goes on.
ENDING_INFOS: dict[str | None, tuple[str, ...]] = {"atari": (LIFE_LOST,)}
