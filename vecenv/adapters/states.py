"""A PettingZoo env's `state()`, which a central critic reads. It travels among the infos."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from vecenv.rows.layout import Layout
from vecenv.rows.spaces import Space, select
from vecenv.rows.spec import SpaceSpec
from vecenv.validation import as_numbers

# The info key, in each env's first row. Its value is the state as a row of bytes, and then the
# state before any reset if the step truncated an episode, or else None.
STATE_KEY = "vecenv.state"


def state_space_of(factory: Callable[[], Any]) -> Space | None:
    """None if the env has no `state()`. It looks at an env of its own, which it must reset."""
    env = factory()
    try:
        if not callable(getattr(env, "state", None)):
            return None
        env.reset(seed=0)
        state = env.state()
        if (space := getattr(env, "state_space", None)) is not None:
            return select(space, "state")
        return spaces.Box(-np.inf, np.inf, as_numbers(state, "state()").shape, np.float32)
    except NotImplementedError:  # as PettingZoo's base classes raise
        return None
    except AttributeError as error:
        if error.name == "metadata":  # which those classes read to word that error
            return None
        raise
    finally:
        if hasattr(env, "close"):
            env.close()


class StatePacker:
    def __init__(self, spec: SpaceSpec) -> None:
        assert spec.state_space is not None
        layout = Layout(spec.state_space, "state()", spec.text_bytes, (), spec.max_items)
        self.codec, self.row = layout.codec(), np.zeros((1, layout.nbytes), np.uint8)

    def __call__(self, env: Any) -> bytes:
        self.codec.pack(env.state(), self.row, 0)
        return self.row.tobytes()
