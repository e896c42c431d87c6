import numpy as np
import pytest

from vecenv import _C


def test_gae_equals_the_sum_that_defines_it():
    rng = np.random.default_rng(0)
    rewards, values, next_values = rng.normal(size=(3, 5, 12)).astype(np.float32)
    dones, live = rng.random((5, 12)) < 0.2, rng.random((5, 12)) < 0.8
    deltas, expected = rewards + 0.9 * next_values - values, np.zeros((5, 12))
    for row, start in np.ndindex(5, 12):
        for t in range(start, 12):
            if not live[row, t]:
                break
            expected[row, start] += (0.9 * 0.8) ** (t - start) * deltas[row, t]
            if dones[row, t]:
                break
    np.testing.assert_allclose(
        _C.gae(rewards, values, next_values, dones, live, 0.9, 0.8), expected, atol=1e-5
    )


def test_gae_refuses_arrays_of_different_shapes():
    numbers = np.zeros((2, 3), np.float32)
    with pytest.raises(ValueError, match="one shape"):
        _C.gae(numbers, numbers, numbers[:1], numbers > 0, numbers > 0, 0.9, 0.9)
