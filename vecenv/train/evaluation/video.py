"""Shows an agent's episodes: in the env's own window, or as a film."""

import contextlib
import functools
import importlib.util
import inspect
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from vecenv.adapters.factories import Factory
from vecenv.adapters.filming import with_final_frames
from vecenv.config.launch import env_factory, factory_for, start_envs
from vecenv.config.settings import Config
from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.errors import InputError
from vecenv.jit.env import build_uncompiled
from vecenv.rows.batch import Batch
from vecenv.rows.spec import EnvKind
from vecenv.train.evaluation.matches import Match, play
from vecenv.train.inference.agent import Agent
from vecenv.train.saving.folder import shown
from vecenv.validation import describe

_MOST_EPISODES = 5
_MOST_VIDEO_FRAMES = 5000
# An animated image is kept small, as all its frames are held in memory.
_MOST_IMAGE_FRAMES, _MOST_IMAGE_SIDE = 500, 400
_DEFAULT_FPS = 10
_IMAGES = {".gif": "GIF", ".webp": "WEBP", ".apng": "PNG", ".png": "PNG"}
_CODECS = dict.fromkeys((".mp4", ".mov", ".mkv", ".avi"), "libx264") | {".webm": "libvpx-vp9"}
_ONE_PYTHON_ENV = {"num_envs": 1, "env_batch_size": None, "num_workers": None, "native": False}


class Video(NamedTuple):
    path: Path
    suffix: str


def video_path(name: str | os.PathLike[str] | None, is_gif: bool) -> Video | None:
    """Refuse, before any episode is played, a film that could not be saved."""
    if name is None:
        return None
    path = Path(name)
    suffix = ".gif" if is_gif else path.suffix.lower()
    if not path.parent.is_dir():
        raise InputError(f"cannot save {name}: there is no folder {path.parent}")
    if suffix not in _IMAGES | _CODECS:
        raise InputError(f"cannot save {name}: it must end in {', '.join(_CODECS | _IMAGES)}")
    if suffix in _CODECS and importlib.util.find_spec("imageio_ffmpeg") is None:
        raise InputError(f"a {suffix} file needs a package: pip install imageio-ffmpeg")
    return Video(path.absolute(), suffix)


def start_in_window(config: Config, env: Factory | None) -> VecEnv:
    """One env that draws each step in a window, from this process, as windows need."""
    config = config.updated(_ONE_PYTHON_ENV | {"vec": "serial", "timeout": None})
    kwargs = _kwargs_with_mode(config, env, "human")
    uncompiled = functools.partial(build_uncompiled, env_factory(config, env))
    envs = start_envs(config, uncompiled, env_kwargs=kwargs)
    try:
        if (mode := envs.get_attr("render_mode")[0]) == "human":
            return envs
    except AttributeError:
        mode = None
    envs.close()
    raise InputError(f"--render needs an env that takes render_mode='human', but it has {mode!r}")


def film(
    agent: Agent,
    config: Config,
    env: Factory | None,
    greedy: bool,
    video: Video,
    match: Match | None,
) -> None:
    """In the Python env, whose last frame can be had before it resets."""
    config = config.updated(_ONE_PYTHON_ENV)
    uncompiled = functools.partial(build_uncompiled, env_factory(config, env))
    recording = functools.partial(with_final_frames, uncompiled)
    with start_envs(
        config, recording, env_kwargs=_kwargs_with_mode(config, env, "rgb_array")
    ) as envs:
        try:
            rate = envs.get_attr("metadata")[0].get("render_fps") or _DEFAULT_FPS
        except AttributeError:
            rate = _DEFAULT_FPS
        save = _save_animation if video.suffix in _IMAGES else _save_video
        try:
            save(_frames(envs, play(agent, envs, config.seed, greedy, match)), rate, video)
        except OSError as error:
            raise InputError(f"cannot save {shown(video.path)}: {error}") from None


def _frames(envs: VecEnv, batches: Iterator[Batch]) -> Iterator[Image.Image]:
    finished = -1  # the start of the first episode makes it 0
    for batch in batches:
        if engine_of(envs).spec.kind is EnvKind.VECTOR:  # its first member is filmed
            finished += int(batch.first[0])
            if finished == _MOST_EPISODES:
                return
            (pixels,) = envs.render()
            is_batch = isinstance(pixels, tuple | list) or np.ndim(pixels) == 4
            yield _frame(pixels[0] if is_batch else pixels)
            continue
        (endings,) = envs.call("vecenv_endings")  # the last frames of episodes that just ended
        yield from map(_frame, endings)
        finished += bool(endings or batch.first[batch.mask].all())
        if finished == _MOST_EPISODES:
            return
        yield _frame(envs.render()[0])


def _save_animation(frames: Iterator[Image.Image], rate: float, video: Video) -> None:
    kept = []
    for frame in itertools.islice(frames, _MOST_IMAGE_FRAMES):
        frame.thumbnail((_MOST_IMAGE_SIDE, _MOST_IMAGE_SIDE))
        kept.append(frame)
    duration = max(20, round(1000 / rate))  # viewers slow down frames that last under 20 ms
    how: dict[str, Any] = {"save_all": True, "duration": duration, "loop": 0}
    kept[0].save(video.path, _IMAGES[video.suffix], append_images=kept[1:], **how)


def _save_video(frames: Iterator[Image.Image], rate: float, video: Video) -> None:
    import imageio_ffmpeg  # an optional package

    first = next(frames)
    size = (first.width + first.width % 2, first.height + first.height % 2)  # as the codecs need
    video.path.write_bytes(b"")  # ffmpeg would report a failure to open it only on its stderr
    writer = imageio_ffmpeg.write_frames(
        str(video.path), size, fps=rate, codec=_CODECS[video.suffix], macro_block_size=2
    )
    with contextlib.closing(writer):
        writer.send(None)
        for frame in itertools.islice(itertools.chain([first], frames), _MOST_VIDEO_FRAMES):
            writer.send(frame.convert("RGB").resize(size).tobytes())


def _kwargs_with_mode(config: Config, env: Factory | None, mode: str) -> dict[str, Any]:
    takes = _takes_mode(env or factory_for(config.env))
    return config.env_kwargs | ({"render_mode": mode} if takes else {})


def _takes_mode(factory: Factory) -> bool:
    """A factory that does not may have set the mode itself."""
    try:
        inspect.signature(factory).bind_partial(render_mode=None)
    except TypeError:
        return False
    except ValueError:  # its signature cannot be read
        pass
    return True


def _frame(pixels: Any) -> Image.Image:
    if not isinstance(pixels, np.ndarray) or pixels.ndim not in (2, 3):
        raise InputError(f"a film needs render() to return an image, got {describe(pixels)}")
    if pixels.dtype.kind == "f" and pixels.max() <= 1:  # as Matplotlib takes colours
        pixels = pixels * 255
    return Image.fromarray(pixels.astype(np.uint8))
