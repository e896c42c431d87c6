"""Searches for hyperparameters with Optuna. Every trial is a whole run on vectorized envs."""

import contextlib
import functools
import math
import sys
import time
import warnings
from collections.abc import Collection
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import optuna
from optuna.trial import TrialState

from vecenv.config.files import read_toml
from vecenv.config.launch import make_envs
from vecenv.config.no_effect import without_effect
from vecenv.config.search import Range, search_space
from vecenv.config.settings import Config, configure
from vecenv.config.trust import check_names
from vecenv.errors import InputError, NotFiniteError, WorkerError, printable
from vecenv.train.experiments.jobs import first_line, side_by_side
from vecenv.train.experiments.study import (
    JOURNAL_NAME,
    Claimed,
    JournalLock,
    Space,
    Study,
    combinations,
    values_of,
)
from vecenv.train.run.settings import new_config, on_a_present_device
from vecenv.train.run.start import start_run
from vecenv.train.saving.folder import (
    FolderInUseError,
    new_folder,
    require_unused,
    shown,
    write_atomically,
)

_DEFAULT_SPACE = {
    "learning_rate": Range(1e-4, 1e-2, log=True),
    "ent_coef": Range(1e-4, 1e-1, log=True),
    "gamma": Range(0.8, 0.999),
    "gae_lambda": Range(0.8, 1.0),
    "clip_coef": Range(0.1, 0.4),
    "update_epochs": Range(1, 8),
}
_REPORTS = 10  # chances to prune, evenly spaced through a trial
# If this many of a process's trials fail and none works, the searched values are not to blame.
_MOST_FIRST_FAILURES = 4
_WAIT_SECONDS = 0.1  # between looks at the trials that other processes are running


@dataclass(frozen=True)
class _Sweep:
    """All that a job needs to run trials."""

    folder: Path
    base: Config
    space: Space
    given: list[str]  # the settings of `base` that the user chose
    score: str  # the metric that ranks the trials
    trials: int
    asked: list[str]
    trust: bool

    def open_study(self) -> Study:
        return Study(self.folder, JournalLock(self.folder / JOURNAL_NAME), self.base.seed)

    def config_with(self, values: dict[str, Any]) -> Config:
        """A searched setting, such as `preset`, brings the defaults that it would as a flag."""
        own = {name: getattr(self.base, name) for name in self.given}
        before, after = vars(configure(own)), vars(configure(own | values))
        implied = {name: value for name, value in after.items() if value != before[name]}
        return self.base.updated(implied | values | {"search": {}})


def sweep(
    settings: dict[str, Any],
    asked: Collection[str],
    trials: int,
    jobs: int,
    *,
    run_dir: Path | None,
    resume: bool,
    resume_or_start: bool,
    trust: bool,
) -> Path:
    """Run trials until `trials` are done, and return the file with the best config.

    Other processes may be doing the same in this folder. `asked` is as for `start_run`.
    """
    folder, base, study = _open_folder(settings, run_dir, resume, resume_or_start, trust)
    if "device" not in asked:
        base = on_a_present_device(base)
    saved = study.optuna.user_attrs
    space = search_space(base.search, fields(base)) or _default_space(saved["searched"], base)
    job = _Sweep(
        folder=folder,
        base=base,
        space=space,
        given=saved.get("given", []),
        score=saved.get("score", "episode_return"),  # as sweeps of release 1 were scored
        trials=trials,
        asked=list({*asked, *base.search} - {"search"}),
        trust=trust,
    )
    print(f"sweep: {shown(folder)}; searching {', '.join(space)}", flush=True)
    if (different := combinations(space)) and different < trials:
        print(
            f"note: there are only {different} combinations, so later trials repeat them",
            flush=True,
        )

    _write_best(job, study)
    if (jobs := min(jobs, trials - study.trials_done)) > 1:
        _run_jobs(job, study, jobs)
    else:
        _run_trials(job)
    if not _write_best(job, study):
        raise InputError(
            "no trial finished an episode with finite losses. The lines above say why; if no "
            "episode ended, raise total_timesteps"
        )
    best = study.optuna.best_trial
    print(f"best: trial {best.number}, with a return of {best.value:.3f}")
    return shown(folder / "best.toml")


def _open_folder(
    settings: dict[str, Any], run_dir: Path | None, resume: bool, resume_or_start: bool, trust: bool
) -> tuple[Path, Config, Study]:
    """Of several processes that start at once with `resume_or_start`, one makes the sweep."""
    start = Path.cwd()
    folder = None if run_dir is None else start / run_dir
    if folder is None and resume_or_start:
        raise InputError("--resume-or-start needs the sweep's folder: --run-dir FOLDER")
    if folder and (resume or resume_or_start) and _holds_sweep(folder):
        return _reopen(folder, settings, trust)
    if resume and not resume_or_start:
        raise InputError(f"resuming needs the folder of a sweep, and {run_dir} is not one")
    base, searched = _new_config(settings, trust)
    folder = new_folder(f"{base.env}-sweep", folder, start, may_be_in_use=resume_or_start)
    lock = JournalLock(folder / JOURNAL_NAME)
    with lock:
        another_process_was_first = resume_or_start and _holds_sweep(folder)
        if not another_process_was_first:
            require_unused(folder)
            lock.path.write_bytes(b"")
            study = Study(folder, lock, base.seed)
            study.optuna.set_user_attr("score", "recent_return")
            study.optuna.set_user_attr("searched", searched)
            study.optuna.set_user_attr("given", [*settings])
            # Last, since it is what makes the folder a sweep.
            write_atomically(folder / "sweep.toml", base.to_toml().encode())
            return folder, base, study
    return _reopen(folder, settings, trust)


