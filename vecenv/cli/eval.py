"""--mode eval"""

from typing import Any

from vecenv.cli.arguments import Command
from vecenv.cli.output import as_json, stdout_to_stderr
from vecenv.config.launch import FOUND_INFOS
from vecenv.config.names import NETWORK_PARTS
from vecenv.errors import InputError
from vecenv.train.evaluation.evaluate import (
    EVAL_SETTINGS,
    EvalOptions,
    Evaluation,
    evaluate_and_report,
)
from vecenv.train.evaluation.video import video_path
from vecenv.train.inference.agent import Agent, load_agent, parts_of
from vecenv.train.runtime.device import is_available
from vecenv.train.saving.folder import CHECKPOINT_NAME


def agent_and_settings(
    command: Command, settings: dict[str, Any]
) -> tuple[Agent, str | None, dict[str, Any]]:
    """The command's agent, any env that it names, and the other settings that it asks for."""
    path = command.checkpoint
    if path is None and command.config and command.config.with_name(CHECKPOINT_NAME).is_file():
        path = command.config.with_name(CHECKPOINT_NAME)
    if path is None:
        raise InputError(
            f"--mode {command.mode} needs --checkpoint, with a run folder or a checkpoint file"
        )
    parts = {name: settings.pop(name) for name in NETWORK_PARTS if name in settings}
    device = settings.pop("device", "auto")
    if "device" in command.repeated and not is_available(device):
        device = "auto"  # the run was trained on another machine
    agent = load_agent(path, **parts, device=device, trust=command.trust)
    # A run's own config.toml may be given: what only repeats the checkpoint asks for nothing.
    trained = vars(parts_of(agent)[0])
    asked = set(EVAL_SETTINGS) - command.set_by_file
    settings = {k: v for k, v in settings.items() if k in asked or v != trained[k]}
    return agent, settings.pop("env", None), settings


def run(command: Command, settings: dict[str, Any]) -> None:
    films = [video_path(command.gif, is_gif=True), video_path(command.video, is_gif=False)]
    agent, env, settings = agent_and_settings(command, settings)
    with stdout_to_stderr(command.json) as say:

        def report(result: Evaluation) -> None:
            lines = [_overall(result), *_by_seat_or_team(result)]
            say(as_json(result) if command.json else "\n".join(lines))

        options = EvalOptions(
            command.episodes,
            command.deterministic,
            command.render,
            films,
            command.opponent,
            command.seat,
        )
        evaluate_and_report(agent, env, options, settings, report, command.trust)
    for file in (command.gif, command.video):
        if file and not command.json:
            print(f"saved {file}")


def _by_seat_or_team(result: Evaluation) -> list[str]:
    seats = [
        f"  as {name}: won {x.win_rate:.1%}, drew {x.draw_rate:.1%} and lost {x.loss_rate:.1%} of "
        f"{x.games} games; mean return {x.mean_return:.3f} against {x.opponent_return:.3f}"
        for name, x in result.seats.items()
    ]
    return seats or [f"  team {name}: mean return {x:.3f}" for name, x in result.teams.items()]


def _overall(result: Evaluation) -> str:
    return (
        f"{result.episodes} episodes: mean return {result.mean_return:.3f}, standard deviation "
        f"{result.std_return:.3f}, from {result.min_return:.3f} to {result.max_return:.3f}; "
        f"mean length {result.mean_length:.1f}"
    ) + "".join(f"; {FOUND_INFOS.get(k, k)} {mean:.4g}" for k, mean in result.infos.items())
