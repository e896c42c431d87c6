"""--mode train"""

from typing import Any

from vecenv.cli.arguments import Command
from vecenv.train.experiments.train import run_one_or_many


def run(command: Command, settings: dict[str, Any]) -> None:
    run_one_or_many(
        settings,
        settings.keys() - command.repeated,
        command.seeds or None,
        command.jobs,
        chose_seed="seed" in settings.keys() - command.set_by_file,
        wants_results=False,
        run_dir=command.run_dir,
        resume=command.resume,
        resume_or_start=command.resume_or_start,
        trust=command.trust,
    )
