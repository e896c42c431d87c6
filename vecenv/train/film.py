"""Films an agent's episodes as a GIF."""

import functools
import inspect
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vecenv.adapters.factories import Factory
from vecenv.adapters.filming import filming_its_endings
from vecenv.config.launch import env_factory, start_envs
from vecenv.config.presets import factory_for
from vecenv.config.settings import Config
from vecenv.errors import InputError
from vecenv.train.agent import Agent, play
from vecenv.train.folder import shown
from vecenv.validation import describe

EPISODES, FRAMES, SIDE = 5, 500, 400


def film(agent: Agent, config: Config, env: Factory | None, greedy: bool, path: Path) -> None:
    """In the Python env, whose last frame can be had before it resets."""
    config = config.updated(
        {"num_envs": 1, "env_batch_size": None, "num_workers": None, "native": False}
    )
    mode = {"render_mode": "rgb_array"} if _takes_mode(env or factory_for(config.env)) else {}
    frames: list[Image.Image] = []
    recording = functools.partial(filming_its_endings, env_factory(config, env))
    with start_envs(config, recording, env_kwargs=config.env_kwargs | mode) as envs:
        finished = -1
        for batch in play(agent, envs, config.seed, greedy):
            (endings,) = envs.call("vecenv_endings")
            frames += map(_frame, endings)
            finished += bool(endings or batch.first[batch.mask].all())
            if finished == EPISODES or len(frames) >= FRAMES:
                break
            frames.append(_frame(envs.render()[0]))
        try:
            rate = envs.get_attr("metadata")[0].get("render_fps") or 10
        except AttributeError:
            rate = 10
    try:
        # Viewers slow down a GIF whose frames last under 20 ms.
        duration = max(20, 1000 / rate)
        frames[0].save(
            path, "GIF", save_all=True, append_images=frames[1:], duration=duration, loop=0
        )
    except OSError as error:
        raise InputError(f"cannot save {shown(path)}: {error}") from None


def _takes_mode(factory: Factory) -> bool:
    """A factory that does not may have set the mode itself."""
    try:
        inspect.signature(factory).bind_partial(render_mode=None)
    except TypeError:
        return False
    except ValueError:
        pass
    return True


def _frame(pixels: Any) -> Image.Image:
    if not isinstance(pixels, np.ndarray) or pixels.ndim not in (2, 3):
        raise InputError(f"a GIF needs render() to return an image, got {describe(pixels)}")
    image = Image.fromarray(pixels.astype(np.uint8))
    image.thumbnail((SIDE, SIDE))
    return image
