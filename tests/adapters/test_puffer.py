import importlib
from functools import partial

import gymnasium
import numpy as np
import pytest

import vecenv
from tests.oracle import compare


@pytest.fixture
def puffer():
    """Imported inside a test, when the current folder is a scratch one."""
    return importlib.import_module("tests.adapters.puffer_envs")


def test_a_native_env_matches_pufferlibs_own_serial_backend(make, puffer):
    vector = importlib.import_module("pufferlib.vector")
    theirs = vector.make(puffer.Walk, num_envs=3, backend=vector.Serial)
    envs, rng = make(puffer.Walk, 3, num_workers=2), np.random.default_rng(0)
    batch, totals = envs.reset(seed=5), np.zeros(12)
    assert np.array_equal(batch.obs, theirs.reset(seed=5)[0])
    for _ in range(40):
        before, actions = batch.obs, rng.integers(3, size=12)
        theirs.actions[:] = actions
        batch, expected = envs.step(actions), theirs.step(actions.astype(np.int32))
        got = (batch.obs, batch.rewards, batch.terminated, batch.truncated)
        assert all(np.array_equal(a, b) for a, b in zip(got, expected[:4], strict=True))
        ended = batch.terminated | batch.truncated
        totals += batch.rewards
        assert np.array_equal(batch.first, ended)
        assert np.array_equal(batch.final_obs, before * ended[:, None])
        assert np.array_equal(batch.episode_returns, totals * ended)
        totals[ended] = 0
        reported = [
            row + report["agent"]
            for row, info in batch.infos.items()
            for report in info.get("infos", [info])
        ]
        assert reported == np.flatnonzero(ended).tolist()


@pytest.mark.parametrize("name", ["CartPole-v1", "Pendulum-v1"])
def test_an_emulated_env_matches_the_env_inside_it(make, puffer, name):
    envs = make(partial(puffer.emulated, name), 2)
    assert compare(envs, partial(gymnasium.make, name), steps=210) > 0


def test_an_emulated_dict_arrives_as_pufferlib_packs_it(make, puffer):
    envs = make(puffer.emulated_dict)
    assert np.array_equal(envs.reset(seed=2).obs, puffer.emulated_dict().reset(seed=2)[0])
    assert envs.step([0]).obs.shape == (1, 12)


def test_an_emulated_pettingzoo_env_matches_the_env_inside_it(make, puffer):
    envs = make(puffer.emulated_spread, 2)
    assert compare(envs, lambda: puffer.emulated_spread().env, steps=20) > 0


def test_reset_options_are_refused_not_dropped(make, puffer):
    with pytest.raises(vecenv.WorkerError, match="takes no options"):
        make(puffer.Walk).reset(options={"hard": True})


def test_an_env_with_flat_actions_that_needs_an_integer_seed(start):
    envs = start("tests.adapters.puffer_envs:LikeOcean", 2, backend="serial")
    actions = np.linspace(-1, 1, 12, dtype=np.float32).reshape(6, 2)
    for seed in (None, 2**32 - 1):
        envs.reset(seed=seed)
        assert np.array_equal(envs.step(actions).obs, actions)
