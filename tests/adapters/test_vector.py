"""Real vector envs, wrapped and stepped directly."""

import os
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

import vecenv
from tests.envs import Counter, OneLegal
from tests.processes import kill


def cartpoles(render_mode=None):
    return gymnasium.make_vec(
        "CartPole-v1", 3, "vector_entry_point", max_episode_steps=18, render_mode=render_mode
    )


def ale(mode="NextStep", **kwargs):
    from ale_py.vector_env import AtariVectorEnv

    short = {"max_num_frames_per_episode": 120, "repeat_action_probability": 0.25}
    return AtariVectorEnv("breakout", 2, num_threads=1, autoreset_mode=mode, **short, **kwargs)


def pool(task="CartPole-v1", **kwargs):
    import envpool

    return envpool.make_gymnasium(task, num_envs=3, num_threads=1, max_episode_steps=18, **kwargs)


def assert_follows(envs, direct, first_obs, rows, steps=70):
    """`direct` spends a step on each reset, and stands for these rows."""
    space, batch = envs.single_action_space, envs.reset(seed=11)
    space.seed(0)
    assert np.array_equal(batch.obs[rows], first_obs)
    count, endings = len(first_obs), 0
    returns, lengths, was_done = np.zeros(count), np.zeros(count), np.zeros(count, bool)
    for _ in range(steps):
        actions = np.array([space.sample() for _ in batch.ids])
        batch = envs.step(actions)
        obs, rewards, terminated, truncated, _ = direct.step(actions[rows])
        done = terminated | truncated
        returns, lengths = returns + rewards, lengths + ~was_done
        assert np.array_equal(batch.obs[rows][~done], obs[~done])
        assert np.array_equal(batch.final_obs[rows][done], obs[done])
        assert not batch.obs[rows][done].any() and not batch.final_obs[rows][~done].any()
        expected = {"rewards": rewards, "terminated": terminated, "truncated": truncated}
        expected |= {"mask": ~done, "acting": ~done, "first": was_done}
        expected |= {"episode_returns": returns * done, "episode_lengths": lengths * done}
        for name, values in expected.items():
            assert np.array_equal(getattr(batch, name)[rows], values), name
        returns[done], lengths[done], was_done, endings = 0, 0, done, endings + done.sum()
    assert endings >= 2 * count


@pytest.mark.parametrize("factory", [cartpoles, ale])
@pytest.mark.sampled(3)
def test_it_gives_what_it_gives_directly(make, factory):
    direct = factory()
    count = direct.num_envs
    first_obs, _ = direct.reset(seed=11 + count)
    assert_follows(make(factory, 2, num_workers=2), direct, first_obs, slice(count, None))


@pytest.mark.parametrize("task", ["CartPole-v1", "Hopper-v4"])
@pytest.mark.sampled(3)
def test_an_envpool_pool_gives_what_it_gives_directly(make, task):
    direct = pool(task, seed=11 + 3)
    envs = make(partial(pool, task), 2, num_workers=2)
    assert_follows(envs, direct, direct.reset()[0], slice(3, None))


def test_each_of_ales_envs_keeps_its_own_reset_mode(start):
    """It writes the mode to a dict that they all share."""
    envs = start([partial(ale, "SameStep"), ale], backend="serial")
    direct = ale("SameStep")
    direct.reset(seed=0)
    envs.reset(seed=0)
    ended = np.zeros(4, bool)
    for _ in range(40):
        batch, (obs, _, _, done, infos) = envs.step([1] * 4), direct.step(np.ones(2, int))
        assert np.array_equal(batch.obs[:2], obs) and np.array_equal(batch.first[:2], done)
        if done.any():
            assert np.array_equal(batch.final_obs[:2][done], infos["final_obs"][done])
        assert batch.mask.tolist() == [True, True, *~batch.truncated[2:]]
        ended |= batch.truncated
    assert ended.all()
    assert batch.infos[1] == {key: infos[key][1] for key in infos if key != "final_obs"}


def sync(mode="NextStep"):
    return SyncVectorEnv([partial(gymnasium.make, "CartPole-v1")] * 3, autoreset_mode=mode)


