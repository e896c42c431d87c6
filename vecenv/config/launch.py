"""Starts the engine that a Config describes."""

from typing import Any

from vecenv.adapters.factories import Factory
from vecenv.config.presets import factory_for
from vecenv.config.settings import Config
from vecenv.engine.make import factories_of, start
from vecenv.engine.vec_env import VecEnv
from vecenv.rows.dropping import Dotted


def engine_arguments(config: Config) -> dict[str, Any]:
    return {
        "num_envs": config.num_envs,
        "backend": config.vec,
        "num_workers": config.num_workers,
        "batch_size": config.env_batch_size,
        "env_kwargs": config.env_kwargs or None,
        "drop_keys": list(map(Dotted, config.drop_keys)),
        "text_bytes": config.text_bytes,
        "info_keys": (),
        "timeout": config.timeout,
        "max_restarts": config.max_restarts,
        "native": config.native,
    }


def make_envs(
    config: Config, env: Factory | list[Factory] | None = None, **overrides: Any
) -> VecEnv:
    """`env` stands in for `config.env` where it has no name; `overrides` are those of `start`."""
    arguments: dict[str, Any] = {"copy": True} | engine_arguments(config) | overrides
    choice = (arguments.pop(name) for name in ("num_envs", "env_kwargs", "native"))
    factories = factories_of(factory_for(config.env) if env is None else env, *choice)
    return VecEnv(start(factories, **arguments))
