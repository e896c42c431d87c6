import io

import numpy as np
import pytest
from PIL import Image, ImageColor

from vecenv.train.metrics.chart import draw_curve, ticks


@pytest.mark.parametrize(
    "values", [[], [0], [500, 500], [-1200, -140.5], [0.9519, 0.9523], [1e-30, 2e-30], [0, 3e38]]
)
def test_a_few_ticks_enclose_the_values(values):
    found = ticks(values)
    assert 3 <= len(found) <= 9
    rounding = 1e-9 * (found[-1] - found[0])
    assert all(found[0] - rounding <= value <= found[-1] + rounding for value in values)
    assert draw_curve("漢\n$x$" * 500, list(enumerate(values))).startswith(b"\x89PNG")


def test_a_rising_return_is_drawn_from_the_lower_left_to_the_upper_right():
    image = Image.open(io.BytesIO(draw_curve("env", [(n, n) for n in range(10_001)])))
    y, x = np.nonzero((np.asarray(image) == ImageColor.getrgb("#1f77b4")).all(-1))
    assert np.ptp(x) > 0.7 * image.width
    assert np.corrcoef(x, y)[0, 1] < -0.99