def _holds_sweep(folder: Path) -> bool:
    return (folder / "sweep.toml").is_file()


def _reopen(folder: Path, settings: dict[str, Any], trust: bool) -> tuple[Path, Config, Study]:
    base = _resumed_config(folder / "sweep.toml", settings, trust)
    study = Study(folder, JournalLock(folder / JOURNAL_NAME), base.seed)
    if "searched" not in study.optuna.user_attrs:
        raise InputError(f"{shown(folder / JOURNAL_NAME)} is missing or damaged")
    return folder, base, study


def _new_config(settings: dict[str, Any], trust: bool) -> tuple[Config, list[str]]:
    """With the settings to search. Of the default ones, any that the user gave is held fixed."""
    base = new_config(settings, (), trust)[0]
    if not base.total_timesteps:
        raise InputError(
            "a sweep scores its trials by their returns, so it needs total_timesteps above 0"
        )
    held = {*settings, *without_effect(base)}
    searched = [*base.search] or [name for name in _DEFAULT_SPACE if name not in held]
    if not searched:
        raise InputError(f"nothing is left to search: all of {', '.join(_DEFAULT_SPACE)} are fixed")
    if "env" not in searched:
        make_envs(base).close()  # refuse a bad env before a folder is made for it
    return base, searched


def _default_space(names: list[str], base: Config) -> Space:
    """It reaches down to the starting gae_lambda, which in the popgym preset is far lower."""
    space = _DEFAULT_SPACE | {
        "gae_lambda": Range(min(base.gae_lambda, _DEFAULT_SPACE["gae_lambda"].low), 1.0)
    }
    return {name: space[name] for name in names}


def _resumed_config(file: Path, settings: dict[str, Any], trust: bool) -> Config:
    saved = configure(read_toml(file))
    base = saved.updated(settings)
    for name, value in vars(base).items():
        if name != "device" and value != getattr(saved, name):
            raise InputError(f"a resumed sweep cannot change {name}: its trials would not compare")
    check_names(base, shown(file), own=settings, trust=trust)
    return base


def _run_jobs(job: _Sweep, study: Study, jobs: int) -> None:
    """If one fails or is killed, the others take over its trial."""
    functions = {f"job {number + 1}": functools.partial(_run_trials, job) for number in range(jobs)}
    running = jobs
    with contextlib.closing(side_by_side(functions, jobs)) as ended:
        for name, (_, error) in ended:
            running -= 1
            if error and not running and study.trials_done < job.trials:
                raise error
            if error:
                warnings.warn(f"{name} failed: {first_line(error)}", stacklevel=1)


def _run_trials(job: _Sweep) -> None:
    """It waits for the trials of other processes too, so as to take over any that is cut short."""
    study = job.open_study()
    failed: list[bool] = []  # for each trial that this process has run
    while study.trials_done < job.trials:
        with study.next_trial(job.space, job.trials) as claimed:
            if claimed:
                # Values from `search` may not fit each other or the env. The default space's do.
                is_hopeless = len(failed) >= _MOST_FIRST_FAILURES and all(failed)
                may_fail = bool(job.base.search) and not is_hopeless
                failed.append(_run_trial(job, study, claimed, may_fail))
                _write_best(job, study)
            else:
                time.sleep(_WAIT_SECONDS)


def _write_best(job: _Sweep, study: Study) -> bool:
    """Returns whether there is a best trial yet."""
    with study.lock:
        if not study.count(TrialState.COMPLETE):
            return False
        best = job.config_with(values_of(study.optuna.best_params, job.space))
        write_atomically(job.folder / "best.toml", best.to_toml().encode())
        return True


def _run_trial(job: _Sweep, study: Study, claimed: Claimed, may_fail: bool) -> bool:
    """Returns whether it failed. Without `may_fail` it raises, and the trial can be resumed."""
    trial, values = claimed
    score, failed = None, False
    try:
        score = _train(job, study, trial, job.config_with(values))
        outcome = f"return {score:.3f}"
    except (optuna.TrialPruned, NotFiniteError) as reason:
        outcome = f"pruned {reason}"
    except (InputError, WorkerError) as error:
        if isinstance(error, FolderInUseError) or not may_fail:
            raise
        outcome, failed = f"failed: {first_line(error)}", True
    study.optuna.tell(trial, score, TrialState.PRUNED if score is None else TrialState.COMPLETE)
    listed = " ".join(
        f"{name}={x:.3g}" if isinstance(x, float) else f"{name}={x}" for name, x in values.items()
    )
    sys.stdout.write(printable(f"trial {trial.number}: {outcome} ({listed})") + "\n")
    sys.stdout.flush()  # as one write, so that the jobs' lines do not mix
    return failed


def _train(job: _Sweep, study: Study, trial: optuna.Trial, config: Config) -> float:
    """Returns the trial's score. A trial that was cut short goes on from its checkpoint."""
    earlier = study.optuna.get_trials(deepcopy=False)[trial.number]
    reported = max(earlier.intermediate_values, default=0)  # the last stage that Optuna has seen

    def report(metrics: dict[str, Any]) -> None:
        nonlocal reported
        stage = math.floor(_REPORTS * metrics["step"] / config.total_timesteps)
        if reported < stage < _REPORTS and metrics[job.score] is not None:
            trial.report(metrics[job.score], stage)
            reported = stage
            if trial.should_prune():
                raise optuna.TrialPruned(f"at step {metrics['step']:,}")

    result = start_run(
        asdict(config),
        job.asked,
        run_dir=job.folder / f"trial-{trial.number}",
        resume=False,
        resume_or_start=True,
        trust=job.trust,
        on_update=report,
        quiet=True,
    )
    score: float | None = getattr(result, job.score)
    if score is None:
        raise optuna.TrialPruned("as no episode ended")
    return score
