"""Compares runs. Those that are known to differ only in their seeds make one group.

A method is how a group differs from the others of its env, such as "core=gru". The groups of one
method, one in each env, are aggregated.
"""

import math
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vecenv.errors import InputError, suggest
from vecenv.train.experiments.conditions import Conditions, Log, read_conditions
from vecenv.train.experiments.statistics import (
    Numbers,
    interquartile_interval,
    interquartile_mean,
    mean_interval,
)
from vecenv.train.saving.folder import LOG_NAME, shown
from vecenv.train.saving.history import logged_updates, mean_return, number

_POINTS = 200
_ONLY_METHOD = "all runs"
_RUNS = ("*", "*/seed-[0-9]*", "*/*/seed-[0-9]*")  # where runs are looked for in a folder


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
    env: str
    method: str
    scores: list[float]  # each run's, at `step`
    low: float | None  # the 95% interval of `mean`; None for one run
    high: float | None
    env_min: float  # the lowest value that any run in this env has logged, at any step
    env_max: float


class MeanCurve(NamedTuple):
    steps: Numbers
    mean: Numbers
    interval: Numbers | None  # the lows and the highs


class Aggregate(NamedTuple):
    """The interquartile mean of a method's scores in all the envs, with its 95% interval.

    A normalised score is 0 at its group's `env_min`, and 1 at `env_max`.
    """

    iqm: float
    iqm_low: float | None
    iqm_high: float | None
    normalized_iqm: float
    normalized_iqm_low: float | None
    normalized_iqm_high: float | None


@dataclass(frozen=True)
class Comparison:
    metric: str
    envs: list[str]
    groups: list[Group]
    curves: list[MeanCurve]  # one for each group
    aggregates: dict[str, Aggregate]  # by method; there are none for one env
    notes: list[str]  # such as why runs that look like seeds were kept apart


def compare(paths: Sequence[Path], metric: str) -> Comparison:
    notes: list[str] = []
    every_curve = _read_curves(paths, metric, notes)
    alike: dict[object, list[_Curve]] = {}
    for curve in every_curve:
        key = frozenset(curve.conditions.known.items()), curve.conditions.call
        alike.setdefault(key, []).append(curve)
    groups = []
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
    groups.sort(key=lambda curves: every_curve.index(curves[0]))
    for curves in groups:
        notes += _late_starts(curves, metric)
    methods = _methods(groups)
    names = zip(_labels(groups, methods), methods, groups, strict=True)
    summaries, mean_curves = zip(*(_summarise(*own, groups) for own in names), strict=True)
    envs = list(dict.fromkeys(group.env for group in summaries))
    aggregates = _aggregates(summaries, envs, notes) if len(envs) > 1 else {}
    return Comparison(metric, envs, list(summaries), list(mean_curves), aggregates, notes)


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
    """A run's folder; or the runs in a folder, with those of --seeds in the folders below it."""
    if (path / LOG_NAME).is_file():
        return [path]
    found = {log.parent for pattern in _RUNS for log in path.glob(f"{pattern}/{LOG_NAME}")}
    if not found:
        raise InputError(f"{path} is no run's folder, and holds none: there is no {LOG_NAME}")
    return sorted(found)


def _read_curves(paths: Sequence[Path], metric: str, notes: list[str]) -> list[_Curve]:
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


def _curve_of(folder: Path, log: Log, metric: str) -> _Curve | None:
    steps, values = [], []
    for line in log:
        value = mean_return(line) if metric == "recent_return" else number(line, metric)
        if value is not None and math.isfinite(value):
            steps.append(line["step"])
            values.append(value)
    if not steps:
        return None
    seconds = max(number(line, "seconds") or 0.0 for line in log)
    return _Curve(folder, read_conditions(folder, log, metric), steps, values, seconds)


def _nothing_logged(folders: list[Path], metric: str, logged_names: list[str]) -> InputError:
    if len(folders) == 1:
        message = f"{folders[0]} has logged no number for {metric!r}."
    else:
        message = f"none of the {len(folders)} runs has logged a number for {metric!r}."
    if logged_names and metric not in logged_names:
        message += f"{suggest(metric, logged_names)} The metrics are: {', '.join(logged_names)}"
    return InputError(message)


def _labels(groups: list[list[_Curve]], methods: list[str]) -> list[str]:
    """The conditions in which the groups differ, and their folders where that is not enough."""
    conditions = [curves[0].conditions for curves in groups]
    envs = [each.known["env"] for each in conditions]
    if len(set(envs)) == 1:
        names = _differing(conditions)
        labels = [_described(each, names) or envs[0] for each in conditions]
        return _with_folders(labels, labels, groups)
    # The named task of each env explains most of what differs between them.
    pairs = zip(envs, methods, strict=True)
    return [env if envs.count(env) == 1 else f"env={env} {method}" for env, method in pairs]


