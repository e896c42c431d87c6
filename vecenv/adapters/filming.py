"""An env resets in the step that ends it, so its last frame must be taken in its worker."""

import copy
from collections.abc import Callable
from typing import Any


def with_final_frames(factory: Callable[..., Any], /, **kwargs: Any) -> Any:
    """The factory's env, whose `vecenv_endings()` hands over a frame from before each reset."""
    env = factory(**kwargs)
    frames: list[Any] = []
    started = False
    reset = getattr(env, "reset", None)  # a native env has none

    def filmed_reset(*args: Any, **given: Any) -> Any:
        nonlocal started
        if started:
            frames.append(copy.copy(env.render()))
        started = True
        return reset(*args, **given)  # type: ignore[misc]

    def take_frames() -> list[Any]:
        taken = frames.copy()
        frames.clear()
        return taken

    env.vecenv_endings = take_frames
    if reset:
        env.reset = filmed_reset
    return env
