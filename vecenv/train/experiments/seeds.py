"""A run for each of several seeds, side by side, and then their comparison."""

import contextlib
import functools
import secrets
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vecenv.config.fields import require_utf8
from vecenv.config.files import read_toml
from vecenv.config.names import name_of_env, split_parts
from vecenv.config.settings import Config, configure
from vecenv.config.trust import check_names
from vecenv.errors import InputError, printable
from vecenv.machine import usable_cores
from vecenv.train.experiments.comparison import compare
from vecenv.train.experiments.conditions import note_one_call
from vecenv.train.experiments.jobs import first_line, side_by_side
from vecenv.train.experiments.outputs import write_comparison
from vecenv.train.experiments.tables import as_text
from vecenv.train.ranks.job import has_many_ranks
from vecenv.train.run.start import Result, start_run
from vecenv.train.saving.folder import (
    CHECKPOINT_NAME,
    LOG_NAME,
    holds_seeds,
    new_folder,
    require_unused,
    shown,
)
from vecenv.train.saving.history import mean_return
from vecenv.validation import require_int

MAX_SEEDS = 1000
_REPORT_SECONDS = 10.0


@dataclass(frozen=True)
class _Shared:
    """What the runs of one call have in common. Each seed's process gets a copy."""

    settings: Mapping[str, Any]  # for a seed that has a checkpoint
    starting_settings: Mapping[str, Any]  # for a seed that has none
    asked: list[str]
    arguments: dict[str, Any]  # the rest of `start_run`'s
    may_resume: bool
    wants_result: bool
    quiet: bool
    token: str  # for `note_one_call`


def run_seeds(
    settings: Mapping[str, Any],
    asked: Collection[str],
    seeds: Sequence[int],
    jobs: int | None,
    *,
    run_dir: Any,
    resume: bool,
    resume_or_start: bool,
    wants_results: bool,
    quiet: bool = False,
    **arguments: Any,
) -> list[Result]:
    """`arguments` are the rest of `start_run`'s. A seed that fails does not stop the others.

    Without `wants_results` each result is None. A Result holds an agent, so to receive one this
    process would have to import torch.
    """
    seeds = _checked(seeds)
    jobs = usable_cores() if jobs is None else require_int("jobs", jobs)
    folder = _folder(settings, seeds, run_dir, resume, resume_or_start)
    if not quiet:
        listed = ", ".join(map(str, seeds))
        print(f"seeds {listed}: {min(jobs, len(seeds))} at a time, in {shown(folder)}")
        print(
            "If they are stopped, each saves. To go on, give --resume that folder, and --seeds",
            flush=True,
        )
    may_resume = resume or resume_or_start
    starting_settings = dict(settings)
    if may_resume and not all((folder / f"seed-{x}" / CHECKPOINT_NAME).exists() for x in seeds):
        saved = _settings_of_others(folder, settings, arguments["trust"])
        starting_settings = saved | starting_settings
    shared = _Shared(
        settings=settings,
        starting_settings=starting_settings,
        asked=[*asked],
        arguments=arguments,
        may_resume=may_resume,
        wants_result=wants_results,
        quiet=quiet,
        token=secrets.token_hex(4),
    )
    functions = {
        f"seed {x}": functools.partial(_run, shared, x, folder / f"seed-{x}") for x in seeds
    }
    outcomes = {}
    with contextlib.closing(side_by_side(functions, jobs)) as ended:
        for name, outcome in ended:
            outcomes[name] = outcome
            if outcome.error and not quiet:
                print(f"{name}: failed: {first_line(outcome.error)}", flush=True)
    for name in functions:
        if error := outcomes[name].error:
            error.add_note(f"That was {name}. Resume {shown(folder)} to finish any that failed")
            raise error
    _compare(folder, quiet)
    return [outcomes[name].value for name in functions]


