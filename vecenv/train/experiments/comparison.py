"""Compares runs. Those that are known to differ only in their seeds make one group."""

import math
import os
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vecenv.errors import InputError, suggest
from vecenv.train.experiments.conditions import Conditions, read_conditions
from vecenv.train.metrics.chart import Line
from vecenv.train.saving.folder import LOG_NAME, shown
from vecenv.train.saving.history import logged_updates, mean_return, number

_POINTS = 200


@dataclass(frozen=True)
class _Curve:
    folder: Path
    conditions: Conditions
    steps: list[int]
    values: list[float]
    seconds: float


@dataclass(frozen=True)
class Group:
    label: str
    runs: list[str]
    seeds: list[int]
    step: int  # the last that all its runs reached, at which the next four are taken
    mean: float
    std: float
    min: float
    max: float
    seconds: float  # the mean of the runs' whole times


def compare(paths: Sequence[Path], metric: str) -> tuple[list[Group], list[Line], list[str]]:
    """The groups, their lines, and why any runs that look like seeds were kept apart."""
    folders = list(dict.fromkeys(x.resolve() for path in paths for x in _runs_in(path)))
    alike: dict[frozenset[tuple[str, str]], list[_Curve]] = {}
    for curve in (_read(folder, metric) for folder in folders):
        alike.setdefault(frozenset(curve.conditions.known.items()), []).append(curve)
    groups, notes = [], []
    for curves in alike.values():
        parts, reasons = _split(curves)
        groups += parts
        if len(parts) > 1:
            runs = ", ".join(str(shown(curve.folder)) for curve in curves)
            notes += [f"{runs} are not all averaged as seeds: {reason}" for reason in reasons]
    for curves in groups:
        if len(curves) > 1 and any(x.startswith("callback ") for x in curves[0].conditions.known):
            runs = ", ".join(str(shown(curve.folder)) for curve in curves)
            notes.append(
                f"{runs} are averaged as seeds, though callbacks changed their envs and only the "
                "first change is recorded. If their callbacks differ, compare them separately"
            )
    groups.sort(key=lambda curves: folders.index(curves[0].folder))
    both = [_summarise(*pair) for pair in zip(_labels(groups), groups, strict=True)]
    return [group for group, _ in both], [line for _, line in both], notes


def _split(curves: list[_Curve]) -> tuple[list[list[_Curve]], list[str]]:
    """Runs with the same recorded conditions, as groups that differ only in seed; and why."""
    reasons = [doubt for curve in curves for doubt in curve.conditions.doubts]
    groups = [[curve] for curve in curves if curve.conditions.doubts]
    by_size = _by_update_size([curve for curve in curves if not curve.conditions.doubts])
    if len(by_size) > 1:
        reasons.append(
            "their updates differ in size, as with other numbers of ranks, which an earlier "
            "release did not log. Train each seed on as many ranks"
        )
    for group in by_size:
        seeds = [curve.conditions.seed for curve in group]
        if repeated := [seed for seed in seeds if seeds.count(seed) > 1]:
            reasons.append(
                f"several have the seed {repeated[0]}, so they are copies, or differ in something "
                "that is not saved, such as their code. Give --runs one run for each seed"
            )
        groups += [[curve] for curve in group] if repeated else [group]
    return groups, list(dict.fromkeys(reasons))


def _by_update_size(curves: list[_Curve]) -> list[list[_Curve]]:
    groups: list[list[_Curve]] = []
    for curve in curves:
        for group in groups:
            if not any(curve.conditions.may_have_other_ranks(x.conditions) for x in group):
                group.append(curve)
                break
        else:
            groups.append([curve])
    return groups


def _runs_in(path: Path) -> list[Path]:
    """A run's folder, or one that holds runs."""
    found = (
        [path] if (path / LOG_NAME).is_file() else [x.parent for x in path.glob(f"*/{LOG_NAME}")]
    )
    if not found:
        raise InputError(f"{path} is no run's folder, and holds none: there is no {LOG_NAME}")
    return sorted(found)


def _read(folder: Path, metric: str) -> _Curve:
    log = [metrics for _, metrics in logged_updates(folder)]
    steps, values = [], []
    for line in log:
        value = mean_return(line) if metric == "recent_return" else number(line, metric)
        if value is not None and math.isfinite(value):
            steps.append(line["step"])
            values.append(value)
    if not steps:
        names = sorted({name for line in log for name in line})
        hint = "" if metric in names else f"{suggest(metric, names)} It has: {', '.join(names)}"
        raise InputError(f"{folder} has logged no number for {metric!r}.{hint}")
    seconds = max(number(line, "seconds") or 0.0 for line in log)
    return _Curve(folder, read_conditions(folder, log), steps, values, seconds)


def _labels(groups: list[list[_Curve]]) -> list[str]:
    """The conditions in which the groups differ, and their folders where that is not enough."""
    labels = list(_differences([curves[0].conditions for curves in groups]))
    root = os.path.commonpath([curve.folder.parent for curves in groups for curve in curves])
    folders = [", ".join(os.path.relpath(x.folder, root) for x in curves) for curves in groups]
    return [
        label if labels.count(label) == 1 else f"{label} [{own}]"
        for label, own in zip(labels, folders, strict=True)
    ]


def _differences(conditions: list[Conditions]) -> Iterator[str]:
    """If each has an env of its own, that is enough: its named task explains most of the rest."""
    groups = [each.known for each in conditions]
    names = dict.fromkeys(name for known in groups for name in known)
    differing = [name for name in names if len({known.get(name) for known in groups}) > 1]
    by_env = len({known["env"] for known in groups}) == len(groups)
    for each in conditions:
        known = each.known | ({} if each.ranks_were_logged else {"ranks": "unknown"})
        own = " ".join(f"{name}={known[name]}" for name in differing if name in known)
        yield known["env"] if by_env or not own else own


def _summarise(label: str, curves: list[_Curve]) -> tuple[Group, Line]:
    end = min(curve.steps[-1] for curve in curves)
    steps = np.linspace(min(end, max(curve.steps[0] for curve in curves)), end, _POINTS)
    values = np.array([np.interp(steps, curve.steps, curve.values) for curve in curves])
    last = values[:, -1].tolist()
    group = Group(
        label=label,
        runs=[str(curve.folder) for curve in curves],
        seeds=[curve.conditions.seed for curve in curves],
        step=end,
        mean=statistics.fmean(last),
        std=statistics.stdev(last) if len(last) > 1 else 0.0,
        min=min(last),
        max=max(last),
        seconds=statistics.fmean(curve.seconds for curve in curves),
    )
    band = (values.min(0).tolist(), values.max(0).tolist()) if len(curves) > 1 else None
    runs = f"{len(curves)} run{'s' if len(curves) > 1 else ''}"
    return group, Line(steps.tolist(), values.mean(0).tolist(), f"{label} ({runs})", band)
