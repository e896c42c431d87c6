"""--mode train"""

from typing import Any

from vecenv.cli.arguments import Command
from vecenv.train import train


def run(command: Command, settings: dict[str, Any]) -> None:
    train(run_dir=command.run_dir, resume=command.resume, **settings)
