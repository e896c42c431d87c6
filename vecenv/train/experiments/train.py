"""`train`: from its arguments to one run, or to a run for each of several seeds."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack, overload

from vecenv.adapters.factories import Factory
from vecenv.config.files import settings_in
from vecenv.config.keywords import TrainKeywords
from vecenv.config.names import PARTS
from vecenv.config.saved import completed, has_every_saved_setting
from vecenv.errors import InputError
from vecenv.train.run.start import Result, start_run

if TYPE_CHECKING:
    from torch import nn

    from vecenv.train.metrics.names import Metrics
    from vecenv.train.run.callbacks import Run


@overload
def train(
    env: str | Factory | Sequence[str | Factory] | None = None,
    *,
    encoder: nn.Module | Callable[..., nn.Module] | str | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    resume_or_start: bool = False,
    seeds: None = None,
    jobs: int | None = None,
    on_update: Callable[[Metrics], object] | None = None,
    callback: Callable[[Run], object] | None = None,
    quiet: bool = False,
    trust: bool = False,
    **settings: Unpack[TrainKeywords],
) -> Result: ...


@overload
def train(
    env: str | Factory | Sequence[str | Factory] | None = None,
    *,
    encoder: nn.Module | Callable[..., nn.Module] | str | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    resume_or_start: bool = False,
    seeds: Sequence[int],
    jobs: int | None = None,
    on_update: Callable[[Metrics], object] | None = None,
    callback: Callable[[Run], object] | None = None,
    quiet: bool = False,
    trust: bool = False,
    **settings: Unpack[TrainKeywords],
) -> list[Result]: ...


def train(
    env: str | Factory | Sequence[str | Factory] | None = None,
    *,
    encoder: nn.Module | Callable[..., nn.Module] | str | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    resume_or_start: bool = False,
    seeds: Sequence[int] | None = None,
    jobs: int | None = None,
    on_update: Callable[[Metrics], object] | None = None,
    callback: Callable[[Run], object] | None = None,
    quiet: bool = False,
    trust: bool = False,
    **settings: Unpack[TrainKeywords],
) -> Result | list[Result]:
    """Train a recurrent PPO agent. Ctrl-C and SIGTERM save a checkpoint before they end the run.

    So do SIGHUP, SIGUSR1 and SIGUSR2, unless your program handles them.

    Under torchrun, every rank must call this with the same settings, and they train one policy.

    Args:
        env: A named task, a Gymnasium id, "module:name", a factory, or a list of one for each env.
        encoder: Your own module from a batch of raw observations to (rows, features), or its
            factory.
        run_dir: The run's folder; by default a new one under runs/.
        resume: Continue the run in `run_dir`, with its settings unless others are given.
        resume_or_start: Resume `run_dir` if it holds a run, and otherwise start one there.
        seeds: Make a run for each, in `seed-1` and so on under `run_dir`, and then compare them.
            Each has a process of its own, with its own copies of your modules and callbacks.
        jobs: How many of those runs go at once; by default one for each core.
        on_update: Called with each update's metrics. If it raises, the run is saved and stops.
        callback: Called with the live Run after each update, before that is logged. If it raises,
            the run is saved and stops.
        quiet: Print no summary or progress.
        trust: Let the checkpoint of `resume` or `init_from` name any factory. Use it only for a
            file whose author you trust.
        settings: Any command-line setting, such as total_timesteps=100_000. `core` and
            `extra_loss` also take the objects themselves. A setting that has no effect beside the
            others gives a warning.

    Returns:
        The run's folder, the agent and its last mean return. With `seeds`, a list of one for each.

    Raises:
        InputError: A setting, the env's spaces or the folder cannot be used.
        NotFiniteError: An env or the loss gave a value that cannot be learnt from.
        RankError: Another rank failed or died.
        WorkerError: An env raised, or its worker died.
    """
    given: dict[str, Any] = dict(settings)
    if env is not None:
        given["env"] = env
    if encoder is not None:
        given["encoder"] = encoder
    if "format" in given:  # the table of a config.toml, passed as keywords
        given = _from_config_table(given)
    elif has_every_saved_setting(given):  # the tables of releases 1 and 2 state no format
        given = completed(given)
    # All the settings at once repeat an earlier run, and are not requests for each of them.
    repeats = "format" in settings or given.keys() >= TrainKeywords.__annotations__.keys()
    asked = given.keys() & {"device"} if repeats else given.keys()
    return run_one_or_many(
        given,
        asked,
        seeds,
        jobs,
        chose_seed="seed" in asked,
        wants_results=True,
        run_dir=run_dir,
        resume=resume,
        resume_or_start=resume_or_start,
        trust=trust,
        on_update=on_update,
        callback=callback,
        quiet=quiet,
    )


def _from_config_table(table: dict[str, Any]) -> dict[str, Any]:
    """The caller may have put objects in place of some names. Those are kept as they are."""
    objects = {
        name: table[name]
        for name in ("env", "eval_env", *PARTS)
        if name in table and not isinstance(table[name], str)
    }
    saved = {name: value for name, value in table.items() if name not in objects}
    return settings_in(saved) | objects


def run_one_or_many(
    settings: Mapping[str, Any],
    asked: Collection[str],
    seeds: Sequence[int] | None,
    jobs: int | None,
    *,
    chose_seed: bool,
    wants_results: bool,
    **arguments: Any,
) -> Result | list[Result]:
    """`arguments` are those of `start_run`. `seeds` replaces a seed that only a file gave."""
    if seeds is None:
        if jobs is not None:
            raise InputError("jobs is for several runs: give seeds too, or use --mode sweep")
        return start_run(settings, asked, **arguments)
    if chose_seed:
        raise InputError("give either seed or seeds")
    from vecenv.train.experiments.seeds import run_seeds  # which one run need not import

    return run_seeds(settings, asked, seeds, jobs, wants_results=wants_results, **arguments)
