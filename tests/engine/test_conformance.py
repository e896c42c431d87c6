"""The contract of docs/reference/engine.md, on every backend."""

from dataclasses import fields
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

import vecenv
from tests.envs import Counter, OneLegal, Sampler, Scripted, Village
from tests.games import Table
from tests.oracle import compare
from tests.random_spaces import random_space, random_variable_space
from tests.versions import needs


@pytest.mark.parametrize(
    ("num_envs", "num_workers", "batch_size", "copy"),
    [
        (1, 1, None, True),
        (6, 3, None, False),
        (7, 3, None, True),
        (5, 4, None, False),
        (6, 3, 2, False),
        (8, 4, 4, True),
        (4, 4, 3, False),
    ],
)
def test_every_split_gives_what_a_plain_loop_gives(make, num_envs, num_workers, batch_size, copy):
    factory = partial(Counter, delay=0.0005 if batch_size else 0)
    envs = make(factory, num_envs, num_workers=num_workers, batch_size=batch_size, copy=copy)
    assert compare(envs, factory, steps=80) > 10


def test_random_nested_spaces_round_trip(make, backend):
    for seed in range(60 if backend == "serial" else 6):
        rng = np.random.default_rng(seed)
        factory = partial(Sampler, random_space(rng), random_space(rng))
        with make(factory, 4, num_workers=2, batch_size=2 + 2 * (seed % 2)) as envs:
            assert compare(envs, factory, steps=25) > 0, seed


SPLITS = pytest.mark.parametrize("batch_size", [None, 2], ids=["synchronous", "pool"])
SINCE_1_1 = needs("gymnasium", 1, 1)


@SINCE_1_1
def test_random_spaces_of_variable_size_round_trip(make, backend):
    for seed in range(60 if backend == "serial" else 4):
        space = random_variable_space(np.random.default_rng(seed))
        factory = partial(Sampler, space, spaces.Discrete(2))
        most = 100 if "Graph" in repr(space) else 48  # Gymnasium draws up to 90 edges
        with make(factory, 2, num_workers=2, batch_size=1 + seed % 2, max_items=most) as envs:
            assert compare(envs, factory, steps=12) > 0, seed


@SINCE_1_1
@SPLITS
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
@pytest.mark.sampled(3)
def test_a_vector_env_gives_what_its_members_give(make, mode, batch_size):
    factory = partial(SyncVectorEnv, [Counter] * 3, autoreset_mode=mode)
    envs = make(factory, 4, num_workers=2, batch_size=batch_size)
    assert (envs.num_agents, envs.possible_agents) == (12, None)
    assert compare(envs, factory, steps=50) > 10


@SINCE_1_1
# SyncVectorEnv gives its members a scalar for a Box of shape (), which that Box then warns of.
@pytest.mark.filterwarnings("ignore:.*Casting input x to numpy array:UserWarning")
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_vector_env_may_have_any_spaces(start, mode):
    for seed in range(16):
        rng = np.random.default_rng(seed)
        observations = (random_variable_space if seed % 2 else random_space)(rng, 1)
        member = partial(Sampler, observations, random_space(rng, 1))
        factory = partial(SyncVectorEnv, [member] * 2, autoreset_mode=mode)
        with start(factory, backend="serial", max_items=100) as envs:
            assert compare(envs, factory, steps=12) > 0, seed


@SPLITS
def test_a_turn_based_env_gives_what_its_own_loop_gives(make, batch_size):
    envs = make(Table, 4, num_workers=2, batch_size=batch_size)
    assert envs.possible_agents == ["north", "east", "south"]
    assert compare(envs, Table, steps=150) > 30


def test_acting_is_the_mask_unless_the_env_is_turn_based(make):
    envs = make(Village, 2, copy=False)
    envs.reset()
    batch = envs.step([0] * 6)
    assert batch.acting.tolist() == batch.mask.tolist() == [False, True, False] * 2


def test_workers_that_would_be_empty_are_not_started(make):
    envs = make(Counter, 5, num_workers=4)
    assert (envs.num_workers, envs.agents_per_worker, envs.num_agents) == (3, 2, 5)
    assert envs.buffers.obs.shape == (3, 2, 4)


