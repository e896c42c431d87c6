from types import SimpleNamespace

import numpy as np
import pytest

from vecenv import _C
from vecenv.train.learn.targets import estimate_targets
from vecenv.train.model.reward_scale import RewardSizes

ONE_THREAD = _C.ThreadPool(1)


def random_segments(shape, seed=0):
    rng = np.random.default_rng(seed)
    rewards, values, next_values = rng.normal(size=(3, *shape)).astype(np.float32)
    rewards *= rng.random(shape) < rng.choice([0.02, 0.5, 1])
    dones, live = rng.random(shape) < 0.2, rng.random(shape) < 0.8
    live[0, 0] = True
    fields = {"rewards": rewards, "values": values, "next_values": next_values}
    return SimpleNamespace(**fields, dones=dones, live=live)


def test_the_advantages_equal_the_sum_that_defines_them():
    s = random_segments((5, 12))
    deltas, expected = s.rewards + 0.9 * s.next_values - s.values, np.zeros((5, 12))
    for row, start in np.ndindex(5, 12):
        for t in range(start, 12):
            if not s.live[row, t]:
                break
            expected[row, start] += (0.9 * 0.8) ** (t - start) * deltas[row, t]
            if s.dones[row, t]:
                break
    advantages, returns, _ = estimate_targets(s, 0.9, 0.8, ONE_THREAD)
    np.testing.assert_allclose(advantages, expected, atol=1e-5)
    assert np.array_equal(returns, advantages + s.values)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (127, 1), (301, 16), (5, 700)])
def test_the_statistics_are_those_of_the_live_samples_and_no_bit_follows_the_threads(shape, seed):
    s = random_segments(shape, seed)
    s.values += 1e4
    s.next_values += 1e4
    s.values[~s.live] = s.rewards[~s.live] = np.nan
    advantages, returns, found = estimate_targets(s, 1.0, 0.8, ONE_THREAD)
    for moments, samples in ((found.returns, returns), (found.advantages, advantages)):
        chosen = samples[s.live].astype(np.float64)
        assert moments == pytest.approx((len(chosen), chosen.mean(), chosen.var()), 1e-9)
    assert found.rewards == pytest.approx(RewardSizes.of(s.rewards[s.live]), 1e-12)
    assert found.episodes == (s.dones & s.live).sum()
    assert estimate_targets(s, 1.0, 0.8, _C.ThreadPool(3)).statistics == found


def test_arrays_of_different_shapes_are_refused():
    s = random_segments((2, 3))
    s.next_values = s.next_values[:1]
    with pytest.raises(ValueError, match="next value"):
        estimate_targets(s, 0.9, 0.9, ONE_THREAD)
