"""--mode export"""

from typing import Any

from vecenv.cli.arguments import Command, one_output, require_no_settings
from vecenv.config.names import NETWORK_PARTS
from vecenv.errors import InputError
from vecenv.train.inference.agent import load_agent
from vecenv.train.inference.export import export


def run(command: Command, settings: dict[str, Any]) -> None:
    parts = {name: settings.pop(name) for name in NETWORK_PARTS if name in settings}
    require_no_settings(command, settings)
    if command.checkpoint is None or not command.output:
        raise InputError("--mode export needs --checkpoint PATH and --output FILE.onnx")
    file = one_output(command, "FILE.onnx")
    agent = load_agent(command.checkpoint, **parts, trust=command.trust)
    names = export(agent, file, team=command.team, probabilities=command.probabilities)
    print(f"saved {file}: {', '.join(names['inputs'])} -> {', '.join(names['outputs'])}")
