"""--mode eval"""

import json
from dataclasses import asdict
from typing import Any

from vecenv.cli.arguments import Command
from vecenv.cli.output import stdout_to_stderr
from vecenv.errors import InputError
from vecenv.train import evaluate, load_agent
from vecenv.train.agent import parts_of
from vecenv.train.evaluation import EVAL_SETTINGS


def run(command: Command, settings: dict[str, Any]) -> None:
    if command.checkpoint is None:
        raise InputError("--mode eval needs --checkpoint, with a run folder or a checkpoint file")
    agent = load_agent(command.checkpoint, device=settings.pop("device", "auto"))
    # A run's own config.toml may be given: what only repeats the checkpoint asks for nothing.
    trained, _ = parts_of(agent)
    settings = {k: v for k, v in settings.items() if k in EVAL_SETTINGS or v != getattr(trained, k)}
    with stdout_to_stderr(command.json):
        result = evaluate(
            agent,
            episodes=command.episodes,
            deterministic=command.deterministic,
            gif=command.gif,
            **settings,
        )
    if command.json:
        print(json.dumps(asdict(result)))
        return
    print(
        f"{result.episodes} episodes: mean return {result.mean_return:.3f}, standard deviation "
        f"{result.std_return:.3f}, from {result.min_return:.3f} to {result.max_return:.3f}; "
        f"mean length {result.mean_length:.1f}"
    )
    if command.gif:
        print(f"saved {command.gif}")
