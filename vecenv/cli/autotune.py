"""--mode autotune"""

import json
from dataclasses import asdict
from typing import Any

from vecenv.cli.arguments import Command
from vecenv.cli.output import stdout_to_stderr
from vecenv.config.launch import engine_arguments, env_factory
from vecenv.config.settings import configure
from vecenv.tools.autotune import autotune


def run(command: Command, settings: dict[str, Any]) -> None:
    config = configure(settings)
    arguments: dict[str, Any] = engine_arguments(config) | {"backend": settings.get("vec")}
    arguments |= {"seconds": command.seconds, "max_memory_mb": command.max_memory_mb}
    with stdout_to_stderr(command.json):
        print(
            f"timing {config.num_envs} envs of {config.env} for {command.seconds:g} s", flush=True
        )
        tuning = autotune(env_factory(config), **arguments)
    flags = _flags(tuning.best, config.num_envs)
    if command.json:
        print(json.dumps(asdict(tuning) | {"flags": flags}))
        return
    for trial in tuning.trials:
        outcome = (
            trial["skipped"]
            or f"{trial['steps_per_second']:>11,.0f} steps/s {trial['memory_mb']:>7,.0f} MB"
        )
        print(f"  {_flags(trial, config.num_envs):<74}{outcome}")
    print("Each candidate raced the best before it. The rates above are from different moments.")
    print(f"fastest: {flags}")


def _flags(settings: dict[str, Any], num_envs: int) -> str:
    flags = f"--vec {settings['backend']} --num-envs {num_envs}"
    if settings["backend"] != "serial":
        flags += f" --num-workers {settings['num_workers']}"
    pooled = settings["batch_size"] < num_envs
    return f"{flags} --env-batch-size {settings['batch_size']}" if pooled else flags
