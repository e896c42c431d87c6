"""Finds the runs in some folders, and reads one metric from the log of each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from vecenv.config.launch import FOUND_INFOS
from vecenv.errors import InputError, suggest
from vecenv.train.experiments.conditions import Conditions, Log, read_conditions
from vecenv.train.saving.folder import LOG_NAME, shown
from vecenv.train.saving.history import logged_updates, mean_return, number

_RUNS = ("*", "*/seed-[0-9]*", "*/*/seed-[0-9]*")  # where runs are looked for in a folder
# The metrics that are means over the episodes of training, by their name up to any "/".
_EPISODE_MEANS = {
    *("recent_return", "episode_return", "episode_length", "info", "return"),
    *FOUND_INFOS.values(),
}


@dataclass(frozen=True)
class Curve:
    """One run's values of the metric, at the steps where it logged one."""

    folder: Path
    conditions: Conditions
    steps: list[int]
    values: list[float]
    seconds: float  # that the whole run took
    early_until: float  # before this step, its values are means of fewer episodes than agents


def read_curves(paths: Sequence[Path], metric: str, notes: list[str]) -> list[Curve]:
    """A run that has no value of `metric` yet is left out, with a line in `notes`."""
    folders = list(dict.fromkeys(x.resolve() for path in paths for x in _runs_in(path)))
    curves, logged_names = [], set[str]()
    for folder in folders:
        log = [metrics for _, metrics in logged_updates(folder)]
        if curve := _curve_of(folder, log, metric):
            curves.append(curve)
        else:
            reason = f"has logged no number for {metric!r}" if log else "has made no update"
            notes.append(f"{shown(folder)} is left out, as it {reason}")
            logged_names.update(*log)
    if not curves:
        raise _nothing_logged(folders, metric, sorted(logged_names))
    return curves


def _runs_in(path: Path) -> list[Path]:
    """A run's folder; or the runs in a folder, with those of --seeds in the folders below it."""
    if (path / LOG_NAME).is_file():
        return [path]
    found = {log.parent for pattern in _RUNS for log in path.glob(f"{pattern}/{LOG_NAME}")}
    if not found:
        raise InputError(f"{path} is no run's folder, and holds none: there is no {LOG_NAME}")
    return sorted(found)


def _curve_of(folder: Path, log: Log, metric: str) -> Curve | None:
    steps, values = [], []
    for line in log:
        value = mean_return(line) if metric == "recent_return" else number(line, metric)
        if value is not None and math.isfinite(value):
            steps.append(line["step"])
            values.append(value)
    if not steps:
        return None
    seconds = max(number(line, "seconds") or 0.0 for line in log)
    is_mean = metric.partition("/")[0] in _EPISODE_MEANS
    early_until = _step_with_enough_episodes(log) if is_mean else 0
    return Curve(folder, read_conditions(folder, log, metric), steps, values, seconds, early_until)


def _step_with_enough_episodes(log: Log) -> float:
    """The first step with an episode for each agent that the run began with; or infinity.

    Older logs lack the number of agents, and any step of theirs passes.
    """
    agents = number(log[0], "learning_agents") or 0
    steps = (line["step"] for line in log if (number(line, "episodes") or 0) >= agents)
    return next(steps, math.inf)


def _nothing_logged(folders: list[Path], metric: str, logged_names: list[str]) -> InputError:
    if len(folders) == 1:
        message = f"{folders[0]} has logged no number for {metric!r}."
    else:
        message = f"none of the {len(folders)} runs has logged a number for {metric!r}."
    if logged_names and metric not in logged_names:
        message += f"{suggest(metric, logged_names)} The metrics are: {', '.join(logged_names)}"
    return InputError(message)