def _methods(groups: list[list[_Curve]]) -> list[str]:
    """How each differs from the others of its env, or if it is alone, how other envs' differ."""
    conditions = _with_lone_demos_unnamed([curves[0].conditions for curves in groups])
    envs = [each.known["env"] for each in conditions]
    differing = {env: _differing([x for x in conditions if x.known["env"] == env]) for env in envs}
    in_any = list(dict.fromkeys(name for names in differing.values() for name in names))
    methods = [
        _described(x, differing[x.known["env"]] or in_any) or _ONLY_METHOD for x in conditions
    ]
    return _with_folders(methods, list(zip(envs, methods, strict=True)), groups)


def _with_lone_demos_unnamed(conditions: list[Conditions]) -> list[Conditions]:
    """Each env needs a dataset of its own. Where it has just one, the method is to have demos."""
    cloned = {(x.known["env"], x.known["demos"]) for x in conditions if x.known["demos"] != "None"}
    lone = {pair for pair in cloned if sum(env == pair[0] for env, _ in cloned) == 1}
    return [
        replace(x, known=x.known | {"demos": "yes"})
        if (x.known["env"], x.known["demos"]) in lone
        else x
        for x in conditions
    ]


def _with_folders(
    labels: list[str], keys: Sequence[object], groups: list[list[_Curve]]
) -> list[str]:
    """Groups whose keys are equal are told apart by their runs' folders."""
    root = os.path.commonpath([curve.folder.parent for curves in groups for curve in curves])
    folders = [", ".join(os.path.relpath(x.folder, root) for x in curves) for curves in groups]
    return [
        label if keys.count(key) == 1 else f"{label} [{own}]"
        for label, key, own in zip(labels, keys, folders, strict=True)
    ]


def _differing(conditions: list[Conditions]) -> list[str]:
    names = dict.fromkeys(name for each in conditions for name in each.known)
    return [name for name in names if len({each.known.get(name) for each in conditions}) > 1]


def _described(conditions: Conditions, names: list[str]) -> str:
    known = conditions.known | ({} if conditions.ranks_were_logged else {"ranks": "unknown"})
    return " ".join(f"{name}={known[name]}" for name in names if name in known)


def _late_starts(curves: list[_Curve], metric: str) -> list[str]:
    """A note for each run whose first value came after the step at which its group is scored."""
    end = min(curve.steps[-1] for curve in curves)
    return [
        f"{shown(curve.folder)} has no {metric} by step {end:,}, where another run of its group "
        f"ends. Its score is its first value, from step {curve.steps[0]:,}"
        for curve in curves
        if curve.steps[0] > end
    ]


def _summarise(
    label: str, method: str, curves: list[_Curve], groups: list[list[_Curve]]
) -> tuple[Group, MeanCurve]:
    env = curves[0].conditions.known["env"]
    of_env = [curve for other in groups for curve in other if curve.conditions.known["env"] == env]
    end = min(curve.steps[-1] for curve in curves)
    steps = np.linspace(min(end, max(curve.steps[0] for curve in curves)), end, _POINTS)
    values = np.array([np.interp(steps, curve.steps, curve.values) for curve in curves])
    last, interval = values[:, -1].tolist(), mean_interval(values)
    low, high = _ends(None if interval is None else interval[:, -1])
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
        env=env,
        method=method,
        scores=last,
        low=low,
        high=high,
        env_min=min(min(curve.values) for curve in of_env),
        env_max=max(max(curve.values) for curve in of_env),
    )
    return group, MeanCurve(steps, values.mean(0), interval)


def _ends(interval: Numbers | None) -> tuple[float | None, float | None]:
    return (None, None) if interval is None else (float(interval[0]), float(interval[1]))


def _aggregates(groups: Sequence[Group], envs: list[str], notes: list[str]) -> dict[str, Aggregate]:
    """Of each method that has runs in every env. It adds to `notes`."""
    aggregates = {}
    for method in dict.fromkeys(group.method for group in groups):
        own = {group.env: np.array(group.scores) for group in groups if group.method == method}
        if missing := [env for env in envs if env not in own]:
            notes.append(f"{method} has no mean across the envs, as it has no runs in {missing[0]}")
            continue
        if len({len(scores) for scores in own.values()}) > 1:
            notes.append(
                f"{method} has more seeds in some envs, which so count for more in its IQM"
            )
        normalised = [_normalised(group) for group in groups if group.method == method]
        aggregates[method] = Aggregate(
            *_with_interval([*own.values()]), *_with_interval(normalised)
        )
    return aggregates


def _normalised(group: Group) -> Numbers:
    """Where every value is the same, each is as good as the best."""
    scores, span = np.array(group.scores), group.env_max - group.env_min
    return (scores - group.env_min) / span if span else np.ones_like(scores)


def _with_interval(by_env: list[Numbers]) -> tuple[float, float | None, float | None]:
    return float(interquartile_mean(np.concatenate(by_env))), *_ends(interquartile_interval(by_env))
