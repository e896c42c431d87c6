import numpy as np
import pytest

from vecenv import _C
from vecenv.train.model.features import Normalizer


def learning(size, rows):
    normalizer = Normalizer(size)
    normalizer.start_learning(rows)
    return normalizer


@pytest.mark.parametrize("size", [0, 1, 4, 11])
def test_it_standardises_by_all_the_live_rows_before_its_last_update(size):
    rng, normalizer, seen = np.random.default_rng(size), learning(size, 40), []
    for share in (1, 0.5, 0, 0.1):
        values, live = rng.normal(1000, 3, (40, size)), rng.random(40) < share
        values[~live] *= 1.05  # which is past the clip
        before = normalizer(values, live, rng.permutation(40))
        assert np.array_equal(normalizer(values, live), before)
        normalizer.update()
        seen += list(values[live])
        expected = (values - np.mean(seen, 0)) / np.sqrt(np.var(seen, 0) + 1e-8)
        actual = normalizer(values, live)
        np.testing.assert_allclose(actual, expected.clip(-10, 10), rtol=1e-6, atol=1e-7)
    assert (normalizer.moments[0] == len(seen)).all()


def test_the_order_in_which_rows_are_read_changes_no_bit():
    values, live = np.random.default_rng(0).normal(5, 3, (4, 9, 2)), np.ones(9, bool)
    together, apart = learning(2, 9), learning(2, 9)
    apart.start_from(values[0], live)
    for step in values:
        together(step, live, np.arange(9))
    for row in reversed(range(9)):
        apart(values[:, row].copy(), live[:4], np.full(4, row))
    together.update()
    apart.update()
    assert together.moments.tobytes() == apart.moments.tobytes()


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_changes_nothing(bad):
    normalizer = learning(2, 2)
    assert normalizer(np.array([[1, 2], [3, bad]]), np.array([True, False]), np.arange(2)) is None
    normalizer.update()
    assert np.array_equal(normalizer.moments, Normalizer(2).moments)


def test_arrays_that_do_not_agree_are_refused():
    right = [np.ones((3, 2)), np.ones((4, 2)), np.ones((4, 5)), np.arange(4), np.ones(4, bool)]
    wrong_ids = [*right[:3], np.arange(1, 5), right[4]]
    for at, array in enumerate(right):
        for wrong in (array[..., 1:].copy(), array.astype(np.float32), array[::-1], "text"):
            for moments, *rest in ([*right[:at], wrong, *right[at + 1 :]], wrong_ids):
                with pytest.raises((ValueError, TypeError)):
                    _C.normalize(moments, 0.0, *rest)
