"""A comparison's table: as text for a terminal, as CSV and as JSON."""

import csv
import io
import json
from dataclasses import asdict
from typing import Any

from vecenv.errors import printable
from vecenv.train.experiments.comparison import Aggregate, Comparison

_FORMULA_STARTS = ("=", "+", "-", "@")


def as_text(comparison: Comparison) -> str:
    rows = [["settings", "runs", "step", "mean", "95% interval", "std", "min", "max", "seconds"]]
    for x in comparison.groups:
        sizes = (str(len(x.runs)), f"{x.step:,}")
        spread = (f"{number:.4g}" for number in (x.std, x.min, x.max))
        rows.append(
            [
                x.label,
                *sizes,
                f"{x.mean:.4g}",
                _interval(x.low, x.high),
                *spread,
                f"{x.seconds:,.0f}",
            ]
        )
    if not comparison.aggregates:
        return _aligned(rows)
    heading = f"across {len(comparison.envs)} envs"
    across = [[heading, "IQM", "95% interval", "normalised IQM", "95% interval"]]
    for method, y in comparison.aggregates.items():
        raw = (f"{y.iqm:.4g}", _interval(y.iqm_low, y.iqm_high))
        normalised = (
            f"{y.normalized_iqm:.3f}",
            _interval(y.normalized_iqm_low, y.normalized_iqm_high),
        )
        across.append([method, *raw, *normalised])
    return f"{_aligned(rows)}\n\n{_aligned(across)}"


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
    missing = dict.fromkeys(Aggregate._fields)
    return [
        asdict(group)
        | (found._asdict() if (found := comparison.aggregates.get(group.method)) else missing)
        for group in comparison.groups
    ]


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
