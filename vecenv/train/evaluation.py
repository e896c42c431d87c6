"""Measures an agent's return."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Unpack

import numpy as np
from numpy.typing import NDArray

from vecenv.adapters.factories import Factory
from vecenv.config.keywords import EvalKeywords
from vecenv.config.launch import FOUND_INFOS, make_envs
from vecenv.config.names import PARTS
from vecenv.config.settings import Config
from vecenv.config.trust import check_names
from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.errors import InputError
from vecenv.rows.batch import Batch
from vecenv.train.agent import Agent, file_of, parts_of, play
from vecenv.train.film import Video, film, video_path, watched
from vecenv.train.infos import InfoReader
from vecenv.train.isolation import torch_threads
from vecenv.train.progress import Games
from vecenv.validation import require_int

MAX_EPISODE_STEPS = 200_000
REPORT_SECONDS = 5.0  # before the first line of progress; the gaps then grow

# A run's own way of splitting its envs need not fit another number of them.
_UNPOOLED = {"env_batch_size": None, "num_workers": None}
EVAL_SETTINGS = ("env", *EvalKeywords.__annotations__)
# Added to the run's seed by default, so that evaluation does not replay the first training levels.
_SEED_OFFSET = 2_000_000


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` returns.

    Attributes:
        episodes: How many were played, by all the agents. Whole games can make it more than asked.
        mean_return: The mean of their sums of raw rewards.
        std_return: The sample standard deviation of those sums; 0 for one episode.
        min_return: The lowest.
        max_return: The highest.
        mean_length: Their mean number of steps.
        infos: The mean of each key of `log_infos` in their last infos, and of "is_success" and
            "episode.r" where the env gives those.
        success_rate: That of "is_success", or None.
        score: That of `info["episode"]["r"]`, or None.
    """

    episodes: int
    mean_return: float
    std_return: float
    min_return: float
    max_return: float
    mean_length: float
    infos: dict[str, float] = field(default_factory=dict, hash=False)
    success_rate: float | None = None
    score: float | None = None


def evaluate(
    agent: Agent,
    env: str | Factory | list[Factory] | None = None,
    *,
    episodes: int = 100,
    deterministic: bool = False,
    gif: str | os.PathLike[str] | None = None,
    video: str | os.PathLike[str] | None = None,
    render: bool = False,
    **settings: Unpack[EvalKeywords],
) -> Evaluation:
    """Play `episodes` episodes, by default in the env that the agent was trained on.

    Each env plays a share fixed beforehand, so short episodes are not over-counted. An env with
    several agents plays whole games. A long evaluation prints its progress to standard error.

    Args:
        agent: From `train` or `load_agent`.
        env: A preset, a Gymnasium id, "module:name", a factory, or a list with one for each env.
        episodes: How many to play, in all.
        deterministic: Take the likeliest actions instead of sampling.
        gif: A GIF file in which to save a few more episodes.
        video: The same, in the format that its name says, such as .mp4, .webm or .gif.
        render: Play the episodes one at a time, in the env's own window.
        settings: Any of env_kwargs, wrappers, native, vec, num_envs, num_workers,
            env_batch_size, timeout, max_restarts, seed and log_infos.

    Returns:
        The statistics of the episodes' returns and lengths.

    Raises:
        InputError: A setting cannot be used, the env's spaces are not the agent's, or an episode
            does not end.
        WorkerError: An env raised, or its worker died.
    """
    films = [video_path(gif, is_gif=True), video_path(video, is_gif=False)]
    how = Playing(episodes, deterministic, render, films)
    return evaluate_and_report(agent, env, how, dict(settings), lambda _: None)


class Playing(NamedTuple):
    episodes: int
    deterministic: bool
    render: bool
    films: Sequence[Video | None]


def evaluate_and_report(
    agent: Agent,
    env: Any,
    how: Playing,
    settings: dict[str, Any],
    report: Callable[[Evaluation], None],
) -> Evaluation:
    """`evaluate`, which calls `report` before it films, since that may fail."""
    episodes = require_int("episodes", how.episodes)
    factory = None if isinstance(env, str) else env
    first = factory[0] if isinstance(factory, list) else factory
    config = eval_config(parts_of(agent)[0], episodes, env, settings)
    if file := file_of(agent):
        check_names(config, file, own=[*settings, *PARTS, *([] if env is None else ["env"])])
    with watched(config, first) if how.render else make_envs(config, factory, copy=False) as envs:
        result = measure(agent, envs, config.seed, episodes, how.deterministic, config.log_infos)
    report(result)
    for video in filter(None, how.films):
        try:
            with torch_threads(1):
                film(agent, config, first, how.deterministic, video)
        except Exception as error:
            error.add_note(f"Only the film failed. The result was {result}")
            raise
    return result


