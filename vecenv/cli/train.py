"""--mode train"""

from typing import Any

from vecenv.cli.arguments import Command
from vecenv.train.run.start import start_run


def run(command: Command, settings: dict[str, Any]) -> None:
    asked = settings.keys() - command.repeated
    start_run(settings, asked, run_dir=command.run_dir, resume=command.resume, trust=command.trust)
