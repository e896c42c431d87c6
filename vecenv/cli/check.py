"""--mode check"""

import json
import sys
from dataclasses import asdict
from typing import Any

from vecenv.cli.arguments import Command
from vecenv.cli.output import stdout_to_stderr
from vecenv.config.launch import engine_arguments, env_factory
from vecenv.config.settings import configure
from vecenv.tools.check_env import ENOUGH_STEPS, Report, check_env


def run(command: Command, settings: dict[str, Any]) -> None:
    with stdout_to_stderr(command.json):
        config = configure(settings)
        arguments = engine_arguments(config) | {"teams": config.teams}
        report = check_env(config.env, env_factory(config), config.seed, arguments)
    print(json.dumps(asdict(report)) if command.json else "\n".join(_lines(report)))
    if report.faults:
        sys.exit(1)


def _lines(report: Report) -> list[str]:
    facts: list[tuple[str, object]] = [("env", report.env)]
    if report.layout:
        facts += [
            ("agents", report.agents_per_env),
            ("observations", report.observation_space),
            ("actions", report.action_space),
            ("row", f"{report.row_bytes:,} bytes"),
            *(("", line) for line in report.layout),
        ]
    if report.steps:
        facts += [
            ("action masks", "given" if report.action_masks else "none"),
            ("step", f"{report.step_us:,.1f} us, the median of {report.steps:,}"),
            ("reset", f"{report.reset_us:,.1f} us"),
            ("infos", f"{report.info_us:,.1f} us and {report.info_bytes:,.0f} bytes a step"),
            ("seed", "reproduces" if report.seed_reproduces else "does not reproduce"),
        ]
    facts += [("note", note) for note in report.notes]
    if report.faults:
        facts += [("FAULT", fault) for fault in report.faults]
    elif report.steps < ENOUGH_STEPS:
        facts.append(("result", f"inconclusive: {report.steps} steps are too few to tell"))
    else:
        facts.append(("result", "no faults found"))
    return [f"{name:<14}{value}" for name, value in facts]
