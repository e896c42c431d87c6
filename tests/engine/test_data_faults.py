"""Wrong, odd and reused values: each is converted exactly or refused by name."""

import collections
import random
import types
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import vecenv
from tests.envs import Counter, Sampler, Scripted
from tests.oracle import assert_identical, compare

BYTES = spaces.Box(0, 255, (2,), np.uint8)
FLOATS = spaces.Box(-1, 1, (4,), np.float32)
NESTED = spaces.Dict(a=BYTES, b=spaces.Tuple([spaces.Discrete(2), spaces.Text(3)]))


def second_step(make, space, **result):
    """Env 1 misbehaves, and not at first."""
    envs = make([partial(Scripted, space), partial(Scripted, space, **result)], num_workers=1)
    envs.reset()
    envs.step([0, 0])
    return envs, envs.step([0, 0])


def test_wrong_actions_are_refused_before_any_env_moves(make):
    envs = make(Counter, 3, num_workers=2)
    envs.reset(seed=0)
    envs.step([0, 0, 0])
    for actions, message in [
        ([0, 0], r"expected shape \(3,\), got shape \(2,\)"),
        (np.zeros(4, int), r"got shape \(4,\)"),
        (np.zeros((3, 1), int), r"got shape \(3, 1\)"),
        (1, "the scalar 1"),
        (np.array([0, 0, 5]), "env 2: expected 0 to 4, got 5"),
        ([0, -1, 0], "env 1: expected 0 to 4, got -1"),
        ([0, 0.5, 0], "got 0.5"),
        (np.array([0, 0, 2**64 - 1], np.uint64), "does not fit"),
        ([0, None, 0], "expected numbers"),
        (["0", "1", "2"], "expected numbers"),
    ]:
        with pytest.raises(ValueError, match=message) as caught:
            envs.step(actions)
        assert isinstance(caught.value, vecenv.VecEnvError)
    assert envs.get_attr("steps") == (1, 1, 1)
    for actions in ([1, 2, 3], np.int32([1, 2, 3]), np.arange(1, 4).repeat(2)[::2], [1.0, 2, 3]):
        envs.reset()
        assert envs.step(actions).obs[:, 3].tolist() == [1, 2, 3]


def test_a_box_action_may_be_out_of_bounds_but_not_nan(make):
    envs = make(partial(Scripted, FLOATS, spaces.Dict(push=FLOATS)), 2)
    envs.reset()
    with pytest.raises(ValueError, match=r"action\['push'\] at \[1, 0\], for env 1.*nan"):
        envs.step({"push": [[0] * 4, [np.nan] * 4]})
    with pytest.raises(ValueError, match="'push' is missing"):
        envs.step({"shove": np.zeros((2, 4))})
    envs.step({"push": np.full((2, 4), 7.0)})
    assert [len(seen) for seen in envs.get_attr("actions")] == [1, 1]
    assert envs.get_attr("actions")[1][0]["push"].tolist() == [7] * 4


@pytest.mark.parametrize(
    ("space", "result", "message"),
    [
        (FLOATS, {"obs": 0.5}, r"expected shape \(4,\), got the scalar 0.5"),
        (spaces.Box(0, 1, (2, 3)), {"obs": np.zeros((3, 2), "f")}, r"\(2, 3\), got shape \(3, 2\)"),
        (BYTES, {"obs": np.array([1, 0.7])}, "expected uint8, got 0.7"),
        (BYTES, {"obs": np.array([300, 1])}, "expected uint8, got 300"),
        (BYTES, {"obs": [-1, 1]}, "expected uint8, got -1"),
        (FLOATS, {"obs": np.full(4, 1e300)}, r"expected float32, got 1e\+300"),
        (FLOATS, {"obs": None}, "got None"),
        (NESTED, {"obs": {"a": [0, 0]}}, "'b' is missing"),
        (NESTED, {"obs": {"a": [0, 0], "b": (0, "x"), "c": 1}}, "'c' is not among"),
        (NESTED, {"obs": {"a": [0, 0], "b": (0, "long")}}, r"observation\['b'\]\[1\].*4 bytes"),
        (FLOATS, {"reward": None}, "reward: expected numbers, got None"),
        (FLOATS, {"reward": np.ones(2)}, r"reward: expected shape \(\)"),
        (FLOATS, {"terminated": 0.5}, "terminated: expected bool, got 0.5"),
        (FLOATS, {"info": None}, "info: expected a dict"),
        (FLOATS, {"info": {"action_mask": [1, 0, 1]}}, "action_mask: expected 2 entries"),
    ],
)
@pytest.mark.sampled(3, in_workers=True)
def test_a_value_that_breaks_its_space_is_an_error(make, space, result, message):
    with pytest.raises(vecenv.WorkerError, match=f"env 1 .*{message}") as caught:
        second_step(make, space, **result)
    assert caught.value.env_index == 1


