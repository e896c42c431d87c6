"""Starts the engine that a Config describes."""

import importlib.util
import itertools
import math
import warnings
from functools import partial
from typing import Any

import gymnasium

from vecenv.adapters.factories import Factory, Wrapped, resolve
from vecenv.adapters.states import STATE_KEY
from vecenv.config import wrappers
from vecenv.config.names import env_list, is_unnamed
from vecenv.config.settings import Config
from vecenv.engine.make import make_with
from vecenv.engine.vec_env import VecEnv
from vecenv.errors import InputError, suggest
from vecenv.machine import usable_cores
from vecenv.presets import atari
from vecenv.presets.hyperparameters import PRESETS
from vecenv.presets.preprocessing import ENDING_INFOS, PREPROCESSING, pong_court
from vecenv.presets.tasks import TASKS
from vecenv.rows.dropping import Dotted
from vecenv.rows.plan import split
from vecenv.rows.summaries import summary

# The keys of an episode's last info that are logged without asking, and their metrics' names.
FOUND_INFOS = {"is_success": "success_rate", "episode.r": "score"}


def engine_arguments(config: Config) -> dict[str, Any]:
    _require_batch_fits(config)
    return {
        "num_envs": config.num_envs,
        "backend": config.vec,
        "num_workers": config.num_workers,
        "batch_size": config.env_batch_size,
        "env_kwargs": config.env_kwargs or None,
        "drop_keys": list(map(Dotted, config.drop_keys)),
        "text_bytes": config.text_bytes,
        "max_items": config.max_items,
        "info_keys": ENDING_INFOS.get(config.preset, ()),
        "timeout": config.timeout,
        "max_restarts": config.max_restarts,
        "native": config.native,
    }


def factory_for(env: str) -> Factory:
    """The factory for a named task, a Gymnasium id or `module:name`; of a list, the first."""
    if entries := env_list(env):
        return resolve(entries[0])
    if task := TASKS.get(env):
        if task.needs and importlib.util.find_spec(task.needs[0]) is None:
            raise InputError(f"the task {env!r} needs a package: pip install {task.needs[1]}")
        return resolve(task.env)
    if is_unnamed(env):
        raise InputError(
            f"the run's env was {env}, which cannot be imported: name it with --env, or pass env="
        )
    try:
        return resolve(env)
    except InputError as error:
        if ":" in env or error.__cause__:
            raise
        if env in PRESETS:
            raise InputError(f"{env!r} is a preset: give it as --preset, beside an --env") from None
        raise InputError(
            f"{env!r} is neither a named task nor a registered env."
            f"{suggest(env, [*TASKS, *gymnasium.registry])} The named tasks are "
            f"{', '.join(TASKS)}; your own env is named as module:factory"
        ) from None


def env_factory(config: Config, env: Factory | str | None = None) -> Factory:
    """The env with its preprocessing and wrappers. `env` stands in for `config.env`."""
    factory = factory_for(config.env) if env is None else resolve(env)
    if env is None and config.env == "pong" and config.preset is None:
        factory = pong_court
    if config.native and config.preset in PREPROCESSING:
        raise InputError(
            "a native env steps in C, where no preprocessing can reach it: leave out --native"
        )
    if config.preset in PREPROCESSING:
        factory = partial(PREPROCESSING[config.preset], factory)
    if config.wrappers:
        factory = Wrapped(factory, list(map(wrappers.load, config.wrappers)))
    return factory


def make_envs(
    config: Config, env: Factory | list[Factory] | None = None, **overrides: Any
) -> VecEnv:
    """`env` stands in for `config.env` where it has no name; `overrides` are those of `start`.

    One more, `with_states=True`, has a PettingZoo env's `state()` delivered at each step.
    """
    _require_batch_fits(config)
    if isinstance(env, list | tuple):
        return start_envs(config, [env_factory(config, entry) for entry in env], **overrides)
    if env is None and (entries := env_list(config.env)):
        return start_envs(config, _factories_in_turn(config, entries), **overrides)
    factory = env_factory(config, env)
    if config.preset == "atari" and not config.wrappers:
        plain = factory_for(config.env) if env is None else resolve(env)
        if (kwargs := atari.vector_arguments(plain, config.env_kwargs)) is not None:
            games, batch = _games_per_env(config), config.env_batch_size
            factory = atari.vector_games
            overrides = {
                "num_envs": config.num_envs // games,
                "batch_size": batch and batch // games,
                "env_kwargs": kwargs | {"num_envs": games},
            } | overrides
    return start_envs(config, factory, **overrides)


def start_envs(config: Config, env: Factory | list[Factory], **overrides: Any) -> VecEnv:
    """`make_envs`, for what `env_factory` gave."""
    summarise = partial(summary, (*FOUND_INFOS, *config.log_infos), bool(config.log_infos))
    arguments: dict[str, Any] = {"copy": True, "summarise": summarise, "teams": config.teams}
    arguments |= engine_arguments(config)
    if overrides.pop("with_states", False):
        arguments["info_keys"] = (*arguments["info_keys"], STATE_KEY)
    return make_with(env, arguments | overrides)


def _require_batch_fits(config: Config) -> None:
    """The engine would call it batch_size, which is another setting here."""
    if config.env_batch_size and config.env_batch_size > config.num_envs:
        raise InputError(
            f"env_batch_size={config.env_batch_size} is more than num_envs={config.num_envs}"
        )


def _factories_in_turn(config: Config, entries: list[str]) -> list[Factory]:
    """One for each env, from a list that is repeated as often as `num_envs` needs."""
    if config.num_envs % len(entries):
        warnings.warn(
            f"num_envs={config.num_envs} is not a multiple of the {len(entries)} entries of env, "
            "so the first entries are played more than the last",
            stacklevel=1,
        )
    factories = [env_factory(config, entry) for entry in entries]
    return list(itertools.islice(itertools.cycle(factories), config.num_envs))


def _games_per_env(config: Config) -> int:
    """As many as leave the workers and the batches as they would be. Results are the same."""
    if config.vec == "ray" and not config.num_workers:
        return 1  # the cluster's cores are not known yet
    plan = split(config.num_envs, config.num_workers, config.env_batch_size, usable_cores())
    return math.gcd(plan.num_envs, plan.envs_per_worker)
