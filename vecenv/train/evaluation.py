"""Measures an agent's return, and films it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from vecenv.adapters.factories import Factory
from vecenv.config.launch import make_envs
from vecenv.config.settings import Config
from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.errors import InputError
from vecenv.rows.batch import Batch
from vecenv.train.agent import Agent, parts_of
from vecenv.validation import describe, require_int

MAX_EPISODE_STEPS = 200_000
GIF_EPISODES, GIF_FRAMES, GIF_SIDE = 5, 500, 400

# A run's own way of splitting its envs need not fit another number of them.
_UNPOOLED = {"env_batch_size": None, "num_workers": None}
EVAL_SETTINGS = (
    *("env", "env_kwargs", "native", "vec", "num_envs", "num_workers", "env_batch_size"),
    *("timeout", "max_restarts", "seed"),
)
# Added to the run's seed by default, so that evaluation does not replay the first training levels.
_SEED_OFFSET = 2_000_000


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns.

    Attributes:
        episodes: How many were played. Fewer than asked if some agent never joined.
        mean_return: The mean of their sums of raw rewards.
        std_return: The sample standard deviation of those sums; 0 for one episode.
        min_return: The lowest.
        max_return: The highest.
        mean_length: Their mean number of steps.
    """

    episodes: int
    mean_return: float
    std_return: float
    min_return: float
    max_return: float
    mean_length: float


def evaluate(
    agent: Agent,
    env: str | Factory | list[Factory] | None = None,
    *,
    episodes: int = 100,
    deterministic: bool = False,
    gif: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Evaluation:
    """Play `episodes` episodes, by default in the env that the agent was trained on.

    Each agent plays a number fixed beforehand, so short episodes are not over-counted.

    Args:
        agent: From `train` or `load_agent`.
        env: A preset, a Gymnasium id, "module:name", a factory, or a list with one for each env.
        episodes: How many to play, in all.
        deterministic: Take the likeliest actions instead of sampling.
        gif: A file in which to save a few more episodes.
        settings: Any of env_kwargs, native, vec, num_envs, num_workers, env_batch_size, timeout,
            max_restarts and seed.

    Returns:
        The statistics of the episodes' returns and lengths.

    Raises:
        InputError: A setting cannot be used, the env's spaces are not the agent's, or an episode
            does not end.
        WorkerError: An env raised, or its worker died.
    """
    episodes = require_int("episodes", episodes)
    factory: Any = None if isinstance(env, str) else env
    config = _config(parts_of(agent)[0], episodes, env, settings)
    if gif is not None and not Path(gif).parent.is_dir():
        raise InputError(f"cannot save {gif}: there is no folder {Path(gif).parent}")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the workers need the cores
    try:
        with make_envs(config, factory, copy=False) as envs:
            returns, lengths = _count(
                envs, _play(agent, envs, config.seed, deterministic), episodes
            )
        if gif is not None:
            _film(
                agent,
                config,
                factory[0] if isinstance(factory, list) else factory,
                deterministic,
                Path(gif),
            )
    finally:
        torch.set_num_threads(threads)
    return Evaluation(
        episodes=len(returns),
        mean_return=float(np.mean(returns)),
        std_return=float(np.std(returns, ddof=1)) if len(returns) > 1 else 0.0,
        min_return=min(returns),
        max_return=max(returns),
        mean_length=float(np.mean(lengths)),
    )


def _config(trained: Config, episodes: int, env: Any, settings: dict[str, Any]) -> Config:
    defaults: dict[str, Any] = _UNPOOLED | {
        "num_envs": len(env) if isinstance(env, list) else min(trained.num_envs, episodes),
        "seed": (trained.seed + _SEED_OFFSET) % 2**32,
    }
    if trained.vec == "ray":
        defaults["vec"] = "multiprocessing"  # the cluster may be long gone
    if env is not None:
        defaults["native"] = False  # the env that is named may have no port
    if settings.get("vec") == "serial":
        defaults["timeout"] = None
    config = trained.updated(defaults | settings | ({"env": env} if isinstance(env, str) else {}))
    if unusable := [name for name in settings if name not in EVAL_SETTINGS]:
        raise InputError(
            f"{unusable[0]} has no effect on an evaluation; it takes {', '.join(EVAL_SETTINGS)}"
        )
    return config


@torch.no_grad()
def _play(agent: Agent, envs: VecEnv, seed: int, deterministic: bool) -> Iterator[Batch]:
    policy, spec = parts_of(agent)[1], engine_of(envs).spec
    policy.require_spaces(spec)
    features = policy.features.for_layout(spec.obs)
    generator = None if deterministic else torch.Generator(policy.device).manual_seed(seed)
    states = policy.initial_state(envs.num_agents)
    batch = envs.reset(seed=seed)
    while True:
        yield batch
        ids, inputs = policy.tensor(batch.ids), features(batch.obs, batch.mask)
        decision = policy.act(inputs, states[ids], batch.first, batch.action_mask, generator)
        states[ids] = decision.next_state
        batch = envs.step(policy.actor.for_env(decision.discrete, decision.continuous))


def _count(envs: VecEnv, batches: Iterator[Batch], episodes: int) -> tuple[list[float], list[int]]:
    """The returns and lengths of each row's first few episodes."""
    returns: list[float] = []
    lengths: list[int] = []
    rows = envs.num_agents
    remaining = episodes // rows + (np.arange(rows) < episodes % rows)
    live, age = np.ones(rows, np.bool_), np.zeros(rows, np.int64)
    for batch in batches:
        ended = batch.terminated | batch.truncated
        counted = ended & ~batch.restarted & (remaining[batch.ids] > 0)
        returns += batch.episode_returns[counted].tolist()
        lengths += batch.episode_lengths[counted].tolist()
        remaining[batch.ids] -= counted
        live[batch.ids] = batch.mask
        age[batch.ids] = (age[batch.ids] + 1) * ~ended
        # An agent that is absent may never join, so only those in play are waited for.
        if returns and not remaining[live].any():
            break
        if age[remaining > 0].min(initial=rows * MAX_EPISODE_STEPS) > MAX_EPISODE_STEPS:
            raise InputError(f"no episode ended in {MAX_EPISODE_STEPS:,} steps: add a time limit")
    return returns, lengths


def _film(
    agent: Agent, config: Config, env: Factory | None, deterministic: bool, path: Path
) -> None:
    one = {"num_envs": 1, "env_kwargs": config.env_kwargs | {"render_mode": "rgb_array"}}
    frames: list[Image.Image] = []
    with make_envs(config.updated(_UNPOOLED | one), env) as envs:
        starts = 0
        for batch in _play(agent, envs, config.seed, deterministic):
            starts += bool(batch.first[0])
            if starts > GIF_EPISODES or len(frames) == GIF_FRAMES:
                break
            (pixels,) = envs.render()
            if not isinstance(pixels, np.ndarray) or pixels.ndim not in (2, 3):
                raise InputError(f"a GIF needs render() to return an image, got {describe(pixels)}")
            frames.append(Image.fromarray(pixels.astype(np.uint8)))
            frames[-1].thumbnail((GIF_SIDE, GIF_SIDE))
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
        raise InputError(f"cannot save {path}: {error}") from None
