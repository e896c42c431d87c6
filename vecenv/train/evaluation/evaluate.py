"""Measures an agent's return."""

import math
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple, Unpack

import numpy as np

from vecenv.adapters.factories import Factory, resolve
from vecenv.config.keywords import EvalKeywords
from vecenv.config.launch import FOUND_INFOS, make_envs
from vecenv.config.names import PARTS, env_list
from vecenv.config.no_effect import warn_of_no_effect
from vecenv.config.settings import EVALUATION_SETTINGS, Config
from vecenv.config.trust import ONLY_IN_TRAINING, check_names
from vecenv.config.workers import asks_for_workers, backend_for
from vecenv.engine.vec_env import VecEnv, engine_of
from vecenv.errors import InputError
from vecenv.rows.layout import round_up
from vecenv.train.evaluation.matches import Match, Opponent, matches, play
from vecenv.train.evaluation.quotas import play_episodes
from vecenv.train.evaluation.video import Video, film, start_in_window, video_path
from vecenv.train.inference.agent import Agent, file_of, is_trusted, load_agent, parts_of
from vecenv.train.metrics.episodes import Episodes
from vecenv.train.metrics.infos import InfoReader
from vecenv.train.runtime.isolation import torch_threads
from vecenv.train.runtime.seeds import evaluation_seed
from vecenv.train.saving.wrapper_check import warn_of_running_statistics
from vecenv.validation import describe, require_int

# A run's own way of splitting its envs need not fit another number of them.
_UNPOOLED = {"env_batch_size": None, "num_workers": None}
EVAL_SETTINGS = ("env", *EVALUATION_SETTINGS)


@dataclass(frozen=True)
class SeatResult:
    """How an agent did in one seat, against an opponent.

    A side's return in a game is the mean over its agents, and the higher of the two wins.

    Attributes:
        games: How many were played.
        mean_return: The agent's.
        opponent_return: The opponent's.
        win_rate: The share of the games that the agent won.
        draw_rate: That it drew.
        loss_rate: That it lost.
    """

    games: int
    mean_return: float
    opponent_return: float
    win_rate: float
    draw_rate: float
    loss_rate: float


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
        teams: Each team's mean return, if the agent has teams.
        seats: Against an opponent, each seat's result. The other fields then count only the
            agent's own episodes.
        returns: Each episode's return. They are in no order that means anything.
        lengths: Each episode's steps, in the same order.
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
    teams: dict[str, float] = field(default_factory=dict, hash=False)
    seats: dict[str, SeatResult] = field(default_factory=dict, hash=False)
    returns: list[float] = field(default_factory=list, hash=False, repr=False)
    lengths: list[int] = field(default_factory=list, hash=False, repr=False)


def evaluate(
    agent: Agent,
    env: str | Factory | list[Factory] | None = None,
    *,
    episodes: int = 100,
    deterministic: bool = False,
    gif: str | os.PathLike[str] | None = None,
    video: str | os.PathLike[str] | None = None,
    render: bool = False,
    opponent: Agent | str | os.PathLike[str] | None = None,
    seat: str | None = None,
    trust: bool = False,
    **settings: Unpack[EvalKeywords],
) -> Evaluation:
    """Play `episodes` episodes, by default in the env that the agent was trained on.

    Each env plays a share fixed beforehand, so short episodes are not over-counted. An env with
    several agents plays whole games. With a list of different factories, it warns if their shares
    cannot be equal. A long evaluation prints its progress to standard error.

    Args:
        agent: From `train` or `load_agent`.
        env: A named task, a Gymnasium id, "module:name", a factory, or a list of one for each env.
        episodes: How many to play, in all.
        deterministic: Take the likeliest actions instead of sampling.
        gif: A GIF file in which to save a few more episodes.
        video: The same, in the format that its name says, such as .mp4, .webm or .gif.
        render: Play the episodes one at a time, in the env's own window.
        opponent: Who plays the other seats: "random" for random legal actions, an Agent, or its
            checkpoint. The agent takes each seat in turn, for an equal share of the episodes. After
            self-play the default is "random"; otherwise the agent plays every seat at once.
        seat: The only seat to take: an agent's name, or the start of several.
        trust: Let the checkpoints of the agent and of its opponent name any factory. Use it only
            for files whose authors you trust.
        settings: Any of env_kwargs, wrappers, native, max_items, vec, num_envs, num_workers,
            env_batch_size, timeout, max_restarts, seed and log_infos. The default seed depends on
            the run's, and gives episodes that the agent was not trained on.

    Returns:
        The statistics of the episodes' returns and lengths.

    Raises:
        InputError: A setting cannot be used, the env's spaces are not the agent's, or an episode
            does not end.
        WorkerError: An env raised, or its worker died.
    """
    if not isinstance(agent, Agent):
        raise InputError(f"evaluate takes an Agent, as from load_agent, not {describe(agent)}")
    films = [video_path(gif, is_gif=True), video_path(video, is_gif=False)]
    options = EvalOptions(episodes, deterministic, render, films, opponent, seat)
    return evaluate_and_report(agent, env, options, dict(settings), lambda _: None, trust)


