import numpy as np
import pytest

from vecenv import _C
from vecenv.train.model.features import Normalizer


@pytest.mark.parametrize("size", [0, 1, 4, 11])
def test_it_standardises_by_all_the_live_rows_so_far(size):
    rng, normalizer, seen = np.random.default_rng(size), Normalizer(size), []
    for share in (1, 0.5, 0, 0.1):
        values, live = rng.normal(1000, 3, (40, size)), rng.random(40) < share
        values[~live] *= 1.05  # which is past the clip
        seen += list(values[live])
        expected = (values - np.mean(seen, 0)) / np.sqrt(np.var(seen, 0) + 1e-8)
        for learn_from in (live, None):
            actual = normalizer(values, learn_from)
            np.testing.assert_allclose(actual, expected.clip(-10, 10), rtol=1e-6, atol=1e-7)
    assert (normalizer.moments[0] == len(seen)).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_changes_nothing(bad):
    normalizer = Normalizer(2)
    assert normalizer(np.array([[1, 2], [3, bad]]), np.array([True, False])) is None
    assert np.array_equal(normalizer.moments, Normalizer(2).moments)


def test_arrays_that_do_not_agree_are_refused():
    right = [np.ones((3, 2)), np.ones((4, 2)), np.ones(4, bool)]
    for at, array in enumerate(right):
        for wrong in (array[..., 1:].copy(), array.astype(np.float32), array[::-1], "text"):
            with pytest.raises(ValueError, match="do not agree"):
                _C.normalize(*right[:at], wrong, *right[at + 1 :], 0.0)


@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (64, 16)])
def test_the_mean_and_variance_are_those_of_the_live_samples(shape):
    rng = np.random.default_rng(0)
    samples, live = rng.normal(1e4, 2, shape).astype(np.float32), rng.random(shape) < 0.7
    samples[~live] = np.nan
    chosen = samples[live].astype(np.float64)
    assert _C.mean_and_variance(samples, live) == pytest.approx((chosen.mean(), chosen.var()), 1e-9)
    with pytest.raises(ValueError, match="do not agree"):
        _C.mean_and_variance(samples, live[1:])
