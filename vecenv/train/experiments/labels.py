"""Names groups of runs by the conditions in which they differ.

A group's method is how it differs from the other groups of its env, such as "core=gru". Its label
tells it from every other group, so with several envs the label names the env too.
"""

import os
from collections.abc import Sequence
from dataclasses import replace

from vecenv.train.experiments.conditions import Conditions
from vecenv.train.experiments.curves import Curve

_ONLY_METHOD = "all runs"


def labels_and_methods(groups: list[list[Curve]]) -> tuple[list[str], list[str]]:
    methods = _methods(groups)
    return _labels(groups, methods), methods


def _labels(groups: list[list[Curve]], methods: list[str]) -> list[str]:
    """The conditions in which the groups differ, and their folders where that is not enough."""
    conditions = [curves[0].conditions for curves in groups]
    envs = [each.env for each in conditions]
    if len(set(envs)) == 1:
        names = _differing(conditions)
        labels = [_described(each, names) or envs[0] for each in conditions]
        return _with_folders(labels, labels, groups)
    # The named task of each env explains most of what differs between them.
    pairs = zip(envs, methods, strict=True)
    return [env if envs.count(env) == 1 else f"env={env} {method}" for env, method in pairs]


def _methods(groups: list[list[Curve]]) -> list[str]:
    """A group that is alone in its env is described by what differs within the other envs."""
    conditions = _with_lone_demos_unnamed([curves[0].conditions for curves in groups])
    envs = [each.env for each in conditions]
    differing = {env: _differing([x for x in conditions if x.env == env]) for env in envs}
    in_any = list(dict.fromkeys(name for names in differing.values() for name in names))
    methods = [_described(x, differing[x.env] or in_any) or _ONLY_METHOD for x in conditions]
    return _with_folders(methods, list(zip(envs, methods, strict=True)), groups)


def _with_lone_demos_unnamed(conditions: list[Conditions]) -> list[Conditions]:
    """Each env needs a dataset of its own. Where it has just one, the method is to have demos."""
    datasets: dict[str, set[str]] = {}  # by env
    for each in conditions:
        if each.known["demos"] != "None":
            datasets.setdefault(each.env, set()).add(each.known["demos"])
    return [
        replace(x, known=x.known | {"demos": "yes"})
        if datasets.get(x.env) == {x.known["demos"]}
        else x
        for x in conditions
    ]


def _with_folders(
    labels: list[str], keys: Sequence[object], groups: list[list[Curve]]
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