def _checked(seeds: Any) -> list[int]:
    if has_many_ranks():
        raise InputError("seeds starts a process for each run, so start it without torchrun")
    if (
        isinstance(seeds, str)
        or not isinstance(seeds, Collection)
        or not 0 < len(seeds) <= MAX_SEEDS
    ):
        raise InputError(f"seeds must be a list of 1 to {MAX_SEEDS:,} whole numbers, got {seeds!r}")
    checked = [Config(seed=seed).seed for seed in seeds]
    if len(set(checked)) < len(checked):
        raise InputError(f"seeds must differ, got {checked}")
    return checked


def _folder(
    settings: Mapping[str, Any], seeds: list[int], run_dir: Any, resume: bool, resume_or_start: bool
) -> Path:
    """It refuses what it can before any process starts. A folder may gain more seeds later."""
    named = split_parts(settings)[0]
    named |= {x: name_of_env(named[x]) for x in ("env", "eval_env") if named.get(x) is not None}
    env = Config().updated(named).env
    if run_dir is None:
        if resume or resume_or_start:
            raise InputError("resuming needs the runs' folder: --run-dir FOLDER, or run_dir=")
        return new_folder(f"{env}-seeds", None, Path.cwd())
    require_utf8("run_dir", run_dir)
    folder = Path.cwd() / run_dir
    if resume and not resume_or_start and not holds_seeds(folder):
        raise InputError(f"{shown(folder)} holds no runs of seeds to resume")
    if not (resume or resume_or_start):
        for seed in seeds:
            require_unused(folder / f"seed-{seed}")
    require_unused(folder, for_seeds=True)
    return new_folder(env, folder, Path.cwd(), may_be_in_use=True)


def _settings_of_others(folder: Path, given: Collection[str], trust: bool) -> dict[str, Any]:
    """A seed that had yet to start must get those of the seeds that had, and not the defaults."""
    if not (file := min(folder.glob("seed-*/config.toml"), default=None)):
        if holds_seeds(folder) and "env" not in given:
            raise InputError(f"{shown(folder)} has no config.toml yet: give its settings again")
        return {}
    settings = read_toml(file)
    check_names(configure(settings), shown(file), own=given, trust=trust)
    return settings


def _run(shared: _Shared, seed: int, folder: Path) -> Result | None:
    """In the seed's own process."""
    has_started = (folder / CHECKPOINT_NAME).exists()
    settings = shared.settings if has_started else shared.starting_settings
    arguments = shared.arguments
    if not shared.quiet:
        arguments = arguments | {"on_update": _reporting(seed, arguments.get("on_update"))}
    result = start_run(
        {**settings, "seed": seed},
        shared.asked,
        run_dir=shown(folder),
        resume=False,
        resume_or_start=shared.may_resume,
        quiet=True,
        **arguments,
    )
    note_one_call(folder, shared.token)
    if not shared.quiet:
        print(f"seed {seed}: finished{_with_return(result.recent_return)}", flush=True)
    return result if shared.wants_result else None


def _reporting(seed: int, on_update: Callable[[Any], object] | None) -> Callable[[Any], None]:
    reported_at = time.monotonic()

    def report(metrics: dict[str, Any]) -> None:
        nonlocal reported_at
        if time.monotonic() - reported_at > _REPORT_SECONDS:
            reported_at = time.monotonic()
            print(
                f"seed {seed}: at step {metrics['step']:,}{_with_return(mean_return(metrics))}",
                flush=True,
            )
        if on_update:
            on_update(metrics)

    return report


def _with_return(mean: float | None) -> str:
    return "" if mean is None else f" with a mean return of {mean:.3f}"


def _compare(folder: Path, quiet: bool) -> None:
    """Of every seed in the folder, those of earlier commands too."""
    runs = sorted(log.parent for log in folder.glob(f"seed-*/{LOG_NAME}"))
    try:
        comparison = compare(runs, "recent_return")
    except InputError as error:  # such as when no episode has ended
        if not quiet:
            print(f"There is nothing to compare: {error}")
        return
    files = [folder / "compare.png", folder / "compare.csv"]
    write_comparison(comparison, files)
    if not quiet:
        for note in comparison.notes:
            print(f"note: {printable(note)}")
        print(as_text(comparison))
        print(f"saved {' and '.join(str(shown(file)) for file in files)}", flush=True)
