"""Groups the runs that are known to differ only in their seeds."""

from vecenv.train.experiments.curves import Curve
from vecenv.train.saving.folder import shown


def group_seeds(curves: list[Curve], notes: list[str]) -> list[list[Curve]]:
    """The groups, in the order of their first runs. Any doubt about one is added to `notes`."""
    by_conditions: dict[object, list[Curve]] = {}
    for curve in curves:
        key = frozenset(curve.conditions.known.items()), curve.conditions.call
        by_conditions.setdefault(key, []).append(curve)
    groups = []
    for alike in by_conditions.values():
        parts, reasons = _split(alike)
        groups += parts
        if len(parts) > 1:
            notes += [f"{_listed(alike)} are not all averaged as seeds: {x}" for x in reasons]
    for group in groups:
        if len(group) > 1 and any(x.startswith("callback ") for x in group[0].conditions.known):
            notes.append(
                f"{_listed(group)} are averaged as seeds, though callbacks changed their envs and "
                "only the first change is recorded. If their callbacks differ, compare them "
                "separately"
            )
    folders = [curve.folder for curve in curves]
    return sorted(groups, key=lambda group: folders.index(group[0].folder))


def _listed(curves: list[Curve]) -> str:
    return ", ".join(str(shown(curve.folder)) for curve in curves)


def _split(curves: list[Curve]) -> tuple[list[list[Curve]], list[str]]:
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


def _by_update_size(curves: list[Curve]) -> list[list[Curve]]:
    groups: list[list[Curve]] = []
    for curve in curves:
        for group in groups:
            if not any(curve.conditions.may_have_other_ranks(x.conditions) for x in group):
                group.append(curve)
                break
        else:
            groups.append([curve])
    return groups
