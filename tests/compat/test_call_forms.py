"""The drop-ins take what their originals take, and raise what they raise."""

import contextlib
import pickle
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from stable_baselines3.common.vec_env import DummyVecEnv

import vecenv
from tests.envs import Counter, Holder, Sampler, Scripted, on
from vecenv.compat import GymnasiumVectorEnv, SB3VecEnv

TWO, BOX = spaces.Discrete(2), spaces.Box(0, 1, (2,))


@pytest.fixture
def ours():
    with contextlib.ExitStack() as stack:

        def build(env_fns, kind=GymnasiumVectorEnv, backend="serial", **kwargs):
            envs = kind(env_fns, backend=backend, num_workers=2, **kwargs)
            return stack.enter_context(contextlib.closing(envs))

        yield build


class Word(gymnasium.Space):
    def sample(self):
        return "x" * self.np_random.integers(5)

    def contains(self, x):
        return isinstance(x, str)

    def __eq__(self, other):
        return isinstance(other, Word)


class Echo(Sampler):
    """Reports its action as text, since Gymnasium cannot batch every kind of info."""

    def step(self, action):
        return *super().step(action)[:4], {"action": repr(action)}


UNFIT = [
    spaces.Graph(BOX, TWO),
    spaces.Sequence(BOX),
    spaces.Sequence(TWO, stack=True),
    spaces.OneOf([TWO, BOX]),
    spaces.Dict(items=spaces.Sequence(TWO), box=BOX),
    Word(),
]


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("pair", [*((s, TWO) for s in UNFIT), *((BOX, s) for s in UNFIT)])
def test_spaces_that_fit_no_row_work_as_in_gymnasium(ours, pair, mode):
    env_fns = [partial(Echo, *pair)] * 3
    got, expected = (kind(env_fns, autoreset_mode=mode) for kind in (ours, SyncVectorEnv))
    assert got.observation_space == expected.observation_space
    assert data_equivalence(got.reset(seed=1), expected.reset(seed=1), exact=True)
    expected.action_space.seed(0)
    for _ in range(12):
        actions = expected.action_space.sample()
        result = expected.step(actions)
        assert data_equivalence(got.step(actions), result, exact=True)
        if mode is AutoresetMode.DISABLED and (ended := result[2] | result[3]).any():
            both = (envs.reset(options={"reset_mask": ended}) for envs in (got, expected))
            assert data_equivalence(*both, exact=True)


def test_such_spaces_travel_to_workers_too(ours):
    env_fns = [partial(Sampler, UNFIT[0], UNFIT[1])] * 3
    pair = ours(env_fns, backend="multiprocessing"), SyncVectorEnv(env_fns)
    assert data_equivalence(*(envs.reset(seed=0) for envs in pair))
    assert data_equivalence(*(envs.step([(), (), ()])[:4] for envs in pair))
    sb3 = ours([partial(Sampler, UNFIT[1], Word())] * 3, SB3VecEnv, "multiprocessing")
    assert len(sb3.reset()) == 3
    assert [info["action"] for info in sb3.step(["a", "b", "c"])[3]] == ["a", "b", "c"]
    with pytest.raises(ValueError, match="cannot be in shared memory"):
        ours([partial(Sampler, Word(), TWO)], shared_memory=True)


@pytest.mark.parametrize(
    ("space", "actions"),
    [
        (spaces.Tuple([spaces.Discrete(9)] * 2), [(1, 2), (3, 4)]),
        (spaces.Tuple([spaces.Discrete(9)] * 2), np.array([[1, 2], [3, 4], [5, 6]])),
        (spaces.Dict(a=TWO, b=spaces.Tuple([TWO])), [{"a": 1, "b": (0,)}, {"a": 0, "b": (1,)}]),
    ],
)
def test_sb3s_nested_actions_are_one_for_each_env(ours, space, actions):
    envs = ours([partial(Sampler, TWO, space)] * len(actions), SB3VecEnv)
    envs.reset()
    got = [info["action"] for info in envs.step(actions)[3]]
    assert got == [x if isinstance(x, dict) else tuple(x) for x in actions]
    with pytest.raises(ValueError, match="an action for each"):
        envs.step(actions[:1])


