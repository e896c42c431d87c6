"""Searches for hyperparameters with Optuna. Every trial is a whole run on vectorized envs."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Collection
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from vecenv.config.launch import make_envs
from vecenv.config.no_effect import without_effect
from vecenv.config.settings import Config, configure, read_toml
from vecenv.config.trust import check_names
from vecenv.errors import InputError, NotFiniteError
from vecenv.train.metrics.names import Metrics
from vecenv.train.run.settings import new_config, on_a_present_device
from vecenv.train.run.start import Result, start_run
from vecenv.train.saving.folder import (
    CHECKPOINT_NAME,
    locked,
    new_folder,
    require_unused,
    shown,
    write_atomically,
)

_LEAST_LAMBDA = 0.8
_SEARCHED = {
    "learning_rate": optuna.distributions.FloatDistribution(1e-4, 1e-2, log=True),
    "ent_coef": optuna.distributions.FloatDistribution(1e-4, 1e-1, log=True),
    "gamma": optuna.distributions.FloatDistribution(0.8, 0.999),
    "gae_lambda": optuna.distributions.FloatDistribution(_LEAST_LAMBDA, 1.0),
    "clip_coef": optuna.distributions.FloatDistribution(0.1, 0.4),
    "update_epochs": optuna.distributions.IntDistribution(1, 8),
}
_REPORTS = 10  # chances to prune, evenly spaced through a trial
_DONE = (TrialState.COMPLETE, TrialState.PRUNED)
_STUDY = "sweep"


def sweep(
    settings: dict[str, Any],
    asked: Collection[str],
    trials: int,
    run_dir: str | os.PathLike[str] | None,
    resume: bool,
    trust: bool,
) -> Path:
    """Run trials until `trials` are done, and return the file with the best config.

    A hyperparameter that `settings` names is held at that value rather than searched. `asked` is as
    for `start_run`.
    """
    start = Path.cwd()
    wanted = None if run_dir is None else start / run_dir
    if resume:
        if wanted is None or not (wanted / "sweep.toml").is_file():
            raise InputError(f"resuming needs the folder of a sweep, and {run_dir} is not one")
        folder, base = wanted, _resumed_config(wanted / "sweep.toml", settings, trust)
    else:
        base = new_config(settings, (), trust)[0]
        if not _SEARCHED.keys() - settings.keys() - without_effect(base):
            raise InputError(f"nothing is left to search: all of {', '.join(_SEARCHED)} are fixed")
        make_envs(base).close()  # refuse a bad env before a folder is made for it
        folder = new_folder(f"{base.env}-sweep", wanted, start)
    if "device" not in asked:
        base = on_a_present_device(base)
    train = functools.partial(start_run, asked=asked, trust=trust, quiet=True)
    with locked(folder / "study.log") as journal:
        if not resume:
            require_unused(folder)
            journal.truncate(0)
        study, cut_short = _open_study(
            journal, folder, base, held=[*settings, *without_effect(base)]
        )
        if not resume:  # last, since it is what makes the folder a sweep
            write_atomically(folder / "sweep.toml", base.to_toml().encode())
        searched = {name: _range_of(name, base) for name in study.user_attrs["searched"]}
        print(f"sweep: {shown(folder)}; searching {', '.join(searched)}", flush=True)
        _write_best(study, base, folder)
        while len(study.get_trials(states=_DONE)) < trials:
            trial = cut_short.pop() if cut_short else study.ask(searched)
            _run_trial(study, trial, base, folder, train)
            _write_best(study, base, folder)
    if not (folder / "best.toml").exists():
        raise InputError("no trial finished an episode with finite losses: raise total_timesteps")
    print(f"best: trial {study.best_trial.number}, with a return of {study.best_value:.3f}")
    return shown(folder / "best.toml")


def _range_of(name: str, base: Config) -> optuna.distributions.BaseDistribution:
    """It reaches down to the starting gae_lambda, which in the popgym preset is far lower."""
    if name == "gae_lambda" and base.gae_lambda < _LEAST_LAMBDA:
        return optuna.distributions.FloatDistribution(base.gae_lambda, 1.0)
    return _SEARCHED[name]


def _resumed_config(file: Path, settings: dict[str, Any], trust: bool) -> Config:
    saved = configure(read_toml(file))
    base = saved.updated(settings)
    for name, value in vars(base).items():
        if name != "device" and value != getattr(saved, name):
            raise InputError(f"a resumed sweep cannot change {name}: its trials would not compare")
    check_names(base, shown(file), own=settings, trust=trust)
    return base


class _AlreadyLocked:
    """The folder's lock ends with its process. Optuna's own is a file, which a kill would leave."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None: ...


