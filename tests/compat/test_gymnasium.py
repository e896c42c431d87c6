"""GymnasiumVectorEnv against the real SyncVectorEnv: the same values, of the same types."""

import contextlib
import multiprocessing
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import error, spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers

from tests.envs import Counter, Sampler, Scripted, Village, on
from tests.oracle import assert_identical
from tests.processes import PATIENCE_SECONDS, eventually
from tests.random_spaces import random_space
from vecenv.compat import GymnasiumVectorEnv

LAVA = "minigrid:MiniGrid-LavaGapS7-v0"
NAMES = ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "Taxi-v4", LAVA]


@pytest.fixture
def ours():
    with contextlib.ExitStack() as stack:

        def build(*args, **kwargs):
            envs = GymnasiumVectorEnv(*args, **{"backend": "serial", "num_workers": 2} | kwargs)
            return stack.enter_context(contextlib.closing(envs))

        yield build


def factories(name):
    return [partial(gymnasium.make, name, max_episode_steps=limit) for limit in (7, 19, 30)]


def play_both(got, expected, steps=100, reset_all=False):
    """Returns how many episodes ended. Results are compared at the end, so a view would show."""
    assert got.observation_space == expected.observation_space
    assert got.action_space == expected.action_space
    assert got.metadata == expected.metadata
    results = [[envs.reset(seed=3) for envs in (got, expected)]]
    expected.action_space.seed(0)
    endings = 0
    for step in range(steps):
        actions = expected.action_space.sample()
        results.append([envs.step(actions) for envs in (got, expected)])
        ended = results[-1][1][2] | results[-1][1][3]
        endings += ended.sum()
        if step == 20 or (ended.any() and expected.metadata["autoreset_mode"].name == "DISABLED"):
            mask = ended | (np.arange(len(ended)) == 1) | reset_all
            seed = [None, step, step + 1] if step % 2 else step
            results.append(
                [envs.reset(seed=seed, options={"reset_mask": mask}) for envs in (got, expected)]
            )
    for pair in results:
        for result in pair:
            result[-1].get("episode", {}).pop("t", None)  # wall time
        assert_identical(*pair)
    return endings


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(4, in_workers=True)
def test_it_returns_exactly_what_sync_vector_env_returns(ours, backend, name, mode):
    got = ours(factories(name), autoreset_mode=mode, backend=backend)
    assert isinstance(got, gymnasium.vector.VectorEnv)
    assert play_both(got, SyncVectorEnv(factories(name), autoreset_mode=mode)) > 10


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("name", NAMES)
def test_the_same_holds_under_gymnasiums_vector_wrappers(ours, name, mode):
    # Gymnasium normalises only arrays of floats, in next-step mode, with no partial reset.
    normalised = mode is AutoresetMode.NEXT_STEP

    def wrapped(envs):
        if normalised and name in NAMES[:2]:
            envs = wrappers.NormalizeObservation(envs)
        return wrappers.NormalizeReward(wrappers.RecordEpisodeStatistics(envs))

    pair = (wrapped(kind(factories(name), autoreset_mode=mode)) for kind in (ours, SyncVectorEnv))
    assert play_both(*pair, reset_all=normalised) > 10


@pytest.mark.parametrize("seed", range(15))
def test_random_nested_spaces(ours, seed):
    rng = np.random.default_rng(seed)
    env_fns = [partial(Sampler, random_space(rng), spaces.Text(4))] * 3
    pair = (kind(env_fns, autoreset_mode="SameStep") for kind in (ours, SyncVectorEnv))
    assert play_both(*pair, steps=25)


def test_observation_spaces_may_differ_only_when_asked(ours):
    env_fns = [partial(Sampler, spaces.Box(0, top, (2,)), spaces.Discrete(2)) for top in (1, 2, 3)]
    assert play_both(*(f(env_fns, observation_mode="different") for f in (ours, SyncVectorEnv)))
    custom = (spaces.Box(0, 3, (3, 2)), spaces.Box(0, 3, (2,)))
    assert ours(env_fns, observation_mode=custom).single_observation_space == custom[1]
    with pytest.raises(ValueError, match=r"spaces differ.*observation_mode='different'"):
        ours(env_fns)
    wider = partial(Sampler, spaces.Box(0, 1, (3,)), spaces.Discrete(2))
    with pytest.raises(ValueError, match=r"spaces differ.*in a wrapper"):
        ours([*env_fns, wider], observation_mode="different")


