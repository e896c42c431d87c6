"""Warns of wrappers whose running statistics no checkpoint holds."""

import contextlib
import warnings

from vecenv.adapters.running_statistics import normalizing_wrappers
from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.errors import CallError

_CONSEQUENCES = {
    "observations": "so the agent will see other values than it learnt from, and may score much "
    "worse. Train without this wrapper: the trainer normalises observations itself, and saves its "
    "statistics with the agent",
    "rewards": "and the returns that are reported are not the env's own. Remove this wrapper: the "
    "trainer adapts to the scale of the rewards itself",
}


def warn_of_running_statistics(envs: VecEnv) -> None:
    """It looks at the envs themselves, so it also finds the wrappers that a factory applied."""
    each_env = dict.fromkeys(range(envs.num_envs), ())
    found: tuple[list[tuple[str, str]], ...] = ()
    with contextlib.suppress(CallError):  # an env's own property may raise
        found = engine_of(envs).apply(normalizing_wrappers, each_env)
    for wrapper, what in dict.fromkeys(pair for pairs in found for pair in pairs):
        warnings.warn(
            f"{wrapper} normalises {what} by running statistics that are not saved. They start "
            f"afresh in each env whenever a run is evaluated or resumed, {_CONSEQUENCES[what]}",
            stacklevel=2,
        )
