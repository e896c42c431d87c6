"""The outcomes of bench.learning's runs, and the tables that it makes of them."""

import importlib.metadata
import json
import math
import shlex
import statistics
from dataclasses import dataclass

from bench.learning_tasks import POPGYM_CORES, POPGYM_LEVELS, POPGYM_TASKS, TASKS, Task

ENV_PACKAGES = ("gymnasium", "mujoco", "box2d", "ale-py", "minigrid", "popgym", "minatar", "mpe2")
FINAL_SLACK = 0.03  # how far below the target for its best return a final agent may be


@dataclass
class Outcome:
    score: float
    steps: int
    seconds: float
    curve: list[tuple[int, float]]  # the mean return of recent training episodes, by step
    best: float | None = None  # the best mean return during training
    cpu_seconds: float | None = None  # of training, unless it was interrupted
    episodes: int | None = None  # of training


Results = dict[str, list[Outcome]]


def met(task: Task, outcomes: list[Outcome]) -> bool:
    scores = [outcome.score for outcome in outcomes]
    mean = statistics.fmean(scores)
    if math.isfinite(task.best):
        return _mean_best(outcomes) >= task.best and mean >= task.best - FINAL_SLACK
    typical = mean >= task.mean and statistics.median(scores) >= task.median
    return typical and all(task.each <= score < task.below for score in scores)


def _mean_best(outcomes: list[Outcome]) -> float:
    return statistics.fmean(math.nan if x.best is None else x.best for x in outcomes)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _flags(task: Task) -> str:
    words, notes = ["--env", task.env], ""
    for name, value in task.settings.items():
        if name == "wrappers":
            (wrapper,) = value
            is_scale = isinstance(wrapper, dict)
            notes = f", rewards times {wrapper['scale']:g}" if is_scale else f", in `{wrapper}`"
        elif name == "env_kwargs":
            words += ["--env-kwargs", json.dumps(value)]
        elif value is False:
            words.append("--no-" + name.replace("_", "-"))
        elif name != "total_timesteps":
            values = [] if value is True else value if isinstance(value, list) else [value]
            words += ["--" + name.replace("_", "-"), *map(str, values)]
    return f"`{shlex.join(words)}`{notes}"


def _row(task: Task, outcomes: list[Outcome], targets: bool) -> list[str]:
    bounds = {"mean": task.mean, "median": task.median, "each": task.each, "each below": task.below}
    target = ", ".join(f"{name} {number(x)}" for name, x in bounds.items() if math.isfinite(x))
    steps = outcomes[0].steps
    episodes = ", ".join(f"{x.episodes / 1e3:,.0f}k" for x in outcomes if x.episodes)
    return [
        _flags(task),
        f"{steps / 1e6:.2g}M" if steps >= 999_000 else f"{steps / 1e3:.0f}k",
        f"**{number(statistics.fmean(outcome.score for outcome in outcomes))}**",
        ", ".join(number(outcome.score) for outcome in outcomes),
        ", ".join(f"{outcome.cpu_seconds or outcome.seconds:,.0f}" for outcome in outcomes),
        *([target + ("" if met(task, outcomes) else " (missed)")] if targets else []),
        *([episodes] if task.counts_wins else []),
        *task.published.values(),
    ]


def _markdown(heading: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, ["---"] * len(heading), *rows))


def tables(results: Results, targets: bool) -> str:
    """Of all the tasks but POPGym's."""
    results = {name: found for name, found in results.items() if name not in POPGYM_TASKS}
    installed = {d.name.lower().replace("_", "-"): d for d in importlib.metadata.distributions()}
    versions = (f"{name} {installed[name].version}" for name in ENV_PACKAGES if name in installed)
    columns = ["run", "steps", "mean", "each seed", "seconds", *(["target"] if targets else [])]
    parts = [f"The envs are those of {', '.join(versions)}.\n"]
    for sources in dict.fromkeys(tuple(TASKS[name].published) for name in results):
        names = [name for name in results if tuple(TASKS[name].published) == sources]
        rows = [_row(TASKS[name], results[name], targets) for name in names]
        episodes = ["episodes"] if TASKS[names[0]].counts_wins else []
        parts.append(_markdown([*columns, *episodes, *sources], rows))
    return "\n".join(parts)


def popgym_table(results: Results, targets: bool) -> str:
    """A row for each level. A core's cell has its best return, and in brackets its final one."""
    rows = []
    for level, (target, *published) in POPGYM_LEVELS.items():
        by_core = [results.get(f"{level}-{core}", []) for core in POPGYM_CORES]
        if not any(by_core):
            continue
        own = by_core[0]  # the preset's core
        row = [level, *map(_best_and_final, by_core), *published]
        row.append(", ".join(f"{x.cpu_seconds:,.0f}" for x in own if x.cpu_seconds))
        if targets:
            is_met = not own or met(TASKS[f"{level}-{POPGYM_CORES[0]}"], own)
            row.append(f"{target:g}{'' if is_met else ' (missed)'}")
        rows.append(row)
    heading = ["task", *map(str.upper, POPGYM_CORES), "the paper's GRU", "its best model"]
    return (
        _markdown([*heading, "CPU seconds", *(["target"] if targets else [])], rows) if rows else ""
    )


def _best_and_final(outcomes: list[Outcome]) -> str:
    if not outcomes:
        return "not measured"
    final = statistics.fmean(outcome.score for outcome in outcomes)
    return f"{_mean_best(outcomes):.3f} ({final:.3f})"