def _open_study(
    journal: IO[bytes], folder: Path, base: Config, held: list[str]
) -> tuple[optuna.Study, list[optuna.Trial]]:
    """The study, and the trials that were under way when it last ran."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    path = folder / "study.log"
    journal.truncate(path.read_bytes().rfind(b"\n") + 1)  # a kill can leave half a line
    storage = JournalStorage(JournalFileBackend(str(path), _AlreadyLocked()))  # type: ignore[arg-type]
    study = optuna.create_study(
        study_name=_STUDY,
        storage=storage,
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=3),
        direction="maximize",
        load_if_exists=True,
    )
    # Seeded by the trial count too, or a resumed sweep would draw its first trials again.
    study.sampler = optuna.samplers.TPESampler(seed=(base.seed + len(study.trials)) % 2**32)
    if "searched" not in study.user_attrs:
        study.set_user_attr("score", "recent_return")
        study.set_user_attr("searched", [name for name in _SEARCHED if name not in held])
    cut_short, study_id = [], storage.get_study_id_from_name(_STUDY)
    for trial in study.get_trials(states=[TrialState.RUNNING]):
        if trial.params.keys() == set(study.user_attrs["searched"]):
            trial_id = storage.get_trial_id_from_study_id_trial_number(study_id, trial.number)
            cut_short.append(optuna.Trial(study, trial_id))
        else:
            study.tell(trial.number, state=TrialState.FAIL)
    return study, cut_short


def _write_best(study: optuna.Study, base: Config, folder: Path) -> None:
    with contextlib.suppress(ValueError):  # no trial is complete
        write_atomically(folder / "best.toml", base.updated(study.best_params).to_toml().encode())


def _run_trial(
    study: optuna.Study,
    trial: optuna.Trial,
    base: Config,
    folder: Path,
    train: Callable[..., Result],
) -> None:
    measure = study.user_attrs.get("score", "episode_return")  # as sweeps of release 1 were scored
    reported = max(study.trials[trial.number].intermediate_values, default=0)

    def report(metrics: Metrics) -> None:
        nonlocal reported
        stage = math.floor(_REPORTS * metrics["step"] / base.total_timesteps)
        if reported < stage < _REPORTS and metrics[measure] is not None:
            trial.report(metrics[measure], reported := stage)
            if trial.should_prune():
                raise optuna.TrialPruned(f"at step {metrics['step']:,}")

    settings = asdict(base.updated(trial.params))
    run_dir = folder / f"trial-{trial.number}"
    try:
        resume = (run_dir / CHECKPOINT_NAME).exists()
        result = train(settings, run_dir=run_dir, resume=resume, on_update=report)
        if (score := getattr(result, measure)) is None:
            raise optuna.TrialPruned("as no episode ended")
    except (optuna.TrialPruned, NotFiniteError) as reason:
        study.tell(trial, state=TrialState.PRUNED)
        outcome = f"pruned {reason}"
    else:
        study.tell(trial, score)
        outcome = f"return {score:.3f}"
    values = " ".join(f"{name}={value:.3g}" for name, value in trial.params.items())
    print(f"trial {trial.number}: {outcome} ({values})", flush=True)
