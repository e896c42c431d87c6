"""--mode train"""

from typing import Any

from vecenv.cli.arguments import Command
from vecenv.config.presets import factory_for


def run(command: Command, settings: dict[str, Any]) -> None:
    if "env" in settings:
        factory_for(settings["env"])  # a wrong name is refused before torch is loaded
    from vecenv.train import train

    train(run_dir=command.run_dir, resume=command.resume, **settings)
