import numpy as np
import pytest
from gymnasium import spaces

from vecenv.rows.layout import Layout
from vecenv.train.collect.noise import RowNoise
from vecenv.train.model.description import Actions

ROWS = np.arange(200)


def noise_of(seed):
    space = spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 1, (2,))])
    return RowNoise(seed, len(ROWS), Actions(Layout(space, "action", 8)))


def draws(seed, steps=200):
    """(steps, rows, 4): two uniform numbers, and then two normal ones."""
    noise, found = noise_of(seed), []
    for _ in range(steps):
        found.append(np.hstack(noise.of_next_actions(ROWS)))
        noise.advance(ROWS)
    return np.array(found, np.float64)


def test_the_numbers_are_uniform_and_normal():
    uniform, normal = np.split(draws(0), 2, 2)
    assert uniform.min() >= 0 and uniform.max() < 1
    shares = np.linspace(0.05, 0.95, 19)
    np.testing.assert_allclose(np.quantile(uniform, shares), shares, atol=0.007)
    moments = [(normal**power).mean() for power in (1, 2, 3, 4)]
    assert moments == pytest.approx([0, 1, 0, 3], abs=0.08)


def test_no_row_step_part_or_seed_follows_another():
    x = draws(1)
    x -= x.mean((0, 1))
    pairs = [(x[1:], x[:-1]), (x[:, 1:], x[:, :-1]), (x[..., 1:], x[..., :-1])]
    pairs += [(x[1:, :-1], x[:-1, 1:]), (x, x.swapaxes(0, 1)), (x, draws(2))]
    for one, other in pairs:
        assert abs(np.corrcoef(one.ravel(), other.ravel())[0, 1]) < 0.015


def test_a_rows_noise_does_not_depend_on_when_the_others_act():
    noise, expected, rng = noise_of(3), draws(3, steps=20), np.random.default_rng(0)
    for _ in range(20):
        ids = np.flatnonzero(rng.random(len(ROWS)) < 0.4)
        assert np.array_equal(
            np.hstack(noise.of_next_actions(ids)), expected[noise.steps[ids], ids]
        )
        noise.advance(ids)
    with pytest.raises(ValueError, match="row"):
        noise.of_next_actions(np.array([len(ROWS)]))
