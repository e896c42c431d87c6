"""--mode record"""

from typing import Any

from vecenv.cli.arguments import Command, one_output
from vecenv.cli.eval import agent_and_settings
from vecenv.train.demos.finding import require_minari
from vecenv.train.run.interrupts import Interrupts


def run(command: Command, settings: dict[str, Any]) -> None:
    folder = one_output(command, "FOLDER")
    require_minari("--mode record")
    from vecenv.train.demos.recording import record

    agent, env, settings = agent_and_settings(command, settings)
    with Interrupts():  # so that SIGTERM too removes a partial dataset
        recorded = record(
            agent,
            folder,
            command.episodes,
            env=env,
            deterministic=command.deterministic,
            team=command.team,
            settings=settings,
            trust=command.trust,
        )
    print(
        f"saved {folder}: {recorded.episodes:,} episodes of {recorded.steps:,} steps in all, with "
        f"a mean return of {recorded.mean_return:.3f}"
    )