def test_leaves_are_aligned_in_order_with_zero_padding(make):
    space = spaces.Dict([("z", spaces.MultiBinary(3)), ("a", spaces.Box(1, 2, (1,), np.float64))])
    obs = {"a": np.array([1.5]), "z": np.ones(3, np.int8)}
    envs = make(partial(Scripted, space, obs=obs))
    envs.reset()
    envs.step([0])
    batch = envs.step([0])
    assert batch.obs.tobytes() == b"\1\1\1\0\0\0\0\0" + np.float64(1.5).tobytes()
    assert np.shares_memory(envs.unpack(batch.obs)["a"], batch.obs)
    assert envs.unpack(envs.buffers.obs)["z"].shape == (1, 1, 3)


def test_a_batch_is_a_copy_unless_views_are_asked_for(make):
    envs = make(Counter, 3)
    batch = envs.reset(seed=0)
    arrays = [f.name for f in fields(batch) if isinstance(getattr(batch, f.name), np.ndarray)]
    before = {name: getattr(batch, name).copy() for name in arrays}
    envs.step([4, 4, 4])
    assert all(np.array_equal(getattr(batch, name), before[name]) for name in arrays)
    viewing = make(Counter, 3, copy=False)
    assert np.shares_memory(viewing.reset().obs, viewing.buffers.obs)


def test_a_view_outlives_close(make):
    envs = make(Counter, 2, copy=False)
    obs, block = envs.reset(seed=3).obs, envs.buffers.obs
    envs.close()
    assert obs[:, 0].tolist() == [3, 4]
    block[:] = 9
    assert obs.min() == 9


def test_a_pool_starves_no_worker(make):
    envs = make(Counter, 4, num_workers=4, batch_size=1)
    envs.async_reset(seed=0)
    envs.call("pid")  # waits until all four are ready
    served = []
    for _ in range(40):
        served += envs.recv().ids.tolist()
        envs.send([0])
        envs.call("pid")
    assert served == served[:4] * 10
    assert sorted(served[:4]) == [0, 1, 2, 3]


def test_seeds_options_and_kwargs_reach_each_env(make):
    envs = make(Counter, 3, num_workers=2, env_kwargs=[{"delay": d} for d in (0, 1e-6, 2e-6)])
    assert envs.get_attr("delay") == (0, 1e-6, 2e-6)
    assert envs.reset(seed=[9, 2, 5], options={"hard": True}).obs[:, 0].tolist() == [9, 2, 5]
    assert envs.get_attr("options") == ({"hard": True},) * 3
    assert envs.reset(options=[{"a": 1}, None, {}]).obs[:, :2].tolist() == [[9, 2], [2, 2], [5, 2]]
    assert envs.get_attr("options") == ({"a": 1}, None, {})


def test_call_get_attr_set_attr_and_render(make):
    envs = make([Counter, Counter, "tests.envs:Counter"], num_workers=2)
    envs.reset(seed=10)
    envs.send([1, 2, 3])
    assert envs.call("add", 1, b=100) == (111, 112, 113)
    envs.set_attr("level", [4, 5, 6])
    assert envs.get_attr("level") == envs.call("level") == (4, 5, 6)
    assert [frame[0, 0, 0] for frame in envs.render()] == [1, 1, 1]
    assert envs.recv().obs[:, 3].tolist() == [1, 2, 3]  # the step in flight was kept


def test_a_failed_call_leaves_the_engine_usable(make):
    envs = make(Counter, 2)
    envs.reset(seed=0)
    with pytest.raises(vecenv.VecEnvError, match=r"env 0 raised in call: TypeError"):
        envs.call("add", "text")
    with pytest.raises(ValueError, match="3 values for 2 envs"):
        envs.set_attr("level", [1, 2, 3])
    with pytest.raises(ValueError, match="bypass"):
        envs.call("reset")
    assert envs.step([1, 1]).obs[:, 2].tolist() == [1, 1]


def test_resetting_chosen_envs_leaves_the_others_alone(make):
    envs = make(Counter, 5, num_workers=3)
    envs.reset(seed=0)
    before = envs.step([1, 1, 1, 4, 1])
    batch = envs.reset(env_ids=[4, 0], seed=[40, 50])
    assert batch.obs[[0, 4]].tolist() == [[50, 1, 0, -1], [40, 1, 0, -1]]
    assert np.array_equal(batch.obs[1:4], before.obs[1:4])
    assert batch.first.tolist() == [True, False, False, True, True]
    # Each outcome is reported once.
    assert not (batch.rewards.any() or batch.terminated.any() or batch.final_obs.any())
    assert sorted(batch.infos) == [0, 4]
    envs.step([0] * 5)
    assert envs.step([4] * 5).episode_lengths.tolist() == [2, 3, 3, 2, 2]