def test_attributes_calls_and_frames(ours, backend):
    env_fns = [partial(gymnasium.make, "CartPole-v1", render_mode="rgb_array")] * 2
    pair = ours(env_fns, backend=backend), SyncVectorEnv(env_fns)
    for envs in pair:
        envs.reset(seed=5)
        envs.set_attr("gravity", [1.0, 2.0])
    for use in (
        lambda envs: (envs.get_attr("gravity"), envs.np_random_seed, envs.render_mode),
        lambda envs: envs.call("get_wrapper_attr", "tau"),
        lambda envs: envs.step([1, 0]),
        lambda envs: envs.render(),
    ):
        assert_identical(*map(use, pair))
    with pytest.raises(AttributeError, match="Did you mean 'gravity'"):
        pair[0].get_attr("gravty")


def test_an_info_called_action_mask_is_just_an_info(ours):
    envs = ours([partial(Scripted, spaces.Discrete(2), info={"action_mask": "none"})], copy=False)
    obs, _ = envs.reset()
    envs.step([0])
    result = envs.step([0])
    assert result[4]["action_mask"][0] == "none"
    assert np.shares_memory(obs, result[0])


def test_a_wait_can_time_out_and_be_tried_again(ours):
    gate = Path("gate").absolute()  # a step waits for this file
    held = partial(Counter, hook=on("step", partial(eventually, gate.exists)))
    envs = ours([held], backend="multiprocessing", context="spawn", max_concurrency=1)
    envs.reset_async(seed=1)
    envs.reset_wait(timeout=PATIENCE_SECONDS)
    envs.step_async([1])
    with pytest.raises(multiprocessing.TimeoutError, match="step_wait"):
        envs.step_wait(timeout=0.1)
    gate.touch()
    assert envs.step_wait()[1].tolist() == [1.125]
    gate.unlink()
    envs.call_async("happen", "step")
    with pytest.raises(multiprocessing.TimeoutError, match="call_wait"):
        envs.call_wait(timeout=0.1)
    gate.touch()
    assert envs.reset(seed=4)[0][0, 0] == 4


def test_misuse_raises_gymnasiums_errors_and_loses_nothing(ours):
    envs = ours([Counter] * 2, autoreset_mode="Disabled")
    envs.reset(seed=0)
    with pytest.raises(error.NoAsyncCallError):
        envs.step_wait()
    envs.step_async([4, 0])
    for call in (envs.reset, envs.render, partial(envs.step, [0, 0])):
        with pytest.raises(error.AlreadyPendingCallError, match="step_wait"):
            call()
    ended = envs.step_wait()[2]
    with pytest.raises(RuntimeError, match=r"envs \[0\] have ended"):
        envs.step([0, 0])
    for mask in ([True, False], ended[:1], ended & False, ended.astype(int)):
        with pytest.raises((TypeError, ValueError), match="reset_mask"):
            envs.reset(options={"reset_mask": mask})
    assert envs.reset(options={"reset_mask": ended})[0][:, 2].tolist() == [0, 1]
    envs.close()
    with pytest.raises(error.ClosedEnvironmentError):
        envs.reset()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"worker": print}, "worker="),
        ({"observation_mode": "any"}, "observation_mode"),
        ({"autoreset_mode": "Soon"}, "Soon"),
        ({"copy": "same"}, "by name"),
        ({"env_fns": Counter}, "list of factories"),
        ({"env_fns": [Village]}, "not a Gymnasium env"),
    ],
)
def test_bad_arguments_are_refused(ours, arguments, message):
    with pytest.raises(ValueError, match=message):
        ours(**{"env_fns": [Counter]} | arguments)