def wrapped_pool():
    return gymnasium.vector.VectorWrapper(pool())


@pytest.mark.parametrize("factory", [cartpoles, sync, pool, wrapped_pool])
@pytest.mark.sampled(3)
def test_no_two_members_share_a_random_stream(make, factory):
    envs = make(factory, 4, num_workers=2)
    starts = [envs.reset(seed=seed).obs for seed in (None, 5, 5, 2**32 - 1)]
    assert [len(np.unique(obs, axis=0)) for obs in starts] == [12] * 4
    assert np.array_equal(starts[1], starts[2])
    with pytest.raises(vecenv.InputError, match=r"seeds 1 and 2.*each has 3"):
        envs.reset(seed=[1, 2, 10, 20])


def test_a_rebuilt_pool_keeps_what_was_set_on_it(start):
    envs = start(partial(pool, render_mode="rgb_array"), backend="serial")
    envs.set_attr("level", 3)
    envs.reset(seed=9)
    assert (envs.get_attr("level"), envs.get_attr("render_mode")) == ((3,), ("rgb_array",))
    assert envs.get_attr("config")[0]["seed"] == 9


def test_a_replaced_worker_truncates_only_the_members_in_play(start):
    envs = start(cartpoles, 2, num_workers=2, max_restarts=1)
    batch = envs.reset(seed=0)
    while batch.mask[:3].all():
        batch = envs.step([0, 1, 0, 0, 0, 0] if batch.obs[1, 2] > 0 else [0] * 6)
    kill(envs._engine.apply(lambda env: os.getpid(), {0: ()})[0])
    with pytest.warns(RuntimeWarning, match="replacing it"):
        after = envs.step([0] * 6)
    assert after.restarted.tolist() == [True] * 3 + [False] * 3
    assert np.array_equal(after.truncated[:3], batch.mask[:3]) and after.first[:3].all()


@pytest.mark.parametrize("kind", [SyncVectorEnv, AsyncVectorEnv])
@pytest.mark.parametrize("source", ["obs", "info", "method"])
def test_its_members_action_masks_are_found(start, kind, source):
    member = partial(OneLegal, source)
    envs, plain = start(partial(kind, [member] * 2)), start(member, 2, backend="serial")
    ours, theirs = envs.reset(seed=3), plain.reset(seed=3)
    for _ in range(2):
        assert np.array_equal(ours.action_mask, theirs.action_mask)
        ours, theirs = (x.step(ours.action_mask.argmax(1)) for x in (envs, plain))


def test_info_keys_and_nested_infos(start):
    def counted():
        return gymnasium.wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([Counter] * 2))

    envs = start(counted, backend="serial", info_keys=["episode"])
    assert envs.reset(seed=0).infos == {}
    batch = envs.step([0, 4])
    assert list(batch.final_infos) == [1] and batch.final_infos[1]["episode"]["l"] == 1


class Wrong(gymnasium.vector.VectorEnv):
    num_envs, single_observation_space = 2, spaces.Box(0, 1, (3,))
    single_action_space = spaces.Discrete(2)

    def __init__(self, mode="SameStep", shape=(2, 3)):
        self.metadata, self.shape = {"autoreset_mode": mode}, shape

    def reset(self, **kwargs):
        return np.zeros(self.shape), {}

    def step(self, actions):
        return np.zeros(self.shape), [0, 0], [True, False], [False, False], {}


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (partial(pool, batch_size=1), "only some of its members at a time"),
        (partial(ale, batch_size=1), "only some of its members at a time"),
        (lambda: __import__("envpool").make_dm("CartPole-v1"), "use envpool.make_gymnasium"),
        (partial(Wrong, "Sometimes"), "autoreset_mode must be one of"),
        (partial(Wrong, shape=(3,)), r"expected shape \(2, 3\), got shape \(3,\)"),
        (Wrong, r"an episode ended with no info\['final_obs'\]"),
    ],
)
def test_what_cannot_be_followed_is_refused(start, factory, message):
    with pytest.raises(vecenv.VecEnvError, match=message):
        envs = start(factory, backend="serial")
        envs.reset()
        envs.step([0, 0])
