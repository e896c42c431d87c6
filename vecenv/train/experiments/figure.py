"""Draws a comparison: a panel of learning curves for each env, and one of the means across them."""

import io
import itertools
import math
import textwrap
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

from vecenv.errors import printable
from vecenv.train.experiments.comparison import Comparison

_STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.92",
    "text.parse_math": False,  # a name may hold dollar signs
    # In SVG and PDF, text stays text, and the same runs give the same bytes.
    "svg.fonttype": "none",
    "svg.hashsalt": "vecenv",
    "pdf.fonttype": 42,
}
_NO_DATE = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
# Okabe and Ito's colours, which readers with colour blindness can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_DASHES = ("solid", "dashed", "dotted", "dashdot")
_PANEL_INCHES = (3.2, 2.5)  # width and height
_ROW_INCHES = 0.19  # of a line in the legend
_CHARACTERS_PER_INCH = 13

Styles = dict[str, dict[str, Any]]  # by method


def draw(comparison: Comparison, file_format: str) -> bytes:
    file = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]):
        _figure(comparison).savefig(
            file, format=file_format, dpi=150, metadata=_NO_DATE.get(file_format)
        )
    return file.getvalue()


def _figure(comparison: Comparison) -> Figure:
    methods = list(dict.fromkeys(group.method for group in comparison.groups))
    looks = itertools.cycle(itertools.product(_DASHES, _COLOURS))
    styles: Styles = {
        x: {"color": colour, "linestyle": dash}
        for x, (dash, colour) in zip(methods, looks, strict=False)
    }
    panels = len(comparison.envs) + bool(comparison.aggregates)
    rows = math.ceil(panels / 4)
    columns = math.ceil(panels / rows)
    width, height = (
        (6.0, 3.4) if panels == 1 else (_PANEL_INCHES[0] * columns, _PANEL_INCHES[1] * rows)
    )
    labels = [_wrapped(_with_seed_count(comparison, method), width - 0.8) for method in methods]
    legend_rows, legend_columns = _legend_shape(labels, width)

    figure = Figure((width, height + _ROW_INCHES * legend_rows), layout="constrained")
    for place, env in enumerate(comparison.envs):
        axes = figure.add_subplot(rows, columns, place + 1)
        axes.set_title(_wrapped(env, width / columns - 1.0, most_lines=3))
        if place % columns == 0:
            axes.set_ylabel(_wrapped(comparison.metric, 2.0, most_lines=2))
        _draw_curves(axes, comparison, env, styles)
    if comparison.aggregates:
        _draw_aggregates(figure.add_subplot(rows, columns, panels), comparison, styles)
    figure.legend(
        [Line2D([], [], **style) for style in styles.values()],
        labels,
        loc="outside lower center",
        ncols=legend_columns,
        frameon=False,
        title="Means over seeds, with 95% bootstrap intervals",
    )
    return figure


def _legend_shape(labels: list[str], width: float) -> tuple[int, int]:
    """Its rows of text, with two for its title, and as many columns as fit in `width` inches."""
    longest = max(len(line) for label in labels for line in label.splitlines())
    column_inches = 0.7 + longest / _CHARACTERS_PER_INCH
    columns = max(1, min(len(labels), int(width / column_inches)))
    lines = sum(label.count("\n") + 1 for label in labels)
    return math.ceil(lines / columns) + 2, columns


def _draw_curves(axes: Axes, comparison: Comparison, env: str, styles: Styles) -> None:
    for group, curve in zip(comparison.groups, comparison.curves, strict=True):
        if group.env != env:
            continue
        style, is_one_point = styles[group.method], curve.steps[0] == curve.steps[-1]
        axes.plot(
            curve.steps, curve.mean, linewidth=1.4, marker="o" if is_one_point else "", **style
        )
        if curve.interval is not None:
            low, high = curve.interval
            axes.fill_between(curve.steps, low, high, color=style["color"], alpha=0.18, linewidth=0)
    axes.set_xlabel("agent steps")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def _draw_aggregates(axes: Axes, comparison: Comparison, styles: Styles) -> None:
    for row, (method, x) in enumerate(comparison.aggregates.items()):
        if x.normalized_iqm_low is not None and x.normalized_iqm_high is not None:
            size = x.normalized_iqm_high - x.normalized_iqm_low
            axes.barh(
                row, size, 0.5, x.normalized_iqm_low, color=styles[method]["color"], alpha=0.35
            )
        axes.plot([x.normalized_iqm] * 2, [row - 0.25, row + 0.25], linewidth=2, **styles[method])
    names = [_wrapped(method, 1.7, most_lines=2) for method in comparison.aggregates]
    axes.set_yticks(range(len(names)), names)
    axes.set(xlim=(-0.03, 1.03), ylim=(len(names) - 0.4, -0.6), xlabel="normalised final score")
    axes.set_title(f"Interquartile mean of {len(comparison.envs)} envs")
    axes.grid(False, axis="y")


def _with_seed_count(comparison: Comparison, method: str) -> str:
    counts = sorted({len(x.runs) for x in comparison.groups if x.method == method})
    seeds = str(counts[0]) if len(counts) == 1 else f"{counts[0]} to {counts[-1]}"
    return f"{method} ({seeds} seed{'s' if counts[-1] > 1 else ''})"


def _wrapped(text: str, inches: float, most_lines: int = 12) -> str:
    width = int(inches * _CHARACTERS_PER_INCH)
    return textwrap.fill(
        printable(text), width, max_lines=most_lines, placeholder="…", break_on_hyphens=False
    )