def test_resetting_chosen_envs_keeps_the_outcomes_in_flight(make):
    envs = make(Counter, 4, num_workers=2)
    envs.reset(seed=0)
    envs.step([0] * 4)
    envs.send([4] * 4)
    batch = envs.reset(env_ids=[1], seed=20)
    assert batch.terminated.tolist() == [True, False, True, True]
    assert sorted(batch.final_infos) == [0, 2, 3]
    assert [batch.infos[row]["tag"] for row in range(4)] == [0, 21, 2, 3]


def test_resetting_chosen_envs_of_a_pool_serves_every_row_again(make):
    envs = make(Counter, 4, num_workers=4, batch_size=2)
    envs.reset(seed=0)
    batch, seen = envs.reset(env_ids=[3], seed=30), {}
    while len(seen) < 4:
        for row, obs in zip(batch.ids.tolist(), batch.obs.tolist(), strict=True):
            seen.setdefault(row, obs)
        batch = envs.step([0, 0])
    assert seen == {row: [tag, 1, 0, -1] for row, tag in enumerate([0, 1, 2, 33])}


@pytest.mark.parametrize(("keys", "expected"), [(["t", "absent"], {0: {"t": 0}}), ([], {})])
def test_info_keys_choose_what_is_delivered(make, keys, expected):
    assert make(Counter, info_keys=keys).reset(seed=0).infos == expected


def test_keys_are_dropped_at_any_depth(make):
    inner = spaces.Dict(kept=spaces.Discrete(3), odd=spaces.Sequence(spaces.Discrete(2)))
    space = spaces.Dict(inner=inner, top=spaces.Discrete(2))
    factory = partial(Sampler, space, spaces.Discrete(2))
    envs = make(factory, 2, drop_keys=["top", ("inner", "odd")])
    assert envs.single_observation_space == spaces.Dict(inner=spaces.Dict(kept=spaces.Discrete(3)))
    assert compare(envs, factory, steps=20) > 0
    with pytest.raises(ValueError, match=r"no key 'tops'.*Did you mean 'top'"):
        make(factory, drop_keys=["tops"])


def test_a_string_that_does_not_fit_says_how_to_widen_or_drop_it(make):
    with pytest.raises(vecenv.WorkerError, match=r"text_bytes=47.*drop_keys=\['mission'\]"):
        make("MiniGrid-LavaGapS7-v0", text_bytes=16).reset()


@pytest.mark.parametrize("source", ["obs", "info", "method"])
def test_action_masks_come_from_any_source(make, source):
    envs = make(partial(OneLegal, source, choices=6), 3, num_workers=2, info_keys=[])
    batch = envs.reset(seed=0)
    for _ in range(10):
        assert batch.action_mask.sum(1).tolist() == [1, 1, 1]
        batch = envs.step(batch.action_mask.argmax(1))  # the env raises on any other


def test_a_multidiscrete_mask_lies_side_by_side_and_is_open_when_not_given(make):
    mask = (np.array([0, 1], np.int8), np.array([1, 0, 1], np.int8))
    factory = partial(Scripted, spaces.Discrete(2), spaces.MultiDiscrete([2, 3]))
    envs = make(factory, 2, env_kwargs=[{"info": {"action_mask": mask}}, {}])
    assert envs.reset().action_mask is None
    envs.step([[0, 0]] * 2)
    assert envs.step([[0, 0]] * 2).action_mask.astype(int).tolist() == [[0, 1, 1, 0, 1], [1] * 5]
    assert envs.reset().action_mask.all()


def test_module_and_name_try_the_registry_before_the_attribute(make):
    assert make("gymnasium:CartPole-v1").single_action_space == spaces.Discrete(2)
    with pytest.raises(ValueError, match="Did you mean 'CartPole-v1'"):
        make("CartPol-v1")
    with pytest.raises(ValueError, match="Did you mean 'Counter'"):
        make("tests.envs:Countr")
    assert make("CartPole").get_attr("spec")[0].id == gymnasium.spec("CartPole-v1").id
