"""Draws learning curves. Importing matplotlib would take longer than many runs do."""

import io
import itertools
import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

_SCALE = 2  # it is drawn at this size and reduced, which smooths the line
_WIDTH, _HEIGHT = 660 * _SCALE, 374 * _SCALE
_LEFT, _TOP = 84 * _SCALE, 32 * _SCALE
_RIGHT, _BOTTOM = _WIDTH - 36 * _SCALE, _HEIGHT - 48 * _SCALE
_GAP = 6 * _SCALE
_MOST_POINTS = 4000
_LEGEND_ROW = 18 * _SCALE
_LEGEND_WIDTH = 76  # characters
_COLOURS = ("#1f77b4", "#e8740c", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#17becf")


class Line(NamedTuple):
    steps: Sequence[float]
    values: Sequence[float]
    label: str = ""
    band: tuple[Sequence[float], Sequence[float]] | None = None  # the lows and the highs


class _Axis(NamedTuple):
    ticks: list[float]  # round numbers, of which the outer two enclose the data
    start: int  # the pixels of those two
    end: int

    def pixel(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return self.start + share * (self.end - self.start)


def ticks(values: Sequence[float]) -> list[float]:
    low, high = min(values, default=0), max(values, default=1)
    if high - low <= 1e-5 * abs(high):
        low, high = low - (abs(high) or 1) / 2, high + (abs(high) or 1) / 2
    rough = (high - low) / 6
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(n * unit for n in (1, 2, 5, 10, 20) if n * unit >= rough)
    return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def draw_curve(title: str, points: Sequence[tuple[int, float]]) -> bytes:
    """A PNG of one run's mean return against the step."""
    points = points[:: -math.ceil(len(points) / _MOST_POINTS) or 1]  # the last is always kept
    line = Line([step for step, _ in points], [value for _, value in points])
    return draw_chart(f"{_short(title, 60)}: mean return of recent episodes", [line])


def _short(text: str, most: int) -> str:
    return " ".join(text.split())[:most]


def draw_chart(title: str, lines: Sequence[Line]) -> bytes:
    """A PNG. The lines that have labels are listed under it."""
    x = _Axis(ticks([0, *(step for line in lines for step in line.steps)]), _LEFT, _RIGHT)
    heights = (value for line in lines for edge in line.band or [line.values] for value in edge)
    y = _Axis(ticks(list(heights)), _BOTTOM, _TOP)
    # Labels may differ only near their ends, so a long one takes several rows.
    labels = [textwrap.wrap(line.label, _LEGEND_WIDTH) for line in lines]
    legend = _LEGEND_ROW * sum(map(len, labels))
    image = Image.new("RGB", (_WIDTH, _HEIGHT + legend + (_GAP if legend else 0)), "white")
    draw = ImageDraw.Draw(image, "RGBA")
    font = ImageFont.load_default(13 * _SCALE)

    for tick in x.ticks:
        draw.line([(x.pixel(tick), _TOP), (x.pixel(tick), _BOTTOM)], "gainsboro", _SCALE)
        label = f"{tick / 1e6:g}M" if tick >= 1e6 else f"{tick:,g}"
        draw.text((x.pixel(tick), _BOTTOM + _GAP), label, "black", font, "mt")
    for tick in y.ticks:
        draw.line([(_LEFT, y.pixel(tick)), (_RIGHT, y.pixel(tick))], "gainsboro", _SCALE)
        draw.text((_LEFT - _GAP, y.pixel(tick)), f"{tick:,.7g}", "black", font, "rm")
    draw.rectangle([_LEFT, _TOP, _RIGHT, _BOTTOM], outline="black", width=_SCALE)

    def pixels(steps: Sequence[float], values: Sequence[float]) -> list[tuple[float, float]]:
        return list(zip(map(x.pixel, steps), map(y.pixel, values), strict=True))

    row = _HEIGHT + _LEGEND_ROW / 2
    for line, label_rows, colour in zip(lines, labels, itertools.cycle(_COLOURS)):
        if line.band:
            low, high = (pixels(line.steps, edge) for edge in line.band)
            draw.polygon(low + high[::-1], colour + "38")
        draw.line(pixels(line.steps, line.values), colour, 2 * _SCALE, "curve")
        if label_rows:
            draw.line([(_LEFT, row), (_LEFT + 3 * _GAP, row)], colour, 3 * _SCALE)
        for text in label_rows:
            draw.text((_LEFT + 4 * _GAP, row), text, "black", font, "lm")
            row += _LEGEND_ROW

    middle = (_LEFT + _RIGHT) / 2
    draw.text((middle, _TOP / 2), _short(title, 100), "black", font, "mm")
    draw.text((middle, _HEIGHT - _GAP), "agent steps", "black", font, "md")
    file = io.BytesIO()
    image.reduce(_SCALE).save(file, "PNG", compress_level=3)
    return file.getvalue()
