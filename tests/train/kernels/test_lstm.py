"""The kernel's own checks and bounds. tests/train/model/test_cores.py compares it with torch."""

import numpy as np
import pytest

from vecenv import _C

pytestmark = pytest.mark.skipif(not _C.lstm_fits(16), reason="the kernel needs AVX2")


def arrays(rows, steps, width, backward):
    each = rows * steps * width
    sizes = (4 * width**2, 4 * each, each, 2 * rows * width, each, each * (4 if backward else 1))
    return [np.full(size, 0.01, np.float32) for size in sizes]


@pytest.mark.parametrize("backward", [False, True])
def test_an_unroll_stays_within_its_arrays_and_refuses_wrong_ones(backward):
    first, right = np.eye(7, 3, dtype=bool), arrays(7, 3, 128, backward)
    unroll = _C.lstm_unroll_backward if backward else _C.lstm_unroll
    unroll(128, first, *right)
    assert all(np.isfinite(array).all() for array in right)
    for at, array in enumerate(right):
        for wrong in (array[1:], array.astype(float), array[::-1], None):
            with pytest.raises(ValueError, match="do not agree"):
                unroll(128, first, *right[:at], wrong, *right[at + 1 :])
    for width in (0, 24, 144):
        with pytest.raises(ValueError, match="width"):
            unroll(width, first, *arrays(7, 3, width, backward))


def test_the_gates_are_accurate_at_any_size_and_pass_a_nan_on():
    inputs = np.array([-1e30, -90, -9, -1, -1e-3, 0, 0.3, 0.35, 2, 17, 90, np.inf, np.nan, 1, 4, 6])
    gates, state = np.tile(inputs, 4).astype(np.float32), np.zeros(32, np.float32)
    _C.lstm_step(16, 1, gates, np.zeros(64, np.float32), state)
    np.testing.assert_allclose(gates[:16], (np.tanh(inputs / 2) + 1) / 2, rtol=0, atol=2e-7)
    np.testing.assert_allclose(gates[32:48], np.tanh(inputs), rtol=0, atol=3e-7)