def measure(
    agent: Agent, envs: VecEnv, seed: int, episodes: int, greedy: bool, expected: Sequence[str]
) -> Evaluation:
    """It warns of each info key that is `expected` and never comes."""
    reader = InfoReader(expected)
    with torch_threads(1):  # the workers need the cores
        batches = play(agent, envs, seed, greedy)
        returns, lengths, numbers = _play_episodes(envs, batches, episodes, reader)
    reader.warn_of_missing()
    infos = {key: float(np.mean(values)) for key, values in numbers.items()}
    return Evaluation(
        episodes=len(returns),
        mean_return=float(np.mean(returns)),
        std_return=float(np.std(returns, ddof=1)) if len(returns) > 1 else 0.0,
        min_return=min(returns),
        max_return=max(returns),
        mean_length=float(np.mean(lengths)),
        infos=infos,
        **{name: infos.get(key) for key, name in FOUND_INFOS.items()},
    )


def eval_config(trained: Config, episodes: int, env: Any, settings: dict[str, Any]) -> Config:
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


def _play_episodes(
    envs: VecEnv, batches: Iterator[Batch], episodes: int, reader: InfoReader
) -> tuple[list[float], list[int], dict[str, list[float]]]:
    spec = engine_of(envs).spec
    rounds = math.ceil(episodes / spec.agents_per_env)  # in each of which every agent plays once
    shares = rounds // envs.num_envs + (np.arange(envs.num_envs) < rounds % envs.num_envs)
    tally = (
        _GameTally(envs, np.ceil(shares * episodes / rounds), episodes)
        if spec.agent_names
        else _RowTally(np.repeat(shares, spec.agents_per_env))
    )
    numbers: dict[str, list[float]] = {}
    started, next_report = time.monotonic(), REPORT_SECONDS
    for steps, batch in enumerate(batches):
        ended = (batch.terminated | batch.truncated) > batch.restarted
        for key, value in reader.numbers(batch, ended & tally.counts(batch)):
            numbers.setdefault(key, []).append(value)
        if tally.add(batch, ended):
            break
        if (seconds := time.monotonic() - started) > next_report:
            next_report = seconds + min(seconds, 30)
            print(
                f"evaluating: {len(tally.returns):,} of {episodes:,} episodes have ended, after "
                f"{steps:,} steps and {seconds:.0f} s",
                file=sys.stderr,
                flush=True,
            )
    return tally.returns, tally.lengths, numbers


class _RowTally:
    """Counts each row's first few episodes."""

    def __init__(self, shares: NDArray[np.int64]) -> None:
        self.remaining = shares
        self.live, self.ages = np.ones(len(shares), np.bool_), np.zeros(len(shares), np.int64)
        self.returns: list[float] = []
        self.lengths: list[int] = []

    def counts(self, batch: Batch) -> NDArray[np.bool_]:
        """The rows whose present episode is still wanted."""
        return self.remaining[batch.ids] > 0

    def add(self, batch: Batch, ended: NDArray[np.bool_]) -> bool:
        """Whether that was enough."""
        counted = ended & self.counts(batch)
        self.returns += batch.episode_returns[counted].tolist()
        self.lengths += batch.episode_lengths[counted].tolist()
        self.remaining[batch.ids] -= counted
        self.live[batch.ids] = batch.mask
        self.ages[batch.ids] = (self.ages[batch.ids] + 1) * ~ended
        # An agent that is absent may never join, so only those in play are waited for.
        if self.returns and not self.remaining[self.live].any():
            return True
        waiting = self.ages[self.remaining > 0]
        if waiting.min() > MAX_EPISODE_STEPS:
            raise _endless()
        return False


class _GameTally:
    """Counts each env's first few games, until they hold its share of the episodes."""

    def __init__(self, envs: VecEnv, shares: NDArray[np.float64], episodes: int) -> None:
        self.remaining = shares
        count = envs.num_agents // envs.num_envs
        self.games = Games(engine_of(envs), limit=max(episodes, 100) * count)
        self.ages = np.zeros(envs.num_envs, np.int64)
        self.returns: list[float] = []
        self.lengths: list[int] = []

    def counts(self, batch: Batch) -> NDArray[np.bool_]:
        return self.remaining[batch.ids // self.games.agents_per_env] > 0

    def add(self, batch: Batch, ended: NDArray[np.bool_]) -> bool:
        count = self.games.agents_per_env
        self.ages[batch.ids[::count] // count] += 1
        games = list(self.games.finished(batch, ended))
        for env in np.flatnonzero((self.ages > MAX_EPISODE_STEPS) & (self.remaining > 0)).tolist():
            if all(game.env != env for game in games):
                if env not in self.games.unfinished:
                    raise _endless()
                games.append(self.games.unfinished.pop(env))
                self.remaining[env] = 1  # a game that does not end is not waited for twice
        for game in games:
            self.ages[game.env] = 0
            if self.remaining[game.env] > 0:
                self.remaining[game.env] -= len(game.returns)
                self.returns += game.returns
                self.lengths += game.lengths
        return not (self.remaining > 0).any()


def _endless() -> InputError:
    return InputError(f"no episode ended in {MAX_EPISODE_STEPS:,} steps: add a time limit")
