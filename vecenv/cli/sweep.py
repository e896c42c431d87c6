"""--mode sweep"""

import importlib.util
import shlex
from typing import Any

from vecenv.cli.arguments import Command
from vecenv.errors import InputError
from vecenv.train.ranks.job import has_many_ranks
from vecenv.train.run.importing import import_trainer
from vecenv.validation import require_int


def run(command: Command, settings: dict[str, Any]) -> None:
    if has_many_ranks():
        raise InputError(
            "--mode sweep starts its own processes: start it without torchrun, and use --jobs"
        )
    if importlib.util.find_spec("optuna") is None:
        raise InputError("--mode sweep needs a package: pip install optuna")
    from vecenv.train.experiments.sweep import sweep

    trials, asked = require_int("trials", command.trials), settings.keys() - command.repeated
    jobs = 1 if command.jobs is None else require_int("jobs", command.jobs)
    if jobs == 1:
        import_trainer()  # to say that torch is missing before a folder is made
    best = sweep(
        settings,
        asked,
        trials,
        jobs,
        run_dir=command.run_dir,
        resume=command.resume,
        resume_or_start=command.resume_or_start,
        trust=command.trust,
    )
    print(f"train with it: --config {shlex.quote(str(best))}")
