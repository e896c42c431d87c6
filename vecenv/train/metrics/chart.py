"""Draws each run's curve.png. Comparisons use matplotlib, but that would slow every short run."""

import io
import math
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

_SCALE = 2  # it is drawn at this size and reduced, which smooths the line
_WIDTH, _HEIGHT = 660 * _SCALE, 374 * _SCALE
_LEFT, _TOP = 84 * _SCALE, 32 * _SCALE
_RIGHT, _BOTTOM = _WIDTH - 36 * _SCALE, _HEIGHT - 48 * _SCALE
_GAP = 6 * _SCALE
_MOST_POINTS = 4000
_COLOUR = "#1f77b4"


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
    stride = max(1, math.ceil(len(points) / _MOST_POINTS))
    points = points[::-stride]  # from the end, so that the last is always kept
    x = _Axis(ticks([0, *(step for step, _ in points)]), _LEFT, _RIGHT)
    y = _Axis(ticks([value for _, value in points]), _BOTTOM, _TOP)
    image = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(13 * _SCALE)

    for tick in x.ticks:
        draw.line([(x.pixel(tick), _TOP), (x.pixel(tick), _BOTTOM)], "gainsboro", _SCALE)
        label = f"{tick / 1e6:g}M" if tick >= 1e6 else f"{tick:,g}"
        draw.text((x.pixel(tick), _BOTTOM + _GAP), label, "black", font, "mt")
    for tick in y.ticks:
        draw.line([(_LEFT, y.pixel(tick)), (_RIGHT, y.pixel(tick))], "gainsboro", _SCALE)
        draw.text((_LEFT - _GAP, y.pixel(tick)), f"{tick:,.7g}", "black", font, "rm")
    draw.rectangle([_LEFT, _TOP, _RIGHT, _BOTTOM], outline="black", width=_SCALE)
    pixels = [(x.pixel(step), y.pixel(value)) for step, value in points]
    draw.line(pixels, _COLOUR, 2 * _SCALE, "curve")

    middle, name = (_LEFT + _RIGHT) / 2, " ".join(title.split())[:60]
    draw.text((middle, _TOP / 2), f"{name}: mean return of recent episodes", "black", font, "mm")
    draw.text((middle, _HEIGHT - _GAP), "agent steps", "black", font, "md")
    file = io.BytesIO()
    image.reduce(_SCALE).save(file, "PNG", compress_level=3)
    return file.getvalue()
