"""A comparison's table: as text for a terminal, as CSV and as JSON."""

import csv
import io
import json
from dataclasses import asdict
from typing import Any

from vecenv.errors import printable
from vecenv.train.experiments.comparison import Aggregate, Comparison, Group

_FORMULA_STARTS = ("=", "+", "-", "@")


def as_text(comparison: Comparison) -> str:
    heading = ["settings", "runs", "step", "mean", "95% interval", "std", "min", "max", "seconds"]
    groups = _aligned([heading, *map(_group_row, comparison.groups)])
    if not comparison.aggregates:
        return groups
    across = f"across {len(comparison.envs)} envs"
    heading = [across, "IQM", "95% interval", "normalised IQM", "95% interval"]
    rows = [_aggregate_row(method, x) for method, x in comparison.aggregates.items()]
    return f"{groups}\n\n{_aligned([heading, *rows])}"


def _group_row(group: Group) -> list[str]:
    return [
        group.label,
        str(len(group.runs)),
        f"{group.step:,}",
        f"{group.mean:.4g}",
        _interval(group.low, group.high),
        f"{group.std:.4g}",
        f"{group.min:.4g}",
        f"{group.max:.4g}",
        f"{group.seconds:,.0f}",
    ]


def _aggregate_row(method: str, aggregate: Aggregate) -> list[str]:
    return [
        method,
        f"{aggregate.iqm:.4g}",
        _interval(aggregate.iqm_low, aggregate.iqm_high),
        f"{aggregate.normalized_iqm:.3f}",
        _interval(aggregate.normalized_iqm_low, aggregate.normalized_iqm_high),
    ]


def _interval(low: float | None, high: float | None) -> str:
    return "none" if low is None else f"{low:.4g} to {high:.4g}"


def _aligned(rows: list[list[str]]) -> str:
    rows = [[printable(label), *cells] for label, *cells in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in rows
    )


def _records(comparison: Comparison) -> list[dict[str, Any]]:
    """One for each group, with its method's figures across the envs, which may be None."""
    records = []
    for group in comparison.groups:
        aggregate = comparison.aggregates.get(group.method)
        across_envs = aggregate._asdict() if aggregate else dict.fromkeys(Aggregate._fields)
        records.append(asdict(group) | across_envs)
    return records


def as_json(comparison: Comparison) -> str:
    return json.dumps(_records(comparison))


def as_csv(comparison: Comparison) -> str:
    records, file = _records(comparison), io.StringIO()
    writer = csv.writer(file)
    writer.writerow(records[0])
    writer.writerows(map(_cell, record.values()) for record in records)
    return file.getvalue()


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that begins like a formula, unless an apostrophe comes first."""
    if isinstance(value, list):
        return json.dumps(value)
    if isinstance(value, str):
        text = printable(value)
        return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
    return value
