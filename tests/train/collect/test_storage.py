import numpy as np
import pytest

from vecenv import _C


@pytest.mark.parametrize("dtype", [bool, np.int16, np.float32, np.int64])
@pytest.mark.parametrize("shape", [(), (0,), (4,), (3, 5)])
def test_steps_equal_numpys_assignments(dtype, shape):
    rng = np.random.default_rng(0)
    segments, filled, ids = rng.permutation(7)[:5], np.array([0, 2, 1, 2, 0]), np.array([0, 1, 2])
    stored, expected = np.ones((2, 7, 3, *shape), dtype)
    for write, steps, most in ((_C.amend_step, [0, 1, 0], 2), (_C.append_step, [0, 2, 1], 3)):
        values = rng.integers(3, size=(6, *shape))[::2]
        assert write(3 * segments, filled, ids, (stored,), (values,)) == most
        expected[segments[ids], steps] = values
        assert np.array_equal(stored, expected)
    assert filled.tolist() == [1, 3, 2, 2, 0]


@pytest.mark.parametrize(
    ("start", "ids", "message"),
    [
        (-1, [0], "places are not in"),
        (12, [0], "places are not in"),
        (0, [-1], "no such row"),
        (0, [2], "no such row"),
        (0, [0, 1], "a value for each row"),
    ],
)
def test_a_step_stays_inside_its_arrays(start, ids, message):
    stored, filled = np.zeros((4, 3)), np.zeros(2, np.int64)
    for write in (_C.append_step, _C.amend_step):
        with pytest.raises(ValueError, match=message):
            write(np.array([start, 3]), filled, np.array(ids), (stored,), (np.ones(1),))
    assert not stored.any()
    assert not filled.any()
