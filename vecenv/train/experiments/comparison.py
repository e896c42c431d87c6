"""Compares runs: each group's scores and mean curve, and each method's mean across the envs.

curves.py reads the runs, grouping.py groups those that differ only in their seeds, and labels.py
names the groups and their methods. The groups of one method, one in each env, are aggregated.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vecenv.train.experiments.curves import Curve, read_curves
from vecenv.train.experiments.grouping import group_seeds
from vecenv.train.experiments.labels import labels_and_methods
from vecenv.train.experiments.statistics import (
    Numbers,
    interquartile_interval,
    interquartile_mean,
    mean_interval,
)
from vecenv.train.saving.folder import shown

_POINTS = 200  # of a mean curve


@dataclass(frozen=True)
class Group:
    """A row of the table. Its fields, in this order, are the columns of the CSV and the JSON."""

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
    every_curve = read_curves(paths, metric, notes)
    seed_groups = group_seeds(every_curve, notes)
    labels, methods = labels_and_methods(seed_groups)
    groups, mean_curves = [], []
    for label, method, curves in zip(labels, methods, seed_groups, strict=True):
        group, mean_curve = _summarise(label, method, curves, every_curve)
        groups.append(group)
        mean_curves.append(mean_curve)
        notes += _late_starts(curves, metric, group.step)
        notes += _early_means(curves, metric, group.step)
    envs = list(dict.fromkeys(group.env for group in groups))
    aggregates = _aggregates(groups, envs, notes) if len(envs) > 1 else {}
    return Comparison(metric, envs, groups, mean_curves, aggregates, notes)


def _late_starts(curves: list[Curve], metric: str, end: int) -> list[str]:
    """A note for each run whose first value came after `end`, at which its group is scored."""
    return [
        f"{shown(curve.folder)} has no {metric} by step {end:,}, where another run of its group "
        f"ends. Its score is its first value, from step {curve.steps[0]:,}"
        for curve in curves
        if curve.steps[0] > end
    ]


def _early_means(curves: list[Curve], metric: str, end: int) -> list[str]:
    """A note for each run that is scored on only its first episodes, which are the shortest."""
    notes = []
    for curve in curves:
        scored_at = max(end, curve.steps[0])
        if scored_at < curve.early_until:
            notes.append(
                f"{shown(curve.folder)} has fewer episodes than agents by step {scored_at:,}, so "
                f"its {metric} favours short episodes. Train for longer, or use --eval-every"
            )
    return notes


def _summarise(
    label: str, method: str, curves: list[Curve], every_curve: list[Curve]
) -> tuple[Group, MeanCurve]:
    env = curves[0].conditions.env
    of_env = [curve for curve in every_curve if curve.conditions.env == env]
    start, end = max(curve.steps[0] for curve in curves), min(curve.steps[-1] for curve in curves)
    steps = np.linspace(min(start, end), end, _POINTS)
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
