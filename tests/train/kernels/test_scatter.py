import numpy as np
import pytest

from vecenv import _C


@pytest.mark.parametrize("dtype", [bool, np.int16, np.float32, np.int64])
@pytest.mark.parametrize("shape", [(), (0,), (4,), (3, 5)])
def test_it_equals_numpys_assignment(dtype, shape):
    rng = np.random.default_rng(0)
    places, values = rng.permutation(12)[:5], rng.integers(3, size=(10, *shape))[::2]
    stored, expected = np.ones((2, 4, 3, *shape), dtype)
    _C.scatter(places, (stored,), (values,))
    expected[np.divmod(places, 3)] = values
    assert np.array_equal(stored, expected)


def test_it_stays_inside_its_arrays():
    stored = np.zeros((4, 3))
    for place in (-1, 12):
        with pytest.raises(ValueError, match="places are not in"):
            _C.scatter(np.array([place]), (stored,), (np.ones(1),))
    with pytest.raises(ValueError, match="a value for each place"):
        _C.scatter(np.array([0, 1]), (stored,), (np.ones(1),))
    assert not stored.any()
