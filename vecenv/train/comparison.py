"""Compares runs. Those that differ only in their seeds make one group."""

import json
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vecenv.config.settings import configure, read_toml
from vecenv.errors import InputError, suggest
from vecenv.train.chart import Line
from vecenv.train.folder import LOG_NAME

# These change what a run records, but not what it learns.
_IGNORED = ("seed", "checkpoint_seconds", "tensorboard", "wandb", "log_infos")
_POINTS = 200


@dataclass(frozen=True)
class _Curve:
    folder: Path
    seed: int
    settings: dict[str, Any]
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


def compare(paths: Sequence[Path], metric: str) -> tuple[list[Group], list[Line]]:
    folders = dict.fromkeys(folder.resolve() for path in paths for folder in _runs_in(path))
    groups: dict[str, list[_Curve]] = {}
    for curve in (_read(folder, metric) for folder in folders):
        groups.setdefault(json.dumps(curve.settings, sort_keys=True), []).append(curve)
    labels = _labels([curves[0].settings for curves in groups.values()])
    both = [
        _summarise(label, curves) for label, curves in zip(labels, groups.values(), strict=True)
    ]
    return [group for group, _ in both], [line for _, line in both]


def _runs_in(path: Path) -> list[Path]:
    """A run's folder, or one that holds runs."""
    found = (
        [path] if (path / LOG_NAME).is_file() else [x.parent for x in path.glob(f"*/{LOG_NAME}")]
    )
    if not found:
        raise InputError(f"{path} is no run's folder, and holds none: there is no {LOG_NAME}")
    return sorted(found)


def _lines(file: Path) -> Iterator[dict[str, Any]]:
    """A run that is still going, or was killed, may have half a line at the end."""
    with file.open("rb") as lines:
        yield from (json.loads(line) for line in lines if line.endswith(b"\n") and line.strip())


def _read(folder: Path, metric: str) -> _Curve:
    config = asdict(configure(read_toml(folder / "config.toml")))
    steps, values, names, seconds = [], [], set[str](), 0.0
    try:
        for line in _lines(folder / LOG_NAME):
            line.setdefault("recent_return", line["episode_return"])  # which release 1 lacks
            names.update(line)
            seconds = float(line["seconds"])
            if isinstance(value := line.get(metric), int | float) and math.isfinite(value):
                steps.append(int(line["step"]))
                values.append(float(value))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        raise InputError(f"{folder / LOG_NAME} is damaged: {error!r}") from None
    if not steps:
        hint = (
            ""
            if metric in names
            else f"{suggest(metric, names)} It has: {', '.join(sorted(names))}"
        )
        raise InputError(f"{folder} has logged no number for {metric!r}.{hint}")
    settings = {name: value for name, value in config.items() if name not in _IGNORED}
    return _Curve(folder, config["seed"], settings, steps, values, seconds)


def _labels(groups: list[dict[str, Any]]) -> list[str]:
    """The settings in which the groups differ, less those that another env's preset explains."""
    differing = [name for name in groups[0] if any(g[name] != groups[0][name] for g in groups)]
    if len({settings["env"] for settings in groups}) == len(groups):
        return [settings["env"] for settings in groups]
    return [" ".join(f"{name}={settings[name]}" for name in differing) for settings in groups]


def _summarise(label: str, curves: list[_Curve]) -> tuple[Group, Line]:
    end = min(curve.steps[-1] for curve in curves)
    steps = np.linspace(min(end, max(curve.steps[0] for curve in curves)), end, _POINTS)
    values = np.array([np.interp(steps, curve.steps, curve.values) for curve in curves])
    last = values[:, -1].tolist()
    group = Group(
        label=label,
        runs=[str(curve.folder) for curve in curves],
        seeds=[curve.seed for curve in curves],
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