class EvalOptions(NamedTuple):
    """The arguments of `evaluate` that say how to play. `films` holds its `gif` and `video`."""

    episodes: int
    deterministic: bool
    render: bool
    films: Sequence[Video | None]
    opponent: Any
    seat: str | None


def evaluate_and_report(
    agent: Agent,
    env: Any,
    options: EvalOptions,
    settings: dict[str, Any],
    report: Callable[[Evaluation], None],
    trust: bool = False,
) -> Evaluation:
    """`evaluate`, which calls `report` before it films, since that may fail."""
    episodes, greedy = require_int("episodes", options.episodes), options.deterministic
    factory = None if isinstance(env, str) else env
    config = checked_eval_config(agent, episodes, env, settings, trust)
    warn_of_no_effect(config, settings)
    entries = listed_envs(config, factory)
    first = resolve(entries[0]) if entries else factory  # the env that is shown or filmed
    opponent = _opponent(options.opponent, options.seat, config, trust)
    envs = (
        start_in_window(config, first) if options.render else make_envs(config, factory, copy=False)
    )
    with envs:
        seats = matches(engine_of(envs).spec, opponent, options.seat) if opponent else []
        if not config.native:  # a port has no such wrappers, and looking takes as long as playing
            warn_of_running_statistics(envs)
        _warn_of_unequal_shares(episodes, entries, envs, seats)
        result = measure(agent, envs, config.seed, episodes, greedy, config.log_infos, seats)
    report(result)
    for video in filter(None, options.films):
        try:
            with torch_threads(1):
                film(agent, config, first, greedy, video, seats[0] if seats else None)
        except Exception as error:
            error.add_note(f"Only the film failed. The result was {result}")
            raise
    return result


def listed_envs(config: Config, env: Any) -> list[Any]:
    """The factories or names of an env that is a list. `env` is as for `make_envs`."""
    if env is None:
        return env_list(config.env)
    return list(env) if isinstance(env, list | tuple) else []


