"""Searches for hyperparameters with Optuna. Every trial is a whole run on vectorized envs."""

import math
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from vecenv.config.launch import make_envs
from vecenv.config.settings import Config, configure, read_toml
from vecenv.errors import InputError, NotFiniteError
from vecenv.train.checkpoint import write_atomically
from vecenv.train.ppo import Metrics
from vecenv.train.run.folder import lock, new_folder
from vecenv.train.run.start import train

_SEARCHED = {
    "learning_rate": optuna.distributions.FloatDistribution(1e-4, 1e-2, log=True),
    "ent_coef": optuna.distributions.FloatDistribution(1e-4, 1e-1, log=True),
    "gamma": optuna.distributions.FloatDistribution(0.8, 0.999),
    "gae_lambda": optuna.distributions.FloatDistribution(0.8, 1.0),
    "clip_coef": optuna.distributions.FloatDistribution(0.1, 0.4),
    "update_epochs": optuna.distributions.IntDistribution(1, 8),
}
_REPORTS = 10  # chances to prune, evenly spaced through a trial
_DONE = (TrialState.COMPLETE, TrialState.PRUNED)


def sweep(
    settings: dict[str, Any], trials: int, run_dir: str | os.PathLike[str] | None, resume: bool
) -> Path:
    """Run trials until `trials` are done, and return the file with the best config.

    A hyperparameter that `settings` names is held at that value rather than searched.
    """
    if resume:
        if run_dir is None or not Path(run_dir, "sweep.toml").is_file():
            raise InputError(f"resuming needs the folder of a sweep, and {run_dir} is not one")
        folder = Path(run_dir)
        base = configure(read_toml(folder / "sweep.toml"))
        if changed := [
            k for k, v in asdict(base.updated(settings)).items() if v != getattr(base, k)
        ]:
            raise InputError(
                f"a resumed sweep cannot change {changed[0]}: its trials would not compare"
            )
    else:
        base = configure(settings)
        if not _SEARCHED.keys() - settings.keys():
            raise InputError(f"nothing is left to search: all of {', '.join(_SEARCHED)} are given")
        make_envs(base).close()  # refuse a bad env before a folder is made for it
        folder = new_folder(f"{base.env}-sweep", run_dir)
        write_atomically(folder / "sweep.toml", base.to_toml().encode())
    with (folder / "sweep.toml").open("r+b") as file:
        lock(file, folder)
        study = _open_study(folder, base, held=list(settings))
        searched = {name: _SEARCHED[name] for name in study.user_attrs["searched"]}
        print(f"sweep: {folder}; searching {', '.join(searched)}", flush=True)
        while len(study.get_trials(states=_DONE)) < trials:
            _run_trial(study, study.ask(searched), base, folder)
    if not (folder / "best.toml").exists():
        raise InputError("no trial finished an episode with finite losses: raise total_timesteps")
    print(f"best: trial {study.best_trial.number}, with a return of {study.best_value:.3f}")
    return folder / "best.toml"


def _open_study(folder: Path, base: Config, held: list[str]) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(
        study_name="sweep",
        storage=JournalStorage(JournalFileBackend(str(folder / "study.log"))),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=3),
        direction="maximize",
        load_if_exists=True,
    )
    # Seeded by the trial count too, or a resumed sweep would draw its first trials again.
    study.sampler = optuna.samplers.TPESampler(seed=(base.seed + len(study.trials)) % 2**32)
    if "searched" not in study.user_attrs:
        study.set_user_attr("searched", [name for name in _SEARCHED if name not in held])
    for trial in study.get_trials(states=[TrialState.RUNNING]):  # cut short when it last ran
        study.tell(trial.number, state=TrialState.FAIL)
    return study


def _run_trial(study: optuna.Study, trial: optuna.Trial, base: Config, folder: Path) -> None:
    reported = 0

    def report(metrics: Metrics) -> None:
        nonlocal reported
        stage = math.floor(_REPORTS * metrics["step"] / base.total_timesteps)
        if reported < stage < _REPORTS and metrics["episode_return"] is not None:
            trial.report(metrics["episode_return"], reported := stage)
            if trial.should_prune():
                raise optuna.TrialPruned(f"at step {metrics['step']:,}")

    settings = asdict(base.updated(trial.params))
    try:
        run_dir = folder / f"trial-{trial.number}"
        score = train(run_dir=run_dir, on_update=report, quiet=True, **settings).episode_return
        if score is None:
            raise optuna.TrialPruned("as no episode ended")
    except (optuna.TrialPruned, NotFiniteError) as reason:
        study.tell(trial, state=TrialState.PRUNED)
        outcome = f"pruned {reason}"
    else:
        study.tell(trial, score)
        write_atomically(folder / "best.toml", base.updated(study.best_params).to_toml().encode())
        outcome = f"return {score:.3f}"
    values = " ".join(f"{name}={value:.3g}" for name, value in trial.params.items())
    print(f"trial {trial.number}: {outcome} ({values})", flush=True)
