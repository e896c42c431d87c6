"""Starts a run's envs, in the trainer's own process where that is faster."""

import contextlib
from typing import Any

from vecenv.config.launch import env_factory, make_envs
from vecenv.config.names import env_list
from vecenv.config.settings import Config
from vecenv.config.workers import asks_for_workers
from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.errors import InputError
from vecenv.jit.env import is_jit_class
from vecenv.train.run.importing import import_trainer


def start_training_envs(
    config: Config, factory: Any, may_choose_backend: bool
) -> tuple[Config, VecEnv]:
    """Native envs run serially unless the user chose otherwise. The new config has that `vec`."""
    may_move = may_choose_backend and not asks_for_workers(vars(config) | {"vec": None})
    is_list = isinstance(factory, list | tuple)
    if may_move and not is_list and is_jit_class(env_factory(config, factory)):
        config = config.updated({"vec": "serial"})
    if config.vec == "serial" and not config.is_pool:
        return config, _on_one_worker(config, factory) or _as_configured(config, factory)
    envs = _as_configured(config, factory)
    # Only now is it known whether a factory of the user's own gives native envs.
    if may_move and engine_of(envs).is_native:
        with contextlib.ExitStack() as stack:
            stack.enter_context(envs)
            serial = config.updated({"vec": "serial"})
            if in_this_process := _on_one_worker(serial, factory):
                return serial, in_this_process
            stack.pop_all()  # keep the workers after all
    return config, envs


def _as_configured(config: Config, factory: Any, **overrides: Any) -> VecEnv:
    return make_envs(
        config, factory, meanwhile=import_trainer, with_states=config.central_critic, **overrides
    )


def _on_one_worker(config: Config, factory: Any) -> VecEnv | None:
    """None for a list of envs that cannot share a worker, such as those of two ports."""
    try:
        return _as_configured(config, factory, num_workers=1)
    except InputError:
        if isinstance(factory, list | tuple) or env_list(config.env):
            return None
        raise