def equal_shares(episodes: int, entries: list[Any], envs: VecEnv, seats: Sequence[Match]) -> int:
    """`episodes`, rounded up until each entry of a list of different envs plays as many."""
    if not _differ(entries):
        return episodes
    # The episodes that one game adds, in each seat.
    per_game = [len(match.slots) for match in seats] or [envs.num_agents // envs.num_envs]
    unit = len(entries) * len(per_game) * math.lcm(*per_game)
    return round_up(episodes, unit)


def _differ(entries: list[Any]) -> bool:
    return any(entry != entries[0] for entry in entries)


def _warn_of_unequal_shares(
    episodes: int, entries: list[Any], envs: VecEnv, seats: Sequence[Match]
) -> None:
    listed = f"the list's {len(entries)} envs"
    if _differ(entries) and envs.num_envs == 1:
        message = f"only the first of {listed} is played, so the result is that env's alone"
    elif (fair := equal_shares(episodes, entries, envs, seats)) != episodes:
        message = (
            f"{episodes} episodes cannot be shared equally among {listed}, so the first envs "
            f"count for more. If the envs differ, use episodes={fair}"
        )
    else:
        return
    warnings.warn(message, stacklevel=4)


def _opponent(given: Any, seat: str | None, config: Config, trust: bool) -> Opponent | None:
    if given is None:
        given = default_opponent(config)
    if given is None and seat is not None:
        raise InputError("seat needs an opponent for the other seats: random, or a checkpoint")
    is_file = given not in (None, "random") and not isinstance(given, Agent)
    return load_agent(given, trust=trust) if is_file else given


def default_opponent(config: Config) -> Opponent | None:
    """Against itself, a player of a zero-sum game would always average 0."""
    return "random" if config.self_play else None


def measure(
    agent: Agent,
    envs: VecEnv,
    seed: int,
    episodes: int,
    greedy: bool,
    expected: Sequence[str],
    seats: Sequence[Match] = (),
) -> Evaluation:
    """It warns of each info key that is `expected` and never comes."""
    spec, reader = engine_of(envs).spec, InfoReader(expected)
    share = math.ceil(episodes / max(1, len(seats)))
    returns, lengths, seat_results = list[float](), list[int](), {}
    info_values: dict[str, list[float]] = defaultdict(list)
    team_returns: dict[str, list[float]] = defaultdict(list)
    for match in seats or (None,):  # with no opponent, the agent plays every seat at once
        slots = match.slots if match else range(spec.agents_per_env)
        batches = play(agent, envs, seed, greedy, match)
        with torch_threads(1):  # the workers need the cores
            games = play_episodes(envs, batches, share, reader, slots)
        for game in games:
            own = game.of_slots(slots)
            returns += own.returns
            lengths += own.lengths
            for key, value in game.infos:
                info_values[key].append(value)
            for team in spec.teams:
                team_returns[team.name] += game.of_slots({*team.slots} & {*slots}).returns
        if match:
            seat_results[match.seat] = _seat_result(games, match.slots)
    reader.warn_of_missing()
    if not returns:
        raise InputError("the agents in that seat never joined a game")
    infos = {key: fmean(values) for key, values in info_values.items()}
    return Evaluation(
        episodes=len(returns),
        mean_return=float(np.mean(returns)),
        std_return=float(np.std(returns, ddof=1)) if len(returns) > 1 else 0.0,
        min_return=min(returns),
        max_return=max(returns),
        mean_length=fmean(lengths),
        infos=infos,
        teams={team: fmean(values) for team, values in team_returns.items() if values},
        seats=seat_results,
        returns=returns,
        lengths=lengths,
        **{name: infos.get(key) for key, name in FOUND_INFOS.items()},
    )


def _seat_result(games: Sequence[Episodes], slots: Sequence[int]) -> SeatResult:
    own = np.array([_side_return(game, {*slots}) for game in games])
    other = np.array([_side_return(game, {*game.slots} - {*slots}) for game in games])
    return SeatResult(
        games=len(games),
        mean_return=float(own.mean()),
        opponent_return=float(other.mean()),
        win_rate=float((own > other).mean()),
        draw_rate=float((own == other).mean()),
        loss_rate=float((own < other).mean()),
    )


def _side_return(game: Episodes, slots: set[int]) -> float:
    """The mean over these agents' episodes, or 0 if they had none."""
    return fmean(game.of_slots(slots).returns or [0])


def checked_eval_config(
    agent: Agent, episodes: int, env: Any, settings: dict[str, Any], trust: bool
) -> Config:
    """`eval_config`, once its checkpoint is seen to name only what it may."""
    config = eval_config(agent, episodes, env, settings)
    if file := file_of(agent):
        own = [*settings, *PARTS, *ONLY_IN_TRAINING, *([] if env is None else ["env"])]
        check_names(config, file, own, trust=trust or is_trusted(agent))
    return config


def eval_config(agent: Agent, episodes: int, env: Any, settings: dict[str, Any]) -> Config:
    """The agent's own settings, fitted to an evaluation, and then the user's `settings`."""
    trained, policies = parts_of(agent)
    run_format = policies[0].origin.run_format
    defaults: dict[str, Any] = _UNPOOLED | {
        "num_envs": _default_num_envs(trained, episodes, env),
        "seed": evaluation_seed(trained.seed, run_format),
    }
    defaults |= backend_for(vars(trained), settings)
    if trained.vec == "ray":
        defaults["vec"] = "multiprocessing"  # the cluster may be long gone
    if env is not None:
        defaults["native"] = False  # the env that is named may have no port
    is_native = settings.get("native", trained.native and env is None)
    if is_native and not asks_for_workers(settings):
        # Starting workers would take longer than the episodes.
        defaults |= {"vec": "serial", "num_workers": 1}
    if settings.get("vec", defaults.get("vec")) == "serial":
        defaults["timeout"] = None
    config = trained.updated(defaults | settings | ({"env": env} if isinstance(env, str) else {}))
    if unusable := [name for name in settings if name not in EVAL_SETTINGS]:
        raise InputError(
            f"{unusable[0]} has no effect on an evaluation; it takes {', '.join(EVAL_SETTINGS)}"
        )
    return config


def _default_num_envs(trained: Config, episodes: int, env: Any) -> int:
    """As many as in training, unless there are fewer episodes to play."""
    if isinstance(env, list | tuple):
        return len(env)
    wanted = min(trained.num_envs, episodes)
    name = trained.env if env is None else env
    if isinstance(name, str) and (names := env_list(name)):
        # A list of names is repeated to fill the envs, so they must be a multiple of its length.
        return round_up(wanted, len(names))
    return wanted