def test_a_list_of_rewards_is_batched(ours, backend):
    env_fns = [partial(Scripted, TWO, reward=[n, 2.0], terminated=not n) for n in range(3)]
    envs, sb3 = ours(env_fns, backend=backend), ours(env_fns, SB3VecEnv)
    for each in (envs, sb3):
        each.step([0] * 3)
        _, rewards, *_, infos = each.step([0] * 3)
        assert rewards.tolist() == [[0, 2], [1, 2], [2, 2]]
    _, rewards, _, _, infos = envs.step([0] * 3)
    assert (rewards.tolist(), infos) == ([[0, 0], [1, 2], [2, 2]], {})


@pytest.mark.parametrize("kind", [GymnasiumVectorEnv, SB3VecEnv])
def test_an_observation_key_that_is_not_declared_is_left_out(ours, kind):
    envs = ours([partial(Scripted, spaces.Dict(a=TWO), obs={"a": 1, "extra": "x"})], kind)
    envs.step([0])
    assert envs.step([0])[0] == {"a": [1]}


class Strict(Counter):
    def reset(self, seed, options):
        return super().reset(seed=seed, options=options)


class Bare(Counter):
    def reset(self):
        return super().reset()


def test_gymnasiums_call_forms(ours):
    assert ours([Strict, Bare]).reset()[0].shape == (2, 4)
    ending = ours([Counter])
    ending.step([4])  # with no reset
    assert ending.step([-1])[0].tolist() == [[-1, 1, 0, -1]]  # the action of a reset is ignored
    scalar = ours([partial(Scripted, TWO, spaces.Box(0, 1, ()))])
    for dtype in (np.float32, np.float64):
        scalar.step(np.array([0.1], dtype))
    assert [(type(x), x) for x in scalar.envs[0].actions] == [
        (dtype, dtype(0.1)) for dtype in (np.float32, np.float64)
    ]


def test_the_envs_list_and_the_metadata(ours, backend):
    env_fns = [partial(gymnasium.make, "CartPole-v1")] * 2
    for envs in (ours(env_fns, backend=backend), ours(env_fns, SB3VecEnv, backend)):
        assert envs.metadata.items() >= DummyVecEnv(env_fns).metadata.items()
        envs.envs[1].unwrapped.gravity = 1.5
        assert list(envs.get_attr("gravity")) == [9.8, 1.5]
        assert envs.envs[1].get_wrapper_attr("gravity") == envs.envs[1].env.env.gravity == 1.5
        assert not hasattr(envs.envs[0], "nothing")
        with pytest.raises(ValueError, match="bypass the engine"):
            envs.envs[0].reset()


class OwnError(KeyError):
    def __init__(self, a, b):
        super().__init__(a + b)


def fail(kind, *args):
    raise kind(*args)


@pytest.mark.parametrize("kind", [GymnasiumVectorEnv, SB3VecEnv])
@pytest.mark.parametrize("error", [(ValueError, "no"), (OSError, 2, "gone"), (OwnError, 1, 2)])
@pytest.mark.sampled(3)
def test_an_envs_error_keeps_its_type(ours, backend, kind, error):
    envs = ours([Counter, partial(Counter, hook=on("step", partial(fail, *error)))], kind, backend)
    with pytest.raises(error[0], match=r"^env 1 raised in step") as caught:
        envs.step([0, 0])
    for seen in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(seen, vecenv.WorkerError)
        assert seen.env_index == 1


def test_misuse_raises_the_originals_types(ours):
    with pytest.raises(RuntimeError, match="spaces differ"):
        ours([Counter, partial(Scripted, TWO)])
    with pytest.raises(RuntimeError, match="observation space is"):
        ours([partial(Sampler, space, TWO) for space in UNFIT[:2]])
    with pytest.raises(TypeError, match="expected shape"):
        ours([Counter]).step(0)
    with pytest.raises(ValueError, match="cannot find context"):
        ours([Counter], SB3VecEnv, start_method="teleport")


@pytest.mark.parametrize("form", ["partial", "closure", "default"])
def test_a_drop_ins_factories_share_nothing_as_under_async_vector_env(form):
    given = []
    factories = {
        "partial": partial(Holder, given),
        "closure": lambda: Holder(given),
        "default": lambda held=given: Holder(held),
    }
    envs = GymnasiumVectorEnv([factories[form]] * 3, num_workers=1)
    assert envs.call("apply", lambda held: held.append(1) or len(held)) == (1, 1, 1)
    envs.close()


def test_closing_with_a_step_in_flight_warns(ours):
    envs = ours([Counter])
    envs.step_async([0])
    with pytest.warns(UserWarning, match=r"without step_wait\(\)"):
        envs.close()