class Arrayish:
    def __array__(self, dtype=None, copy=None):
        return np.array([1.0, 2.0])


@pytest.mark.parametrize(
    ("space", "obs", "expected", "reward"),
    [
        (FLOATS, np.full(4, 0.1), [np.float32(0.1)] * 4, 3),
        (BYTES, np.array([255, 0]), [255, 0], np.float32(3)),
        (BYTES, [4, 5], [4, 5], np.array([3.0])),
        (spaces.Discrete(9), 8, 8, np.int8(3)),
        (BYTES, np.arange(4, dtype=np.uint8)[::-2], [3, 1], np.array(3)),
        (BYTES, Arrayish(), [1, 2], [3]),
        (FLOATS, np.ones(4, ">f4"), [1] * 4, 3.0),
    ],
)
@pytest.mark.sampled(3, in_workers=True)
def test_other_forms_of_a_right_value_are_converted(make, space, obs, expected, reward):
    _, batch = second_step(make, space, obs=obs, reward=reward, truncated=np.array([0]))
    assert batch.obs.dtype == space.dtype
    assert (batch.obs[1].tolist(), batch.rewards[1]) == (expected, 3.0)


class Reuser(gymnasium.Env):
    observation_space, action_space = FLOATS, spaces.Discrete(2)

    def __init__(self):
        self.obs, self.info, self.items = np.zeros(4, np.float32), {}, []

    def reset(self, *, seed=None, options=None):
        self.obs[:] = 0
        self.info.clear()
        self.items.clear()
        return self.obs, self.info

    def step(self, action):
        self.obs[:] = 1
        self.items.append("won")
        self.info.update(obs=self.obs, items=self.items)
        return self.obs, 0, True, False, self.info


def test_final_values_are_taken_before_the_reset_clears_them(make):
    envs = make(Reuser)
    envs.reset()
    batch = envs.step([0])
    assert (batch.final_obs.tolist(), batch.obs.tolist()) == ([[1] * 4], [[0] * 4])
    assert_identical(batch.final_infos, {0: {"obs": np.ones(4, np.float32), "items": ["won"]}})
    assert batch.infos == {}


def test_an_action_that_the_env_keeps_never_changes(make):
    space = spaces.Tuple([FLOATS, spaces.Discrete(3)])
    envs = make(partial(Scripted, FLOATS, space))
    envs.reset()
    for n in range(3):
        envs.step((np.full((1, 4), n / 2), [n]))
    (kept,) = envs.get_attr("actions")
    assert [(box[0], choice) for box, choice in kept] == [(0, 0), (0.5, 1), (1, 2)]
    assert all(space.contains(action) and np.isscalar(action[1]) for action in kept)


@pytest.mark.parametrize("mapping", [dict, collections.OrderedDict, collections.ChainMap])
def test_mixed_leaves_round_trip_by_name(make, mapping):
    obs = {"half": np.float16([0.1]), "flag": np.True_, "big": 2**53 + 1, "one": np.array(0.5)}
    space = spaces.Dict(
        half=spaces.Box(0, 1, (1,), np.float16),
        flag=spaces.Box(0, 1, (), np.bool_),
        big=spaces.Box(0, 2**60, (), np.int64),
        one=spaces.Box(0, 1, (), np.float64),
    )
    envs, batch = second_step(make, space, obs=mapping(dict(reversed(obs.items()))))
    got = {key: value[1].tolist() for key, value in envs.unpack(batch.obs).items()}
    assert got == {"half": [np.float16(0.1)], "flag": True, "big": 2**53 + 1, "one": 0.5}


