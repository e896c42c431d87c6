from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from tests.envs import Constant
from vecenv import _C
from vecenv.train.collect.exploration import Visits, novelty, observation_hashes

ROOMS = "MiniGrid-MultiRoom-N4-S5-v0"
THREADS = _C.ThreadPool(3)


def novelty_of(segments):
    return novelty(observation_hashes(segments.inputs, THREADS), segments.live)


def test_novelty_ranks_the_rare_above_the_common_and_ignores_the_dead(session):
    segments = session(Constant, num_envs=1).collect()
    assert not novelty_of(segments).any()
    segments.inputs[0][0, :, 0] = [0, -0.0, 0.1, 0.2, 1, 1, 3, 9]
    segments.live[0, 7] = False
    bonus = novelty_of(segments)[0]
    assert bonus[0] == bonus[1] == bonus[3] < bonus[4] == bonus[5] < bonus[6]
    assert (bonus[7], bonus[:7].mean(), bonus[:7].std()) == pytest.approx((0, 0, 1), abs=1e-6)


def test_the_episodic_bonus_equals_its_definition_on_sets():
    rng, visits = np.random.default_rng(0), Visits(3)
    seen, counts = [set(), set(), set()], Counter()
    for _ in range(10):
        rows = rng.integers(3, size=5)  # as in a pool, a row may have several segments, or none
        inputs = [rng.integers(2, size=(5, 6, *shape), dtype=np.uint8) for shape in ((), (1, 2))]
        first, live = rng.random((5, 6)) < 0.15, rng.random((5, 6)) < 0.9
        new = {}
        for at in np.ndindex(5, 6):
            episode, obs = seen[rows[at[0]]], b"".join(part[at].tobytes() for part in inputs)
            if first[at]:
                episode.clear()
            if obs not in episode and live[at]:
                new[at] = obs
            episode.add(obs)
        counts.update(new.values())
        expected = np.zeros((5, 6))
        for at, obs in new.items():
            expected[at] = counts[obs] ** -0.5
        expected *= len(new) / expected.sum()
        expected[live] -= expected[live].mean()
        segments = SimpleNamespace(first=first, live=live, rows=rows)
        got = visits.bonus(observation_hashes(inputs, THREADS), segments, THREADS)
        np.testing.assert_allclose(got, expected, atol=1e-6)


def test_no_bit_of_the_episodic_bonus_follows_the_threads():
    rng = np.random.default_rng(0)
    inputs = [rng.integers(2, size=(300, 20, 11), dtype=np.uint8)]
    first, live, rows = (
        rng.random((300, 20)) < 0.05,
        rng.random((300, 20)) < 0.9,
        rng.integers(40, size=300),
    )
    segments = SimpleNamespace(first=first, live=live, rows=rows)
    pools = (_C.ThreadPool(1), THREADS)
    one, three = (Visits(40).bonus(observation_hashes(inputs, x), segments, x) for x in pools)
    assert np.array_equal(one, three)
    assert len(np.unique(observation_hashes(inputs, THREADS))) == len(
        np.unique(inputs[0].reshape(-1, 11), axis=0)
    )


@pytest.mark.parametrize("name", ["episodic_bonus", "exploration_bonus"])
def test_a_bonus_changes_the_rewards_for_half_of_the_run(session, name):
    run = session(ROOMS, drop_keys=["mission"], native=True, **{name: 1.0})
    for done, changes in ((0, True), (0.4, True), (0.5, False), (0.9, False)):
        assert run.collect(done).rewards.any() == changes


def test_reported_returns_leave_the_bonus_out(fit):
    _, log = fit(ROOMS, native=True, env_kwargs={"max_steps": 5}, episodic_bonus=9)
    assert [(m["episode_return"], m["recent_return"]) for m in log] == [(0, 0)] * 3
    assert log[0]["value_loss"] > 0