def test_envs_may_declare_their_keys_in_different_orders(make):
    parts = [("a", BYTES), ("b", FLOATS)]
    obs = {"a": [1, 2], "b": [0.5] * 4}
    envs = make(
        [partial(Scripted, spaces.Dict(p), obs=obs) for p in (parts, parts[::-1])], num_workers=2
    )
    envs.reset()
    envs.step([0, 0])
    assert envs.unpack(envs.step([0, 0]).obs)["a"].tolist() == [[1, 2]] * 2


@pytest.mark.parametrize(
    "space",
    [
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[3, 2], [2, 4]], start=[[-1, 5], [0, -4]]),
    ],
)
def test_starts_are_honoured(make, space):
    factory = partial(Sampler, space, space)
    envs = make(factory, 2)
    assert compare(envs, factory, steps=30) > 0
    with pytest.raises(ValueError, match="expected -1 to 1, got 2"):
        envs.step(np.full((2, *space.shape), 2))


@pytest.mark.parametrize("odd", [spaces.Space((2,), np.float32), spaces.Space()])
def test_an_unsupported_space_is_refused_with_its_path(make, odd):
    space = spaces.Dict(outer=spaces.Dict(odd=odd, fine=BYTES))
    with pytest.raises(ValueError, match=r"\['outer'\]\['odd'\].*drop_keys=\[\('outer', 'odd'\)\]"):
        make(partial(Scripted, space))


@pytest.mark.parametrize("num_workers", [1, 2])
def test_envs_whose_spaces_differ_are_refused(make, num_workers):
    factories = [partial(Scripted, spaces.Dict(x=space)) for space in (BYTES, FLOATS)]
    with pytest.raises(ValueError, match=r"env 1: .*of env 0: observation\['x'\] is Box"):
        make(factories, num_workers=num_workers)


@pytest.mark.parametrize("num_workers", [1, 2])
def test_one_instance_cannot_be_two_envs(make, num_workers):
    env = Counter()
    with pytest.raises(ValueError, match=r"same instance.*lambda: MyEnv\(\)"):
        make(lambda: gymnasium.Wrapper(env), 2, num_workers=num_workers)
    with pytest.raises(ValueError, match=r"instance of Counter.*factory"):
        make(env, 2)
    assert make([lambda env=env: env for env in (Counter(), Counter())]).num_envs == 2


class OldStep(Counter):
    def step(self, action):
        return np.zeros(4, np.int64), 0.0, False, {}


def test_the_old_api_and_things_that_are_not_envs_are_named(make):
    envs = make(OldStep)
    envs.reset()
    with pytest.raises(vecenv.WorkerError, match=r"got 4 values.*old Gym API"):
        envs.step([0])
    with pytest.raises(ValueError, match="not an env: it has no reset"):
        make(types.SimpleNamespace)


class GlobalDraws(Counter):
    def reset(self, *, seed=None, options=None):
        obs, _ = super().reset(seed=seed)
        return obs, {"draws": (np.random.random(), random.random(), self.np_random.random())}


def test_global_generators_follow_the_seed_in_workers_only(start):
    np.random.seed(0)
    random.seed(0)
    mine = (np.random.get_state()[1].tolist(), random.getstate())
    envs = start(GlobalDraws, 2, num_workers=2)

    def draws(seed):
        batches = [envs.reset(seed=seed), envs.step([4, 4])]
        return [x for batch in batches for info in batch.infos.values() for x in info["draws"]]

    first = draws(1)
    assert len(set(first)) == len(first) == 12
    assert draws(1) == first != draws(5)
    start(Counter, backend="serial").reset(seed=1)
    assert (np.random.get_state()[1].tolist(), random.getstate()) == mine


def test_attributes_reach_the_layer_that_owns_them(make):
    wrappers = gymnasium.wrappers
    envs = make(lambda: wrappers.OrderEnforcing(wrappers.TimeLimit(Counter(), 50)), 2)
    envs.reset(seed=0)
    envs.set_attr("tag", [100, 200])
    envs.set_attr("_max_episode_steps", 1)
    with pytest.raises(AttributeError, match=r"env 0 has no attribute 'levle'.*'level'") as caught:
        envs.get_attr("levle")
    assert isinstance(caught.value, vecenv.VecEnvError)
    batch = envs.step([0, 0])
    assert batch.final_obs[:, 0].tolist() == [100, 200]
    assert batch.truncated.all()
